"""The threads on which gRPC runs the server's handlers."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class DaemonThreads(ThreadPoolExecutor):
    """A thread for each call. Python waits for a pool's own threads at exit, so a stream that was
    left open would keep the process alive."""

    def submit(self, fn: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
        future: Future[_Result] = Future()

        def run() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)

        try:
            threading.Thread(target=run, name="accelerator-call", daemon=True).start()
        except RuntimeError as error:  # no more threads; raising would end gRPC's serving thread
            future.set_exception(error)
        return future
