"""Finds the variables that a chip keeps in its own memory."""

from collections import defaultdict

from delegate.device.protocol import DeviceInfo
from delegate.graph.graph import Node
from delegate.graph.host.resources import AssignVariable, ReadVariable, VarHandle
from delegate.graph.shape_inference import ShapeInference


def kept_on_device(inference: ShapeInference, device: DeviceInfo) -> set[int]:
    """The ids of the nodes that name, read or assign such a variable.

    A plan shows them on the device, where the chip's compiler puts them. They are in no partition:
    a session keeps the values itself, so that they outlive a failure of the device.
    """
    if not device.variable_dtypes:
        return set()
    readers = defaultdict(list)
    for node in inference.graph.nodes:
        for index in node.operation.reads:
            readers[index].append(node)
    kept = set()
    for node in inference.graph.nodes:
        if isinstance(node.operation.definition, VarHandle):
            users = readers[node.operation.outputs[0]]
            if users and all(_dtype(inference, user) in device.variable_dtypes for user in users):
                kept |= {node.id, *(user.id for user in users)}
    return kept


def _dtype(inference: ShapeInference, node: Node) -> str | None:
    """Of the value that the node reads from a variable or assigns to it."""
    operation = node.operation
    if isinstance(operation.definition, ReadVariable):
        return inference.tensors[operation.outputs[0]].dtype.name
    if isinstance(operation.definition, AssignVariable):
        return inference.tensors[operation.reads[1]].dtype.name
    return None
