"""Slice, Split and Pad."""

from collections.abc import Sequence

import numpy as np

from delegate.errors import OpError
from delegate.formats.onnx.converters.shapes import length_of
from delegate.formats.onnx.registry import converts, one_of
from delegate.graph.builder import FAR, Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.dims import Dim
from delegate.ir.shape_env import resolve_axis
from delegate.ops import creation, elementwise, padding, slicing, splitting
from delegate.ops.indexing import Gather
from delegate.ops.joining import Pack
from delegate.ops.scattering import ScatterElements
from delegate.text import counted


def _axes(emit: Builder, axes: Value | None, count: int, rank: int) -> Value | list[int]:
    """The axes that lists of `count` entries apply to: a list, unless only a run gives them."""
    if axes:
        emit.env.same_shape(axes.shape, (count,), "the shape of the axes and the shape needed")
        if not axes.is_constant:
            return axes
    given = axes.values if axes else None
    listed = [resolve_axis(axis, rank) for axis in given or range(count)]
    if len(set(listed)) < count:
        raise OpError("an axis is named twice")
    return listed


def _spread(emit: Builder, given: Value, axes: Value | list[int], rank: int, fill: int) -> Value:
    """A list with an entry for every axis. It stays traced if `given` is."""
    if given.is_constant:
        given = emit.constant(np.clip(given.need("it"), -FAR, FAR), np.int32)
    if isinstance(axes, Value):
        return emit(ScatterElements(), emit.ints([fill] * rank, given.dtype), axes, given)
    emit.env.same_shape(given.shape, (len(axes),), "the shape of a list and the shape needed")
    if axes == list(range(rank)):
        return given
    places = [axes.index(axis) if axis in axes else len(axes) for axis in range(rank)]
    return emit(Gather(), emit.concat([given, emit.ints([fill], given.dtype)], 0), places)


@converts("Slice")
def slice_by_attributes(
    emit: Builder, x: Value, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] = ()
) -> Value:
    lists = (starts, ends, axes or range(len(starts)))
    return strided_slice(emit, x, *(emit.constant(values, np.int64) for values in lists))


@converts("Slice", since=10)
def strided_slice(
    emit: Builder,
    x: Value,
    starts: Value,
    ends: Value,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    along = _axes(emit, axes, length_of(starts, "the starts"), x.rank)
    begin = _spread(emit, starts, along, x.rank, 0)
    end = _spread(emit, ends, along, x.rank, FAR)
    strides = _spread(emit, steps, along, x.rank, 1) if steps else emit.ints([1] * x.rank)
    if (known := strides.values) and dims.is_static(known) and min(known) < 0:
        # Going backwards from before the start gives the first element, where Python gives none.
        least = [-d if step < 0 else -FAR for d, step in zip(x.shape, known, strict=True)]
        if not (begin.is_constant and begin.need("it").min() >= -1):
            begin = emit(elementwise.Maximum(), begin, emit.ints(least, begin.dtype))
    whole = 0 if isinstance(along, Value) else 2**x.rank - 1 - sum(2**axis for axis in along)
    return emit(slicing.StridedSlice(begin_mask=whole, end_mask=whole), x, begin, end, strides)


@converts("Split")
def split_by_attribute(
    emit: Builder, x: Value, *, axis: int = 0, split: Sequence[int] = (), outputs: int
) -> Sequence[Value]:
    return split_by_input(emit, x, emit.ints(split) if split else None, axis=axis, outputs=outputs)


@converts("Split", since=13)
def split_by_input(
    emit: Builder,
    x: Value,
    sizes: Value | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: int,
) -> Sequence[Value]:
    axis = resolve_axis(axis, x.rank)
    count = length_of(sizes, "the sizes") if sizes else num_outputs or outputs
    if count != outputs:
        raise OpError(f"it makes {count} parts, but has {counted(outputs, 'output')}")
    if sizes is None and num_outputs:
        length = (x.shape[axis] + count - 1) // count
        if length * count != x.shape[axis]:
            sizes = emit.ints([*[length] * (count - 1), -1])
    if sizes is None:
        return emit.several(splitting.Split(count=count), x, axis, like=[x.type] * count)
    return emit.several(splitting.SplitV(count=count), x, sizes, axis, like=[x.type] * count)


@converts("Pad")
def pad_by_attributes(
    emit: Builder, x: Value, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Value:
    return pad(emit, x, emit.ints(pads), x.like(value), mode=mode)


@converts("Pad", since=11)
def pad(
    emit: Builder,
    x: Value,
    pads: Value,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    """A negative amount crops."""
    one_of("mode", mode, "constant", "reflect", "edge", "wrap")
    count = length_of(axes, "the axes") if axes else x.rank
    emit.env.same_shape(pads.shape, (2 * count,), "the shape of the pads and the shape needed")
    along = _axes(emit, axes, count, x.rank)
    sides = [
        emit.cast(_spread(emit, emit.slice(pads, 0, i, i + count), along, x.rank, 0), np.int32)
        for i in (0, count)
    ]
    if all(s.values is not None and all(map(dims.never_negative, s.values)) for s in sides):
        return _padded(emit, x, sides, value, mode)
    cuts = [emit(elementwise.Maximum(), -side, 0) for side in sides]
    margins = [emit(elementwise.Maximum(), side, 0) for side in sides]
    if mode == "constant":  # a cut may reach into the other side's margin
        y = _padded(emit, x, margins, value, mode)
        return emit(slicing.Slice(), y, cuts[0], emit.ints(x.shape) + sides[0] + sides[1])
    x = emit(slicing.Slice(), x, cuts[0], emit.ints(x.shape) - cuts[0] - cuts[1])
    return _padded(emit, x, margins, value, mode)


def _padded(emit: Builder, x: Value, sides: list[Value], value: Value | None, mode: str) -> Value:
    amounts = emit(Pack(axis=1), *sides)
    if amounts.values == [0] * (2 * x.rank):
        return x
    if mode == "constant":
        if value is None or value.shape == (0,) or value.values == [0]:
            return emit(padding.Pad(), x, amounts)
        return emit(padding.PadV2(), x, amounts, emit.reshape(value, ()))
    if mode == "reflect" and not _reflects_twice(x, amounts):
        return emit(padding.MirrorPad(), x, amounts)
    for axis, dim in enumerate(x.shape):
        before, after = (emit(Gather(), side, axis) for side in sides)
        if before.values != [0] or after.values != [0]:
            places = emit(creation.Range(), -before, after + emit.ints(dim), 1)
            x = emit(Gather(axis=axis), x, _sources(emit, places, dim, mode))
    return x


def _reflects_twice(x: Value, amounts: Value) -> bool:
    spare = (x.shape[i // 2] - amount for i, amount in enumerate(amounts.values or ()) if amount)
    return any(isinstance(gap, int) and gap <= 0 for gap in spare)


def _sources(emit: Builder, places: Value, dim: Dim, mode: str) -> Value:
    """The index that each place, inside an axis or beyond it, takes its value from."""
    if mode == "edge":
        return emit(elementwise.Minimum(), emit(elementwise.Maximum(), places, 0), dim - 1)
    if mode == "wrap":
        return emit(elementwise.FloorMod(), places, dim)
    period = emit.ints(dims.maximum(2 * dim - 2, 1))
    phase = emit(elementwise.FloorMod(), places, period)
    return emit(elementwise.Minimum(), phase, period - phase)
