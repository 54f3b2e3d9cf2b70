"""What all of a server's clients share: quotas, and the queue for workers.

Waiting requests are served by `priority`, then by arrival. A run has the priority that its model
was prepared with. Nothing running is pre-empted, and uploads and releases never wait. `priority`
and `preference` reach the device as keywords; the simulated device computes alike for all of them.

A request is abandoned when it is cancelled, its deadline passes, or its stream is lost. It leaves
the queue at once, and a running model stops before its next operation. A device of your own can
poll the keyword `abandoned`.
"""

import bisect
import itertools
import math
import threading
import time
from dataclasses import dataclass, field
from typing import get_args

from accelerator_server.rpc.limits import Limits
from delegate.device.protocol import Priority
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.device.wire.pieces import Bulk
from delegate.errors import DeviceError, ResultCode
from delegate.runtime.budget import Budget

_RANKS = {name: -rank for rank, name in enumerate(get_args(Priority))}


class Quota:
    def __init__(self, limits: Limits, key: str, what: str) -> None:
        self._limits, self._key, self._what = limits, key, what
        self._lock = threading.Lock()
        self.used = 0

    @property
    def room(self) -> int:
        return int(getattr(self._limits, self._key)) - self.used

    def take(self, amount: int = 1) -> None:
        with self._lock:
            if amount > self.room:
                raise self._limits.reached(self._key, self._what)
            self.used += amount

    def give_back(self, amount: int = 1) -> None:
        with self._lock:
            self.used -= amount


class Job:
    """A request that has been read and not yet answered."""

    __slots__ = ("arrival", "bulk", "cancelled", "deadline", "request", "wake")

    def __init__(self, request: pb.Request, bulk: Bulk | None = None) -> None:
        self.request, self.arrival = request, time.monotonic()
        self.bulk = bulk or Bulk()
        timeout = request.timeout_seconds
        self.deadline = self.arrival + timeout if timeout > 0 else math.inf
        self.cancelled = False
        self.wake: threading.Event | None = None

    def abandoned(self) -> bool:
        return self.cancelled or time.monotonic() >= self.deadline

    def cancel(self) -> None:
        self.cancelled = True
        if self.wake:
            self.wake.set()

    def why_abandoned(self) -> DeviceError:
        if time.monotonic() >= self.deadline:
            return DeviceError(ResultCode.MISSED_DEADLINE_TRANSIENT, "the request's time ran out")
        return DeviceError(ResultCode.INCOMPLETE, "the request was cancelled")


@dataclass(order=True)
class _Place:
    rank: int
    number: int
    wake: threading.Event = field(compare=False, default_factory=threading.Event)
    admitted: bool = field(compare=False, default=False)


class Workers:
    """Lets some jobs run at once. The others wait, by priority and then by arrival."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._queued_bytes = Quota(limits, "queue_bytes", "bytes of waiting requests")
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self.queue: list[_Place] = []
        self.running = 0

    def enter(self, job: Job, priority: str) -> None:
        """Waits for a turn, which `leave` ends. Raises DeviceError if the job gets none."""
        with self._lock:
            if self.running < self._limits.workers:
                self.running += 1
                return
        size = job.request.ByteSize() + sum(map(len, job.bulk.received))
        self._queued_bytes.take(size)
        try:
            self._wait(job, _Place(_RANKS.get(priority, _RANKS["medium"]), next(self._numbers)))
        finally:
            self._queued_bytes.give_back(size)

    def leave(self) -> None:
        with self._lock:
            self.running -= 1
            if self.queue:
                self._admit(self.queue.pop(0))

    def _wait(self, job: Job, place: _Place) -> None:
        job.wake = place.wake
        with self._lock:
            if self.running < self._limits.workers:
                self._admit(place)
            elif len(self.queue) < self._limits.queue:
                bisect.insort(self.queue, place)
            else:
                raise self._limits.reached("queue", "waiting requests")
        while not (place.admitted or job.abandoned()):
            place.wake.wait(min(job.deadline - time.monotonic(), threading.TIMEOUT_MAX))
        with self._lock:
            if not place.admitted:
                del self.queue[bisect.bisect_left(self.queue, place)]
                raise job.why_abandoned()

    def _admit(self, place: _Place) -> None:
        self.running += 1
        place.admitted = True
        place.wake.set()


class Capacity:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.clients = Quota(limits, "clients", "clients")
        self.models = Quota(limits, "total_models", "prepared models in all")
        self.constants = Quota(limits, "total_constant_bytes", "bytes of constants in all")
        self.budget = Budget(limits.tensor_bytes, limits.arena_bytes, limits.total_arena_bytes)
        self.workers = Workers(limits)
