"""Turns each node of a graph into its operations, and lays its inputs and outputs out."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.fragment import Fragment
from delegate.graph.graph import Graph, Step
from delegate.graph.rewriting import compose
from delegate.graph.value import Value, reshape_target
from delegate.ir.insertion import Purpose
from delegate.ir.layout import NEW, Layout, arranged, data_order, inverse, own_order
from delegate.ir.tensors import Operand, TensorType, widened
from delegate.ops.quantization import Bitcast
from delegate.ops.rearranging import Transpose
from delegate.ops.shapes import ExpandDims, Squeeze
from delegate.ops.unary import Cast
from delegate.planner.assembly import Assembler
from delegate.planner.linker import build, graph_of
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
    inference, graph = assembler.inference, assembler.inference.graph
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
    inner = graph_of(linked.model, linked.op_map)
    owners: dict[Hashable, frozenset[int]] = {}
    for step in inner.steps:
        for x in (*step.outputs, *step.reads):
            owners.setdefault(x.key, step.origins)
    moved: set[int] = set()

    def edge(index: int, inner_layouts: list[Layout], like: Value | None) -> tuple[Operand, Layout]:
        """The tensor as the file has it."""
        tensor = inference.tensors[index]
        last = (0, *range(2, tensor.rank), 1)
        is_moved = channels_last and tensor.rank > 2 and last in inner_layouts
        moved.update([index] if is_moved else [])
        layout = last if is_moved else own_order(tensor.rank)
        if like and not tensor.type.quantization:
            tensor = replace(tensor, type=replace(tensor.type, quantization=like.type.quantization))
        return arranged(replace(tensor, data=None), layout), layout

    before, after, same = list[Step](), list[Step](), dict[Hashable, Value]()
    inputs: dict[int, Value] = {}
    for index in graph.inputs:
        uses = zip(linked.inputs, inner.input_values, linked.layouts, strict=True)
        forms = [(x, layout) for tensor, x, layout in uses if tensor == index]
        is_output = index in graph.outputs
        inner_layouts = [] if is_output else [layout for _, layout in forms]
        operand, layout = edge(index, inner_layouts, forms[0][0] if forms else None)
        inputs[index] = given = Value(("input", index), operand)
        for x, wanted in forms:
            fragment, same[x.key] = _converted(owners[x.key], given, layout, wanted, x.type)
            before += fragment.graph_steps if fragment else []
    outputs = dict(inputs)
    for index in dict.fromkeys(graph.outputs):
        if index in linked.outputs:
            x, written_as = (
                inner.output_values[linked.outputs.index(index)],
                linked.forms[index].layout,
            )
            operand, layout = edge(index, [written_as], x)
            fragment, y = _converted(owners[x.key], x, written_as, layout, operand.type)
            outputs[index] = same[y.key] = Value(y.key, operand)
            if fragment:
                after += fragment.graph_steps
                same[x.key] = Value(x.key, replace(x.operand, name=""))
        elif index not in inputs:
            outputs[index] = Value(("output", index), inference.constant(index))
    steps = (*before, *map(_without_stand_in, inner.steps), *after)
    results = (outputs[index] for index in graph.outputs)
    flat = Graph.of(inputs.values(), steps, results, graph.variables)
    return Flattened(flat.substituted(same), frozenset(moved))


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
        old, new = ([axis for axis in layout if axis != NEW] for layout in (have, want))
        source = [y.shape[have.index(axis)] for axis in range(len(old))]
        if data_order(tuple(source), have) == data_order(tuple(source), want) and reshape_target(
            kind.shape
        ):
            y = emit.inserted_reshape(Purpose.EDGE_LAYOUT, y, kind.shape)
        else:
            if added := tuple(i for i, axis in enumerate(have) if axis == NEW):
                (y,) = emit.insert(Purpose.EDGE_LAYOUT, Squeeze(axes=added), y)
            if old != new:
                order = [inverse(old)[axis] for axis in new]
                (y,) = emit.insert(Purpose.EDGE_LAYOUT, Transpose(), y, emit.ints(order))
            for axis in (i for i, axis in enumerate(want) if axis == NEW):
                (y,) = emit.insert(Purpose.EDGE_LAYOUT, ExpandDims(), y, emit.ints(axis))
        if y.dtype != kind.dtype:
            (y,) = emit.insert(Purpose.OTHER_INDEX_TYPE, Cast(), y, like=kind)
        elif y.type.quantization != kind.quantization:
            (y,) = emit.insert(Purpose.OTHER_SCALES, Bitcast(width=y.dtype.itemsize), y, like=kind)
        return [y]

    fragment, (result,) = compose(nodes, [x], rule)
    return fragment, result
