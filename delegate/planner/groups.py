"""Negotiates with groups fused, and again without those that the device will not take."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from delegate.device.protocol import Reason
from delegate.graph.fragment import Fragment
from delegate.planner.assembly import Assembler
from delegate.planner.linker import LoweredPartition
from delegate.planner.negotiation import Negotiation
from delegate.planner.partitioning import Cutter, Segment
from delegate.planner.reasons import as_integer_op
from delegate.planner.search import Attempt, Search
from delegate.planner.target import Target
from delegate.rules.fusion.groups import FusedGroup

_IN_FLOAT = "it computes in float, and the CPU path on integers: up to 1 step off once quantized"


@dataclass(frozen=True)
class Outcome:
    assembler: Assembler
    """With the groups that stay fused."""
    segments: list[tuple[Segment, LoweredPartition | None]]
    fragments: Mapping[int, Fragment]
    reasons: dict[int, list[Reason]]
    attempts: dict[int, tuple[Attempt, ...]]


def negotiate(
    assembler: Assembler, target: Target, barred: Mapping[int, Reason], cutter: Cutter
) -> Outcome:
    """A group gives way to its members if one of them is barred, or if the device refuses it.

    A node that is a group by itself is an integer op in the file too, so it stays one on the CPU.
    """
    groups = assembler.groups
    obstacles = assembler.obstacles
    separable = {i for i, group in groups.items() if len(group.members) > 1 or not group.is_integer}
    to_dissolve = {i for i in separable if any(node.id in barred for node in groups[i].members)}
    refused: dict[int, Search] = {}
    while True:
        if to_dissolve:
            kept = (group for i, group in assembler.groups.items() if i not in to_dissolve)
            assembler = Assembler(assembler.inference, kept)
            separable = separable - to_dissolve
        negotiation = Negotiation(assembler, target, barred, cutter)
        segments = negotiation.settle()
        searches = negotiation.searches
        to_dissolve = {i for i in separable if searches[i].fragment is None}
        if not to_dissolve:
            break
        refused.update((i, searches[i]) for i in to_dissolve)

    integer_groups = {i for i, group in groups.items() if group.is_integer}
    fragments = negotiation.fragments
    for node_id in (integer_groups - assembler.groups.keys()) & fragments.keys():
        fragment = fragments[node_id]
        fragments[node_id] = replace(fragment, notes=(*fragment.notes, _IN_FLOAT))

    attempts = {node_id: search.attempts for node_id, search in searches.items()}
    outcome = Outcome(assembler, segments, fragments, negotiation.reasons, attempts)
    for node_id, search in refused.items():
        # For a float group, the nodes' own reasons already say what the user can change.
        if node_id in integer_groups:
            _record_refused_group(outcome, groups[node_id], search)
    _record_obstacles(outcome, obstacles, barred)
    return outcome


def _record_refused_group(outcome: Outcome, group: FusedGroup, search: Search) -> None:
    """Puts the refusal of the fused group before those of its members."""
    node_id = group.node.id
    as_fused = (
        replace(attempt, lowering=("fusion", *(attempt.lowering or ())))
        for attempt in search.attempts
    )
    outcome.attempts[node_id] = (*as_fused, *outcome.attempts[node_id])
    if node_id not in outcome.reasons:
        return
    reasons = [as_integer_op(reason) for reason in search.reasons]
    for member in group.members:
        _prepend_reasons(outcome, member.id, reasons)


def _record_obstacles(
    outcome: Outcome, obstacles: Mapping[int, str], barred: Mapping[int, Reason]
) -> None:
    """Says what kept refused nodes from being fused, unless one of them is barred anyway."""
    irrelevant = {obstacle for node_id, obstacle in obstacles.items() if node_id in barred}
    for node_id, obstacle in obstacles.items():
        if obstacle not in irrelevant:
            reason = Reason("fusion", f"it is not fused into an integer op: {obstacle}")
            _prepend_reasons(outcome, node_id, [reason])


def _prepend_reasons(outcome: Outcome, node_id: int, reasons: list[Reason]) -> None:
    """Does nothing unless the device was asked about the node and refused it."""
    if node_id in outcome.reasons and outcome.attempts.get(node_id):
        outcome.reasons[node_id] = [*reasons, *outcome.reasons[node_id]]
