"""Cuts a stream of samples into batches, and keeps two of them in flight."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from typing import TypeVar

from delegate.errors import InputError
from delegate.session.pipeline import Values
from delegate.session.sources import Gatherer

_Result = TypeVar("_Result")
_MOST_SAMPLES = 64
_MOST_BYTES = 2**24


def run_in_batches(
    samples: Iterator[Values],
    run: Callable[[list[Values]], list[_Result]],
    seconds: float,
    *,
    overlaps: bool,
    gather: Gatherer,
) -> Iterator[_Result]:
    """In order. Batches grow until one takes about `seconds`. With `overlaps`, one is on the device
    while the CPU works on another. An error comes after the results of all earlier samples."""
    most = 1
    waiting: deque[Future[tuple[list[_Result], Exception | None]]] = deque()

    def attempt(batch: list[Values]) -> tuple[list[_Result], Exception | None]:
        nonlocal most
        start, results = time.monotonic(), list[_Result]()
        try:
            try:
                results = run(batch)
            except InputError:  # one sample is at fault, and single runs tell which
                if len(batch) == 1:
                    raise
                for sample in batch:
                    results += run([sample])
        except Exception as error:
            return results, error
        most = _next_size(len(batch), time.monotonic() - start, seconds)
        return results, None

    def results(keep: int) -> Iterator[_Result]:
        while len(waiting) > keep:
            done, error = waiting.popleft().result()
            yield from done
            if error:
                raise error

    def is_full(group: list[Values]) -> bool:
        sample_bytes = sum(x.nbytes for x in group[-1].values())
        return len(group) >= most or len(group) * sample_bytes > _MOST_BYTES

    pool = ThreadPoolExecutor(2 if overlaps else 1, "delegate-batch")
    try:
        for group in gather(map(_copied, samples), is_full):
            for _, batch in groupby(group.samples, _shapes):
                waiting.append(pool.submit(attempt, list(batch)))
                yield from results(keep=1 if overlaps else 0)
            if not group.more_is_ready:
                yield from results(keep=0)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _next_size(size: int, took: float, seconds: float) -> int:
    """The power of two that should take `seconds`, given what a batch of `size` took."""
    in_time = size * seconds / max(took, 1e-6)
    allowed = min(in_time, 4 * size, _MOST_SAMPLES)
    return 1 << int(math.log2(max(allowed, 1)))


def _copied(sample: Values) -> Values:
    """A source may reuse its buffer."""
    return {index: x.copy() for index, x in sample.items()}


def _shapes(sample: Values) -> dict[int, tuple[int, ...]]:
    return {index: x.shape for index, x in sample.items()}
