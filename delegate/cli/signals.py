"""Ends a command in good order on Ctrl-C, SIGTERM or a hang-up."""

import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")
_REPEAT_SECONDS = 1
"""`timeout` and supervisors send a signal twice, and the second must not cut the clean-up short."""


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """A signal unwinds the block, so that drafts and child processes are cleaned up.

    The exit status is then 128 plus its number, whatever error a library has turned it into.
    """
    received: int | None = None
    latest = -math.inf

    def interrupt(number: int, _: object) -> None:
        nonlocal received, latest
        if time.monotonic() - latest > _REPEAT_SECONDS:
            received = number
            latest = time.monotonic()
            raise KeyboardInterrupt

    earlier = {number: signal.signal(number, interrupt) for number in _signals_to_handle()}
    try:
        yield
    except BaseException:
        if received is None:
            raise
        # The handlers stay, for a repeat that comes as the interpreter exits.
        sys.exit(128 + received)
    finally:
        if received is None:
            for number, handler in earlier.items():
                signal.signal(number, handler)


def _signals_to_handle() -> list[signal.Signals]:
    """Not those that are ignored, as under `nohup`."""
    if threading.current_thread() is not threading.main_thread():
        return []
    known = [number for number in signal.Signals if number.name in _NAMES]
    return [number for number in known if signal.getsignal(number) != signal.SIG_IGN]
