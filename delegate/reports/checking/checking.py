"""Checks a model's plan against a committed one and against budgets."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from delegate.errors import ConfigError
from delegate.graph.graph import describe
from delegate.graph.host.custom import CustomOps
from delegate.planner.interface import ShapesByName
from delegate.planner.plan import Plan, PlannedNode
from delegate.planner.workload import OFF_DEVICE
from delegate.reports.checking import planfile
from delegate.reports.checking.budgets import cycle_budget, memory_budget
from delegate.reports.checking.matching import match
from delegate.reports.checking.planfile import PLAN, StoredNode, StoredPlan
from delegate.reports.toolchain_findings import ToolchainFindings, toolchain_findings
from delegate.session.delegate import Delegate, target_of
from delegate.session.loading import ModelLike, parse
from delegate.text import counted, printable, quoted

FORMAT_VERSION = 1
_MOST_LINES = 20
_WORSE = ("device", "more_partitions", "off_device", "inexact")
_BETTER = ("fewer_partitions", "on_device", "exact")
_PLACES = {
    "device": "on the device",
    "cpu": "on the CPU",
    "host": "on the host",
    "folded": "folded",
    "unsupported": "unsupported",
}


@dataclass(frozen=True, kw_only=True)
class Finding:
    code: str
    message: str
    node: int | None = None
    """Its id in the model as it is now, if the finding is about one."""


@dataclass(frozen=True, kw_only=True)
class Check:
    """`str(check)` is for people, and `to_dict()` is what `--json` prints."""

    device: str
    summary: str
    failures: tuple[Finding, ...]
    improvements: tuple[Finding, ...]
    notes: tuple[Finding, ...]
    """Other changes, those that an update accepted, and budgets that were met."""
    updated: bool
    """Whether the plan file was written."""

    @property
    def passed(self) -> bool:
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        fields = msgspec.json.decode(msgspec.json.encode(self))
        return {"format_version": FORMAT_VERSION, "passed": self.passed, **fields}

    def __str__(self) -> str:
        lines = [f"{'Passed' if self.passed else 'FAILED'}. {self.summary}"]
        improved = "Improvements:" if self.updated else "Improvements, which --update records:"
        for heading, findings in (
            ("Failures:", self.failures),
            (improved, self.improvements),
            ("Notes:", self.notes),
        ):
            if findings:
                lines += ["", heading]
            lines += [f"  {printable(finding.message)}" for finding in findings[:_MOST_LINES]]
            if rest := findings[_MOST_LINES:]:
                lines.append(f"  and {len(rest):,} more, which --json lists")
        if self.updated:
            lines += ["", "The plan file is written."]
        return "\n".join(lines)


def check(
    model: ModelLike,
    device: Delegate | None,
    *,
    expect: str | os.PathLike[str] | None = None,
    update: bool = False,
    require_full: bool = False,
    max_cycles: int | None = None,
    max_memory: int | None = None,
    signature: str | None = None,
    input_shapes: ShapesByName | None = None,
    custom_ops: CustomOps | None = None,
) -> Check:
    """Whether the plan is no worse than the one in the file `expect`, and within the budgets.

    `update` accepts the changes and writes the file; the budgets still apply. `max_memory` is in
    bytes, for the working memory of the largest partition, or the least that the device's
    compiler needs. Without `expect`, a node that has no
    kernel fails. Raises ConfigError for a bad file, or a budget that cannot be checked.
    """
    for name, budget in (("max_cycles", max_cycles), ("max_memory", max_memory)):
        if budget is not None and not (isinstance(budget, int | float) and budget >= 0):
            raise ConfigError(f"{name}: expected a number from 0 up, but got {quoted(budget)}")
    if update and expect is None:
        raise ConfigError("--update needs --expect, to name the plan file")
    target = target_of(device)
    parsed = parse(model, custom_ops=custom_ops, signature=signature, input_shapes=input_shapes)
    parsed.check_not_compiled()
    if update and expect is not None:
        PLAN.check(expect, [parsed.path])
    earlier = None if expect is None else _earlier(expect, update)
    planning = parsed.planning(target)
    schedules = planning.rehearsed_schedules()
    plan = planning.report(schedules)
    pairs = match(earlier.nodes, planfile.stored(plan).nodes) if earlier else {}

    budgets = []
    if max_memory is not None:
        budgets.append(memory_budget(planning, schedules, plan, max_memory))
    if max_cycles is not None:
        accepted = {i for i, j in pairs.items() if earlier and earlier.nodes[j].placement == "cpu"}
        budgets.append(cycle_budget(planning, schedules, plan, max_cycles, accepted))
    failures = [Finding(code=b.code, message=b.message) for b in budgets if not b.is_met]
    notes = [Finding(code=b.code, message=b.message) for b in budgets if b.is_met]

    changes = list(_changes(earlier, plan, pairs)) if earlier else []
    worse = [finding for finding in changes if finding.code in _WORSE]
    if update:
        notes += worse
    else:
        failures += worse
    notes += [finding for finding in changes if finding.code not in _WORSE + _BETTER]

    reported = {finding.node for finding in failures}
    unreported = [node for node in plan.nodes if node.id not in reported]
    if require_full:
        failures += [_misplaced("require_full", n) for n in unreported if n.placement in OFF_DEVICE]
    elif expect is None:
        failures += [
            _misplaced("unsupported", n) for n in unreported if n.placement == "unsupported"
        ]

    if toolchain := toolchain_findings(planning, schedules, plan):
        failures += _not_compiling(toolchain)
        left = list(_left_by_the_compiler(toolchain))
        if require_full or expect is not None:  # both would vouch for the forecast
            failures += left
        else:
            notes += left

    if update and expect is not None:
        planfile.write(expect, planfile.stored(plan))
    return Check(
        device=plan.device,
        summary=plan.summary(),
        failures=tuple(failures),
        improvements=tuple(finding for finding in changes if finding.code in _BETTER),
        notes=tuple(notes),
        updated=update,
    )


def _not_compiling(toolchain: ToolchainFindings) -> Iterator[Finding]:
    for node in toolchain.failed_nodes[:1]:
        yield Finding(code="compiler", message=next(toolchain.lines()), node=node)


def _left_by_the_compiler(toolchain: ToolchainFindings) -> Iterator[Finding]:
    for each in toolchain.disagreements:
        if not each.on_device:
            yield Finding(code="compiler", message=each.message, node=each.node)


def _misplaced(code: str, node: PlannedNode) -> Finding:
    message = f"{_named(node)} is {_PLACES[node.placement]}: {_why(node)}"
    return Finding(code=code, message=message, node=node.id)


def _earlier(path: str | os.PathLike[str], update: bool) -> StoredPlan | None:
    """An update replaces a missing or damaged plan file, but not a newer one."""
    try:
        return planfile.read(path)
    except ConfigError as error:
        if not update or isinstance(error, planfile.NewerFormatError):
            raise
        return None


def _changes(earlier: StoredPlan, plan: Plan, pairs: Mapping[int, int]) -> Iterator[Finding]:
    if earlier.device != plan.device:
        message = f"the plan file is for {earlier.device}, and --device is {plan.device}"
        yield Finding(code="device", message=message)
    if (count := len(plan.partitions)) != earlier.partitions:
        yield Finding(
            code="more_partitions" if count > earlier.partitions else "fewer_partitions",
            message=f"{counted(count, 'partition')}, where the file has {earlier.partitions:,}",
        )
    counts = {
        "added": len(plan.nodes) - len(pairs),
        "removed": len(earlier.nodes) - len(pairs),
        "renamed": sum(plan.nodes[i].name != earlier.nodes[j].name for i, j in pairs.items()),
    }
    for code, count in counts.items():
        if count:
            yield Finding(code=code, message=f"{counted(count, 'node')} {code}")
    for node in plan.nodes:
        was = earlier.nodes[pairs[node.id]] if node.id in pairs else None
        if change := _change(was, node):
            yield Finding(code=change[0], message=f"{_named(node)} {change[1]}", node=node.id)


def _change(was: StoredNode | None, node: PlannedNode) -> tuple[str, str] | None:
    """A finding's code, and the words that follow the node's name."""
    now = _PLACES[node.placement]
    lowering = node.lowering or ()
    moved = f"was {_PLACES[was.placement]}, and is now {now}" if was else f"is new, and {now}"
    before = was.placement if was else None
    if node.placement in OFF_DEVICE and before not in (node.placement, "unsupported"):
        return "off_device", f"{moved}: {_why(node)}"
    if not node.exact and (not was or was.exact or not set(lowering) <= set(was.lowering)):
        return "inexact", f"has a new inexact lowering, {' + '.join(lowering)}: {node.note}"
    if was is None:
        return None
    if before != node.placement:
        return "on_device" if node.placement == "device" else "moved", moved
    if node.exact and not was.exact:
        return "exact", "is now exact"
    if lowering != was.lowering:
        ways = [" + ".join(way) or "none" for way in (was.lowering, lowering)]
        return "lowering", f"had the lowering {ways[0]}, and now has {ways[1]}"
    if {reason.code for reason in node.reasons} != set(was.reasons):
        return "reasons", f"is still {now}, now for other reasons: {_why(node)}"
    return None


def _named(node: PlannedNode) -> str:
    return describe(node.id, node.name, node.op)


def _why(node: PlannedNode) -> str:
    return "; ".join(reason.message for reason in node.reasons)
