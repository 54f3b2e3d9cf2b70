"""Operations that make tensors or move their elements."""

import math
from collections.abc import Sequence

import numpy as np

from delegate.errors import OpError
from delegate.formats.nnef.operations.registry import (
    need_axes,
    need_length,
    need_positive,
    operation,
)
from delegate.graph.builder import FAR, Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.dims import Dim
from delegate.ir.tensors import format_shape
from delegate.ops import indexing, joining, padding, rearranging, splitting

Ints = Sequence[int]
Margins = Sequence[Sequence[Dim]]
"""The cells before and after each axis. A negative count cuts cells off."""

BORDERS = ("constant", "replicate", "reflect", "reflect-even", "ignore")


@operation("constant")
def constant(
    emit: Builder, *, shape: Ints, value: Sequence[float], dtype: np.dtype[np.generic]
) -> Value:
    need_positive("the shape", shape, len(shape))
    if len(value) == 1:
        return emit.broadcast(emit.constant(value[0], dtype), shape)
    if len(value) != math.prod(shape):
        raise OpError(f"{len(value)} values do not fill the shape {format_shape(shape)}")
    return emit.reshape(emit.constant(value, dtype), shape)


@operation("reshape")
def reshape(emit: Builder, x: Value, *, shape: Ints, axis_start: int, axis_count: int) -> Value:
    """A 0 keeps the input's dim, and a -1 takes what remains."""
    end = x.rank if axis_count == -1 else axis_start + axis_count
    if not 0 <= axis_start <= end <= x.rank:
        raise OpError(f"axis_start {axis_start} and axis_count {axis_count} do not fit {x.type}")
    if 0 in shape[x.rank - axis_start :]:
        raise OpError(f"a 0 in the shape {format_shape(shape)} stands for no axis of {x.type}")
    middle = [dim or x.shape[axis] for axis, dim in enumerate(shape, axis_start)]
    return emit.reshape(x, [*x.shape[:axis_start], *middle, *x.shape[end:]])


@operation("squeeze")
def squeeze(emit: Builder, x: Value, *, axes: Ints) -> Value:
    need_axes(axes, x.rank)
    return emit.squeeze(x, axes)


@operation("unsqueeze")
def unsqueeze(emit: Builder, x: Value, *, axes: Ints) -> Value:
    need_axes(axes, x.rank + len(axes))
    return emit.unsqueeze(x, axes)


@operation("transpose")
def transpose(emit: Builder, x: Value, *, axes: Ints) -> Value:
    need_axes(axes, min(len(axes), x.rank))
    return emit.transpose(x, [*axes, *range(len(axes), x.rank)])


@operation("concat")
def concat(emit: Builder, parts: Sequence[Value], *, axis: int) -> Value:
    need_axes([axis], _rank_of(parts))
    return emit.concat(parts, axis)


@operation("stack")
def stack(emit: Builder, parts: Sequence[Value], *, axis: int) -> Value:
    need_axes([axis], _rank_of(parts) + 1)
    return emit(joining.Pack(axis=axis), *parts)


def _rank_of(parts: Sequence[Value]) -> int:
    if not parts:
        raise OpError("it has nothing to join")
    return parts[0].rank


@operation("split")
def split(emit: Builder, x: Value, *, axis: int, ratios: Ints) -> Sequence[Value]:
    need_axes([axis], x.rank)
    need_positive("the ratios", ratios, len(ratios) or 1)
    unit = x.shape[axis] // sum(ratios)
    emit.env.same(unit * sum(ratios), x.shape[axis], "a multiple of the ratios' sum and the dim")
    sizes = [unit * ratio for ratio in ratios]
    op = splitting.SplitV(count=len(sizes))
    return emit.several(op, x, sizes, axis, like=[x.type] * len(sizes))


@operation("unstack")
def unstack(emit: Builder, x: Value, *, axis: int, count: int) -> Sequence[Value]:
    need_axes([axis], x.rank)
    return emit.several(splitting.Unpack(count=count, axis=axis), x, like=[x.type] * count)


@operation("slice")
def sliced(emit: Builder, x: Value, *, axes: Ints, begin: Ints, end: Ints, stride: Ints) -> Value:
    need_axes(axes, x.rank)
    stride = stride or [1] * len(axes)
    for what, values in (("begin", begin), ("end", end), ("stride", stride)):
        need_length(what, values, len(axes))
    if 0 in stride:
        raise OpError("a stride must not be 0")
    if set(stride) == {1}:  # only then does an end of 0 stand for the end of the axis
        end = [stop or FAR for stop in end]
    for axis, start, stop, step in zip(axes, begin, end, stride, strict=True):
        x = emit.slice(x, axis, start, stop, step)
    return x


@operation("tile")
def tile(emit: Builder, x: Value, *, repeats: Ints) -> Value:
    need_positive("repeats", repeats, x.rank)
    return emit(rearranging.Tile(), x, repeats) if x.rank else x


@operation("gather")
def gather(emit: Builder, x: Value, indices: Value, *, axis: int) -> Value:
    need_axes([axis], x.rank)
    return emit(indexing.Gather(axis=axis), x, indices)


@operation("pad")
def pad(emit: Builder, x: Value, *, padding: Margins, border: str, value: float) -> Value:
    need_length("the padding", padding, x.rank)
    if border == "ignore":
        raise OpError("the border 'ignore' gives no values to pad with")
    return bordered(emit, x, padding, border, value)


def need_border(border: str) -> None:
    if border not in BORDERS:
        raise OpError(f"the border {border!a} is not one of {', '.join(BORDERS)}")


def bordered(emit: Builder, x: Value, margins: Margins, border: str, value: float = 0) -> Value:
    """`ignore` pads as `constant` does, so `value` should be one that has no effect."""
    need_border(border)
    added = [[dims.maximum(count, 0) for count in pair] for pair in margins]
    if border == "replicate":
        for axis, (before, after) in enumerate(added):
            x = _replicated(emit, x, axis, before, after)
    elif any(pair != [0, 0] for pair in added):
        counts = emit.reshape(emit.ints([n for pair in added for n in pair]), (x.rank, 2))
        if border.startswith("reflect"):
            x = emit(
                padding.MirrorPad(mode="REFLECT" if border == "reflect" else "SYMMETRIC"), x, counts
            )
        elif value:
            x = emit(padding.PadV2(), x, counts, x.like(value))
        else:
            x = emit(padding.Pad(), x, counts)
    for axis, pair in enumerate(margins):
        start, cut = (-n if isinstance(n, int) and n < 0 else 0 for n in pair)
        x = emit.slice(x, axis, start, -cut or FAR)
    return x


def _replicated(emit: Builder, x: Value, axis: int, before: Dim, after: Dim) -> Value:
    def edge(start: int, count: Dim) -> list[Value]:
        if count == 0:
            return []
        cell = emit.slice(x, axis, start, start + 1 or FAR)
        repeats = [count if i == axis else 1 for i in range(x.rank)]
        return [cell if count == 1 else emit(rearranging.Tile(), cell, repeats)]

    return emit.concat([*edge(0, before), x, *edge(-1, after)], axis)
