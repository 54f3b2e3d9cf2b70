"""One graph at one set of shapes, placed and prepared around whatever the device fails to take."""

import threading
import time
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from delegate.device.client.failures import (
    LOST,
    TRANSIENT,
    DeadlineError,
    FatalError,
    StillLostError,
)
from delegate.device.client.health import pause
from delegate.device.protocol import Reason
from delegate.errors import DeviceError
from delegate.graph.shape_inference import ShapeInference
from delegate.planner.linker import LoweredPartition
from delegate.planner.partitioning import Cutter, cut
from delegate.planner.placement import Schedule, candidates, place
from delegate.planner.planning import require_full
from delegate.session.fallbacks import Call, Fallback, FallbackLog, describe
from delegate.session.link import Link
from delegate.session.pipeline import Pipeline, RunContext, Values
from delegate.session.progress import CannotTellError
from delegate.session.recovery import Partition

_MOST_ROUNDS = 32
"""Each round plans the graph again. Past these, a failure moves all that is left."""
_TIMEOUTS_OF_REST = 10
"""A run that plans again may wait out a timeout, so after one, that is seldom tried."""


class Draft:
    """One attempt at a schedule, and the failures that have shaped it."""

    def __init__(self, inference: ShapeInference, link: Link, failed: dict[int, Reason]) -> None:
        self._inference, self._target = inference, link.target
        self.failed = failed.copy()
        """Why each node that a failure has moved is on the CPU."""
        self.lasting = failed.copy()
        """Those of them that another attempt would not bring back."""
        self.events: list[Fallback] = []
        self.passing: list[Fallback] = []
        self.timed_out = self.is_cached = self.refresh = False
        self._rounds = 0

    def place(self, cutter: Cutter = cut) -> Schedule:
        while True:
            self._rounds += 1
            target = self._target.with_cache(refresh=self.refresh)
            try:
                schedule = place(self._inference, target, self.failed, cutter)
            except DeviceError as error:
                self.absorb("supported_operations", error)
                continue
            self.is_cached = bool(target.cache and target.cache.hits)
            return schedule

    def absorb(self, call: Call, error: DeviceError, others: Iterable[int] = ()) -> bool:
        """Moves the nodes at fault to the CPU. True if that is all, `others` included."""
        if isinstance(error, FatalError) or self._target.options.on_error == "raise":
            raise error
        is_lost = error.code in LOST or isinstance(error, StillLostError)
        is_total = (
            is_lost
            or self._rounds > _MOST_ROUNDS
            or (self.timed_out and isinstance(error, DeadlineError))  # not one for each partition
            or (call == "supported_operations" and not error.operations)
        )
        event = describe(call, error, self._target, tuple(self._inference.tensors))
        if is_total:
            event = replace(event, nodes=tuple(sorted({*event.nodes, *others})))
        reason = Reason("device_failed", f"{call} failed on {self._target.info.name}: {error}")
        nodes = candidates(self._inference, self._target) if is_total else error.nodes
        moved = {node_id: reason for node_id in nodes if node_id not in self.failed}
        self.failed |= moved
        self.events.append(event)
        if is_lost or error.code in TRANSIENT:
            self.passing.append(event)
            self.timed_out |= isinstance(error, DeadlineError)
        else:
            self.lasting |= moved
        return is_total


