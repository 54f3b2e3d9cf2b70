"""Ranks what keeps nodes off the device by what removing it would gain.

A blocker is one reason, or several that must go together: those of one node, or those that end a
prefix-only device's prefix. The best five are listed, by the time or, without cost figures, the
work gained per reason and then by the fewest partitions. Prefix-only cuts, `max_partitions` and
`min_partition_nodes` stay in force, so a gain includes the nodes that a limit would stop holding
back.

Gains are found in two steps:

1. Each candidate is tried on the partitioner alone: 300,000 / nodes candidates, and at least 16.
2. The best eight, or 6,000 / nodes if that is fewer, are planned again on the device with their
   reasons waived. This also takes in its memory, fusions and inserted operations, and sets
   `replanned` in the JSON. A reason that is not the device's verdict, such as a missing kernel,
   gets only the first step.

A gain assumes that the device has no objection that it has not yet given. One that lacks an op says
nothing of the limits that it would put on it.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from delegate.device.protocol import Reason, Verdict, is_bar
from delegate.ir.model import AcceleratorModel
from delegate.planner.loops import run_counts
from delegate.planner.partitioning import cut, past_the_cut
from delegate.planner.placement import Schedule
from delegate.planner.reasons import about_operation
from delegate.planner.replanning import place_again
from delegate.planner.target import Target
from delegate.planner.workload import OFF_DEVICE, delegated, total
from delegate.reports.estimating.answers import checked_timing
from delegate.reports.estimating.host import host_cycles
from delegate.reports.explaining.causes import (
    Cause,
    cause_of,
    is_about_a_group,
    real_reasons,
    refused_op,
    without_context,
)
from delegate.reports.explaining.findings import Blocker
from delegate.reports.explaining.remedies import advice_on

_MOST_BLOCKERS = 5
_SHORTLIST = 8
_MOST_CAUSES = 16
_LEAST_CANDIDATES = 16
_NODES_TO_CUT = 300_000
_NODES_TO_REPLAN = 6_000
"""These two are shared among the candidates, so that a large model takes little extra time."""

_LIMITS = frozenset({"prefix_only", "max_partitions", "min_partition_nodes"})
"""The codes of nodes that the device accepts, and that fall to a limit on partitions."""
_NOT_A_VERDICT = frozenset(
    {"unsupported", "unknown_shape", "custom", "memory", "fusion", "device_failed"}
)
"""The planner's own codes, which are not in the device's answers unless it uses them too."""
_NEVER_WAIVED = frozenset({"no_lowering", "signedness", "no_kernel"})
"""The codes of nodes that would not run even if the device accepted them."""

Fix = frozenset[Cause]
"""Causes that are removed together."""


class _Gain(NamedTuple):
    work: int = 0
    nodes: int = 0
    partitions: int = 0
    """How many more there are, so below zero where some join."""
    cycles: int = 0
    """Those that the host no longer spends."""


@dataclass(frozen=True)
class _Waiving(Target):
    """The device as it would be without the limits that are `waived`."""

    waived: Fix = frozenset()

    def verdicts(self, model: AcceleratorModel) -> Sequence[Verdict]:
        verdicts = []
        for operation, verdict in zip(model.operations, super().verdicts(model), strict=True):
            left = [
                reason
                for reason in verdict.reasons
                if cause_of(about_operation(reason, model, operation)) not in self.waived
            ]
            # A reason that bars a lowering comes with a refusal, and refuses nothing by itself.
            is_lifted = len(left) < len(verdict.reasons) and all(map(is_bar, left))
            verdicts.append(Verdict([] if is_lifted else left))
        return verdicts


class _BlockedGraph:
    """One graph's schedule, and what would change it."""

    def __init__(
        self, schedule: Schedule, target: Target, work: Mapping[int, int], times: Mapping[int, int]
    ) -> None:
        self._schedule = schedule
        self._target = target
        self._work = work
        self._times = times
        assembler = schedule.assembler
        self._members = {i: assembler.native(g.node).nodes for i, g in assembler.groups.items()}
        self._accepted: set[int] = set()
        self.ways: dict[Fix, set[int]] = {}
        """The nodes that each fix gives a lowering that the device accepts."""
        self.examples: dict[Cause, Reason] = {}
        easiest: dict[int, Fix] = {}
        for node_id, reasons in self._refusals():
            fix = frozenset(map(cause_of, reasons))
            easiest[node_id] = min(easiest.get(node_id, fix), fix, key=len)
            self.ways.setdefault(fix, set()).add(node_id)
            for reason in reasons:
                self.examples.setdefault(cause_of(reason), reason)
        self.prefixes = list(_ever_longer(easiest.values())) if target.info.prefix_only else []
        """The fixes that move the end of a prefix past one more refused node each."""
        self._before = self._partitioned(set()) if self.ways else _Gain()

    def freed(self, fix: Fix) -> set[int]:
        return {node_id for way, nodes in self.ways.items() if way <= fix for node_id in nodes}

    def cut_again(self, fix: Fix) -> _Gain:
        if not (freed := self.freed(fix)):
            return _Gain()
        return _Gain(*(a - b for a, b in zip(self._partitioned(freed), self._before, strict=True)))

    def plan_again(self, fix: Fix) -> _Gain:
        if not self.freed(fix):
            return _Gain()
        info = self._target.info
        options = self._target.options
        before = self._schedule
        codes = {code for code, _ in fix}
        if "excluded" in codes:
            options = replace(options, exclude=frozenset())
        if "dynamic_shape" in codes:
            info = replace(info, dynamic_shapes=True)
        waiving = _Waiving(
            self._target.device, info, options, memory=self._target.memory, waived=fix
        )
        after = place_again(before, waiving)
        old, new = delegated(before), delegated(after)
        return _Gain(
            total(self._work, new) - total(self._work, old),
            len(new) - len(old),
            len(after.partitions) - len(before.partitions),
            total(self._times, new) - total(self._times, old),
        )

    def _refusals(self) -> Iterator[tuple[int, Sequence[Reason]]]:
        """The reasons against each refused way to run a node."""
        schedule = self._schedule
        for node in schedule.assembler.nodes:
            placement, reasons = schedule.placements[node.id]
            if placement == "device" or (reasons and reasons[-1].code in _LIMITS):
                self._accepted.add(node.id)
            if placement not in OFF_DEVICE:
                continue
            if reasons and is_about_a_group(reasons[0]):
                yield node.id, real_reasons(reasons)
                continue
            if node.id in self._accepted:
                continue
            attempts = schedule.attempts.get(node.id, ())
            if reasons and not attempts:
                yield node.id, reasons
            for attempt in attempts:
                yield node.id, attempt.reasons

    def _partitioned(self, freed: set[int]) -> _Gain:
        """What would be on the device. It follows `partitioning.dropped`, but builds no model."""
        nodes = self._schedule.assembler.nodes
        info = self._target.info
        options = self._target.options
        accepted = self._accepted | freed
        if info.prefix_only:
            accepted -= past_the_cut(nodes, accepted, self._schedule.inference.graph, info).keys()
        parts = [
            {member for node in segment.nodes for member in self._members.get(node.id, (node.id,))}
            for segment in cut(nodes, accepted)
            if segment.on_device
        ]
        parts = [part for part in parts if len(part) >= options.min_partition_nodes]
        parts.sort(key=lambda part: -total(self._work, part))
        parts = parts[: options.max_partitions][: info.max_partitions]
        kept = set[int]().union(*parts)
        return _Gain(total(self._work, kept), len(kept), len(parts), total(self._times, kept))


