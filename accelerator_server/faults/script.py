"""Decides which faults strike a call, and delays the call for as long as they say."""

import os
import random
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from accelerator_server.faults.data import Fault
from delegate.errors import DeviceError, ResultCode
from delegate.ir.model import AcceleratorModel
from delegate.ir.tensors import Array
from delegate.ops.names import ops_named

UNWATCHED_HANG_SECONDS = 60
"""A hang ends after this long if its caller has no way to say that it has given up."""
_POLL_SECONDS = 0.01
_PASSING = (
    ResultCode.DEAD_OBJECT,
    ResultCode.UNAVAILABLE_DEVICE,
    ResultCode.MISSED_DEADLINE_TRANSIENT,
    ResultCode.RESOURCE_EXHAUSTED_TRANSIENT,
)


class DropConnection(DeviceError):
    """A server ends the caller's stream abruptly, with no reply, when a device raises this."""

    def __init__(self, message: str = "the connection was dropped") -> None:
        super().__init__(ResultCode.DEAD_OBJECT, message)


@dataclass(frozen=True, eq=False)
class RecordedCall:
    """A call that reached a device."""

    name: str
    model: AcceleratorModel | None = field(default=None, repr=False)
    """For `execute` and `release`, the prepared model. None for `info` and `compile`."""
    inputs: tuple[Array, ...] = field(default=(), repr=False)
    options: Mapping[str, Any] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    """Those that have fired on this call."""

    @property
    def ops(self) -> list[str]:
        """The names of the model's operations, in order."""
        return [operation.op for operation in self.model.operations] if self.model else []

    def positions(self, op: str | None) -> list[int]:
        wanted = ops_named(op) if op else ()
        return [position for position, name in enumerate(self.ops) if name in wanted]


@dataclass(eq=False)
class Armed:
    """A fault in a script, with its own count of calls and its own random numbers."""

    fault: Fault
    dice: random.Random
    seen: int = 0
    fired: bool = False
    lifted: bool = False

    def is_due(self, call: RecordedCall) -> bool:
        fault = self.fault
        # Like any device, one that refuses an op will not prepare it either.
        concerned = call.name == fault.on or (
            (fault.kind, call.name) == ("refuse", "prepare")
            and (fault.call, fault.first, fault.probability) == (None, None, None)
        )
        if self.lifted or not concerned or (fault.op and not call.positions(fault.op)):
            return False
        self.seen += 1
        return (
            fault.call in (None, self.seen)
            and (fault.first is None or self.seen <= fault.first)
            and (fault.probability is None or self.dice.random() < fault.probability)
        )

    def fire(self, call: RecordedCall) -> None:
        self.fired = True
        call.faults.append(self.fault)


def _kill_this_process() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


class Script:
    """The faults of one server. Several devices may share it, and any thread may add to it."""

    def __init__(
        self,
        faults: Iterable[Fault] = (),
        *,
        die: Callable[[], None] = _kill_this_process,
        record: Callable[[RecordedCall], None] | None = None,
    ) -> None:
        self.die = die
        self.record = record
        self.armed: list[Armed] = []
        self.death = threading.Event()
        """Set when a server's death is only acted. Its next life has an event of its own."""
        self._lock = threading.RLock()  # a Delegate that is collected releases on any thread
        for fault in faults:
            self.add(fault)

    def add(self, fault: Fault) -> None:
        with self._lock:
            # One default seed for all would make faults of equal probability strike together.
            seed = len(self.armed) if fault.seed is None else fault.seed
            self.armed.append(Armed(fault, random.Random(seed)))

    def lift(self) -> None:
        """Ends the faults so far. Calls that they delay go on."""
        with self._lock:
            for armed in self.armed:
                armed.lifted = True

    def always_fails_to_prepare(self, query: RecordedCall) -> bool:
        """Whether preparing what a query asks about would fail, whenever it were tried."""
        with self._lock:
            faults = [armed.fault for armed in self.armed if not armed.lifted]
        return any(
            (fault.kind, fault.on) == ("fail", "prepare")
            and fault.code not in _PASSING
            and (fault.call, fault.first, fault.probability) == (None, None, None)
            and (fault.op is None or query.positions(fault.op))
            for fault in faults
        )

    @contextmanager
    def dying(self) -> Iterator[None]:
        """Cut the clients off within this. Until then no call is admitted, and none is woken."""
        with self._lock:
            yield
            self.death.set()

    def admit(self, call: RecordedCall, death: threading.Event) -> list[Armed] | None:
        """Records and counts a call, and returns the faults due on it. None if it is too late."""
        with self._lock:
            if death.is_set():
                return None
            if self.record:
                self.record(call)
            return [armed for armed in self.armed if armed.is_due(call)]


def wait_out(armed: Armed, death: threading.Event, abandoned: Callable[[], bool] | None) -> None:
    """Waits out a delay or a hang. Raises if there is no point in going on with the call."""
    hangs = armed.fault.kind == "hang"
    longest = float("inf") if abandoned else UNWATCHED_HANG_SECONDS
    end = time.monotonic() + (longest if hangs else armed.fault.seconds)
    while not armed.lifted:
        left = end - time.monotonic()
        if (abandoned and abandoned()) or (hangs and left <= 0):
            raise DeviceError(ResultCode.MISSED_DEADLINE_TRANSIENT, f"scripted {armed.fault}")
        if left <= 0:
            return
        if death.wait(min(left, _POLL_SECONDS)):
            raise DropConnection("the device has crashed")
