"""Rewrites float ops that have no quantized kernel, or need booleans, into ops that do not."""

from collections.abc import Callable

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.matching import NoMatchError, need
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.shape_env import known_ints
from delegate.ops import logic, unary
from delegate.ops.elementwise import Elementwise, Maximum, Minimum
from delegate.ops.layers import FullyConnected
from delegate.ops.reduction import Cumsum
from delegate.rules.registry import When, rule

_LONGEST_SUM = 512
"""The matrix of a cumulative sum grows with the square of this."""
_DEEPEST_PIECE = 5
_ORDERINGS = (logic.Greater, logic.GreaterEqual, logic.Less, logic.LessEqual)

Function = Callable[[Value], Value]


@rule(When.BEFORE_QUANTIZING, unary.Neg)
def multiply_by_minus_one(emit: Builder, x: Value) -> Value:
    need(x.type.kind == "float32" and not x.is_constant)
    return x * -1


@rule(When.BEFORE_QUANTIZING, Cumsum)
def multiply_by_a_triangle(emit: Builder[Cumsum], x: Value, axis: Value) -> Value | None:
    listed = known_ints(axis.operand)
    if not listed or x.type.kind != "float32" or x.is_constant:
        return None
    if not dims.is_static(x.shape) or 0 in x.shape:
        return None
    along = listed[0] % x.rank
    if (length := dims.static(x.shape)[along]) > _LONGEST_SUM:
        return None
    ones = np.tri(length, k=-1 if emit.source.exclusive else 0, dtype=np.float32)
    weights = emit.constant(ones.T.copy() if emit.source.reverse else ones)
    lines = emit.move_axis(x, along, -1)
    sums = emit(FullyConnected(), emit.reshape(lines, (-1, length)), weights)
    return emit.move_axis(emit.reshape(sums, lines.shape), -1, along)


@rule(When.BEFORE_QUANTIZING, logic.SelectV2)
def choose_without_booleans(
    emit: Builder, condition: Value, if_true: Value, if_false: Value
) -> Value:
    """For a choice by a comparison, between the two that are compared or two pieces of a curve."""
    op, comparison = emit.match.writer(condition, logic.Relation)
    need(isinstance(op, _ORDERINGS) and condition.shape == emit.outputs[0].shape)
    a, b = comparison.reads
    need(a.type.kind == if_true.type.kind == "float32")
    if isinstance(op, logic.Less | logic.LessEqual):
        a, b = b, a
    if _is_same(a, if_true) and _is_same(b, if_false):
        return emit(Maximum(), a, b)
    if _is_same(b, if_true) and _is_same(a, if_false):
        return emit(Minimum(), a, b)
    if b.is_constant:
        return _joined(emit, a, b, above=if_true, below=if_false)
    return _joined(emit, b, a, above=if_false, below=if_true)


def _is_same(a: Value, b: Value) -> bool:
    if a.data is None or b.data is None:
        return bool(a.key == b.key)
    return a.data.size == b.data.size == 1 and a.data.item() == b.data.item()


def _joined(emit: Builder, x: Value, knee: Value, *, above: Value, below: Value) -> Value:
    """Where the pieces meet, the curve is upper(max(x, knee)) + lower(min(x, knee)) less its value
    at the knee."""
    need(knee.data is not None and knee.data.size == 1 and not x.is_constant)
    need(x.shape == emit.outputs[0].shape)
    upper, lower = (_function_of(emit, x, y, _DEEPEST_PIECE) for y in (above, below))
    at_knee, from_below = (piece(knee).need("the value at the knee") for piece in (upper, lower))
    need(np.isfinite(at_knee).all() and np.allclose(at_knee, from_below, rtol=1e-6, atol=0))
    need(not (above.is_constant and below.is_constant))
    if below.is_constant:
        return upper(emit(Maximum(), x, knee))
    if above.is_constant:
        return lower(emit(Minimum(), x, knee))
    total = upper(emit(Maximum(), x, knee)) + lower(emit(Minimum(), x, knee))
    return total - emit.constant(at_knee) if at_knee.any() else total


def _function_of(emit: Builder, x: Value, y: Value, depth: int) -> Function:
    """What computes y from x and constants alone, element by element."""
    if y.key == x.key:
        return lambda argument: argument
    if y.is_constant:
        return lambda argument: y
    if not depth:
        raise NoMatchError
    op, step = emit.match.writer(y, Elementwise)
    need(len(step.outputs) == 1 and y.type.kind == "float32")
    operands = [_function_of(emit, x, each, depth - 1) for each in step.reads]
    return lambda argument: emit(op, *(operand(argument) for operand in operands))
