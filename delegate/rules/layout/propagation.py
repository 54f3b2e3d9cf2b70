"""Chooses the order in which a model stores each tensor's axes, so that few TRANSPOSEs are left.

A decomposition wraps a channels-last op in TRANSPOSEs. Here those only rename axes, the ops between
them work in whatever layout comes, and data is reordered where an op cannot take that layout.
Constants and the model's inputs and outputs can have any layout, since the host arranges them. It
takes three sweeps: what producers give, what readers prefer, and the choice.

What a device then gets:

- Data is reordered, as by a flatten before a dense layer: a TRANSPOSE, inserted for the node that
  reads it. If it is refused, the partition ends there and the host transposes.
- Only axes of 1 move: a RESHAPE.
- A Transpose node that the layout cancels, as in a detection head: a RESHAPE that changes nothing.
- Any other Transpose node, and all of a TFLite graph's: a TRANSPOSE.

A slice or a padding whose amounts are computed as the model runs takes the file's order.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from delegate.graph.fragment import Fragment
from delegate.graph.value import Padded, Reordered, Value, constant, reshape_target
from delegate.ir.insertion import Insertion, Purpose
from delegate.ir.layout import NEW, Layout, arranged, data_order, inverse, is_own_order, own_order
from delegate.ir.model import Operation
from delegate.ir.tensors import Operand
from delegate.ops import Op
from delegate.ops.indexing import Gather
from delegate.ops.rearranging import Transpose
from delegate.ops.shapes import ExpandDims, Reshape, ShapeOf, Squeeze
from delegate.rules.layout.transpose_sinking import (
    Moved,
    data_inputs,
    layout_for,
    layout_of_input,
    moved,
    working_rank,
)


class Layouts:
    """`fragments` are the given ones, rewritten. A step keeps the keys of its outputs."""

    def __init__(self, fragments: Sequence[Fragment], *, lazily: bool = False) -> None:
        """With `lazily`, a Transpose node moves no data until some reader needs that."""
        self._lazily = lazily
        steps = [step for fragment in fragments for step in fragment.steps]
        self._free_transposes = {
            key for fragment in fragments for key in _transposes_without_work(fragment)
        }
        self._preferred = self._readers_preferences(steps, self._producers_layouts(steps))
        self._written: set[Hashable] = set()
        self._stored: dict[Hashable, tuple[Value, Layout]] = {}
        self._steps: list[Operation[Value]] = []
        self.fragments: list[Fragment] = []
        done: dict[Hashable, list[Operation[Value]]] = {}
        for fragment in fragments:
            for step in fragment.steps:
                if (key := step.outputs[0].key) not in done:
                    self._steps = done[key] = []
                    self._rewrite(step)
            rewritten = (new for step in fragment.steps for new in done[step.outputs[0].key])
            self.fragments.append(replace(fragment, steps=tuple(rewritten)))

    @property
    def stored_as(self) -> dict[int, tuple[Hashable, Layout]]:
        """For each tensor of the graph that is written here, its stored value's key and layout."""
        return {
            key: (x.key, layout)
            for key, (x, layout) in self._stored.items()
            if isinstance(key, int)
        }

    def _producers_layouts(self, steps: Sequence[Operation[Value]]) -> dict[Hashable, Layout]:
        """The layout that each step would inherit from its producers, by its first output."""
        known: dict[Hashable, Layout] = {}
        working = {}
        for step in steps:
            key = step.outputs[0].key
            rank = working_rank(step)
            inputs = (x for x in data_inputs(step) if x.operand.rank == rank)
            layouts = [known[x.key] for x in inputs if x.key in known]
            if order := _permutation(step):
                if layouts and key in self._free_transposes:
                    known[key] = tuple(map(order.index, layouts[0]))
                continue
            layout = max(layouts, default=own_order(rank))
            if (move := moved(step, layout)) is None:
                known.update((x.key, own_order(x.operand.rank)) for x in step.outputs)
            elif layouts:
                working[key] = layout
                known.update((x.key, move.layout) for x in step.outputs)
        return working

    def _readers_preferences(
        self, steps: Sequence[Operation[Value]], given: dict[Hashable, Layout]
    ) -> dict[Hashable, Layout]:
        """The layout that each value's readers prefer. Any other wins over the file's order."""
        preferences: dict[Hashable, Layout] = {}

        def prefer(x: Value, layout: Layout) -> None:
            if x.key not in preferences or not is_own_order(layout):
                preferences[x.key] = tuple(axis for axis in layout if axis != NEW)

        for step in reversed(steps):
            key = step.outputs[0].key
            own = own_order(working_rank(step))
            preferred = max(
                (preferences[x.key] for x in step.outputs if x.key in preferences), default=None
            )
            if order := _permutation(step):
                if preferred and key in self._free_transposes:
                    prefer(data_inputs(step)[0], tuple(order[axis] for axis in preferred))
                continue
            if isinstance(step.definition, ShapeOf):
                continue
            options = [preferred and layout_for(step, preferred), given.get(key)]
            possible = [option for option in options if option and moved(step, option)]
            reordered = [option for option in possible if option != own]
            layout = next(iter(reordered or possible), None)
            if layout:
                for x in data_inputs(step):
                    prefer(x, layout_of_input(x, layout))
            elif moved(step, own) is None:
                for x in filter(None, step.inputs):
                    prefer(x, own_order(x.operand.rank))
        return preferences

    def _rewrite(self, step: Operation[Value]) -> None:
        if order := _permutation(step):
            self._transpose(step, order)
        elif isinstance(step.definition, ShapeOf):
            self._shape_of(step)
        elif choice := self._cheapest_layout(step):
            layout, move = choice
            data = [self._read(x, layout_of_input(x, layout)) for x in data_inputs(step)]
            inputs = (*data, *(x and self._read(x) for x in move.parameters))
            self._write(replace(step, definition=move.op, inputs=inputs), move.layout)
        else:
            self._write(replace(step, inputs=tuple(x and self._read(x) for x in step.inputs)))

    def _cheapest_layout(self, step: Operation[Value]) -> tuple[Layout, Moved] | None:
        """The layout in which the step reorders the least data. None if it is best unchanged."""
        out = step.outputs[0]
        own = own_order(working_rank(step))
        preferred = self._preferred.get(out.key)
        written_here = [(x, layout) for x in data_inputs(step) if (layout := self._layout(x))]
        options = [layout for _, layout in written_here if len(layout) == len(own)]
        if preferred and (for_readers := layout_for(step, preferred)):
            options.append(for_readers)

        def cost(choice: tuple[Layout, Moved]) -> int:
            layout, move = choice
            changes = [(x, current, layout_of_input(x, layout)) for x, current in written_here]
            if preferred:
                changes.append((out, move.layout, preferred))
            return sum(x.operand.expected_size for x, a, b in changes if _reorders(x, a, b))

        choices = (
            (option, move)
            for option in dict.fromkeys([*options, own])
            if (move := moved(step, option, preferred))
        )
        best = min(choices, key=cost, default=None)
        if best is None:
            return None
        layout, move = best
        is_unchanged = layout == own and is_own_order(move.layout)
        return None if is_unchanged else best

    def _transpose(self, step: Operation[Value], order: Layout) -> None:
        (x,) = data_inputs(step)
        (out,) = step.outputs
        stored, current = self._stored_value(x)
        renamed = tuple(map(order.index, current))
        if out.key in self._free_transposes:
            self._stored[out.key] = stored, renamed
            return
        # The node's own work stays an operation: a mere view, where the layouts cancel it.
        layout = self._preferred.get(out.key, renamed if self._lazily else own_order(len(order)))
        source = self._read(x, current)
        if is_own_order(current) and is_own_order(layout):
            self._write(replace(step, inputs=(source, *step.inputs[1:])))
        else:
            op, inputs = _reordering(source, tuple(map(renamed.index, layout)))
            self._write(replace(step, definition=op, inputs=inputs), layout)

    def _shape_of(self, step: Operation[Value]) -> None:
        """Takes the shape of the stored tensor, and reorders the dims instead of the data."""
        (x,) = data_inputs(step)
        (out,) = step.outputs
        layout = self._layout(x) or self._preferred.get(x.key, own_order(x.operand.rank))
        measured = replace(step, inputs=(self._read(x, layout),))
        if is_own_order(layout):
            self._write(measured)
            return
        sizes = Value((out.key, "as stored"), Operand(out.type))
        self._write(replace(measured, outputs=(sizes,)))
        self._write(Operation(Gather(), (sizes, constant(inverse(layout), np.int32)), (out,)))

    def _stored_value(self, x: Value) -> tuple[Value, Layout]:
        return self._stored.get(x.key) or (x, own_order(x.operand.rank))

    def _layout(self, x: Value) -> Layout | None:
        """The layout of a value that is written here. The host gives the rest in any layout."""
        stored, layout = self._stored_value(x)
        return layout if stored.key in self._written else None

    def _write(self, step: Operation[Value], layout: Layout | None = None) -> None:
        outputs = []
        for x in step.outputs:
            order = own_order(x.operand.rank) if layout is None else layout
            outputs.append(Value(x.key, arranged(x.operand, order)))
            self._stored[x.key] = outputs[-1], order
            self._written.add(x.key.key if isinstance(x.key, Padded) else x.key)
        self._steps.append(replace(step, outputs=tuple(outputs)))

    def _read(self, x: Value, layout: Layout | None = None) -> Value:
        """`x` in that layout, or in its own."""
        if isinstance(x.key, Padded):
            if x.key.key not in self._stored:
                return x
            stored, current = self._stored[x.key.key]
            restored = self._reordered(stored, inverse(current))
            return Value(Padded(restored.key, x.key.rank), x.operand)
        layout = own_order(x.operand.rank) if layout is None else layout
        stored, current = self._stored_value(x)
        order = tuple(NEW if axis == NEW else current.index(axis) for axis in layout)
        return Value(self._reordered(stored, order).key, arranged(x.operand, layout))

    def _reordered(self, x: Value, order: Layout) -> Value:
        if order == own_order(x.operand.rank):
            return x
        result = Value(Reordered(x.key, order), arranged(x.operand, order))
        if x.key not in self._written:
            return result
        op, inputs = _reordering(x, order)
        if NEW in order and isinstance(op, Transpose):
            axis = order.index(NEW)
            rest = self._reordered(x, order[:axis] + order[axis + 1 :])
            op = ExpandDims()
            inputs = (rest, constant(axis, np.int32))
        self._steps.append(Operation(op, inputs, (result,), Insertion(Purpose.OTHER_LAYOUT)))
        return result


