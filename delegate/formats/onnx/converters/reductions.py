"""Reductions, running totals, and searches along an axis."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from delegate.formats.onnx.converters.elementwise import absolute, bitwise_not
from delegate.formats.onnx.converters.shapes import length_of
from delegate.formats.onnx.registry import converts
from delegate.graph.builder import Builder
from delegate.graph.decomposition import Decompose
from delegate.graph.value import Value
from delegate.ir.shape_env import resolve_axis
from delegate.ir.tensors import TensorType
from delegate.ops import logic, rearranging, reduction, shapes, sorting, unary


@dataclass(frozen=True)
class _Over:
    """The axes of one node, which may be known only in a run."""

    emit: Builder
    axes: Value
    keep: bool

    def __call__(self, op: reduction.Reduction, x: Value, keep: bool = False) -> Value:
        if (count := length_of(self.axes, "the axes")) == 0:
            return x
        keep = keep or self.keep
        like = TensorType(x.dtype, (1,) * (x.rank if keep else x.rank - count))
        return self.emit(replace(op, keep_dims=keep), x, self.axes, like=like)

    def real(self, op: unary.Unary, x: Value) -> Value:
        """A function of floats, which integers go through as float64."""
        wide = x if x.dtype.kind == "f" else self.emit.cast(x, np.float64)
        return self.emit.cast(self.emit(op, wide), x.dtype)

    def log_sum_exp(self, x: Value) -> Value:
        emit = self.emit
        wide = x if x.dtype.kind == "f" else emit.cast(x, np.float64)
        peak = self(reduction.ReduceMax(), wide, keep=True)
        is_finite = emit(logic.Less(), emit(unary.Abs(), peak), peak.like(math.inf))
        peak = emit(logic.SelectV2(), is_finite, peak, peak.like(0))
        total = self(reduction.Sum(), emit(unary.Exp(), wide - peak))
        return emit.cast(emit(unary.Log(), total) + self(reduction.Sum(), peak), x.dtype)


_Rule = Callable[[_Over, Value], Value]
_RULES: dict[str, _Rule] = {
    "ReduceSum": lambda over, x: over(reduction.Sum(), x),
    "ReduceMean": lambda over, x: over(reduction.Mean(), x),
    "ReduceProd": lambda over, x: over(reduction.ReduceProd(), x),
    "ReduceMax": lambda over, x: over(reduction.ReduceMax(ieee=True), x),
    "ReduceMin": lambda over, x: over(reduction.ReduceMin(ieee=True), x),
    "ReduceSumSquare": lambda over, x: over(reduction.Sum(), x * x),
    "ReduceL1": lambda over, x: over(reduction.Sum(), absolute(over.emit, x)),
    "ReduceL2": lambda over, x: over.real(unary.Sqrt(), over(reduction.Sum(), x * x)),
    "ReduceLogSum": lambda over, x: over.real(unary.Log(), over(reduction.Sum(), x)),
    "ReduceLogSumExp": _Over.log_sum_exp,
}
_SUMS_OF_POWERS = ("ReduceSumSquare", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
"""In float16 their inner results could overflow where the last one does not."""


def _reducing(rule: _Rule, widens: bool) -> Decompose:
    def decompose(
        emit: Builder,
        x: Value,
        listed: Value | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        listed = emit.cast(emit.reshape(listed, [-1]), np.int32) if listed else emit.ints(axes)
        if listed.shape == (0,) and not noop_with_empty_axes:
            listed = emit.ints(range(x.rank))
        wide = emit.cast(x, np.float32) if widens and x.dtype == np.float16 else x
        return emit.cast(rule(_Over(emit, listed, bool(keepdims)), wide), x.dtype)

    return decompose


def _searching(op: sorting.ArgExtreme) -> Decompose:
    def decompose(
        emit: Builder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Value:
        axis = resolve_axis(axis, x.rank)
        if select_last_index:
            backwards = emit(op, emit(rearranging.Reverse(), x, [axis]), axis)
            found = emit.ints(x.shape[axis] - 1, np.int64) - backwards
        else:
            found = emit(op, x, axis)
        return emit(shapes.ExpandDims(), found, axis) if keepdims else found

    return decompose


def _accumulating(op: type[reduction.Cumulative]) -> Decompose:
    def decompose(
        emit: Builder, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0
    ) -> Value:
        along = emit.cast(axis, np.int32)
        return emit(op(exclusive=bool(exclusive), reverse=bool(reverse)), x, along)

    return decompose


for _name, _rule in _RULES.items():
    converts(_name)(_reducing(_rule, _name in _SUMS_OF_POWERS))
converts("ArgMax")(_searching(sorting.ArgMax(output_type="int64")))
converts("ArgMin")(_searching(sorting.ArgMin(output_type="int64")))
converts("CumSum")(_accumulating(reduction.Cumsum))
converts("CumProd")(_accumulating(reduction.Cumprod))


@converts("TopK")
def top_k_by_attribute(emit: Builder, x: Value, *, k: int, axis: int = -1) -> list[Value]:
    return top_k(emit, x, emit.ints(k), axis=axis)


@converts("TopK", since=10)
def top_k(
    emit: Builder, x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Value]:
    """The results are always sorted, which is one of the orders that `sorted=0` allows."""

    def ordered(x: Value) -> Value:
        """Reverses the order if the smallest are wanted. Applied twice, it changes nothing."""
        if largest:
            return x
        return -x if x.dtype.kind == "f" else bitwise_not(emit, x)

    rows = ordered(emit.move_axis(x, axis, -1))
    count = emit.cast(emit.reshape(k, ()), np.int32)
    values, indices = emit.several(sorting.TopK(), rows, count, like=[x.type, np.int64])
    return [emit.move_axis(result, -1, axis) for result in (ordered(values), indices)]
