"""How a model does on a device, before a fit and after it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from delegate.device.protocol import Reason
from delegate.planner import workload
from delegate.planner.placement import Schedule
from delegate.planner.plan import Plan
from delegate.planner.planning import Planning
from delegate.planner.toolchain.compiling import (
    CompiledModel,
    CompilerFailedError,
    compiled_model,
    unrunnable,
)
from delegate.reports.estimating.estimation import estimate_cycles
from delegate.reports.estimating.figures import Estimate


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


class PlacedModel:
    """A model on a device: as its compiler places it, or else as its verdicts forecast."""

    def __init__(self, planning: Planning) -> None:
        self._planning = planning
        self.forecast = planning.schedules()

    @cached_property
    def compiled(self) -> CompiledModel | None:
        """None if there is no compiler to ask."""
        return compiled_model(self._planning, self.forecast)

    @cached_property
    def failure(self) -> CompilerFailedError | None:
        try:
            _ = self.compiled and self.compiled.compilation
        except CompilerFailedError as error:
            return error
        return None

    @property
    def is_compiled(self) -> bool:
        return bool(self.compiled and not self.failure)

    @cached_property
    def schedules(self) -> Mapping[int, Schedule]:
        compiled = self.compiled
        if compiled and self.is_compiled and compiled.file is self._planning:
            return compiled.schedules
        return self.forecast

    @cached_property
    def plan(self) -> Plan:
        return self._planning.report(self.schedules)

    @cached_property
    def estimate(self) -> Estimate:
        return estimate_cycles(self._planning, self.forecast)

    def unrunnable(self) -> dict[int, Reason]:
        """By id, the nodes of a TFLite file that are left to a host which cannot run them."""
        if self.compiled and self.is_compiled:
            return self.compiled.unrunnable
        on_host = (node.id for node in self.plan.nodes if node.placement != "device")
        return unrunnable(self._planning, on_host)

    def summary(self, file_bytes: int) -> PlanSummary:
        plan = self.plan
        work = workload.work_in_a_run(self.schedules, self._planning.signature.graph)
        delegated = (node.id for node in plan.nodes if node.placement == "device")
        total_cycles = None
        if plan.partitions and not self.failure:
            total_cycles = self.estimate.total_cycles
        working_bytes = max((part.working_bytes for part in plan.partitions), default=None)
        if plan.partitions and self.compiled and self.is_compiled:
            working_bytes = self.compiled.compilation.working_bytes or None
        return PlanSummary(
            device_share=workload.total(work, delegated) / (sum(work.values()) or 1),
            cpu_nodes=sum(node.placement in workload.OFF_DEVICE for node in plan.nodes),
            partitions=len(plan.partitions),
            total_cycles=total_cycles,
            working_bytes=working_bytes,
            file_bytes=file_bytes,
        )
