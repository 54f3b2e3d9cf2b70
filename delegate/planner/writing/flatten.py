"""Turns each node of a graph into its operations, and lays its inputs and outputs out."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.fragment import Fragment
from delegate.graph.graph import Graph, Step
from delegate.graph.rewriting import compose
from delegate.graph.shape_inference import ShapeInference
from delegate.graph.value import Value, reshape_target
from delegate.ir.dims import Shape
from delegate.ir.insertion import Purpose
from delegate.ir.layout import NEW, Layout, arranged, data_order, inverse, own_order
from delegate.ir.tensors import Operand, TensorType, widened
from delegate.ops.quantization import Bitcast
from delegate.ops.rearranging import Transpose
from delegate.ops.shapes import ExpandDims, Squeeze
from delegate.ops.unary import Cast
from delegate.planner.assembly import Assembler
from delegate.planner.linker import LoweredPartition, build, graph_of
from delegate.rules.layout.propagation import Layouts

_NOTHING = Operand(TensorType(np.dtype(bool), ()))


@dataclass(frozen=True)
class Flattened:
    graph: Graph
    channels_last: frozenset[int]
    """The graph's inputs and outputs whose channels have moved to the end."""


def flatten(
    assembler: Assembler, lowered: Mapping[int, Fragment], *, channels_last: bool = False
) -> Flattened:
    """`lowered` has fragments to use in place of some nodes' own. Host ops stay as they are."""
    inference = assembler.inference
    graph = inference.graph
    fragments = [
        _with_an_output(lowered.get(node.id) or assembler.native(node))
        for node in (*assembler.deferred, *assembler.nodes)
    ]
    layouts = Layouts(fragments, lazily=True) if inference.decomposed else None
    linked = build(
        layouts.fragments if layouts else fragments,
        inference,
        set(graph.outputs).__contains__,
        layouts.stored_as if layouts else {},
    )
    return _Edges(inference, linked, channels_last=channels_last).flattened()


class _Edges:
    """Adds the conversions between a linked model's inputs and outputs and those of the file."""

    def __init__(
        self, inference: ShapeInference, linked: LoweredPartition, *, channels_last: bool
    ) -> None:
        self._inference = inference
        self._linked = linked
        self._channels_last = channels_last
        self._inner = graph_of(linked.model, linked.op_map)
        self._origins: dict[Hashable, frozenset[int]] = {}
        """By key, the source nodes of the first step that reads or writes each value."""
        for step in self._inner.steps:
            for x in (*step.outputs, *step.reads):
                self._origins.setdefault(x.key, step.origins)
        self._steps: list[Step] = []
        self._replacements: dict[Hashable, Value] = {}
        self._moved: set[int] = set()

    def flattened(self) -> Flattened:
        graph = self._inference.graph
        inputs = {index: self._input(index) for index in graph.inputs}
        self._steps += map(_without_stand_in, self._inner.steps)
        outputs = dict(inputs)
        for index in dict.fromkeys(graph.outputs):
            if index in self._linked.outputs:
                outputs[index] = self._output(index)
            elif index not in inputs:
                outputs[index] = Value(("output", index), self._inference.constant(index))
        results = (outputs[index] for index in graph.outputs)
        flat = Graph.of(inputs.values(), self._steps, results, graph.variables)
        return Flattened(flat.substituted(self._replacements), frozenset(self._moved))

    def _input(self, index: int) -> Value:
        """Converts an input of the file to each form in which the model reads it."""
        uses = zip(self._linked.inputs, self._inner.input_values, self._linked.layouts, strict=True)
        forms = [(x, layout) for tensor, x, layout in uses if tensor == index]
        is_output = index in self._inference.graph.outputs
        inner_layouts = [] if is_output else [layout for _, layout in forms]
        operand, layout = self._in_file(index, inner_layouts, forms[0][0] if forms else None)
        given = Value(("input", index), operand)
        for x, wanted in forms:
            fragment, converted = _converted(self._origins[x.key], given, layout, wanted, x.type)
            self._replacements[x.key] = converted
            if fragment:
                self._steps += fragment.graph_steps
        return given

    def _output(self, index: int) -> Value:
        """Converts an output of the model to the form that the file gives it."""
        x = self._inner.output_values[self._linked.outputs.index(index)]
        written_as = self._linked.forms[index].layout
        operand, layout = self._in_file(index, [written_as], x)
        fragment, converted = _converted(self._origins[x.key], x, written_as, layout, operand.type)
        result = Value(converted.key, operand)
        self._replacements[converted.key] = result
        if fragment:
            self._steps += fragment.graph_steps
            # The output's name now belongs to the result of the conversion.
            self._replacements[x.key] = Value(x.key, replace(x.operand, name=""))
        return result

    def _in_file(
        self, index: int, inner_layouts: list[Layout], like: Value | None
    ) -> tuple[Operand, Layout]:
        """The tensor and its layout in the file. If it has no quantization, it takes `like`'s."""
        tensor = self._inference.tensors[index]
        layout = own_order(tensor.rank)
        channels_last = (0, *range(2, tensor.rank), 1)
        if self._channels_last and tensor.rank > 2 and channels_last in inner_layouts:
            layout = channels_last
            self._moved.add(index)
        if like and not tensor.type.quantization:
            tensor = replace(tensor, type=replace(tensor.type, quantization=like.type.quantization))
        return arranged(replace(tensor, data=None), layout), layout


