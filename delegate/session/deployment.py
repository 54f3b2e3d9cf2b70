"""One graph at one set of shapes, placed and prepared around whatever the device fails to take."""

import threading
import time
from collections.abc import Hashable, Sequence

from delegate.device.client.health import pause
from delegate.errors import DeviceError, ResultCode
from delegate.graph.shape_inference import ShapeInference
from delegate.planner.linker import LoweredPartition
from delegate.planner.placement import Schedule, place
from delegate.planner.replanning import Replanning, partition_key
from delegate.session.fallbacks import Fallback, FallbackLog, describe, events_of
from delegate.session.link import Link
from delegate.session.pipeline import Pipeline, RunContext, Values
from delegate.session.progress import CannotTellError
from delegate.session.recovery import Partition

_TIMEOUTS_OF_REST = 10
"""A run that plans again may wait out a timeout, so after one, that is seldom tried."""


class Deployment:
    """Placed when it is made, and ready once it is prepared.

    While nodes are on the CPU for a failure that may pass, it is *provisional*: each run repeats
    the event, and now and then one plans again. The others go on meanwhile.
    """

    def __init__(self, inference: ShapeInference, link: Link | None, log: FallbackLog) -> None:
        self._inference, self._link, self._log = inference, link, log
        self._draft = Replanning(inference, link.target, is_for_session=True) if link else None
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
            for event in events_of(self._draft):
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

    def miss_deadline(self) -> None:
        """For a run that has timed out before its shapes were prepared: logs that, or raises."""
        assert self._link
        nodes = [n.id for each in self.schedule.segments if each.on_device for n in each.nodes]
        message = "the run has timed out before the device was ready for its new shapes"
        error = DeviceError(ResultCode.MISSED_DEADLINE_TRANSIENT, message, nodes=nodes)
        if not self._link.target.options.may_fall_back:
            raise error
        self._log.add(describe("prepare", error, self._link.target, tuple(self._inference.tensors)))

    def on_the_cpu(self, inference: ShapeInference) -> "Deployment":
        """The graph at other shapes, ready to run without a device."""
        other = Deployment(inference, None, self._log)
        other.prepare()
        return other

    def close(self) -> None:
        self._closed = True
        for partition in self._partitions.copy().values():
            partition.close()

    def prepare_partition(self, lowered: LoweredPartition) -> None:
        assert self._link
        if (key := partition_key(lowered)) not in self._partitions:
            partition = Partition(self._link, lowered, self._inference.graph, self._log)
            partition.prepare()
            self._partitions[key] = partition

    def make_room(self, schedule: Schedule) -> None:
        if not self._passing:  # nothing runs yet, and the device may need the room
            self._sweep(schedule)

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
            draft = Replanning(
                self._inference, link.target, self._draft.lasting, is_for_session=True
            )
            self._settle(link, draft, draft.place())
            return events_of(draft)
        finally:
            self._planning.release()

    def _settle(self, link: Link, draft: Replanning, schedule: Schedule) -> None:
        schedule = draft.prepare(schedule, self)
        partitions = [self._partitions[partition_key(lowered)] for lowered in schedule.partitions]
        self._pipeline = Pipeline(schedule, partitions)
        self.schedule, self._draft = schedule, draft
        rest = pause(self._attempts) if self._attempts else 0
        if draft.timed_out:
            rest = max(rest, _TIMEOUTS_OF_REST * link.target.options.prepare_timeout)
        self._due, self._outages = time.monotonic() + rest, link.health.outages
        self._attempts += 1
        # This comes last, since a run that finds none takes no lock.
        self._passing = events_of(draft, only_passing=True)
        if self._closed:
            self.close()

    def _sweep(self, schedule: Schedule | None = None) -> None:
        """Frees the partitions of earlier schedules."""
        wanted = set(map(partition_key, (schedule or self.schedule).partitions))
        for key in self._partitions.keys() - wanted:
            self._partitions.pop(key).close()
