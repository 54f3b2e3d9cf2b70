"""When a caller stays awake for its answer.

A core that has slept wakes late and with cold caches, which costs a small model an eighth of its
time. But on a busy machine, spinning takes a core from the work that is being waited for.
"""

import time

_SPIN_SECONDS = 0.005
_MOST_RESTS = 127


class Spinning:
    """For one wait at a time."""

    def __init__(self, allowed: bool) -> None:
        self._allowed, self._was_quick = allowed, False
        self._rests = self._penalty = 0
        self._start = 0.0
        self._cpu_start: float | None = None

    def begin(self, alone: bool) -> float:
        """The time until which this wait spins: none unless the last answer came quickly."""
        self._start, self._cpu_start = time.monotonic(), None
        if self._rests:
            self._rests -= 1
        elif self._allowed and self._was_quick and alone:
            self._cpu_start = time.thread_time()
            return self._start + _SPIN_SECONDS
        return 0

    def end(self) -> None:
        """Each spin that had to share its core doubles the waits that sleep before the next."""
        waited = time.monotonic() - self._start
        self._was_quick = waited < _SPIN_SECONDS
        if self._cpu_start is not None:
            shared = 2 * (time.thread_time() - self._cpu_start) < min(waited, _SPIN_SECONDS)
            self._penalty = (
                min(2 * self._penalty + 1, _MOST_RESTS) if shared else self._penalty // 2
            )
            self._rests = self._penalty * shared
