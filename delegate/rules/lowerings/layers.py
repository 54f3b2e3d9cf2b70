"""Lowerings of the layers with weights."""

from dataclasses import replace

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir.insertion import Purpose
from delegate.ir.tensors import Quantization
from delegate.ops.layers import Convolution, FullyConnected
from delegate.rules.registry import legalizes, lowers


@lowers(FullyConnected, name="keep_dims", storable=True)
def rows_then_reshape(emit: Builder[FullyConnected], *inputs: Value | None) -> Value | None:
    out = emit.outputs[0].type
    if not emit.source.keep_dims:
        return None
    rows = emit(replace(emit.source, keep_dims=False), *inputs, like=out)
    return emit.inserted_reshape(Purpose.KEPT_DIMENSIONS, rows, out.shape)


@legalizes(Convolution)
@lowers(FullyConnected, Convolution, name="zero_bias", storable=True)
def bias_of_zeros(
    emit: Builder, x: Value, weights: Value, bias: Value | None = None, *rest: Value
) -> tuple[Value, ...] | None:
    op = emit.source
    out = emit.outputs[0].type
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
