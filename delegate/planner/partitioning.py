"""Cuts nodes into the fewest device partitions, and gives up those that limits rule out."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from delegate.device.protocol import DeviceInfo, Reason
from delegate.graph.graph import Graph, Node
from delegate.graph.host.resources import effect_order
from delegate.ir.model import AcceleratorModel
from delegate.kernels.context import PrepareContext
from delegate.planner.linker import LoweredPartition
from delegate.text import counted

_QUANTIZING = ("QUANTIZE", "QuantizeLinear")


@dataclass(frozen=True)
class Segment:
    """Nodes that run together, in execution order."""

    nodes: Sequence[Node]
    on_device: bool


Cutter = Callable[[Sequence[Node], Container[int]], list[Segment]]
"""`cut`, or the grouping of a runtime that we are plugged into."""


def cut(nodes: Sequence[Node], delegated: Container[int]) -> list[Segment]:
    """Segments in an order in which they can run. `delegated` holds node ids.

    Even levels are off the device and odd ones on it. Each node takes the first level of its kind
    that is not before any of its producers. So a node at level 2k + 1 ends a chain that leaves the
    device and comes back k times, and no cut can do with fewer than k + 1 partitions.
    """
    level_of_tensor: dict[int, int] = {}
    levels: dict[int, list[Node]] = {}
    level_of_node: dict[int, int] = {}
    after = effect_order(nodes)
    for node in nodes:
        producers = [level_of_tensor.get(index, 0) for index in node.operation.reads]
        level = max([0, *producers, *(level_of_node[other] for other in after.get(node.id, ()))])
        is_device_level = level % 2 == 1
        if is_device_level != (node.id in delegated):
            level += 1
        level_of_node[node.id] = level
        level_of_tensor.update(dict.fromkeys(node.operation.outputs, level))
        levels.setdefault(level, []).append(node)
    return [Segment(levels[level], level % 2 == 1) for level in sorted(levels)]


def join_neighbours(segments: Iterable[Segment]) -> list[Segment]:
    """Joins segments off the device that follow one another."""
    joined = []
    for on_device, run in groupby(segments, lambda segment: segment.on_device):
        alike = list(run)
        joined += alike if on_device else [Segment([n for s in alike for n in s.nodes], False)]
    return joined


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
