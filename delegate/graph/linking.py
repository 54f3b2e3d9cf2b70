"""Makes a Model of graphs that rewrites have built, so that it can be planned, run and written."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from delegate.graph.graph import Graph, Model, Node, OriginalNode, Signature
from delegate.graph.host.base import HostOp, callees_of

Originals = Callable[[Iterable[int]], Sequence[OriginalNode]]
"""Gives the user's nodes for an operation's origins."""


@dataclass(frozen=True)
class EntryPoint:
    """A graph, and the position of each of its named inputs and outputs."""

    graph: Graph
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]

    @staticmethod
    def like(signature: Signature, source: Graph, rewritten: Graph) -> "EntryPoint":
        """With the names that a signature gives the source graph's inputs and outputs."""
        inputs = {name: source.inputs.index(i) for name, i in signature.inputs.items()}
        outputs = {name: source.outputs.index(i) for name, i in signature.outputs.items()}
        return EntryPoint(rewritten, inputs, outputs)


def model_of(
    main: Graph,
    entry_points: Mapping[str, EntryPoint] | None = None,
    originals: Originals | None = None,
    name: str = "the model",
) -> Model:
    """Numbers the graphs and their nodes as a file does. The main graph's nodes come first."""
    entry_points = entry_points or {}
    graphs = list(dict.fromkeys([main, *(entry.graph for entry in entry_points.values())]))
    for graph in graphs:
        callees = (callee for node in graph.nodes for callee in callees_of(node))
        graphs += [callee for callee in dict.fromkeys(callees) if callee not in graphs]
    first_ids = [0, *accumulate(len(graph.nodes) for graph in graphs)]
    numbered: dict[Graph, Graph] = {}

    def number_graph(graph: Graph) -> Graph:
        if graph not in numbered:
            index = graphs.index(graph)
            nodes = tuple(number_node(*pair) for pair in enumerate(graph.nodes, first_ids[index]))
            numbered[graph] = replace(graph, index=index, nodes=nodes, keys=())
        return numbered[graph]

    def number_node(node_id: int, node: Node) -> Node:
        operation = node.operation
        if isinstance(op := operation.definition, HostOp):
            operation = replace(operation, definition=op.with_callees(number_graph))
        sources = tuple(originals(sorted(node.origins))) if originals else ()
        return Node(node_id, node.op, node.name, operation, sources)

    signatures = {
        key: Signature(
            graphs.index(entry.graph),
            {name: entry.graph.inputs[position] for name, position in entry.inputs.items()},
            {name: entry.graph.outputs[position] for name, position in entry.outputs.items()},
        )
        for key, entry in entry_points.items()
    }
    return Model(name, tuple(map(number_graph, graphs)), signatures, frozenset())
