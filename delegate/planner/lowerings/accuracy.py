"""What keeps a lowering of a quantized op within one step of the CPU path."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from delegate.builder.fragment import Emitter, Value
from delegate.ir.tensors import Operand, TensorType
from delegate.ops import Op
from delegate.ops.quantization import Dequantize, Quantize
from delegate.runtime import evaluate


class Emit(Protocol):
    def __call__(self, op: Op, *inputs: Value, like: TensorType | None = None) -> Value: ...


def dequantized(emit: Emitter, x: Value) -> Value:
    if x.operand.data is not None:
        return emit.fold(Dequantize(), x, TensorType(np.dtype(np.float32), x.type.shape))
    return emit(Dequantize(), x)


def quantized(emit: Emitter, real: Value) -> Value:
    """The source's output, from its real value."""
    return emit(Quantize(round_even=emit.source.round_even), real, like=emit.outputs[0].type)


def within_one_step(emit: Emitter, x: Value, chain: Callable[[Emit, Value], Value]) -> Value | None:
    """Emits a chain of elementwise ops on x, unless for some x it is 2 steps from the source."""
    limits = np.iinfo(x.type.dtype)
    stored = np.arange(limits.min, limits.max + 1).astype(x.type.dtype)
    every = Value(None, Operand.constant(stored, x.type.quantization))
    wanted = _compute(emit.source, every, like=emit.outputs[0].type).operand.value
    if np.abs(chain(_compute, every).operand.value.astype(np.int32) - wanted).max() > 1:
        return None
    emit.inexact(f"up to 1 step off, measured on all {stored.size:,} inputs")
    return chain(emit, x)


def _compute(op: Op, *inputs: Value, like: TensorType | None = None) -> Value:
    operands = [value.operand for value in inputs]
    out = (like or op.output_types(*operands)[0]).with_shape(operands[0].shape)
    (data,) = evaluate(op, operands, [Operand(out)])
    return Value(None, Operand.constant(data, out.quantization))
