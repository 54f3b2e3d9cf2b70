"""Places a graph again around the nodes that a device fails on, for sessions and reports alike."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

from delegate.device.client.failures import (
    LOST,
    TRANSIENT,
    DeadlineError,
    FatalError,
    StillLostError,
)
from delegate.device.protocol import Reason
from delegate.errors import DeviceError
from delegate.graph.shape_inference import ShapeInference
from delegate.planner.linker import LoweredPartition
from delegate.planner.partitioning import Cutter, cut
from delegate.planner.placement import Schedule, candidates, place, require_full
from delegate.planner.target import Target

PlanningCall = Literal["supported_operations", "prepare"]

_DEVICE_FAILED = "device_failed"
_MOST_ROUNDS = 32
"""Each round plans the graph again. Past these, a failure moves all that is left."""


class Preparer(Protocol):
    """Holds one graph's partitions on the device."""

    def prepare_partition(self, lowered: LoweredPartition) -> None:
        """Does nothing if it holds that one. Raises DeviceError in terms of the graph's nodes."""

    def make_room(self, schedule: Schedule) -> None:
        """May free the partitions that this schedule lacks."""


@dataclass(frozen=True)
class FailedCall:
    call: PlanningCall
    error: DeviceError
    """Its `nodes` are those that the device blamed, or else all that the call was about."""
    may_pass: bool


class Replanning:
    """One attempt at a schedule, and the failures that have shaped it.

    A session must run whatever happens. A report speaks of the model, so it raises the failures
    that say nothing of that: one that may pass, and a query's that blames no operation. A report
    also leaves `cache_dir` alone, since it may prepare nothing that would show a stale answer.
    """

    def __init__(
        self,
        inference: ShapeInference,
        target: Target,
        withheld: Mapping[int, Reason] | None = None,
        *,
        is_for_session: bool = False,
    ) -> None:
        self.inference = inference
        self.target = target.remembering()
        self._is_for_session = is_for_session
        self._withheld = dict(withheld or {})
        """Why each node is kept from the device, by the caller or by a failure."""
        self.lasting = dict(self._withheld)
        """Those of them that another attempt would not bring back."""
        self.failures: list[FailedCall] = []
        self.timed_out = False
        self._is_cached = False
        self._distrusts_cache = False
        self._rounds = 0

    def place(self, cutter: Cutter = cut) -> Schedule:
        """A schedule whose queries have all been answered."""
        while True:
            self._rounds += 1
            target = self.target
            if self._is_for_session:
                target = target.with_cache(refresh=self._distrusts_cache)
            try:
                schedule = place(self.inference, target, self._withheld, cutter)
            except DeviceError as error:
                self._absorb("supported_operations", error)
                continue
            self._is_cached = bool(target.cache and target.cache.hits)
            return schedule

    def prepare(self, schedule: Schedule, preparer: Preparer) -> Schedule:
        """That schedule or a later one, whose partitions the preparer all holds."""
        while True:
            if self.target.options.require_full:
                require_full([schedule])
            if self._prepare_all(schedule, preparer):
                return schedule
            schedule = self.place()

    def _prepare_all(self, schedule: Schedule, preparer: Preparer) -> bool:
        """False if the schedule has to change. Partitions that stay as they are, stay prepared."""
        preparer.make_room(schedule)
        succeeded = True
        for lowered in schedule.partitions:
            try:
                preparer.prepare_partition(lowered)
            except DeviceError as error:
                if self._is_cached and _may_be_a_refusal(error):
                    self._distrusts_cache = True
                    return False
                everyone = (node for other in schedule.partitions for node in other.nodes)
                if self._absorb("prepare", error, everyone):
                    return False
                succeeded = False
        return succeeded

    def _absorb(self, call: PlanningCall, error: DeviceError, others: Iterable[int] = ()) -> bool:
        """Moves the nodes at fault to the CPU. True if that is all, `others` included."""
        if isinstance(error, FatalError) or self.target.options.on_error == "raise":
            raise error
        is_lost = error.code in LOST or isinstance(error, StillLostError)
        may_pass = is_lost or error.code in TRANSIENT
        is_blameless_query = call == "supported_operations" and not error.operations
        if (may_pass or is_blameless_query) and not self._is_for_session:
            raise error
        is_total = (
            is_lost
            or is_blameless_query
            or self._rounds > _MOST_ROUNDS
            or (self.timed_out and isinstance(error, DeadlineError))  # not one for each partition
        )
        reason = Reason(_DEVICE_FAILED, f"{call} failed on {self.target.info.name}: {error}")
        nodes = candidates(self.inference, self.target) if is_total else error.nodes
        moved = {node_id: reason for node_id in nodes if node_id not in self._withheld}
        self._withheld |= moved
        if may_pass:
            self.timed_out |= isinstance(error, DeadlineError)
        else:
            self.lasting |= moved
        concerned = tuple(sorted({*error.nodes, *others})) if is_total else error.nodes
        # A copy, since a traceback would keep the abandoned models in memory.
        kept = DeviceError(error.code, error.message, nodes=concerned)
        self.failures.append(FailedCall(call, kept, may_pass))
        return is_total


def place_again(schedule: Schedule, target: Target) -> Schedule:
    """The same graph on a variant of its device, which fails on the same nodes."""
    failed = {
        node_id: reason
        for node_id, (_, reasons) in schedule.placements.items()
        for reason in reasons
        if reason.code == _DEVICE_FAILED
    }
    return Replanning(schedule.inference, target, failed).place()


def partition_key(lowered: LoweredPartition) -> Hashable:
    """Equal for the same nodes, lowered in the same way, between the same tensors."""
    ops = tuple(operation.op for operation in lowered.model.operations)
    types = tuple((operand.dtype, operand.shape) for operand in lowered.model.operands)
    return lowered.op_map, lowered.inputs, lowered.outputs, ops, types


def _may_be_a_refusal(error: DeviceError) -> bool:
    return not isinstance(error, FatalError) and error.code not in (*LOST, *TRANSIENT)
