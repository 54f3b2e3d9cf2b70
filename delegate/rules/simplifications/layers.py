"""Folds activations and batch norms into the layers before them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.matching import NoMatchError, need
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.tensors import Array, Operand
from delegate.kernels.clamp import ACTIVATIONS
from delegate.ops.activations import Rectifier
from delegate.ops.base import Op
from delegate.ops.elementwise import Add, Div, Mul, Sub
from delegate.ops.layers import Weighted
from delegate.rules.registry import When, rule

_Arithmetic = Add | Sub | Mul | Div


def with_activation(op: Op, activation: str) -> Op | None:
    """The op with that fused activation, if it can have one and has none yet."""
    if not op.fuses_activation or op.attributes()["activation"] != "NONE":
        return None
    return replace(op, activation=activation)  # type: ignore[call-arg]


@rule(When.FOLDING, Rectifier)
def fuse_activation(emit: Builder[Rectifier], x: Value) -> Sequence[Value] | None:
    op, first = emit.match.private_writer(x, Op)
    clamps_alike = x.type == emit.outputs[0].type
    is_real = x.type.kind == "float32" or x.operand.is_quantized
    if not (clamps_alike and is_real and emit.source.name in ACTIVATIONS):
        return None
    fused = with_activation(op, emit.source.name)
    return emit.in_place(fused, *first.inputs) if fused else None


@rule(When.FOLDING, Add, Sub, Mul, Div)
def fold_by_channel(emit: Builder[_Arithmetic], a: Value, b: Value) -> Sequence[Value]:
    """A layer takes over a sum or a product with one constant for each channel."""
    if isinstance(emit.source, Add | Mul):
        return emit.match.first(lambda: _fold(emit, a, b), lambda: _fold(emit, b, a))
    return _fold(emit, a, b)


@np.errstate(all="ignore")  # a fold that overflows is not made
def _fold(emit: Builder[_Arithmetic], result: Value, by_channel: Value) -> Sequence[Value]:
    layer_op, layer = emit.match.private_writer(result, Weighted)
    x, weights = layer.reads[:2]
    bias = layer.inputs[2] if len(layer.inputs) > 2 else None
    fused = with_activation(layer_op, emit.source.activation)
    if fused is None or x.type.kind != "float32" or (bias and not bias.is_constant):
        raise NoMatchError
    values = _for_each_channel(by_channel, result)
    shift = bias.operand.value if bias else np.zeros_like(values)
    if isinstance(emit.source, Add):
        shift = shift + values
    elif isinstance(emit.source, Sub):
        shift = shift - values
    else:
        is_division = isinstance(emit.source, Div)
        need(weights.is_constant and weights.type.kind == "float32")
        need(values.all() or not is_division)
        factors = 1 / values if is_division else values
        axis = layer_op.channel_axis % weights.rank
        along = [-1 if each == axis else 1 for each in range(weights.rank)]
        scaled = weights.operand.value * factors.reshape(along)
        need(np.isfinite(scaled).all())
        weights = _constant(scaled, weights)
        shift = shift * factors
    need(np.isfinite(shift).all())
    return emit.in_place(fused, x, weights, _constant(shift, bias), *layer.inputs[3:])


def _for_each_channel(c: Value, beside: Value) -> Array:
    if c.data is None or not beside.rank or not isinstance(channels := beside.shape[-1], int):
        raise NoMatchError
    need(c.rank <= beside.rank and dims.product(c.shape[:-1]) == 1)
    need(c.data.size in (1, channels) and np.isfinite(c.data).all())
    return np.broadcast_to(c.data.ravel(), channels)


def _constant(data: Array, named_like: Value | None) -> Value:
    name = named_like.operand.name if named_like else ""
    return Value(object(), Operand.constant(data, None, name))