def rank(
    schedules: Collection[Schedule], entry: int, target: Target, work: Mapping[int, int]
) -> tuple[Blocker, ...]:
    """By time where the device states a host core, and else by work."""
    timing = checked_timing(target.info.timing) if target.info.timing else None
    times = {}
    crossing = None
    if timing and timing.host:
        by_graph = {schedule.inference.graph.index: schedule for schedule in schedules}
        runs = dict.fromkeys(by_graph, 1) | run_counts(by_graph, entry)[0]
        times = host_cycles(by_graph, runs, timing)
        crossing = round(timing.crossing_cycles)
    graphs = [graph for s in schedules if (graph := _BlockedGraph(s, target, work, times)).ways]
    size = sum(len(schedule.placements) for schedule in schedules) or 1
    gains = {
        fix: _sum([graph.cut_again(fix) for graph in graphs])
        for fix in _candidates(graphs, times or work, max(_LEAST_CANDIDATES, _NODES_TO_CUT // size))
    }
    gains = {fix: gains[fix] for fix in _best(gains, _SHORTLIST, crossing)}
    examples = {cause: r for graph in reversed(graphs) for cause, r in graph.examples.items()}
    waivable = [fix for fix in gains if all(_can_be_waived(examples[cause]) for cause in fix)]
    replanned = waivable[: _NODES_TO_REPLAN // size]
    gains.update({fix: _sum([graph.plan_again(fix) for graph in graphs]) for fix in replanned})
    partitions = sum(len(schedule.partitions) for schedule in schedules)

    def blocker(fix: Fix) -> Blocker:
        reasons = real_reasons([without_context(examples[cause]) for cause in sorted(fix)])
        return Blocker(
            reasons=tuple(reasons),
            advice=advice_on(reasons, _nodes_by_cause(graphs, fix)),
            nodes=tuple(sorted(node_id for graph in graphs for node_id in graph.freed(fix))),
            gained_work=gains[fix].work,
            gained_nodes=gains[fix].nodes,
            gained_cycles=None if crossing is None else _saved(gains[fix], crossing),
            partitions_after=partitions + gains[fix].partitions,
            replanned=fix in replanned,
        )

    return tuple(map(blocker, _best(gains, _MOST_BLOCKERS, crossing)))


def _can_be_waived(reason: Reason) -> bool:
    """Whether planning again can show what the device would take without this reason."""
    if reason.code in _NEVER_WAIVED:
        return False
    return bool(refused_op(reason)) or reason.code not in _NOT_A_VERDICT


def _nodes_by_cause(graphs: Sequence[_BlockedGraph], fix: Fix) -> dict[Cause, set[int]]:
    """Of the nodes that a fix frees, those that have each of its causes."""
    nodes_by_cause: dict[Cause, set[int]] = {cause: set() for cause in fix}
    for graph in graphs:
        for way, nodes in graph.ways.items():
            if way <= fix:
                for cause in way:
                    nodes_by_cause[cause] |= nodes
    return nodes_by_cause


def _candidates(graphs: Sequence[_BlockedGraph], work: Mapping[int, int], most: int) -> list[Fix]:
    """Those that hold back the most work of their own, and those that may end a prefix."""
    blocked_work: dict[Fix, int] = {}
    for graph in graphs:
        for fix, nodes in graph.ways.items():
            blocked_work[fix] = blocked_work.get(fix, 0) + total(work, nodes)
    heaviest = sorted(blocked_work, key=lambda fix: -blocked_work[fix] / len(fix))
    prefixes = [fix for graph in graphs for fix in graph.prefixes]
    return list(dict.fromkeys(prefixes[:most] + heaviest[:most]))


def _ever_longer(fixes: Iterable[Fix]) -> Iterator[Fix]:
    together: Fix = frozenset()
    for fix in fixes:
        if not fix <= together:
            together |= fix
            if len(together) > _MOST_CAUSES:
                return
            yield together


def _best(gains: Mapping[Fix, _Gain], most: int, crossing: int | None) -> list[Fix]:
    """By what is gained for each cause removed, and then by the fewest partitions."""

    def merit(fix: Fix) -> tuple[float, int, int, list[Cause]]:
        gain = gains[fix]
        return -_saved(gain, crossing) / len(fix), gain.partitions, -gain.nodes, sorted(fix)

    best: list[Fix] = []
    for fix in sorted(gains, key=merit):
        gain = gains[fix]
        helps = gain.work > 0 or (gain.work == 0 and (gain.nodes > 0 or gain.partitions < 0))
        is_needless = any(other < fix and gains[other] == gain for other in best)
        if helps and not is_needless and len(best) < most:
            best.append(fix)
    return best


def _saved(gain: _Gain, crossing: int | None) -> int:
    return gain.work if crossing is None else gain.cycles - crossing * gain.partitions


def _sum(gains: Sequence[_Gain]) -> _Gain:
    return _Gain(*map(sum, zip(*gains, strict=True)))