class Deployment:
    """Placed when it is made, and ready once it is prepared.

    While nodes are on the CPU for a failure that may pass, it is *provisional*: each run repeats
    the event, and now and then one plans again. The others go on meanwhile.
    """

    def __init__(self, inference: ShapeInference, link: Link | None, log: FallbackLog) -> None:
        self._inference, self._link, self._log = inference, link, log
        self._draft = Draft(inference, link, {}) if link else None
        self.schedule = self._draft.place() if self._draft else place(inference, None)
        self._partitions: dict[Hashable, Partition] = {}
        self._passing: Sequence[Fallback] = ()
        self._attempts = self._outages = self._users = 0
        self._due = 0.0
        self._lock, self._planning = threading.Lock(), threading.Lock()
        self._closed = False

    def prepare(self) -> None:
        if not (self._link and self._draft):
            self._pipeline = Pipeline(self.schedule, [])
            return
        try:
            self._settle(self._link, self._draft, self.schedule)
            self._sweep()
            for event in self._draft.events:
                self._log.add(event)
        except BaseException:
            self.close()
            raise

    def run(self, batch: Sequence[Values], contexts: Sequence[RunContext]) -> list[Values]:
        if not self._passing:
            return self._pipeline.run(batch, contexts)
        if contexts[0].progress.is_look_ahead:
            raise CannotTellError
        with self._lock:
            self._users += 1
        try:
            for progress in (context.progress for context in contexts):
                if self not in progress.fallen:
                    progress.fallen.add(self)
                    for event in self._try_again():
                        self._log.add(event)
            return self._pipeline.run(batch, contexts)
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._sweep()

    def close(self) -> None:
        self._closed = True
        for partition in self._partitions.copy().values():
            partition.close()

    def _try_again(self) -> Sequence[Fallback]:
        """Plans again if it is time to. Returns this run's events."""
        link = self._link
        assert link
        if not self._planning.acquire(blocking=False):
            return self._passing
        try:
            assert self._draft
            link.check_health()
            is_due = time.monotonic() >= self._due or link.health.outages != self._outages
            if not self._passing or link.health.lost or not is_due:
                return self._passing
            draft = Draft(self._inference, link, self._draft.lasting)
            self._settle(link, draft, draft.place())
            return draft.events
        finally:
            self._planning.release()

    def _settle(self, link: Link, draft: Draft, schedule: Schedule) -> None:
        options = link.target.options
        while True:
            if options.require_full:
                require_full([schedule])
            if self._prepare_all(link, draft, schedule):
                break
            schedule = draft.place()
        partitions = [self._partitions[_key(lowered)] for lowered in schedule.partitions]
        self._pipeline = Pipeline(schedule, partitions)
        self.schedule, self._draft = schedule, draft
        rest = pause(self._attempts) if self._attempts else 0
        if draft.timed_out:
            rest = max(rest, _TIMEOUTS_OF_REST * options.prepare_timeout)
        self._due, self._outages = time.monotonic() + rest, link.health.outages
        self._attempts += 1
        self._passing = draft.passing  # last, since a run that finds none takes no lock
        if self._closed:
            self.close()

    def _prepare_all(self, link: Link, draft: Draft, schedule: Schedule) -> bool:
        """False if the schedule has to change. Partitions that stay as they are, stay prepared."""
        if not self._passing:  # nothing runs yet, and the device may need the room
            self._sweep(schedule)
        succeeded = True
        for lowered in schedule.partitions:
            if (key := _key(lowered)) in self._partitions:
                continue
            partition = Partition(link, lowered, self._inference.graph, self._log)
            try:
                partition.prepare()
            except DeviceError as error:
                if draft.is_cached and _may_be_a_refusal(error):
                    draft.refresh = True
                    return False
                everyone = (node for other in schedule.partitions for node in other.nodes)
                if draft.absorb("prepare", error, everyone):
                    return False
                succeeded = False
            else:
                self._partitions[key] = partition
        return succeeded

    def _sweep(self, schedule: Schedule | None = None) -> None:
        """Frees the partitions of earlier schedules."""
        wanted = set(map(_key, (schedule or self.schedule).partitions))
        for key in self._partitions.keys() - wanted:
            self._partitions.pop(key).close()


def _may_be_a_refusal(error: DeviceError) -> bool:
    return not isinstance(error, FatalError) and error.code not in (*LOST, *TRANSIENT)


def _key(lowered: LoweredPartition) -> Hashable:
    """Equal for the same nodes, lowered in the same way, between the same tensors."""
    ops = tuple(operation.op for operation in lowered.model.operations)
    types = tuple((operand.dtype, operand.shape) for operand in lowered.model.operands)
    return lowered.op_map, lowered.inputs, lowered.outputs, ops, types
