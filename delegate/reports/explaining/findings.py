"""What `explain` finds, as text and as JSON."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from delegate.device.protocol import Reason
from delegate.errors import ConfigError
from delegate.files import PathName
from delegate.graph.graph import written_in
from delegate.graph.scopes import own_name
from delegate.ir.tensors import format_shape
from delegate.planner.plan import FORMAT_VERSION, Plan, PlannedNode, PlannedOperation
from delegate.planner.workload import OFF_DEVICE
from delegate.reports.estimating.figures import Estimate
from delegate.reports.explaining.causes import without_context
from delegate.reports.naming import first_few
from delegate.reports.toolchain_findings import ToolchainFindings
from delegate.reports.wiring import Wiring
from delegate.text import counted, printable, quoted, suggestion, table

_SMALL_MODEL = 50
"""Up to so many nodes are listed one by one."""
_MOST_GROUPS = 8
_MOST_NAMED = 3
_LONGEST_MESSAGE = 160


@dataclass(frozen=True, kw_only=True)
class ReasonGroup:
    """The nodes that are off the device for one reason, but for tensor names and found values."""

    code: str
    message: str
    """That of the first node."""
    varies: bool
    """Whether another node's message has other names or values."""
    nodes: tuple[int, ...]
    work: int


@dataclass(frozen=True, kw_only=True)
class Advice:
    """What to do about one reason."""

    message: str
    nodes: tuple[int, ...]
    """Those that have the reason."""
    action: str


@dataclass(frozen=True, kw_only=True)
class Blocker:
    """What removing a reason would gain, or several that hold back the same nodes."""

    reasons: tuple[Reason, ...]
    advice: tuple[Advice, ...] = ()
    """One for each reason."""
    nodes: tuple[int, ...]
    """Those that nothing else would hold back, but for limits on partitions."""
    gained_work: int
    gained_nodes: int
    gained_cycles: int | None = None
    """Roughly what the host and the crossings would save. None if the device states no host."""
    partitions_after: int
    replanned: bool
    """Whether the device was asked again. If not, its memory and inserted ops are left out."""


@dataclass(frozen=True, kw_only=True)
class ModuleShare:
    module: str | None
    nodes: tuple[int, ...]
    off_device: tuple[int, ...]
    work: int


@dataclass(frozen=True, kw_only=True)
class Quantizing:
    """The advice for a float model on a device that takes integers."""

    precision: str
    share: float
    """Of the work, that would then be on the device."""
    command: str

    def __str__(self) -> str:
        part = share(round(self.share * 10**6), 10**6)
        return (
            f"The model needs quantizing to {self.precision}, which puts {part} of the work on"
            f" the device: {printable(self.command)}"
        )


@dataclass(frozen=True, kw_only=True)
class NodeTrail:
    """One node's way through each lowering and verdict."""

    device: str
    node: PlannedNode
    operations: tuple[PlannedOperation, ...]
    """Those that run on the device for it."""

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **_plain(self)}

    def __str__(self) -> str:
        node = self.node
        lines = [f"{node.title()}, with {self.device}"]
        shapes = " ".join(map(format_shape, node.output_shapes)) or "none"
        lines.append(f"Subgraph {node.subgraph}. Output: {shapes}")
        for number, attempt in enumerate(node.tried, 1):
            lines.append(f"{number}. {lowered_by(attempt.lowering)}: refused")
            lines += [f"     [{reason.code}] {reason.message}" for reason in attempt.reasons]
        if node.placement == "device":
            lines.append(f"{len(node.tried) + 1}. {lowered_by(node.lowering)}: accepted")
            lines += [f"     {_emitted(operation, node.id)}" for operation in self.operations]
        where = "".join(f", partition {number}" for number in node.partitions)
        lines.append(f"Placement: {node.placement}{where}")
        said = {without_context(reason) for attempt in node.tried for reason in attempt.reasons}
        lines += [
            f"     [{reason.code}] {reason.message}"
            for reason in node.reasons
            if without_context(reason) not in said
        ]
        if node.note:
            lines.append(f"Not exact: {node.note}")
        return "\n".join(map(printable, lines))


