"""Maps a function over samples, here or on an executor, in order and in bounded memory."""

import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
    wait,
)
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from delegate.device.client.secret import WithSecrets
from delegate.errors import ConfigError, DelegateError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
Worker = Callable[[], AbstractContextManager[Callable[[Iterable[_Item]], Iterable[_Result]]]]
"""Opens a function from items to their results. It contains the model and is large, so it is sent
only to a process that reports that it lacks it."""

_CHUNK = 64
_MOST_CHUNK_BYTES = 2**23
_MOST_IN_FLIGHT = 64
_IDLE_SECONDS = 20
"""A worker is not told when a job ends, so it closes the model after this long without work."""


@dataclass
class _Chunk:
    items: list[Any]
    future: Future[list[Any] | None]

    @property
    def is_refused(self) -> bool:
        return self.future.done() and self.future.result() is None

    @property
    def results(self) -> list[Any] | None:
        return self.future.result() if self.future.done() else None


def mapped(
    make: Worker[_Item, _Result],
    items: Iterable[_Item],
    executor: Executor | None,
    size: Callable[[_Item], int],
) -> Iterator[_Result]:
    """Yields each item's result, in order. `size` gives an item's bytes.

    Chunks are submitted without the model. A process that lacks it refuses the chunk, which is then
    submitted again with the model. Finished results are yielded before more items are read.
    """
    if executor is None:
        with make() as function:
            yield from function(items)
        return
    if not isinstance(executor, Executor):
        raise ConfigError(f"executor must be an Executor, not a {type(executor).__name__}")
    if isinstance(executor, ProcessPoolExecutor):  # its tasks go through pipes on this machine
        make = WithSecrets(make)
    job = uuid.uuid4().hex
    chunks = _chunks(iter(items), size)
    done = 0
    waiting: deque[_Chunk] = deque()
    carrier: Future[list[Any] | None] | None = None
    try:
        while True:
            if waiting and (results := waiting[0].results) is not None:
                waiting.popleft()
                done += 1
                yield from results
                continue
            refused = [chunk for chunk in waiting if chunk.is_refused]
            if refused and (carrier is None or carrier.done()):
                # One copy of the model travels at a time.
                carrier = refused[0].future = executor.submit(_work, job, make, refused[0].items)
                for chunk in refused[1:]:
                    chunk.future = executor.submit(_work, job, None, chunk.items)
            has_room = len(waiting) < min(done + 2, _MOST_IN_FLIGHT)
            if has_room and (batch := next(chunks, None)):
                waiting.append(_Chunk(batch, executor.submit(_work, job, None, batch)))
            elif waiting:
                running = [chunk.future for chunk in waiting if not chunk.future.done()]
                if waiting[0].results is None:
                    wait(running, return_when=FIRST_COMPLETED)
            else:
                return
    except BrokenExecutor:
        raise DelegateError("a worker process has died") from None
    finally:
        for each in waiting:
            each.future.cancel()
        _drop(job)


def _chunks(items: Iterator[_Item], size: Callable[[_Item], int]) -> Iterator[list[_Item]]:
    for first in items:
        count = min(_CHUNK, _MOST_CHUNK_BYTES // (size(first) + 1) + 1)
        yield [first, *islice(items, count - 1)]


@dataclass
class _OpenJob:
    function: Callable[[Iterable[Any]], Iterable[Any]]
    stack: ExitStack
    users: int = 0
    timer: threading.Timer | None = None


_jobs: dict[str, _OpenJob] = {}
_lock = threading.Lock()


def _work(job: str, make: Worker[Any, Any] | None, chunk: list[Any]) -> list[Any] | None:
    """None if this process does not have the job's function yet."""
    try:
        return _map_chunk(job, make, chunk)
    except DelegateError as error:
        # Dask pickles the whole chain, and sends a bare Exception if a link of it, such as a gRPC
        # error, cannot be pickled.
        error.__cause__ = None
        error.__context__ = None
        raise


def _map_chunk(job: str, make: Worker[Any, Any] | None, chunk: list[Any]) -> list[Any] | None:
    with _lock:
        if make and job not in _jobs:
            stack = ExitStack()
            _jobs[job] = _OpenJob(stack.enter_context(make()), stack)
        if (opened := _jobs.get(job)) is None:
            return None
        opened.users += 1
    try:
        return list(opened.function(chunk))
    finally:
        with _lock:
            opened.users -= 1
            if opened.timer:
                opened.timer.cancel()
            opened.timer = threading.Timer(_IDLE_SECONDS, _drop, [job])
            opened.timer.daemon = True
            opened.timer.start()


def _drop(job: str) -> None:
    with _lock:
        if (opened := _jobs.get(job)) and not opened.users:
            del _jobs[job]
            if opened.timer:
                opened.timer.cancel()
            opened.stack.close()
