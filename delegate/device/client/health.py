"""Knows whether a device is lost, and looks for it in the background until it is back."""

import threading
import time
from collections.abc import Callable

from delegate.device.client.failures import FatalError, StillLostError
from delegate.errors import DeviceError, ResultCode

_FIRST_PAUSE_SECONDS = 0.05
_MOST_PAUSE_SECONDS = 4
_GLANCE_SECONDS = 1


def pause(failures: int) -> float:
    """How long to leave a device alone after so many failures in a row, from the first."""
    return min(_FIRST_PAUSE_SECONDS * 2.0 ** min(failures - 1, 16), _MOST_PAUSE_SECONDS)


class Health:
    """`probe` raises DeviceError while the device is away.

    A caller waits a moment for the first probe, so that a dropped stream costs one run and no more.
    An `insistent` one has no CPU to turn to, so it has a probe made at once and waits for that. But
    once a probe has kept someone waiting in vain, nobody waits until one has ended quickly.
    """

    def __init__(self, probe: Callable[[], None], *, insistent: bool) -> None:
        self._probe, self._insistent = probe, insistent
        self.lost: Exception | None = None
        """Why the device is not to be called."""
        self.outages = 0
        """How many times it has come back, after a probe had confirmed that it was away, or by
        the word of a caller."""
        self._changed = threading.Condition()
        self._started = self._ended = 0
        self._awaited = 0
        """The probe that every caller waits for, since the device is said to be back."""
        self._hurry = self._slow = self._closed = False

    def report(self, error: DeviceError) -> None:
        with self._changed:
            if self.lost or self._closed:
                return
            self.lost = DeviceError(error.code, error.message)  # without its frames' tensors
            self._started = self._ended = self._awaited = 0
            self._hurry = self._slow = False
            threading.Thread(target=self._watch, name="delegate-reconnect", daemon=True).start()

    def expect(self) -> None:
        """The device is said to be back, so all pauses end and the next call waits for a probe."""
        with self._changed:
            self.outages += 1
            self._awaited, self._hurry = self._started + 1, True
            self._changed.notify_all()

    def wait(self, timeout: float) -> Exception | None:
        """Probes until the device answers. Returns why it has not, if time runs out."""
        with self._changed:
            self.report(DeviceError(ResultCode.MISSED_DEADLINE_TRANSIENT, "it has not answered"))
            self.expect()
            self._changed.wait_for(lambda: not self.lost or self._closed, timeout)
            return self.lost

    def is_back(self, timeout: float) -> bool:
        with self._changed:
            if self.lost and self._ended < self._awaited:
                self._changed.wait_for(
                    lambda: not self.lost or self._ended >= self._awaited or self._closed, timeout
                )
                self._awaited = 0
            elif self.lost and not self._slow and (self._insistent or not self._ended):
                wanted = self._started + 1 if self._insistent else 1
                self._hurry = self._insistent
                self._changed.notify_all()
                in_time = self._changed.wait_for(
                    lambda: not self.lost or self._ended >= wanted or self._slow or self._closed,
                    timeout if self._insistent else min(timeout, _GLANCE_SECONDS),
                )
                self._slow |= not in_time
            return not self.lost

    def require(self, timeout: float) -> None:
        """Raises unless the device may be called."""
        if self.is_back(timeout) or (error := self.lost) is None:
            return
        if not isinstance(error, DeviceError):
            raise error.with_traceback(None)
        kind = FatalError if isinstance(error, FatalError) else StillLostError
        raise kind(error.code, error.message)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _watch(self) -> None:
        while True:
            with self._changed:
                if self._closed:
                    return
                self._started += 1
                self._hurry = False
            start, failure = time.monotonic(), None
            try:
                self._probe()
            except Exception as error:  # whatever it is, the next caller gets it
                failure = error
            spent = time.monotonic() - start
            with self._changed:
                self._ended += 1
                self.lost, was_slow = failure, self._slow
                self._slow = spent > _GLANCE_SECONDS
                self._changed.notify_all()
                if failure is None:
                    self.outages += self._ended > 1 or was_slow or self._slow
                    return
                rest = pause(self._ended) - spent
                self._changed.wait_for(lambda: self._hurry or self._closed, rest)
