"""Maps a function over samples, here or on an executor, in order and in bounded memory."""

import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from itertools import islice
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_CHUNK = 32
_IN_FLIGHT = 16
_local = threading.local()
"""The latest job that this worker's thread has made its function for."""


def mapped(
    make: Callable[[], Callable[[_Item], _Result]],
    items: Iterable[_Item],
    executor: Executor | None,
) -> Iterator[_Result]:
    """`make` gives the function. It holds the model, so a worker is sent it only when it asks."""
    if executor is None:
        yield from map(make(), items)
        return
    job, source = uuid.uuid4().hex, iter(items)
    waiting: deque[tuple[list[_Item], Future[list[_Result] | None]]] = deque()
    try:
        while True:
            while len(waiting) < _IN_FLIGHT and (chunk := list(islice(source, _CHUNK))):
                waiting.append((chunk, executor.submit(_work, job, None, chunk)))
            if not waiting:
                return
            chunk, future = waiting.popleft()
            if (results := future.result()) is None:
                results = executor.submit(_work, job, None, chunk).result()
            if results is None:
                results = executor.submit(_work, job, make, chunk).result()
            yield from results or ()
    finally:
        for _, future in waiting:
            future.cancel()


def _work(job: str, make: Callable[[], Any] | None, chunk: list[Any]) -> list[Any] | None:
    """None if this worker does not have the job's function yet."""
    if getattr(_local, "job", None) != job:
        if make is None:
            return None
        _local.function, _local.job = make(), job
    return list(map(_local.function, chunk))
