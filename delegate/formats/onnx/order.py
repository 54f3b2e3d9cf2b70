"""The order in which an ONNX graph's nodes can run."""

from heapq import heappop, heappush

from onnx import AttributeProto, GraphProto, NodeProto

from delegate.errors import ModelError
from delegate.formats.onnx.tensors import text
from delegate.text import printable


def in_running_order(graph: GraphProto) -> list[NodeProto]:
    """The file's order, but for nodes that come too early, as some tools leave them."""
    nodes = list(graph.node)
    writers = {name: n for n, node in enumerate(nodes) for name in node.output if name}
    waiting = [
        {writers[name] for name in tensors_read_by(node) if name in writers} for node in nodes
    ]
    readers: list[list[int]] = [[] for _ in nodes]
    for number, needed in enumerate(waiting):
        for writer in needed:
            readers[writer].append(number)
    ready = [number for number, needed in enumerate(waiting) if not needed]
    order = []
    while ready:
        number = heappop(ready)
        order.append(number)
        for reader in readers[number]:
            waiting[reader].remove(number)
            if not waiting[reader]:
                heappush(ready, reader)
    if stuck := next((node for node, needed in zip(nodes, waiting, strict=True) if needed), None):
        raise ModelError(f"a {printable(text(stuck.op_type))} depends on a cycle of nodes")
    return [nodes[number] for number in order]


def tensors_read_by(node: NodeProto) -> set[str]:
    """The node's inputs, and the names that its graphs take from outside."""
    names = set(node.input)
    for graph in (a.g for a in node.attribute if a.type == AttributeProto.GRAPH):
        own = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        read = {info.name for info in graph.output}.union(*map(tensors_read_by, graph.node))
        names |= read - own
    return names
