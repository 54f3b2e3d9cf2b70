"""Chooses the nodes of one subgraph to claim, in the groups that LiteRT makes of them."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace

from delegate.device.protocol import Reason
from delegate.graph.graph import Node
from delegate.graph.host.base import HostOp
from delegate.graph.shape_inference import ShapeInference
from delegate.litert.identity import FileIdentity
from delegate.litert.native import Subset
from delegate.planner.partitioning import Cutter, Segment, cut
from delegate.planner.placement import Schedule
from delegate.planner.replanning import Replanning
from delegate.session.fallbacks import FallbackLog, events_of
from delegate.session.link import Link
from delegate.text import quoted

Preview = Callable[[Sequence[int]], list[Subset]]

_TAKEN = Reason("other_delegate", "a delegate that came earlier in the list has taken it")
_GIVEN_STATE = Reason("variable_input", "it uses an input that LiteRT may update in place")
_LEFT = Reason("litert", "LiteRT still runs it")


@dataclass(frozen=True)
class Claim:
    schedule: Schedule
    """Each of its partitions lies within one subset."""
    available: frozenset[int]
    nodes: Sequence[int]
    """Positions in the subgraph, as in `available` and `subsets`."""
    subsets: Sequence[Subset]
    wanted: frozenset[int]
    """The tensors that are read at run time. LiteRT also asks for those that idle nodes read."""


class Placer:
    """Places one subgraph. Under "fallback", the nodes of a query that fails are left to LiteRT."""

    def __init__(self, inference: ShapeInference, link: Link, log: FallbackLog) -> None:
        self._inference = inference
        self._link = link
        self._log = log
        self.is_provisional = False
        """Whether a failure that may pass has shaped any of its schedules."""
        self.first = self.place({}, cut)

    def place(self, withheld: Mapping[int, Reason], cutter: Cutter) -> Schedule:
        draft = Replanning(self._inference, self._link.target, withheld, is_for_session=True)
        schedule = draft.place(cutter)
        self.is_provisional |= any(failure.may_pass for failure in draft.failures)
        for event in events_of(draft):
            self._log.add(event)
        return schedule


def constant_nodes(inference: ShapeInference) -> list[Node]:
    """The nodes whose results follow from the file's constants alone, whatever the shapes."""
    graph = inference.graph
    found = []
    known = {index for index, tensor in enumerate(graph.tensors) if tensor.data is not None}
    computed = inference.folded | {node.id for node in inference.deferred.values()}
    for node in graph.nodes:
        if node.id in computed and known.issuperset(node.operation.reads):
            known.update(node.operation.outputs)
            found.append(node)
    return found


def with_litert(schedule: Schedule, claimed: Container[int] | None = None) -> Schedule:
    """Says what LiteRT does with the nodes that we leave it. `claimed` holds positions."""
    placements = dict(schedule.placements)
    for position, node in enumerate(schedule.inference.graph.nodes):
        placement, reasons = placements[node.id]
        if placement == "unsupported":
            problem = schedule.inference.unsupported[node.id].partition("; give ")[0]
            placements[node.id] = ("cpu", [Reason("unsupported", f"left to LiteRT: {problem}")])
        elif placement == "folded" and claimed is not None and position not in claimed:
            placements[node.id] = (placement, [*reasons, _LEFT])
    return replace(schedule, placements=placements)