@dataclass(frozen=True)
class NodeTrails:
    """One node's trail on each of several devices."""

    trails: tuple[NodeTrail, ...]

    def to_dict(self) -> dict[str, Any]:
        devices = [trail.to_dict() for trail in self.trails]
        return {"format_version": FORMAT_VERSION, "devices": devices}

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.trails))


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """`str(explanation)` is for people, and `to_dict()` is the plan's with more keys.

    Work is multiply-adds and element visits at the planned shapes. A loop counts each iteration, or
    once if the data decides their number.
    """

    plan: Plan
    node_work: tuple[int, ...]
    """By node id."""
    crossing_bytes: int
    """What enters and leaves the partitions."""
    reason_groups: tuple[ReasonGroup, ...]
    """Those with the most work first."""
    blockers: tuple[Blocker, ...]
    """The one to fix first comes first."""
    quantizing: Quantizing | None = None
    """If it is set, the groups and blockers are those that would remain after it."""
    toolchain: ToolchainFindings | None = None
    """What the device's own compiler says of the plan, if it has one."""
    _wiring: Wiring = field(repr=False, compare=False)

    @property
    def work(self) -> int:
        return sum(self.node_work)

    @property
    def device_work(self) -> int:
        return sum(self.node_work[n.id] for n in self.plan.nodes if n.placement == "device")

    def follow(self, node: int | str) -> NodeTrail:
        """The trail of the node with that id, or else that name."""
        found = _find(self.plan.nodes, str(node))
        emitted = (op for i in found.partitions for op in self.plan.partitions[i].operations)
        own = tuple(operation for operation in emitted if found.id in operation.nodes)
        return NodeTrail(device=self.plan.device, node=found, operations=own)

    def to_dict(self) -> dict[str, Any]:
        on_device, computing = _node_counts(self.plan)
        summary = {
            "device_nodes": on_device,
            "computing_nodes": computing,
            "device_work": self.device_work,
            "work": self.work,
            "partitions": len(self.plan.partitions),
            "crossing_bytes": self.crossing_bytes,
        }
        found = ("node_work", "reason_groups", "blockers", "quantizing", "toolchain")
        return {
            **self.plan.to_dict(),
            "summary": summary,
            "modules": _plain(self.modules()),
            **{key: _plain(getattr(self, key)) for key in found},
        }

    def write_html(self, path: PathName, *, estimate: Estimate | None = None) -> None:
        """Saves the graph and the findings as a page.

        Args:
            estimate: Adds the time of a run, and each node's cost.
        """
        from delegate.reports.html.graph_page import write_graph_page  # it imports this module

        write_graph_page(self, self._wiring, path, estimate)

    def modules(self) -> list[ModuleShare]:
        """In the order of the model. A node counts for its innermost module alone."""
        members: dict[str, list[PlannedNode]] = {}
        for node in self.plan.nodes:
            if node.placement != "folded":
                members.setdefault(node.module or "", []).append(node)
        return [
            ModuleShare(
                module=module or None,
                nodes=tuple(n.id for n in nodes),
                off_device=tuple(n.id for n in nodes if n.placement in OFF_DEVICE),
                work=sum(self.node_work[n.id] for n in nodes),
            )
            for module, nodes in members.items()
        ]

    def _module_rows(self) -> Iterator[Sequence[str]]:
        yield "Module", "Nodes", "Work", "Off the device"
        for each in self.modules():
            off = named_nodes(self.plan, each.off_device) if each.off_device else ""
            yield each.module or "(top)", f"{len(each.nodes):,}", share(each.work, self.work), off

    def text(self, *, every_node: bool = False, by_module: bool = False) -> str:
        """The findings, and the plan's tables if the model is small or `every_node` is set."""
        plan = self.plan
        lines = [str(self.quantizing)] if self.quantizing else []
        lines.append(plan.summary())
        if plan.partitions:
            lines.append(
                f"On the device: {share(*_node_counts(self.plan))} of the nodes that compute and"
                f" {share(self.device_work, self.work)} of the work."
                f" {counted(self.crossing_bytes, 'byte')} cross in a run."
            )
        if self.toolchain:
            lines += self.toolchain.lines()
        lines += [*plan.cautions(), *self._group_lines(), *self._blocker_lines()]
        if by_module:
            return "\n".join([*lines, "", *table(self._module_rows())])
        if every_node or (len(plan.nodes) <= _SMALL_MODEL and not self.quantizing):
            return "\n".join([*lines, *plan.details()])
        if inexact := [node.id for node in plan.nodes if not node.exact]:
            lines += ["", f"Not exact: {named_nodes(self.plan, inexact)}"]
        return "\n".join([*lines, "", "--all lists every node, and --node ID follows one."])

    def __str__(self) -> str:
        return self.text()

    def _group_lines(self) -> Iterator[str]:
        if self.reason_groups:
            yield ""
            yield (
                "What would stay on the CPU:"
                if self.quantizing
                else "Why nodes are not on the device:"
            )
        for group in self.reason_groups[:_MOST_GROUPS]:
            suffix = " (and the like)" if group.varies else ""
            yield f"  {_short(group.message)}{suffix}"
            nodes = named_nodes(self.plan, group.nodes)
            yield f"      {share(group.work, self.work)} of the work: {nodes}"
        if rest := self.reason_groups[_MOST_GROUPS:]:
            ids = {node_id for group in rest for node_id in group.nodes}
            yield f"  and {counted(len(rest), 'more reason')}, for {counted(len(ids), 'node')}"

    def _blocker_lines(self) -> Iterator[str]:
        if self.blockers:
            yield from ("", "Then fix this:" if self.quantizing else "Fix this first:")
        for number, blocker in enumerate(self.blockers, 1):
            lead = f"  {number}."
            for advice in blocker.advice[:_MOST_NAMED]:
                yield f"{lead} {_short(advice.message)}"
                yield f"      {what_to_do(self.plan, advice)}"
                lead = "     together with:"
            if rest := blocker.advice[_MOST_NAMED:]:
                yield f"     and {counted(len(rest), 'more reason')}; --json has all"
            yield f"      {self._gain(blocker)}"

    def _gain(self, blocker: Blocker) -> str:
        nodes = "node" if abs(blocker.gained_nodes) == 1 else "nodes"
        gain = (
            f"gains {share(blocker.gained_work, self.work)} of the work,"
            f" {blocker.gained_nodes:+,} {nodes},"
            f" partitions {len(self.plan.partitions):,} -> {blocker.partitions_after:,}"
        )
        if (blocker.gained_cycles or 0) > 0:
            gain += f", about {blocker.gained_cycles:,} cycles"
        return gain


