"""assert_delegated: fails a test, with the device's reasons, if nodes are not on the device."""

from collections.abc import Iterable

from delegate.ops.names import answers_to
from delegate.planner.plan import Plan, PlannedNode
from delegate.session.delegate import Delegate
from delegate.session.loading import ModelLike
from delegate.text import counted, quoted, suggestion

Selection = str | int | Iterable[str | int]
"""Op names, the file's or ours in any letter case, node names and node ids."""


def assert_delegated(
    plan: Plan | ModelLike,
    *nodes: Selection,
    device: Delegate | None = None,
    allow_cpu: Selection = (),
    partitions: int | None = None,
) -> None:
    """Raises AssertionError unless the nodes are on the device.

    Args:
        plan: Such as `session.plan`. With `device`, a model: what `load` takes or returns.
        nodes: Op names, node names and ids. Each must match a node. Without any, no node may be
            `cpu` or `unsupported`, and at least one must be on the device.
        device: Plans the model.
        allow_cpu: The nodes that are excused.
        partitions: How many partitions there must be.
    """
    __tracebackhide__ = True  # pytest then points at the test's own line
    plan = _planned(plan, device)
    wanted, excused = _entries(nodes), _entries([allow_cpu])
    problems = [
        f"the model has no node {quoted(entry)}{suggestion(str(entry), _words(plan))}"
        for entry in wanted
        if not any(_matches(node, [entry]) for node in plan.nodes)
    ]
    for node in plan.nodes:
        due = _matches(node, wanted) if wanted else node.placement not in ("host", "folded")
        if due and node.placement != "device" and not _matches(node, excused):
            problems.append(str(node))
    if not plan.partitions and not problems:
        problems = ["no node is on the device", *map(str, plan.nodes)]
    if partitions not in (None, len(plan.partitions)):
        problems.append(f"it has {counted(len(plan.partitions), 'partition')}, not {partitions}")
        problems += [str(n) for n in plan.nodes if n.placement == "cpu" and str(n) not in problems]
    if problems:
        raise AssertionError(
            "\n  ".join([f"not delegated as expected; {plan.summary()}", *problems])
        )


def _planned(subject: Plan | ModelLike, device: Delegate | None) -> Plan:
    if isinstance(subject, Plan):
        if device is not None:
            raise TypeError("a Plan has its device already; give device only with a model")
        return subject
    if device is None:
        raise TypeError(
            "expected a Plan, such as session.plan, or a model and a device,"
            f" not {type(subject).__name__}"
        )
    return device.plan(subject)


def _entries(selections: Iterable[Selection]) -> list[str | int]:
    entries: list[str | int] = []
    for selection in selections:
        if isinstance(selection, Iterable) and not isinstance(selection, str):
            entries += selection
        else:
            entries.append(selection)
    return entries


def _matches(node: PlannedNode, entries: Iterable[str | int]) -> bool:
    return any(
        entry in (node.id, node.name) or answers_to(str(entry), node.op, node.ops)
        for entry in entries
    )


def _words(plan: Plan) -> list[str]:
    return [word for node in plan.nodes for word in (node.name, node.op, *node.ops)]
