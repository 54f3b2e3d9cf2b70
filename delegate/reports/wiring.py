"""What a plan leaves out and a picture needs: which node feeds which."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from delegate.graph.graph import Graph, Node
from delegate.graph.host.base import callees_of
from delegate.graph.host.control_flow import If, While
from delegate.ir.tensors import format_shape
from delegate.planner.planning import Planning
from delegate.reports.naming import source_name
from delegate.session.parsed import ParsedModel

_ROLES: dict[type, tuple[str, ...]] = {
    While: ("condition", "body"),
    If: ("then branch", "else branch"),
}


@dataclass(frozen=True)
class Port:
    """A graph's input or output. Ports are numbered on from the model's last node."""

    id: int
    is_input: bool
    name: str
    type: str


@dataclass(frozen=True)
class WiredGraph:
    index: int
    signatures: tuple[str, ...]
    ports: tuple[Port, ...]
    edges: tuple[tuple[int, int], ...]
    """From a writer to a reader, each a node or a port."""
    calls: tuple[tuple[int, int, str], ...]
    """From a node to a graph, with what the graph is to it."""
    constant: frozenset[int]
    """The nodes that read only constants."""


@dataclass(frozen=True)
class Wiring:
    """It holds no weights, so a report can outlive its model."""

    model: str
    title: str
    """What a page calls the model."""
    graphs: tuple[WiredGraph, ...]
    """Those that can run."""


def wiring(planning: Planning, parsed: ParsedModel) -> Wiring:
    model = planning.model
    ids = count(sum(len(graph.nodes) for graph in model.graphs))
    graphs = (_wired(planning, model.graphs[index], ids) for index in sorted(planning.inferences))
    return Wiring(model.name, source_name(parsed), tuple(graphs))


def _wired(planning: Planning, graph: Graph, ids: Iterator[int]) -> WiredGraph:
    inference = planning.inferences[graph.index]

    def port(index: int, is_input: bool) -> Port:
        tensor = inference.tensors[index]
        return Port(next(ids), is_input, tensor.name, f"{tensor.dtype}{format_shape(tensor.shape)}")

    inputs = {index: port(index, True) for index in graph.arguments}
    outputs = {index: port(index, False) for index in graph.results}
    writers = {index: given.id for index, given in inputs.items()}
    edges = []
    for node in graph.nodes:
        edges += [(writers[i], node.id) for i in node.operation.reads if i in writers]
        writers.update(dict.fromkeys(node.operation.outputs, node.id))
    edges += [(writers[i], taken.id) for i, taken in outputs.items() if i in writers]
    signatures = planning.model.signatures.items()
    return WiredGraph(
        index=graph.index,
        signatures=tuple(key for key, signature in signatures if signature.graph == graph.index),
        ports=(*inputs.values(), *outputs.values()),
        edges=tuple(dict.fromkeys(edges)),
        calls=tuple(call for node in graph.nodes for call in _calls(node)),
        constant=frozenset(inference.folded).union(node.id for node in inference.deferred.values()),
    )


def _calls(node: Node) -> Iterator[tuple[int, int, str]]:
    roles = _ROLES.get(type(node.operation.definition), ("body",))
    for callee, role in zip(callees_of(node), roles, strict=False):
        yield node.id, callee.index, role