@dataclass(frozen=True)
class SideBySide:
    """The explanations of one model on several devices."""

    explanations: tuple[Explanation, ...]

    def __post_init__(self) -> None:
        if len({tuple(n.op for n in each.plan.nodes) for each in self.explanations}) != 1:
            raise ConfigError("side by side go one or more explanations, all of the same model")

    def to_dict(self) -> dict[str, Any]:
        devices = [each.to_dict() for each in self.explanations]
        return {"format_version": FORMAT_VERSION, "devices": devices}

    def follow(self, node: int | str) -> NodeTrails:
        """The trail on each device of the node with that id, or else that name."""
        return NodeTrails(tuple(each.follow(node) for each in self.explanations))

    def text(self, *, every_node: bool = False, by_module: bool = False) -> str:
        if by_module:
            return "\n\n".join(each.text(by_module=True) for each in self.explanations)
        plans = [each.plan for each in self.explanations]
        names = [plan.device for plan in plans]
        labels = ("", "Nodes on it", "Work on it", "Partitions", "Bytes crossing", "Not exact")
        lines = table(zip(labels, *map(_column, self.explanations), strict=True))
        rows = list(zip(*(plan.nodes for plan in plans), strict=True))
        if every_node or len(rows) <= _SMALL_MODEL:
            cells = (
                (str(r[0].id), r[0].op, _short(own_name(r[0].name), 48), *map(_where, r))
                for r in rows
            )
            lines += ["", *table([("Node", "Op", "Name", *names), *cells])]
        else:
            lines += ["", *table([("Op", "Nodes", *names), *_by_op(rows)])]
        if firsts := [each for each in self.explanations if each.blockers or each.quantizing]:
            lines += ["", "Fix this first:"]
        for each in firsts:
            if each.quantizing:
                lines.append(f"  {printable(each.plan.device)}: {each.quantizing}")
                continue
            best = each.blockers[0]
            first, *others = best.advice
            what = _short(first.message)
            if others:
                what += f" (and {len(others)} more)"
            gain = share(best.gained_work, each.work)
            lines.append(f"  {printable(each.plan.device)}, to gain {gain} of the work: {what}")
            lines.append(f"      {what_to_do(each.plan, first)}")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.text()


