"""Lets one thread stop the calls that another waits for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Cancellation:
    """Calling it says whether it was cancelled, so it serves as a device's `abandoned`."""

    def __init__(self) -> None:
        self._is_cancelled = False
        self._waiting: list[Callable[[], None]] = []

    def __call__(self) -> bool:
        return self._is_cancelled

    def cancel(self) -> None:
        self._is_cancelled = True
        for stop in self._waiting.copy():
            stop()

    @contextmanager
    def stopping(self, stop: Callable[[], None]) -> Iterator[None]:
        """Calls `stop`, maybe twice, if it is cancelled before the block ends."""
        self._waiting.append(stop)
        try:
            if self._is_cancelled:
                stop()
            yield
        finally:
            self._waiting.remove(stop)
