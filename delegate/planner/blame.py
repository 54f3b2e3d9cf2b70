"""Rewrites errors about a model's operations in terms of the user's own nodes."""

from collections.abc import Sequence

from delegate.device.client import failures
from delegate.errors import DeviceError
from delegate.graph.graph import Graph
from delegate.planner.linker import LoweredPartition
from delegate.text import printable

_MOST_NAMED = 3


def name_nodes(graph: Graph, ids: Sequence[int]) -> str:
    named = ", ".join(str(graph.node(node_id)) for node_id in ids[:_MOST_NAMED])
    return named + (f" and {len(ids) - _MOST_NAMED} more" if len(ids) > _MOST_NAMED else "")


def in_source_terms(error: DeviceError, lowered: LoweredPartition, graph: Graph) -> DeviceError:
    """The error with its `nodes`: those of the operations that it names, or else all."""
    operations = [index for index in error.operations if 0 <= index < len(lowered.op_map)]
    culprits = lowered.nodes_of(operations)
    message = printable(error.message)
    if culprits:
        message = f"{name_nodes(graph, culprits)}: {message}"
    # A device's own subclass may take other arguments.
    kind = type(error) if type(error).__module__ == failures.__name__ else DeviceError
    return kind(error.code, message, operations=operations, nodes=culprits or lowered.nodes)