def named_nodes(plan: Plan, ids: Sequence[int]) -> str:
    """Such as: 3 TANH, 1 ADD (nodes 2, 5, 7, ...)."""
    nodes = [plan.nodes[node_id] for node_id in ids]
    ops = Counter(node.op for node in nodes).most_common()
    kinds = _some([f"{count:,} {_short(op, 32)}" for op, count in ops])
    noun = "nodes" if len(ids) > 1 else "node"
    text = f"{kinds} ({noun} {_some(list(map(str, ids)))})"
    places = dict.fromkeys(written_in(n.module, n.source).strip() for n in nodes if n.source)
    return f"{text} {_some(list(places))}" if places else text


def what_to_do(plan: Plan, advice: Advice) -> str:
    return f"{named_nodes(plan, advice.nodes)}: {printable(advice.action)}"


def _node_counts(plan: Plan) -> tuple[int, int]:
    """How many nodes are on the device, and how many compute anything in a run."""
    counts = Counter(node.placement for node in plan.nodes)
    return counts["device"], counts["device"] + counts["cpu"] + counts["unsupported"]


def _column(each: Explanation) -> tuple[str, ...]:
    on_device, computing = _node_counts(each.plan)
    return (
        each.plan.device,
        f"{on_device:,} of {computing:,}",
        share(each.device_work, each.work),
        f"{len(each.plan.partitions):,}",
        f"{each.crossing_bytes:,}",
        f"{sum(not node.exact for node in each.plan.nodes):,}",
    )


def _by_op(rows: Iterable[Sequence[PlannedNode]]) -> Iterator[Sequence[str]]:
    ops: dict[str, list[Sequence[PlannedNode]]] = {}
    for row in rows:
        ops.setdefault(row[0].op, []).append(row)
    for op, alike in sorted(ops.items(), key=lambda item: -len(item[1])):
        tallies = (Counter(n.placement for n in column) for column in zip(*alike, strict=True))
        cells = (
            ", ".join(f"{n:,} {where}" if len(t) > 1 else where for where, n in t.most_common())
            for t in tallies
        )
        yield op, f"{len(alike):,}", *cells


def _where(node: PlannedNode) -> str:
    return f"{node.placement} {','.join(map(str, node.partitions))}"


def _find(nodes: Sequence[PlannedNode], wanted: str) -> PlannedNode:
    found = [n for n in nodes if str(n.id) == wanted] or [n for n in nodes if n.name == wanted]
    if len(found) > 1:
        ids = _some([str(node.id) for node in found])
        raise ConfigError(f"{len(found):,} nodes are called {quoted(wanted)}; give an id: {ids}")
    if not found:
        near = "" if wanted.isdigit() else suggestion(wanted, (node.name for node in nodes))
        hint = near or f"; give a name, or an id below {len(nodes)}"
        raise ConfigError(f"there is no node {quoted(wanted)}{hint}")
    return found[0]


def lowered_by(lowering: Sequence[str] | None) -> str:
    return f"Lowered by {' + '.join(lowering)}" if lowering else "As it is"


def _emitted(operation: PlannedOperation, node_id: int) -> str:
    others = [str(other) for other in operation.nodes if other != node_id]
    inserted = f", inserted for {operation.inserted}" if operation.inserted else ""
    noun = "nodes" if len(others) > 1 else "node"
    shared = f", shared with {noun} {_some(others)}" if others else ""
    return f"{operation.op}{inserted}{shared}"


def share(part: int, whole: int) -> str:
    """Only all is 100%, and only none is 0%."""
    if part in (0, whole):
        return "100%" if part else "0%"
    return "<0.1%" if part * 1000 < whole else f"{min(part / whole, 0.999):.1%}"


def _some(words: Sequence[str]) -> str:
    return first_few(words, _MOST_NAMED)


def _short(text: str, most: int = _LONGEST_MESSAGE) -> str:
    """Cuts the middle, since a message ends with what is allowed."""
    text = printable(text)
    half = (most - 3) // 2
    return text if len(text) <= most else f"{text[:half]}...{text[-half:]}"


def _plain(value: object) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value))
