"""Rewrites float operations that integer chips lack into equal ones that they have."""

import math
from collections.abc import Sequence

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.matching import need
from delegate.graph.value import Value
from delegate.ops import elementwise, indexing, logic, unary
from delegate.ops.elementwise import Div, Maximum, Minimum, Mul
from delegate.ops.rearranging import BroadcastTo
from delegate.ops.reduction import Sum
from delegate.rules.legalizations.small_runtimes import constant_power
from delegate.rules.registry import When, rule

_NO_LIMIT = 1e30
_LEAST_LENGTH = 1e-12
_WHOLE_POWERS = (2, 3, 4, 0.5, -0.5)


def _need_float(x: Value) -> None:
    need(x.type.kind == "float32")


@rule(When.FOR_INTEGERS, logic.SelectV2)
def drop_guard_against_nan(emit: Builder, condition: Value, instead: Value, x: Value) -> Value:
    """Integers have no NaN. PyTorch writes this after each softmax of an attention."""
    _, test = emit.match.writer(condition, logic.NotEqual)
    need(all(tested.key == x.key for tested in test.reads) and x.shape == emit.outputs[0].shape)
    return x


@rule(When.FOR_INTEGERS, Minimum, Maximum)
def drop_infinite_limit(emit: Builder, x: Value, limit: Value) -> Value:
    _need_float(x)
    sign = 1 if isinstance(emit.source, Minimum) else -1
    need(limit.data is not None and (sign * limit.data >= _NO_LIMIT).all())
    need(x.shape == emit.outputs[0].shape)
    return x


@rule(When.FOR_INTEGERS, elementwise.Add, elementwise.Sub, Mul, Div)
def broadcast_implicitly(emit: Builder, a: Value, b: Value) -> Sequence[Value]:
    need(a.shape == emit.outputs[0].shape)
    _, step = emit.match.writer(b, BroadcastTo)
    return emit.in_place(emit.source, a, step.reads[0])


@rule(When.FOR_INTEGERS, Div)
def floor_the_length(emit: Builder[Div], x: Value, divisor: Value) -> Value:
    """Instead of testing it for 0. Then x is 0 too, and any divisor gives the same."""
    _, guard = emit.match.writer(divisor, logic.SelectV2)
    is_zero, _, length = guard.reads
    _, test = emit.match.writer(is_zero, logic.Equal)
    zero = test.reads[1].data
    need(test.reads[0].key == length.key and zero is not None and not zero.any())
    _, root = emit.match.writer(length, unary.Sqrt)
    _, total = emit.match.writer(root.reads[0], Sum)
    _, squares = emit.match.writer(total.reads[0], Mul)
    need(all(factor.key == x.key for factor in squares.reads))
    return emit(emit.source, x, emit(Maximum(), length, x.like(_LEAST_LENGTH)))


@rule(When.FOR_INTEGERS, Maximum)
def limit_before_the_root(emit: Builder, x: Value, least: Value) -> Value:
    """So that the division by it becomes one RSQRT."""
    need(least.data is not None and (least.data > 1e-18).all())
    _, root = emit.match.private_writer(x, unary.Sqrt)
    return emit(unary.Sqrt(), emit(Maximum(), root.reads[0], least * least))


@rule(When.FOR_INTEGERS, Div)
def multiply_by_the_inverse_root(emit: Builder[Div], x: Value, divisor: Value) -> Value:
    _need_float(x)
    _, root = emit.match.writer(divisor, unary.Sqrt)
    inverse = emit(unary.Rsqrt(), root.reads[0])
    is_one = x.data is not None and (x.data == 1).all() and inverse.shape == emit.outputs[0].shape
    if is_one and emit.source.activation == "NONE":
        return inverse
    return emit(Mul(activation=emit.source.activation), x, inverse)


@rule(When.FOR_INTEGERS, unary.Square)
def square_by_multiplying(emit: Builder, x: Value) -> Value:
    _need_float(x)
    return x * x


@rule(When.FOR_INTEGERS, elementwise.SquaredDifference)
def square_the_difference(emit: Builder, a: Value, b: Value) -> Value:
    _need_float(a)
    difference = a - b
    return difference * difference


@rule(When.FOR_INTEGERS, elementwise.Pow)
def power_by_multiplying(emit: Builder, x: Value, exponent: Value) -> Value | None:
    need(exponent.data is not None and np.isin(exponent.data, _WHOLE_POWERS).all())
    return constant_power(emit, x, exponent)


@rule(When.FOR_INTEGERS, indexing.GatherNd)
def gather_by_flat_indices(emit: Builder, x: Value, indices: Value) -> Value | None:
    """For constant indices of single elements, as PyTorch makes to spread an attention mask."""
    shape = [dim for dim in x.shape if isinstance(dim, int)]
    if indices.data is None or not len(shape) == x.rank == indices.data.shape[-1]:
        return None
    places = np.moveaxis(indices.data, -1, 0)
    flat = np.ravel_multi_index(tuple(places), shape, mode="wrap")
    if np.array_equal(flat.ravel(), np.arange(math.prod(shape))):
        return emit.reshape(x, flat.shape)
    return emit(indexing.Gather(), emit.reshape(x, [-1]), emit.constant(flat, "int32"))