def _without_stand_in(step: Step) -> Step:
    return replace(step, outputs=()) if step.outputs[0].operand is _NOTHING else step


def _with_an_output(fragment: Fragment) -> Fragment:
    """The linker knows an operation by its first output, which an assignment lacks."""
    if len(fragment.steps) != 1 or fragment.steps[0].outputs:
        return fragment
    effect = Value(("effect", fragment.nodes), _NOTHING)
    return replace(fragment, steps=(replace(fragment.steps[0], outputs=(effect,)),))


def _converted(
    nodes: frozenset[int], x: Value, have: Layout, want: Layout, kind: TensorType
) -> tuple[Fragment | None, Value]:
    """`x` in another layout, and with the type and quantization of `kind`."""
    if have == want and (x.dtype, x.type.quantization) == (kind.dtype, kind.quantization):
        return None, x

    def rule(emit: Builder, y: Value) -> list[Value]:
        if (wide := widened(y.dtype)) != y.dtype:  # only a CAST takes a small type
            (y,) = emit.insert(Purpose.OTHER_INDEX_TYPE, Cast(), y, like=TensorType(wide, y.shape))
        y = _in_layout(emit, y, have, want, kind.shape)
        if y.dtype != kind.dtype:
            (y,) = emit.insert(Purpose.OTHER_INDEX_TYPE, Cast(), y, like=kind)
        elif y.type.quantization != kind.quantization:
            (y,) = emit.insert(Purpose.OTHER_SCALES, Bitcast(width=y.dtype.itemsize), y, like=kind)
        return [y]

    fragment, (result,) = compose(nodes, [x], rule)
    return fragment, result


def _in_layout(emit: Builder, x: Value, have: Layout, want: Layout, shape: Shape) -> Value:
    """`shape` is that of the result. If no data has to move, one RESHAPE does it."""
    old = [axis for axis in have if axis != NEW]
    new = [axis for axis in want if axis != NEW]
    source = tuple(x.shape[have.index(axis)] for axis in range(len(old)))
    if data_order(source, have) == data_order(source, want) and reshape_target(shape):
        return emit.inserted_reshape(Purpose.EDGE_LAYOUT, x, shape)
    if added := tuple(position for position, axis in enumerate(have) if axis == NEW):
        (x,) = emit.insert(Purpose.EDGE_LAYOUT, Squeeze(axes=added), x)
    if old != new:
        order = [inverse(old)[axis] for axis in new]
        (x,) = emit.insert(Purpose.EDGE_LAYOUT, Transpose(), x, emit.ints(order))
    for position, axis in enumerate(want):
        if axis == NEW:
            (x,) = emit.insert(Purpose.EDGE_LAYOUT, ExpandDims(), x, emit.ints(position))
    return x
