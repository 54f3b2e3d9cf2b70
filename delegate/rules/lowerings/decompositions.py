"""Decomposes the ops that are offered whole, for a device that refuses them."""

import math

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.composites import DefinedComposite
from delegate.graph.value import Value
from delegate.ops.activations import Gelu, Mish, Tanh
from delegate.ops.matmul import BatchMatMul
from delegate.ops.normalization import Softmax
from delegate.ops.reduction import Mean
from delegate.ops.transformer import Attention, LayerNorm, Norm
from delegate.ops.unary import Erf, Rsqrt, Softplus
from delegate.rules.registry import decomposes, lowers


@decomposes(Norm)
def norm(
    emit: Builder[Norm], x: Value, scale: Value | None = None, bias: Value | None = None
) -> Value | None:
    if x.operand.is_quantized:
        return None
    op = emit.source
    axes = list(range(op.axis % x.rank, x.rank))
    wide = emit.cast(x, np.float32)  # squares overflow float16 from 256 on
    if isinstance(op, LayerNorm):
        wide -= emit(Mean(keep_dims=True), wide, axes)
    energy = emit(Mean(keep_dims=True), wide * wide, axes)
    y = emit.cast(wide * emit(Rsqrt(), energy + op.epsilon), x.dtype)
    y = y * scale if scale else y
    return y + bias if bias else y


@decomposes(Attention)
def attention(
    emit: Builder[Attention], queries: Value, keys: Value, values: Value, mask: Value | None = None
) -> Value:
    op = emit.source
    scores = emit(BatchMatMul(transpose_b=not op.transposed_keys), queries, keys)
    scores = scores if op.scale == 1 else scores * op.scale
    return emit(BatchMatMul(), emit(Softmax(), scores + mask if mask else scores), values)


@lowers(Gelu, name="gelu", storable=True)
def gelu(emit: Builder[Gelu], x: Value) -> Value | None:
    if x.dtype != np.float32:
        return None
    if emit.source.approximate:
        gate = emit(Tanh(), (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
    else:
        gate = emit(Erf(), x * math.sqrt(0.5))
    return (gate + 1) * x * 0.5


@decomposes(Mish)
def mish(emit: Builder, x: Value) -> Value | None:
    return None if x.operand.is_quantized else x * emit(Tanh(), emit(Softplus(), x))


@decomposes(DefinedComposite)
def composite(emit: Builder[DefinedComposite], *inputs: Value) -> list[Value]:
    return emit.source.inlined(emit, inputs)