class Chooser:
    """Besides the device's nodes we claim those that never run, lest they split its partitions.

    LiteRT keeps a constant node if it needs the result itself. Nodes that compute shapes, and dead
    ones, are all claimed, since they read tensors that no partition has to give out.
    """

    def __init__(
        self,
        placer: Placer,
        file: FileIdentity,
        available: frozenset[int],
        preview: Preview,
    ) -> None:
        self._placer = placer
        self._available = available
        self._preview = preview
        self._first = first = placer.first
        self._graph = first.inference.graph
        self._stored = file.nodes[self._graph.index]
        self._users: dict[int, set[int]] = {i: set() for i in file.variables[self._graph.index]}
        """For each variable tensor, the positions of the nodes that read or write it."""
        for at, stored in enumerate(self._stored):
            for index in self._users.keys() & {*stored.inputs, *stored.outputs}:
                self._users[index].add(at)
        self._constant = {node.id for node in constant_nodes(first.inference)}
        self._live = {node.id for node in first.assembler.nodes}

    def choose(self) -> Claim:
        """The first schedule is kept if LiteRT keeps each of its partitions in one piece."""
        nodes = self._graph.nodes
        withheld = {n.id: _TAKEN for at, n in enumerate(nodes) if at not in self._available}
        for index in self._users.keys() & self._graph.arguments:
            withheld |= {nodes[at].id: _GIVEN_STATE for at in self._users[index]}
        schedule = self._placer.place(withheld, self._cut) if withheld else self._first
        while True:
            partitions = [{n.id for n in s.nodes} for s in schedule.segments if s.on_device]
            delegated = {node_id for partition in partitions for node_id in partition}
            claimed, subsets = self._grouped(delegated)
            subset_of = {nodes[at].id: i for i, subset in enumerate(subsets) for at in subset.nodes}
            is_split = any(len({subset_of[node_id] for node_id in part}) > 1 for part in partitions)
            reason = None if is_split else self._reordering(subsets)
            if not is_split and not reason:
                schedule = with_litert(schedule, set(claimed))
                return Claim(schedule, self._available, claimed, subsets, self._wanted(claimed))
            if reason or schedule is not self._first:
                # Nodes that a limit has dropped can change how LiteRT groups the others.
                for node_id in self._live - delegated:
                    withheld.setdefault(node_id, schedule.placements[node_id][1][0])
            if reason:
                withheld |= dict.fromkeys(delegated, reason)
            schedule = self._placer.place(withheld, self._cut)

    def _cut(self, nodes: Sequence[Node], delegated: Container[int]) -> list[Segment]:
        chosen = {node.id for node in nodes if node.id in delegated}
        _, subsets = self._grouped(chosen)
        groups = ([self._graph.nodes[at] for at in sorted(subset.nodes)] for subset in subsets)
        parts = ([node for node in group if node.id in chosen] for group in groups)
        return [Segment(part, on_device=True) for part in parts if part]

    def _grouped(self, delegated: set[int]) -> tuple[list[int], list[Subset]]:
        """The positions to claim, and LiteRT's subsets of them.

        Constant nodes that would form a subset with no delegated node are left to LiteRT.
        """
        nodes = self._graph.nodes
        left: set[int] = set()
        while delegated:
            claimed = self._claimed(delegated, left)
            subsets = self._preview(claimed)
            groups = ({nodes[at].id for at in subset.nodes} for subset in subsets)
            idle = [ids & self._constant for ids in groups if delegated.isdisjoint(ids)]
            if not any(idle):
                return sorted(claimed), subsets
            left.update(*idle)
        return [], []

    def _claimed(self, delegated: set[int], left: set[int]) -> list[int]:
        needed = set(self._graph.outputs)
        claimed = []
        for at in reversed(range(len(self._stored))):
            node = self._graph.nodes[at]
            stored = self._stored[at]
            if at not in self._available or isinstance(node.operation.definition, HostOp):
                take = False
            elif node.id in self._constant:
                take = node.id not in left and needed.isdisjoint(stored.outputs)
            else:
                take = node.id in delegated or node.id not in self._live
            if take:
                claimed.append(at)
            else:
                needed.update(stored.inputs)
        return claimed

    def _wanted(self, claimed: Sequence[int]) -> frozenset[int]:
        idle = {at for at in claimed if self._graph.nodes[at].id not in self._live}
        reads = (i for at, node in enumerate(self._stored) if at not in idle for i in node.inputs)
        return frozenset({*self._graph.outputs, *reads})

    def _reordering(self, subsets: Sequence[Subset]) -> Reason | None:
        """LiteRT reorders nodes around a delegate's, and sees no dependency through a variable."""
        for index, nodes in self._users.items():
            if subsets and len(nodes) > 1 and not any(nodes.issubset(s.nodes) for s in subsets):
                return Reason(
                    "shared_variable",
                    f"the nodes that share the variable {quoted(self._graph.tensors[index].name)}"
                    " are not in one partition, so LiteRT might run them out of order",
                )
        return None
