"""Turns a graph, and those that it calls, into ONNX nodes."""

from collections.abc import Hashable, Sequence

import numpy as np

from delegate.formats.onnx.writing.emitter import DraftGraph, DraftTensor, Emitter
from delegate.formats.onnx.writing.layout import in_onnx_layout
from delegate.formats.onnx.writing.operations import write_operation
from delegate.formats.onnx.writing.propagation import propagate_int8
from delegate.graph.graph import Graph, Step
from delegate.graph.host.control_flow import Body, If, While
from delegate.ir.insertion import Purpose


def draft_of(graph: Graph) -> DraftGraph:
    """Its inputs and outputs have the graph's names as their hints."""
    draft = DraftGraph()
    draft.inputs = [(DraftTensor(x.dtype, x.operand.name), x.shape) for x in graph.input_values]
    inputs = [x for x, _ in draft.inputs]
    onnx = Emitter(draft, {}, {})
    results = _inline(onnx, graph, inputs)
    taken: set[DraftTensor] = set()
    for x, out in zip(results, graph.output_values, strict=True):
        name = out.operand.name
        if x in taken or x.data is not None or (x in inputs and x.hint != name):
            x = onnx("Identity", x)
        x.hint = name
        taken.add(x)
        draft.outputs.append((x, out.shape))
    propagate_int8(draft)
    return draft


def _inline(caller: Emitter, graph: Graph, arguments: Sequence[DraftTensor]) -> list[DraftTensor]:
    """Adds the graph's nodes to the caller's, and gives its results."""
    graph = in_onnx_layout(graph.with_steps(filter(_is_wanted, graph.steps)))
    keys = (x.key for x in graph.input_values)
    tensors: dict[Hashable, DraftTensor] = dict(zip(keys, arguments, strict=True))
    for step in graph.steps:
        onnx = Emitter(caller.graph, tensors, caller.constants, step.outputs, step.origins)
        if isinstance(op := step.definition, If):
            results = _branch(onnx, op, step)
        elif isinstance(op, While):
            results = _loop(onnx, op, step)
        else:
            results = write_operation(onnx, step)
        for x, out in zip(results, step.outputs, strict=True):
            if x.data is None:
                x.hint = x.hint or out.operand.name
            tensors[out.key] = x
    return list(map(Emitter(caller.graph, tensors, caller.constants).stored, graph.output_values))


def _is_wanted(step: Step) -> bool:
    return not step.is_inserted_for(Purpose.LATE_PREPARATION)


def _nested(caller: Emitter) -> Emitter:
    return Emitter(DraftGraph(), {}, caller.constants, origins=caller.origins)


def _finish(onnx: Emitter, results: Sequence[DraftTensor]) -> DraftGraph:
    """A nested graph must write each of its outputs itself, and once."""
    own = {y for node in onnx.graph.nodes for y in node.outputs}
    for x in results:
        onnx.graph.outputs.append((x if x in own else onnx("Identity", x), None))
        own.discard(x)
    return onnx.graph


def _as_a_flag(onnx: Emitter, x: DraftTensor) -> DraftTensor:
    return onnx("Reshape", onnx.cast(x, bool), onnx.ints([]))


def _branch(onnx: Emitter, op: If, step: Step) -> list[DraftTensor]:
    inputs = list(map(onnx.stored, step.reads))

    def branch(body: Body) -> DraftGraph:
        inner = _nested(onnx)
        return _finish(inner, _inline(inner, body.graph, [inputs[i] for i in body.captures]))

    return onnx.several(
        "If",
        [onnx.cast(inputs[0], bool)],
        [y.dtype for y in step.outputs],
        then_branch=branch(op.then),
        else_branch=branch(op.otherwise),
    )


def _loop(onnx: Emitter, op: While, step: Step) -> list[DraftTensor]:
    """A Loop's body decides on the next iteration, so the condition is written twice."""

    def goes_on(where: Emitter, values: Sequence[DraftTensor]) -> DraftTensor:
        return _as_a_flag(where, _inline(where, op.condition.graph, values)[0])

    first = list(map(onnx.stored, step.reads))
    begins = goes_on(onnx, first)
    inner = _nested(onnx)
    carried = [DraftTensor(x.dtype) for x in first]
    inner.graph.inputs = [(DraftTensor(np.dtype(kind)), ()) for kind in ("int64", "bool")]
    inner.graph.inputs += [(x, y.shape) for x, y in zip(carried, step.outputs, strict=True)]
    results = _inline(inner, op.body.graph, carried)
    body = _finish(inner, [goes_on(inner, results), *results])
    return onnx.several("Loop", [None, begins, *first], [x.dtype for x in first], body=body)
