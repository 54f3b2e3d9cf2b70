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
    loose = {
        i for i, group in assembler.groups.items() if len(group.members) > 1 or not group.is_integer
    }
    dissolved = {i for i in loose if any(n.id in barred for n in assembler.groups[i].members)}
    refused: dict[int, Search] = {}
    all_groups, obstacles = assembler.groups, assembler.obstacles
    while True:
        if dissolved:
            kept = (group for i, group in assembler.groups.items() if i not in dissolved)
            assembler, loose = Assembler(assembler.inference, kept), loose - dissolved
        negotiation = Negotiation(assembler, target, barred, cutter)
        segments, searches = negotiation.settle(), negotiation.searches
        if not (dissolved := {i for i in loose if searches[i].fragment is None}):
            break
        refused.update((i, searches[i]) for i in dissolved)

    reasons = negotiation.reasons
    attempts = {node_id: search.attempts for node_id, search in searches.items()}
    for node_id, search in refused.items():
        if not all_groups[node_id].is_integer:
            continue  # the nodes' own reasons say what the user can change
        fused = (replace(a, lowering=("fusion", *(a.lowering or ()))) for a in search.attempts)
        attempts[node_id] = (*fused, *attempts[node_id])
        first = [as_integer_op(reason) for reason in search.reasons]
        for member in all_groups[node_id].members if node_id in reasons else ():
            if member.id in reasons and attempts.get(member.id):
                reasons[member.id] = [*first, *reasons[member.id]]
    moot = {obstacle for node_id, obstacle in obstacles.items() if node_id in barred}
    for node_id, obstacle in obstacles.items():
        if node_id in reasons and attempts.get(node_id) and obstacle not in moot:
            why = Reason("fusion", f"it is not fused into an integer op: {obstacle}")
            reasons[node_id] = [why, *reasons[node_id]]
    fragments = negotiation.fragments
    unfused = {i for i, group in all_groups.items() if group.is_integer} - assembler.groups.keys()
    for node_id in unfused & fragments.keys():
        fragments[node_id] = replace(
            fragments[node_id], notes=(*fragments[node_id].notes, _IN_FLOAT)
        )
    return Outcome(assembler, segments, fragments, reasons, attempts)