def _reorders(x: Value, one: Layout, other: Layout) -> bool:
    return data_order(x.type.shape, one) != data_order(x.type.shape, other)


def _reordering(x: Value, order: Layout) -> tuple[Op, tuple[Value, ...]]:
    """The cheapest op that gives `x` with its axes in that order, and its inputs."""
    own = own_order(x.operand.rank)
    if not _reorders(x, own, order) and (shape := reshape_target(arranged(x.operand, order).shape)):
        return Reshape(), (x, shape)
    if order == own:
        return Squeeze(axes=()), (x,)
    return Transpose(), (x, constant(order, np.int32))


def _permutation(step: Operation[Value]) -> Layout | None:
    order = step.inputs[1] if isinstance(step.definition, Transpose) else None
    if order is None or (axes := order.operand.data) is None:
        return None
    return tuple(axis % len(axes) for axis in axes.tolist())


def _transposes_without_work(fragment: Fragment) -> Iterator[Hashable]:
    """The outputs of the TRANSPOSEs that need no operation.

    One that writes a tensor of the graph counts only if the fragment has computed its data, and no
    other such TRANSPOSE shares that. So each tensor keeps an operand, and each node an operation.
    """
    made: dict[Hashable, Hashable] = {}
    claimed = set()
    for step in fragment.steps:
        key = step.outputs[0].key
        if not _permutation(step):
            made.update((x.key, x.key) for x in step.outputs if not isinstance(x.key, int))
            continue
        origin = made.get(data_inputs(step)[0].key)
        if not isinstance(key, int):
            if origin is not None:
                made[key] = origin
            yield key
        elif origin is not None and origin not in claimed:
            claimed.add(origin)
            yield key
