"""How a model does on a device, before a fit and after it."""

from collections.abc import Mapping
from dataclasses import dataclass

from delegate.planner import workload
from delegate.planner.placement import Schedule
from delegate.planner.plan import Plan
from delegate.planner.planning import Planning
from delegate.reports.estimating.estimation import estimate_planned


@dataclass(frozen=True, kw_only=True)
class PlanSummary:
    """How a model does on the device. A figure that is not known is None."""

    device_share: float
    """The share of the work that is on the device, with each iteration of a loop counted."""
    cpu_nodes: int
    partitions: int
    total_cycles: int | None
    """For the device and its host."""
    working_bytes: int | None
    file_bytes: int
    top1: float | None = None


def summarize_plan(
    planning: Planning, schedules: Mapping[int, Schedule], size: int
) -> tuple[PlanSummary, Plan]:
    plan = planning.report(schedules)
    work = workload.work_in_a_run(schedules, planning.signature.graph)
    on_device = workload.total(work, (node.id for node in plan.nodes if node.placement == "device"))
    is_costed = plan.partitions and planning.target and planning.target.info.timing
    summary = PlanSummary(
        device_share=on_device / (sum(work.values()) or 1),
        cpu_nodes=sum(node.placement in workload.OFF_DEVICE for node in plan.nodes),
        partitions=len(plan.partitions),
        total_cycles=estimate_planned(planning, planning.target, schedules).total_cycles
        if is_costed
        else None,
        working_bytes=max((partition.working_bytes for partition in plan.partitions), default=None),
        file_bytes=size,
    )
    return summary, plan
