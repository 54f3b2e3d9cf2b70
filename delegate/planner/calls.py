"""Analyses every graph of a model that can run, each at the shapes that its callers give it."""

from collections.abc import Iterator, Sequence
from graphlib import TopologicalSorter

from delegate.errors import ModelError, OpError
from delegate.graph.graph import Graph, Model
from delegate.graph.host.base import HostOp, callees_of
from delegate.graph.host.calls import parameter_shapes
from delegate.graph.liveness import live_nodes
from delegate.graph.shape_inference import ShapeInference
from delegate.ir.dims import Shape
from delegate.planner.shaping import Shaping, infer_shapes


def infer_all(model: Model, chosen: int, shaping: Shaping) -> dict[int, ShapeInference]:
    """By graph, in file order. `shaping` is for the `chosen` entry point."""
    entries = {0, *(signature.graph for signature in model.signatures.values())}
    callees = {g: {c for node in g.nodes for c in callees_of(node)} for g in model.graphs}
    calls: dict[int, list[list[Shape]]] = {}
    inferences = {}
    for graph in reversed(list(TopologicalSorter(callees).static_order())):
        own = shaping if graph.index == chosen else Shaping()
        if given := calls.get(graph.index):
            if graph.index in entries:
                given.append([own.fixed.get(i, graph.tensors[i].shape) for i in graph.arguments])
            try:
                own = Shaping(parameter_shapes(graph, given))
            except OpError as error:
                raise ModelError(f"{model.name}: {error}") from None
        elif graph.index not in entries:
            continue
        inference = infer_shapes(graph, own, model.name)
        inferences[graph.index] = inference
        if callees[graph]:
            for callee, shapes in _calls_made(inference):
                calls.setdefault(callee.index, []).append(list(shapes))
    return dict(sorted(inferences.items()))


def _calls_made(inference: ShapeInference) -> Iterator[tuple[Graph, Sequence[Shape]]]:
    """Each graph that a live node calls, with the shapes of its arguments."""
    for node in live_nodes(inference):
        op = node.operation.definition
        if not isinstance(op, HostOp):
            continue
        if node.id in inference.untyped:  # only the file's own shapes are known
            for callee in op.callees:
                yield callee, [callee.tensors[i].shape for i in callee.arguments]
        else:
            inputs, _ = node.operation.operands(inference.tensors)
            yield from op.calls(inputs)
