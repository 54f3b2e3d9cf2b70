"""Places the nodes of one graph: on the device, on the CPU, or nowhere, each with its reasons."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from delegate.core.device import Reason
from delegate.core.dims import is_static
from delegate.core.text import quoted
from delegate.graph.analysis import Analysis
from delegate.graph.builder import Built
from delegate.graph.fragment import Fragment
from delegate.graph.graph import Node
from delegate.graph.host import HostOp
from delegate.partition.cut import Cutter, Segment, cut, join_neighbours
from delegate.partition.limits import dropped
from delegate.planner.assembly import Assembler
from delegate.planner.groups import negotiate
from delegate.planner.search import Attempt
from delegate.planner.target import Target

Placement = Literal["device", "cpu", "host", "folded", "unsupported"]


@dataclass(frozen=True, eq=False)
class Schedule:
    """How one graph runs."""

    assembler: Assembler
    segments: Sequence[Segment]
    partitions: Sequence[Built]
    """The model of each segment that is on the device, in order."""
    placements: dict[int, tuple[Placement, Sequence[Reason]]]
    """By node id."""
    fragments: Mapping[int, Fragment]
    """The lowering of each node that is on the device."""
    attempts: Mapping[int, tuple[Attempt, ...]]
    """What the device refused, for each node that it could be asked about."""

    @property
    def analysis(self) -> Analysis:
        return self.assembler.analysis


def place(
    analysis: Analysis,
    target: Target | None,
    withheld: Mapping[int, Reason] | None = None,
    cutter: Cutter = cut,
) -> Schedule:
    """`withheld` says, by id, why the caller keeps nodes off the device."""
    assembler = Assembler(analysis)
    live = assembler.members
    barred = {node.id: reason for node in live if (reason := _barred(analysis, node, target))}
    barred.update(withheld or {})
    reasons = {node_id: [reason] for node_id, reason in barred.items()}
    segments = [Segment(assembler.nodes, False)] if assembler.nodes else []
    partitions: list[Built] = []
    fragments: dict[int, Fragment] = {}
    attempts: dict[int, tuple[Attempt, ...]] = {}
    if target:
        outcome = negotiate(assembler, target, barred, cutter)
        assembler, reasons, attempts = outcome.assembler, outcome.reasons, outcome.attempts
        segments, partitions = _within_limits(outcome.segments, target, reasons)
        fragments = dict(outcome.fragments)
        if target.cache:
            target.cache.evict()

    delegated = {node_id for partition in partitions for node_id in partition.nodes}
    running = {node.id for node in assembler.nodes}
    for node_id, group in assembler.groups.items():
        for member in assembler.native(group.node).nodes:
            if node_id in delegated:
                fragments.setdefault(member, fragments[node_id])
            elif member not in analysis.folded:
                running.add(member)
                reasons[member] = reasons[node_id]
    computed = analysis.folded | {node.id for node in assembler.deferred}
    placements: dict[int, tuple[Placement, Sequence[Reason]]] = {}
    for node in analysis.graph.nodes:
        why = list(dict.fromkeys(reasons.get(node.id, ())))
        if node.id in delegated:
            placements[node.id] = ("device", ())
        elif node.id in analysis.unsupported:
            placements[node.id] = ("unsupported", why)
        elif node.id in running:
            op = node.operation.definition
            placements[node.id] = (op.placement if isinstance(op, HostOp) else "cpu", why)
        elif node.id in computed:
            constant = Reason("constant", "it is computed once, at load")
            placements[node.id] = ("folded", [constant, *why] if target else [constant])
        else:
            placements[node.id] = ("folded", [Reason("dead", "no output needs it")])
    fragments = {node_id: fragments[node_id] for node_id in delegated}
    return Schedule(assembler, segments, partitions, placements, fragments, attempts)


def candidates(analysis: Analysis, target: Target) -> list[int]:
    """The ids of the nodes that the device would be asked about."""
    return [node.id for node in Assembler(analysis).members if not _barred(analysis, node, target)]


def _within_limits(
    settled: Sequence[tuple[Segment, Built | None]],
    target: Target,
    reasons: dict[int, list[Reason]],
) -> tuple[list[Segment], list[Built]]:
    """Moves the partitions that limits rule out to the CPU, and adds to `reasons` why."""
    models = [built for _, built in settled if built]
    given_up = dropped(
        models, target.options.min_partition_nodes, target.options.max_partitions, target.info
    )
    segments, position = [], 0
    for segment, built in settled:
        reason = built and given_up.get(position)
        position += built is not None
        if reason:
            reasons.update({node.id: [reason] for node in segment.nodes})
        segments.append(Segment(segment.nodes, False) if reason else segment)
    return join_neighbours(segments), [built for i, built in enumerate(models) if i not in given_up]


def _barred(analysis: Analysis, node: Node, target: Target | None) -> Reason | None:
    """Why the device is not even asked about a node, if it is not."""
    if node.id in analysis.unsupported:
        return Reason("unsupported", analysis.unsupported[node.id])
    if isinstance(node.operation.definition, HostOp):
        return node.operation.definition.reason
    if target is None:
        return Reason("no_delegate", "there is no delegate")
    if cause := analysis.untyped.get(node.id):
        return Reason(
            "unknown_shape", f"its inputs' shapes come from {cause}, which is unsupported"
        )
    if target.options.excludes(analysis, node):
        return Reason("excluded", "the exclude option keeps it on the CPU")
    if not target.info.dynamic_shapes:
        for index in (*node.operation.reads, *node.operation.outputs):
            tensor = analysis.tensors[index]
            if not is_static(tensor.shape):
                origin = analysis.origin(tensor.shape) or "an unsupported node"
                return Reason(
                    "dynamic_shape",
                    f"{target.info.name} takes static shapes only, and"
                    f" {quoted(tensor.name)} is {tensor.type}:"
                    f" its shape became dynamic at {origin}, where it depends on data",
                )
    return None
