"""Orders nodes into the fewest device partitions that their dependencies allow."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from delegate.graph.graph import Node
from delegate.graph.host.resources import effect_order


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
