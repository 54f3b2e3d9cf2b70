"""Ties a worker process to its parent, which handles Ctrl-C for both."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker


def end_with_parent() -> None:
    """Called in a worker. It then ends when its parent does, even if that one is killed."""
    parent = multiprocessing.parent_process()
    assert parent

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


@contextmanager
def starting_workers() -> Iterator[None]:
    """Workers that start in this block get no Ctrl-C until they call `on_interrupt`.

    During its imports, a worker would answer it with a traceback.
    """
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # starting this helper would undo the mask
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def on_interrupt(handler: Callable[..., None] | signal.Handlers) -> None:
    """Called in a worker, to say what Ctrl-C does there."""
    signal.signal(signal.SIGINT, handler)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
