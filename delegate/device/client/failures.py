"""Deadlines, and the kinds of DeviceError that recovery tells apart where a code cannot."""

import threading
import time

from delegate.errors import DeviceError, ResultCode

LOST = (ResultCode.DEAD_OBJECT, ResultCode.UNAVAILABLE_DEVICE)
TRANSIENT = (ResultCode.MISSED_DEADLINE_TRANSIENT, ResultCode.RESOURCE_EXHAUSTED_TRANSIENT)


class FatalError(DeviceError):
    """A malformed answer or a refused credential. The CPU would only hide it, so it is raised."""


class DeadlineError(DeviceError):
    """The user's timeout has passed, and the server has not answered."""


class InterruptedStreamError(DeviceError):
    """The stream was retired or its connection broke, which says nothing about the request."""


class ReplayError(DeviceError):
    """A model that was prepared on an earlier stream could not be prepared on this one."""


class StillLostError(DeviceError):
    """The device was not called, since it has not come back yet or the run has no time left."""


class Deadline:
    """One timeout for a call and all that it takes: connecting, uploads, replay and retries."""

    __slots__ = ("_end", "call", "seconds")

    def __init__(self, call: str, seconds: float) -> None:
        self.call, self.seconds = call, seconds
        self._end = time.monotonic() + min(seconds, threading.TIMEOUT_MAX / 2)

    def left(self) -> float:
        return max(self._end - time.monotonic(), 0)

    def missed(self, address: str) -> DeadlineError:
        return DeadlineError(
            ResultCode.MISSED_DEADLINE_TRANSIENT,
            f"{address} did not answer {self.call} within {self.seconds:g} s",
        )
