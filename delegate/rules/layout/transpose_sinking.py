"""Moves a transpose past an operation, by rewriting the operation for data in another layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from delegate.graph.value import Padded, Value, constant, reshape_target
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.ir.layout import NEW, Layout, arranged_shape, data_order, own_order
from delegate.ir.model import Operation
from delegate.ops import Op
from delegate.ops.shapes import ExpandDims, Reshape, Squeeze, View


@dataclass(frozen=True, slots=True)
class Moved:
    """An op for data in another layout."""

    op: Op
    parameters: Sequence[Value | None]
    """The inputs that follow the data."""
    layout: Layout
    """That of the outputs."""


def data_inputs(step: Operation[Value]) -> list[Value]:
    """The leading inputs, which all take the layout that the step works in."""
    given = step.inputs if step.definition.all_inputs_are_data else step.inputs[:1]
    return [x for x in given if x]


def working_rank(step: Operation[Value]) -> int:
    return max((x.operand.rank for x in data_inputs(step)), default=0)


def layout_of_input(x: Value, layout: Layout) -> Layout:
    """An input of lower rank is broadcast, so it gets leading axes, unless it is one value."""
    missing = len(layout) - x.operand.rank
    if missing and all(dim == 1 for dim in x.type.shape):
        return own_order(x.operand.rank)
    return tuple(max(axis - missing, NEW) for axis in layout)


def moved(step: Operation[Value], layout: Layout, preferred: Layout | None = None) -> Moved | None:
    """The step on data in `layout`, if it can be. A reshape gives `preferred` if that is free."""
    op = step.definition
    rank = len(layout)
    if any(x and isinstance(x.key, Padded) for x in (*step.inputs, *step.outputs)):
        return None
    if isinstance(op, View):
        return _reshaped(step, layout, preferred)
    if (permuted := op.permuted(layout, *(x and x.operand for x in step.inputs))) is None:
        return None
    inputs = list(step.inputs)
    axes = [vars(op).get("axis", 0)]
    for position in (op.axis_input, *op.per_axis_inputs):
        if position is None:
            continue
        x = inputs[position] if rank else None
        if x is None or x.operand.data is None:
            return None
        listed = x.operand.data
        if position == op.axis_input:
            axes = listed.ravel().tolist()
            listed = np.argsort(layout)[listed]
        elif len(listed) == rank:
            listed = listed[list(layout)]
        else:
            return None
        inputs[position] = constant(listed, x.dtype)
    keeps_axes = step.outputs[0].rank == rank
    result = layout if keeps_axes else _without(layout, {axis % rank for axis in axes})
    return Moved(permuted, inputs[len(data_inputs(step)) :], result)


def layout_for(step: Operation[Value], preferred: Layout) -> Layout | None:
    """The layout for the step to work in, so that its outputs come in the one that is preferred."""
    if isinstance(step.definition, View):
        (x,) = data_inputs(step)
        (out,) = step.outputs
        return _regrouped(out.type.shape, preferred, x.type.shape)
    return preferred if len(preferred) == working_rank(step) else None


def _without(layout: Layout, dropped: set[int]) -> Layout:
    kept = [axis for axis in layout if axis not in dropped]
    return tuple(map(sorted(kept).index, kept))


def _reshaped(step: Operation[Value], layout: Layout, preferred: Layout | None) -> Moved | None:
    op = step.definition
    (x,) = data_inputs(step)
    (out,) = step.outputs
    old, new = x.type.shape, out.type.shape
    if (result := _regrouped(old, layout, new)) is None:
        return None
    if preferred and data_order(new, preferred) == data_order(new, result):
        result = preferred
    order = list(data_order(old, layout))
    is_unchanged = result == own_order(len(new)) and order == sorted(order)
    if is_unchanged and isinstance(op, Reshape):
        return Moved(op, step.inputs[1:], result)
    # A target that is computed as the model runs may hold dims that nothing else knows.
    if any(given and given.operand.data is None for given in step.inputs[1:]):
        return None
    before, after = arranged_shape(old, layout), arranged_shape(new, result)
    if target := reshape_target(after):
        return Moved(Reshape(), [target], result)
    if isinstance(op, Squeeze) and op.axes is not None:
        dropped = {axis % len(old) for axis in op.axes}
        axes = tuple(sorted(map(layout.index, dropped)))
        return Moved(replace(op, axes=axes), (), _without(layout, dropped))
    if isinstance(op, ExpandDims):
        for axis in range(len(after)):
            if (*before[:axis], 1, *before[axis:]) == after:
                return Moved(op, [constant(axis, np.int32)], result)
    return None


def _regrouped(old: Shape, layout: Layout, new: Shape) -> Layout | None:
    """The layout in which a reshape to `new` leaves data that is stored in `layout`.

    There is one if each run of axes that the reshape merges lies side by side and in order.
    """
    if 0 in old or (runs := _runs(old, new)) is None:
        return None
    stored_order = data_order(old, layout)
    runs.sort(key=lambda run: stored_order.index(run[0][0]))
    if tuple(axis for sources, _ in runs for axis in sources) != stored_order:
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
    runs = []
    start = target_start = 0
    for count in range(1, len(sources) + 1):
        size = dims.product(old[axis] for axis in sources[:count])
        end = ends.get(size, 0)
        if end > target_start:
            runs.append((list(sources[start:count]), list(targets[target_start:end])))
            start = count
            target_start = end
    return runs if (start, target_start) == (len(sources), len(targets)) else None
