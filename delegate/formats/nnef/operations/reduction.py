"""Reductions, which keep their axes, and the normalizations that are made of them."""

from collections.abc import Callable, Sequence
from functools import partial

from delegate.formats.nnef.operations.registry import OPERATIONS, need_axes, operation
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ops import elementwise, normalization, reduction, sorting, unary
from delegate.ops.base import Op

Axes = Sequence[int]


def reduced(op: Callable[..., Op], emit: Builder, x: Value, *, axes: Axes) -> Value:
    need_axes(axes, x.rank)
    return emit(op(keep_dims=True), x, axes) if axes else x


def position(op: Op, emit: Builder, x: Value, *, axes: Axes) -> Value:
    """Over several axes, the position counts through them all, the last one fastest."""
    need_axes(axes, x.rank)
    shape = [1 if axis in axes else dim for axis, dim in enumerate(x.shape)]
    if len(axes) == 1:
        return emit.reshape(emit(op, x, axes[0]), shape)
    kept = [axis for axis in range(x.rank) if axis not in axes]
    rows = [*(x.shape[axis] for axis in kept), dims.product(x.shape[axis] for axis in axes)]
    flat = emit.reshape(emit.transpose(x, [*kept, *sorted(axes)]), rows)
    return emit.reshape(emit(op, flat, len(kept)), shape)


OPERATIONS.update(
    mean_reduce=partial(reduced, reduction.Mean),
    max_reduce=partial(reduced, reduction.ReduceMax),
    min_reduce=partial(reduced, reduction.ReduceMin),
    any_reduce=partial(reduced, reduction.ReduceAny),
    all_reduce=partial(reduced, reduction.ReduceAll),
    argmax_reduce=partial(position, sorting.ArgMax()),
    argmin_reduce=partial(position, sorting.ArgMin()),
)


@operation("sum_reduce")
def sum_reduce(emit: Builder, x: Value, *, axes: Axes, normalize: bool = False) -> Value:
    return reduced(reduction.Mean if normalize else reduction.Sum, emit, x, axes=axes)


@operation("moments")
def moments(emit: Builder, x: Value, *, axes: Axes) -> list[Value]:
    mean = reduced(reduction.Mean, emit, x, axes=axes)
    gap = x - mean
    return [mean, reduced(reduction.Mean, emit, gap * gap, axes=axes)]


@operation("softmax")
def softmax(emit: Builder, x: Value, *, axes: Axes) -> Value:
    need_axes(axes, x.rank)
    if len(axes) == 1:
        return emit(softmax_along(axes[0], x.rank), x)
    powers = emit(unary.Exp(), x - reduced(reduction.ReduceMax, emit, x, axes=axes))
    return powers / sum_reduce(emit, powers, axes=axes)


def softmax_along(axis: int, rank: int) -> Op:
    return normalization.Softmax(axis=-1 if axis == rank - 1 else axis)


@operation("l1_normalization")
def l1_normalization(emit: Builder, x: Value, *, axes: Axes, bias: float, epsilon: float) -> Value:
    return divided(emit, x, sum_reduce(emit, emit(unary.Abs(), x), axes=axes), bias, epsilon)


@operation("l2_normalization")
def l2_normalization(emit: Builder, x: Value, *, axes: Axes, bias: float, epsilon: float) -> Value:
    return divided(emit, x, emit(unary.Sqrt(), sum_reduce(emit, x * x, axes=axes)), bias, epsilon)


def divided(emit: Builder, x: Value, norm: Value, bias: float, epsilon: float) -> Value:
    return x / emit(elementwise.Maximum(), norm + bias if bias else norm, x.like(epsilon))
