"""Drops a sum with 0 and a product with 1, as a norm without weights leaves."""

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.ops.activations import Relu, Relu6, ReluN1To1
from delegate.ops.elementwise import Add, Div, Mul, Sub
from delegate.ops.quantization import Quantize
from delegate.rules.registry import When, rule

_RECTIFIERS = {each.name: each for each in (Relu, Relu6, ReluN1To1)}


def unchanged_input(step: Operation[Value]) -> Value | None:
    """The input whose real values the step passes on, if its other one is neutral."""
    op = step.definition
    if not isinstance(op, Add | Sub | Mul | Div):
        return None
    neutral = 0 if isinstance(op, Add | Sub) else 1
    a, b = step.reads
    for x, other in [(a, b), (b, a)] if isinstance(op, Add | Mul) else [(a, b)]:
        if not x.is_constant and x.shape == step.outputs[0].shape and _is_all(other, neutral):
            return x
    return None


def _is_all(x: Value, level: float) -> bool:
    if x.data is None:
        return False
    if not x.operand.is_quantized:
        return bool((x.data == level).all())
    quantization = x.operand.quantization
    if quantization.axis is not None:
        return False
    stored = level / quantization.scale + quantization.zero_point
    return bool(np.allclose(x.data, stored, rtol=1e-6, atol=0))


@rule(When.FOLDING, Add, Sub, Mul, Div)
def drop_neutral_operand(emit: Builder[Add | Sub | Mul | Div], a: Value, b: Value) -> Value | None:
    """A toolchain may drop it too, and with it the clamping that its result's range does."""
    op, out = emit.source, emit.outputs[0]
    x = unchanged_input(Operation(op, (a, b), (out,)))
    if x is None:
        return None
    if op.activation != "NONE":
        is_float = x.type.kind == "float32"
        return emit.in_place(_RECTIFIERS[op.activation](), x)[0] if is_float else None
    if x.type == out.type:
        return x
    if not (x.operand.is_quantized and out.operand.is_quantized):
        return None
    return emit.in_place(Quantize(round_even=op.round_even), x)[0]
