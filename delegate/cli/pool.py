"""The processes behind `--jobs`, which stop when the command does."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

from delegate.processes import end_with_parent, on_interrupt, starting_workers

_Result = TypeVar("_Result")


@contextmanager
def local_pool(count: int) -> Iterator[Executor]:
    others = set(multiprocessing.active_children())
    context = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
    with _InterruptiblePool(count, context, _start_worker) as pool:
        try:
            yield pool
        except BaseException:
            for worker in set(multiprocessing.active_children()) - others:
                assert worker.pid
                with suppress(ProcessLookupError):
                    os.kill(worker.pid, signal.SIGINT)
            raise


class _InterruptiblePool(ProcessPoolExecutor):
    def submit(self, fn: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
        with starting_workers():
            return super().submit(_run_task, fn, *args, **kwargs)


class _Worker:
    """After an interrupt it gives up its task and all later ones, and lives until the pool ends it.

    One that died halfway through sending a result would leave the pool waiting for the rest.
    """

    is_in_task = False
    is_interrupted = False

    def interrupt(self, *_: object) -> None:
        self.is_interrupted = True
        if self.is_in_task:
            self.is_in_task = False
            raise KeyboardInterrupt


_worker = _Worker()


def _start_worker() -> None:
    end_with_parent()
    on_interrupt(_worker.interrupt)
    threadpool_limits(1)


def _run_task(task: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    _worker.is_in_task = True
    try:
        if _worker.is_interrupted:
            raise KeyboardInterrupt
        return task(*args, **kwargs)
    finally:
        _worker.is_in_task = False
