"""Knows whether a device is lost, and looks for it in the background until it is back."""

import threading
import time
from collections.abc import Callable

from delegate.device.client.failures import FatalError, StillLostError
from delegate.errors import DeviceError, ResultCode
from delegate.log import log

_FIRST_PAUSE_SECONDS = 0.05
_MOST_PAUSE_SECONDS = 4
_QUICK_PROBE_SECONDS = 1


def pause(failures: int) -> float:
    """How long to leave a device alone after so many failures in a row, from the first."""
    return min(_FIRST_PAUSE_SECONDS * 2.0 ** min(failures - 1, 16), _MOST_PAUSE_SECONDS)


class Health:
    """Probes a lost device on a thread. `probe` raises DeviceError while the device is away.

    A caller waits briefly for the first probe, so that a dropped stream costs at most one run. If
    `insistent` is set, callers have no CPU to fall back to, so each starts a probe at once and
    waits for it. After a slow probe, no caller waits until a later probe has ended quickly.
    """

    def __init__(self, probe: Callable[[], None], *, insistent: bool) -> None:
        self._probe, self._insistent = probe, insistent
        self.lost: Exception | None = None
        """Why the device is not to be called. None while it is well."""
        self.outages = 0
        """How many times it has come back. A loss that the first probe ends quickly is not one."""
        self._changed = threading.Condition()
        self._probes_started = 0
        self._probes_ended = 0
        self._awaited_probe = 0
        """The number of the probe that every caller waits for, after `expect`."""
        self._skip_pause = False
        self._is_slow = False
        self._closed = False

    def report(self, error: DeviceError) -> None:
        """Marks the device as lost, and starts probing it."""
        if not (self.lost or self._closed):
            log.warning("after %s, the device is probed until it answers", error.code.value)
        self._look_for_it(error)

    def _look_for_it(self, error: DeviceError) -> None:
        with self._changed:
            if self.lost or self._closed:
                return
            self.lost = DeviceError(error.code, error.message)  # a traceback would keep tensors
            self._probes_started = self._probes_ended = self._awaited_probe = 0
            self._skip_pause = self._is_slow = False
            threading.Thread(target=self._watch, name="delegate-reconnect", daemon=True).start()

    def expect(self) -> None:
        """For a caller who knows that the device is back: the next call waits for a new probe."""
        with self._changed:
            self.outages += 1
            self._awaited_probe = self._probes_started + 1
            self._skip_pause = True
            self._changed.notify_all()

    def wait(self, timeout: float) -> Exception | None:
        """Probes until the device answers. Returns why it has not, if time runs out."""
        with self._changed:
            self._look_for_it(
                DeviceError(ResultCode.MISSED_DEADLINE_TRANSIENT, "it has not answered")
            )
            self.expect()
            self._changed.wait_for(lambda: not self.lost or self._closed, timeout)
            return self.lost

    def is_back(self, timeout: float) -> bool:
        with self._changed:
            if not self.lost:
                return True
            if self._probes_ended < self._awaited_probe:
                self._changed.wait_for(lambda: self._has_ended(self._awaited_probe), timeout)
                self._awaited_probe = 0
            elif self._is_slow:
                return False
            elif self._insistent:
                self._skip_pause = True
                self._wait_unless_slow(self._probes_started + 1, timeout)
            elif self._probes_ended == 0:
                self._skip_pause = False
                self._wait_unless_slow(1, min(timeout, _QUICK_PROBE_SECONDS))
            return not self.lost

    def _has_ended(self, probe: int) -> bool:
        """Whether the probe of that number has ended, or no longer matters."""
        return self._probes_ended >= probe or not self.lost or self._closed

    def _wait_unless_slow(self, probe: int, timeout: float) -> None:
        self._changed.notify_all()
        if not self._changed.wait_for(lambda: self._has_ended(probe) or self._is_slow, timeout):
            self._is_slow = True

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
                self._probes_started += 1
                self._skip_pause = False
            start, failure = time.monotonic(), None
            try:
                self._probe()
            except Exception as error:  # whatever it is, the next caller gets it
                failure = error
            else:
                log.info("the device answers")
            spent = time.monotonic() - start
            with self._changed:
                self._probes_ended += 1
                self.lost = failure
                was_slow = self._is_slow
                self._is_slow = spent > _QUICK_PROBE_SECONDS
                self._changed.notify_all()
                if failure is None:
                    if self._probes_ended > 1 or was_slow or self._is_slow:
                        self.outages += 1
                    return
                rest = pause(self._probes_ended) - spent
                self._changed.wait_for(lambda: self._skip_pause or self._closed, rest)
