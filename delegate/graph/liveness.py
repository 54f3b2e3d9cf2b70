"""Finds the nodes that a graph's outputs or effects need."""

from delegate.graph.graph import Node
from delegate.graph.host.base import has_effects
from delegate.graph.shape_inference import ShapeInference


def live_nodes(inference: ShapeInference) -> list[Node]:
    """The nodes that are neither folded nor dead, in order.

    An unsupported node counts as live, since nothing is known of its effects.
    """
    needed = set(inference.graph.outputs)
    live = []
    for node in reversed(inference.graph.nodes):
        kept = node.id in inference.unsupported or has_effects(node)
        wanted = kept or not needed.isdisjoint(node.operation.outputs)
        if wanted and node.id not in inference.folded:
            live.append(node)
            needed.update(node.operation.reads)
    return live[::-1]
