"""Ops that TFLite has and a microcontroller's runtime lacks, in terms of those that it has."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from delegate.graph.builder import FAR, Builder
from delegate.graph.value import Value, constant
from delegate.ops import activations, elementwise, logic, reduction, shapes, unary
from delegate.ops.base import Op
from delegate.ops.rearranging import Tile
from delegate.rules.registry import When, rule

_MOST_FACTORS = 16
_MOST_COPIES = 10
"""TFLite Micro concatenates no more tensors at once."""


def _is_float(x: Value) -> bool:
    return x.dtype == np.float32


@rule(When.HOST, elementwise.Pow)
def constant_power(emit: Builder, x: Value, exponent: Value) -> Value | None:
    if not _is_float(x) or exponent.data is None or x.shape != emit.outputs[0].shape:
        return None
    powers = np.unique(exponent.data)
    if powers.size != 1 or not np.isfinite(power := float(powers[0])) or not power:
        return None
    if power == 0.5:
        return emit(unary.Sqrt(), x)
    if power == -0.5:
        return emit(unary.Rsqrt(), x)
    if not power.is_integer():  # a negative base gives NaN either way
        return emit(unary.Exp(), emit(unary.Log(), x) * power)
    if abs(power) > _MOST_FACTORS:
        return None
    product = reduce(Value.__mul__, [x] * int(abs(power)))
    if power < 0:
        return 1 / product
    return emit.copy(x) if power == 1 else product


@rule(When.HOST, elementwise.Pow)
def constant_base(emit: Builder, base: Value, x: Value) -> Value | None:
    if not _is_float(x) or base.data is None or not (base.data > 0).all():
        return None
    return emit(unary.Exp(), x * emit.constant(np.log(base.data), "float32"))


@rule(When.HOST, activations.ReluN1To1)
def clamp_to_one(emit: Builder, x: Value) -> Value | None:
    if not _is_float(x):
        return None
    at_least = emit(elementwise.Maximum(), x, x.like(-1))
    return emit(elementwise.Minimum(), at_least, x.like(1))


@rule(When.HOST, unary.Sign)
def sign_by_comparing(emit: Builder, x: Value) -> Value | None:
    if not _is_float(x):
        return None
    is_positive = emit(logic.Greater(), x, x.like(0))
    is_negative = emit(logic.Less(), x, x.like(0))
    below_one = emit(logic.SelectV2(), is_negative, x.like(-1), x.like(0))
    return emit(logic.SelectV2(), is_positive, x.like(1), below_one)


@rule(When.HOST, logic.Select)
def select_with_broadcasting(emit: Builder, condition: Value, a: Value, b: Value) -> Value | None:
    if condition.shape != a.shape:
        return None
    return emit(logic.SelectV2(), condition, a, b, like=emit.outputs[0].type)


@rule(When.HOST, reduction.ReduceAny)
def not_all_false(emit: Builder[reduction.ReduceAny], x: Value, axes: Value) -> Value:
    every = reduction.ReduceAll(keep_dims=emit.source.keep_dims)
    return emit(logic.LogicalNot(), emit(every, emit(logic.LogicalNot(), x), axes))


@rule(When.HOST, Op)
def narrow_constant_indices(emit: Builder, *inputs: Value | None) -> Sequence[Value] | None:
    """Clipped, an index that is out of range stays so."""
    narrow = list(inputs)
    for position in emit.source.index_inputs:
        if (x := inputs[position]) and x.dtype == np.int64 and x.data is not None:
            narrow[position] = constant(x.data.clip(-FAR, FAR), np.int32)
    return None if narrow == list(inputs) else emit.in_place(emit.source, *narrow)


@rule(When.HOST, shapes.ExpandDims, shapes.Squeeze)
def as_a_reshape(emit: Builder, x: Value, *_: Value) -> Value:
    """Which takes any type."""
    return emit(shapes.Reshape(), x, emit.ints(emit.outputs[0].shape))


@rule(When.HOST, Tile)
def tile_by_concatenating(emit: Builder, x: Value, multiples: Value) -> Value | None:
    counts = multiples.values
    if not counts or min(counts) < 1 or max(counts) == 1:
        return None
    for axis, count in enumerate(counts):
        x = _repeated(emit, x, axis, count)
    return x


def _repeated(emit: Builder, x: Value, axis: int, count: int) -> Value:
    if count == 1:
        return x
    if count <= _MOST_COPIES:
        return emit.concat([x] * count, axis)
    half = _repeated(emit, x, axis, count // 2)
    return emit.concat([half, half, x] if count % 2 else [half, half], axis)
