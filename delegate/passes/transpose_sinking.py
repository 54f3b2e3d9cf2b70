"""The ops that can work on a tensor whatever the order of its axes, and how each is rewritten."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from delegate.builder.fragment import Padded, Step, Value, constant, spelled
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.ir.layout import NEW, Layout, arranged_shape, data_order, own_order
from delegate.ir.tensors import Array
from delegate.ops import Op
from delegate.ops.elementwise import Elementwise
from delegate.ops.indexing import Gather
from delegate.ops.joining import Concatenation
from delegate.ops.logic import Select
from delegate.ops.normalization import AlongAxis
from delegate.ops.padding import MirrorPad, Pad
from delegate.ops.primitives import SaturatingSum, Table
from delegate.ops.rearranging import Reverse, Tile
from delegate.ops.reduction import Cumulative, Reduction
from delegate.ops.sampling import Resample
from delegate.ops.shapes import ExpandDims, Reshape, Squeeze, View
from delegate.ops.slicing import Slice, StridedSlice
from delegate.ops.sorting import ArgExtreme
from delegate.ops.splitting import Split, SplitV


@dataclass(frozen=True, slots=True)
class Moved:
    """An op for data in another layout."""

    op: Op
    parameters: Sequence[Value | None]
    """The inputs that follow the data."""
    layout: Layout
    """That of the outputs."""


def data_inputs(step: Step) -> list[Value]:
    """The leading inputs, which all take the layout that the step works in."""
    given = step.inputs if isinstance(step.op, Elementwise | Concatenation) else step.inputs[:1]
    return [x for x in given if x]


def working_rank(step: Step) -> int:
    return max((x.operand.rank for x in data_inputs(step)), default=0)


def layout_of_input(x: Value, layout: Layout) -> Layout:
    """An input of lower rank is broadcast, so it gets leading axes, unless it is one value."""
    missing = len(layout) - x.operand.rank
    if missing and all(dim == 1 for dim in x.type.shape):
        return own_order(x.operand.rank)
    return tuple(max(axis - missing, NEW) for axis in layout)


def moved(step: Step, layout: Layout, wish: Layout | None = None) -> Moved | None:
    """The step on data in `layout`, if it can be. A reshape follows `wish` where that is free."""
    op, rank = step.op, len(layout)
    if any(x and isinstance(x.key, Padded) for x in (*step.inputs, *step.outputs)):
        return None
    rest = step.inputs[len(data_inputs(step)) :]
    if isinstance(op, Elementwise):
        return Moved(op, (), layout) if all(step.inputs) and not isinstance(op, Select) else None
    if isinstance(op, Table):
        return Moved(op, rest, layout)
    if isinstance(op, Concatenation | AlongAxis | SaturatingSum):
        return Moved(replace(op, axis=layout.index(op.axis % rank)), rest, layout)
    if isinstance(op, Resample):
        return Moved(replace(op, axes=tuple(layout.index(a % rank) for a in op.axes)), rest, layout)
    if isinstance(op, View):
        return _reshaped(step, layout, wish)
    if isinstance(op, Gather) and rest[0] and rest[0].operand.rank <= 1 and not op.batch_dims:
        result = layout if rest[0].operand.rank else _without(layout, {op.axis % rank})
        return Moved(replace(op, axis=layout.index(op.axis % rank)), rest, result)
    if not rank or not rest or any(x is None or x.operand.data is None for x in rest):
        return None
    return _with_constants(step, layout, [x.operand.value for x in rest if x])


def layout_for(step: Step, wish: Layout) -> Layout | None:
    """The layout for the step to work in, so that its outputs come in the one that is wished."""
    if isinstance(step.op, View):
        (x,), (out,) = data_inputs(step), step.outputs
        return _regrouped(out.type.shape, wish, x.type.shape)
    return wish if len(wish) == working_rank(step) else None


def _with_constants(step: Step, layout: Layout, given: Sequence[Array]) -> Moved | None:
    op, rank = step.op, len(layout)

    def axes(listed: Array) -> Value:
        return constant(np.argsort(layout)[listed], listed.dtype)

    def by_axis(listed: Array) -> Value:
        return constant(listed[list(layout)], listed.dtype)

    if isinstance(op, Reduction | ArgExtreme):
        kept = step.outputs[0].operand.rank == rank
        result = layout if kept else _without(layout, set((given[0] % rank).ravel().tolist()))
        return Moved(op, [axes(given[0])], result)
    if isinstance(op, Split | SplitV | Reverse | Cumulative):
        return Moved(op, [*step.inputs[1:-1], axes(given[-1])], layout)
    if isinstance(op, Pad | MirrorPad | Tile):
        return Moved(op, [by_axis(given[0]), *step.inputs[2:]], layout)
    if isinstance(op, Slice):
        return Moved(op, list(map(by_axis, given)), layout)
    if isinstance(op, StridedSlice) and len(given[0]) == rank:
        if op.ellipsis_mask or op.new_axis_mask or op.shrink_axis_mask:
            return None
        begin, end = (
            sum((mask >> axis & 1) << i for i, axis in enumerate(layout))
            for mask in (op.begin_mask, op.end_mask)
        )
        return Moved(replace(op, begin_mask=begin, end_mask=end), list(map(by_axis, given)), layout)
    return None


def _without(layout: Layout, dropped: set[int]) -> Layout:
    kept = [axis for axis in layout if axis not in dropped]
    return tuple(map(sorted(kept).index, kept))


def _reshaped(step: Step, layout: Layout, wish: Layout | None) -> Moved | None:
    op, (x,), (out,) = step.op, data_inputs(step), step.outputs
    old, new = x.type.shape, out.type.shape
    if (result := _regrouped(old, layout, new)) is None:
        return None
    if wish and data_order(new, wish) == data_order(new, result):
        result = wish
    is_plain = result == own_order(len(new)) and list(order := data_order(old, layout)) == sorted(
        order
    )
    if is_plain and isinstance(op, Reshape):
        return Moved(op, step.inputs[1:], result)
    # A target that is computed as the model runs may hold dims that nothing else knows.
    if any(given and given.operand.data is None for given in step.inputs[1:]):
        return None
    before, after = arranged_shape(old, layout), arranged_shape(new, result)
    if isinstance(op, Reshape) or spelled(after):
        return Moved(Reshape(), [spelled(after)], result) if spelled(after) else None
    if isinstance(op, Squeeze) and op.axes is not None:
        dropped = {axis % len(old) for axis in op.axes}
        axes = tuple(sorted(map(layout.index, dropped)))
        return Moved(replace(op, axes=axes), (), _without(layout, dropped))
    for axis in range(len(after)) if isinstance(op, ExpandDims) else ():
        if (*before[:axis], 1, *before[axis:]) == after:
            return Moved(op, [constant(axis, np.int32)], result)
    return None


def _regrouped(old: Shape, layout: Layout, new: Shape) -> Layout | None:
    """The layout in which a reshape to `new` leaves data that lies in `layout`.

    There is one if each run of axes that the reshape merges is held side by side and in order.
    """
    if 0 in old or (runs := _runs(old, new)) is None:
        return None
    held = data_order(old, layout)
    runs.sort(key=lambda run: held.index(run[0][0]))
    if tuple(axis for sources, _ in runs for axis in sources) != held:
        return None
    order = [axis for _, targets in runs for axis in targets]
    for axis in (axis for axis, dim in enumerate(new) if dim == 1):
        order.insert(axis, axis)
    return tuple(order)


def _runs(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]] | None:
    """Pairs the shortest runs of old and of new axes that hold as many elements, 1s aside."""
    sources, targets = (data_order(shape, own_order(len(shape))) for shape in (old, new))
    ends: dict[Dim, int] = {
        dims.product(new[axis] for axis in targets[:count]): count
        for count in range(1, len(targets) + 1)
    }
    runs, start, target_start = [], 0, 0
    for count in range(1, len(sources) + 1):
        if (end := ends.get(dims.product(old[axis] for axis in sources[:count]), 0)) > target_start:
            runs.append((list(sources[start:count]), list(targets[target_start:end])))
            start, target_start = count, end
    return runs if (start, target_start) == (len(sources), len(targets)) else None
