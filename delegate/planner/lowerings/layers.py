"""Lowerings of the layers with weights."""

from dataclasses import replace

import numpy as np

from delegate.builder.fragment import Emitter, Value
from delegate.ir.tensors import Quantization
from delegate.ops.layers import Convolution, FullyConnected
from delegate.planner.lowerings.registry import lowers
from delegate.planner.lowerings.reshaping import can_reshape, reshaped


@lowers(FullyConnected, name="keep_dims")
def rows_then_reshape(emit: Emitter, *inputs: Value | None) -> Value | None:
    assert isinstance(emit.source, FullyConnected)
    out = emit.outputs[0].type
    if not emit.source.keep_dims or not can_reshape(emit, out.shape):
        return None
    rows = emit(replace(emit.source, keep_dims=False), *inputs, like=out)
    return reshaped(emit, rows, out.shape, "the dimensions that are kept")


@lowers(FullyConnected, Convolution, name="zero_bias")
def bias_of_zeros(
    emit: Emitter, x: Value, weights: Value, bias: Value | None = None, *rest: Value
) -> tuple[Value, ...] | None:
    op, out = emit.source, emit.outputs[0].type
    if bias or not isinstance(channels := out.shape[-1], int):
        return None
    if not x.operand.is_quantized:
        return emit.source_on(x, weights, emit.constant(np.zeros(channels), out.dtype), *rest)
    # The bias's type decides how an int16 convolution rounds.
    wide = x.type.dtype == np.int16 and not (isinstance(op, Convolution) and op.narrow_sums)
    scales = tuple(x.operand.quantization.scale * s for s in weights.operand.quantization.scales)
    quantization = Quantization(scales, (0,) * len(scales), 0 if len(scales) > 1 else None)
    zeros = emit.constant(np.zeros(channels), np.int64 if wide else np.int32, quantization)
    return emit.source_on(x, weights, zeros, *rest)
