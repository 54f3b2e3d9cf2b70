"""Chooses which partitions to give up, under the limits on their number and size."""

from collections.abc import Container, Sequence

from delegate.device.protocol import DeviceInfo, Reason
from delegate.graph.graph import Graph, Node
from delegate.ir.model import AcceleratorModel
from delegate.kernels.context import PrepareContext
from delegate.planner.linker import LoweredPartition
from delegate.text import counted

_QUANTIZING = ("QUANTIZE", "QuantizeLinear")


def work(model: AcceleratorModel) -> int:
    """Roughly how much computing one run takes. What depends on constants alone is done once."""
    varying = set(model.inputs)
    total = 0
    for operation in model.operations:
        if not varying.isdisjoint(operation.reads):
            varying.update(operation.outputs)
            total += operation.definition.work(PrepareContext(*operation.operands(model.operands)))
    return total


def dropped(
    partitions: Sequence[LoweredPartition], least_nodes: int, most: int | None, device: DeviceInfo
) -> dict[int, Reason]:
    """The partitions to give up, by position, and why. Of equal work, the earlier is kept."""
    reasons = {}
    for position, partition in enumerate(partitions):
        if device.prefix_only and position:
            message = f"{device.name} takes one run of nodes, and an earlier one fills its memory"
            reasons[position] = Reason("prefix_only", message)
        elif (size := len(partition.nodes)) < least_nodes:
            message = (
                f"its partition has {counted(size, 'node')}, and min_partition_nodes is"
                f" {least_nodes}"
            )
            reasons[position] = Reason("min_partition_nodes", message)
    limit = f"max_partitions is {most}"
    if device.max_partitions is not None and (most is None or device.max_partitions < most):
        most = device.max_partitions
        limit = f"{device.name} takes at most {counted(most, 'partition')}"
    kept = [position for position in range(len(partitions)) if position not in reasons]
    if most is not None and len(kept) > most:
        ranked = sorted(kept, key=lambda position: -work(partitions[position].model))
        for rank, position in enumerate(ranked[most:], most + 1):
            message = f"its partition ranks {rank} of {len(kept)} by work, and {limit}"
            reasons[position] = Reason("max_partitions", message)
    return reasons


def past_the_cut(
    nodes: Sequence[Node], delegated: Container[int], graph: Graph, device: DeviceInfo
) -> dict[int, Reason]:
    """The delegated nodes that a prefix-only device must give up, by id.

    Quantizing the graph's own inputs on the CPU comes before the prefix, and does not end it.
    """
    inputs = set(graph.inputs)
    for position, node in enumerate(nodes):
        operation = node.operation
        feeds = node.op in _QUANTIZING and inputs.issuperset(operation.reads[:1])
        if node.id not in delegated and not feeds:
            reason = Reason(
                "prefix_only", f"{device.name} cuts a graph once, and that is at {node}"
            )
            return {later.id: reason for later in nodes[position:] if later.id in delegated}
    return {}
