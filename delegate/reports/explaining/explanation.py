"""Plans a model, and works out why nodes are off the device and what to fix first."""

from collections.abc import Mapping, Sequence
from typing import Any

from delegate.device.protocol import Reason
from delegate.graph.host.custom import CustomOps
from delegate.planner import workload
from delegate.planner.interface import ShapesByName
from delegate.reports.explaining.causes import Cause, cause_of, real_reasons
from delegate.reports.explaining.findings import Explanation, ReasonGroup
from delegate.reports.explaining.forecast import forecast
from delegate.reports.toolchain_findings import toolchain_findings
from delegate.reports.wiring import wiring
from delegate.session.delegate import Delegate, target_of
from delegate.session.loading import ModelLike, parse


def explain(
    model: ModelLike,
    device: Delegate | None,
    *,
    signature: str | None = None,
    input_shapes: ShapesByName | None = None,
    custom_ops: CustomOps | None = None,
    example_inputs: Any = None,
) -> Explanation:
    """Where each node would run and why. Nothing is run. None stands for the CPU."""
    target = target_of(device)
    parsed = parse(
        model,
        custom_ops=custom_ops,
        example_inputs=example_inputs,
        signature=signature,
        input_shapes=input_shapes,
    )
    parsed.check_not_compiled()
    planning = parsed.planning(target)
    schedules = planning.rehearsed_schedules()
    plan = planning.report(schedules)
    work = workload.work_in_a_run(schedules, planning.signature.graph)
    advice = forecast(planning, schedules.values(), plan, work)
    return Explanation(
        plan=plan,
        node_work=tuple(work.get(node.id, 0) for node in plan.nodes),
        crossing_bytes=workload.crossing_bytes(schedules.values()),
        reason_groups=_grouped(advice.reasons, work),
        blockers=advice.blockers,
        quantizing=advice.quantizing,
        toolchain=toolchain_findings(planning, schedules, plan),
        _wiring=wiring(planning, parsed),
    )


def _grouped(
    reasons: Mapping[int, Sequence[Reason]], work: Mapping[int, int]
) -> tuple[ReasonGroup, ...]:
    """What stands against a node's later lowerings is left to its trail."""
    messages: dict[Cause, dict[int, str]] = {}
    for node_id, own in reasons.items():
        for reason in real_reasons(own):
            messages.setdefault(cause_of(reason), {}).setdefault(node_id, reason.message)
    groups = (
        ReasonGroup(
            code=code,
            message=next(iter(by_node.values())),
            varies=len(set(by_node.values())) > 1,
            nodes=tuple(by_node),
            work=workload.total(work, by_node),
        )
        for (code, _), by_node in messages.items()
    )
    return tuple(sorted(groups, key=lambda group: (-group.work, -len(group.nodes))))
