"""Cuts a stream of samples into batches, and keeps two of them in flight."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from delegate.errors import InputError
from delegate.session.pipeline import Values

_Result = TypeVar("_Result")
_MOST_SAMPLES = 64
_MOST_BYTES = 2**24


def run_in_batches(
    samples: Iterator[Values],
    run: Callable[[list[Values]], list[_Result]],
    seconds: float,
    *,
    overlaps: bool,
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
        fitting = len(batch) * seconds / max(time.monotonic() - start, 1e-6)
        most = 2 ** int(math.log2(max(min(fitting, 4 * len(batch), _MOST_SAMPLES), 1)))
        return results, None

    def results(keep: int) -> Iterator[_Result]:
        while len(waiting) > keep:
            done, error = waiting.popleft().result()
            yield from done
            if error:
                raise error

    pool = ThreadPoolExecutor(1 + overlaps, "delegate-batch")
    try:
        for batch in _batches(samples, lambda: most):
            if isinstance(batch, Exception):
                yield from results(0)
                raise batch
            waiting.append(pool.submit(attempt, batch))
            yield from results(int(overlaps))
        yield from results(0)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _batches(
    samples: Iterator[Values], most: Callable[[], int]
) -> Iterator[list[Values] | Exception]:
    """Each holds copies of samples with the same shapes, since a source may reuse its buffer."""
    batch: list[Values] = []
    try:
        for sample in samples:
            if batch and any(x.shape != batch[0][index].shape for index, x in sample.items()):
                yield batch
                batch = []
            batch.append({index: x.copy() for index, x in sample.items()})
            if (
                len(batch) >= most()
                or len(batch) * sum([x.nbytes for x in sample.values()]) > _MOST_BYTES
            ):
                yield batch
                batch = []
    except Exception as error:
        yield from filter(None, [batch, error])
    else:
        yield from filter(None, [batch])
