"""Gathers a source's samples into groups, without letting a slow source hold back results."""

import contextvars
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np

from delegate.session.pipeline import Values

_SLOW_SECONDS = 0.005
"""A source that takes longer over one sample gains little from batches, and is not read ahead."""
_GATHER_SECONDS = 0.02
"""No further sample is asked for once a group has taken this long."""
_STALL_SECONDS = 0.05
"""A source that has not come back by then may be waiting for a result."""
_MOST_SINGLE_READS = 64
_TEE: type = type(itertools.tee(())[0])


class Group(NamedTuple):
    samples: list[Values]
    more_is_ready: bool
    """If not, every result must be handed over before the next group is asked for."""


IsFull = Callable[[list[Values]], bool]
Gatherer = Callable[[Iterator[Values], IsFull], Iterator[Group]]
"""A source's error is raised after the samples before it, whose last group is not
`more_is_ready`."""


def gatherer_for(source: Iterable[object]) -> Gatherer:
    if isinstance(source, list | tuple | np.ndarray):
        return in_full_groups
    if isinstance(source, _TEE):  # the caller reads its twin, and they cannot be on two threads
        return one_by_one
    return as_they_come


def in_full_groups(samples: Iterator[Values], is_full: IsFull) -> Iterator[Group]:
    """For a source that never waits for a result, and is read on the caller's thread."""
    group: list[Values] = []
    try:
        for sample in samples:
            group.append(sample)
            if is_full(group):
                yield Group(group, more_is_ready=True)
                group = []
    except Exception:
        yield Group(group, more_is_ready=False)
        raise
    yield Group(group, more_is_ready=False)


def one_by_one(samples: Iterator[Values], is_full: IsFull) -> Iterator[Group]:
    return (Group([sample], more_is_ready=False) for sample in samples)


def as_they_come(samples: Iterator[Values], is_full: IsFull) -> Iterator[Group]:
    """For a source that may block, such as a camera or one that waits for the last answer.

    After a stall, the source is read one sample at a time for a while, and for longer after each.
    """
    reader = _SourceReader(samples)
    single_reads = 1
    pause = 1
    try:
        while not reader.is_exhausted:
            start = time.monotonic()
            reader.read(until=bool, timeout=None)  # no result is owed, so this may take any time
            is_slow = time.monotonic() - start > _SLOW_SECONDS
            if is_slow or single_reads or reader.is_exhausted:
                single_reads = max(single_reads - 1, 0)
                yield Group(reader.take(), more_is_ready=False)
                continue
            yield from _while_ready(reader, is_full)
            if reader.is_busy:
                pause = min(2 * pause, _MOST_SINGLE_READS)
                single_reads = pause
        if reader.error:
            raise reader.error
    finally:
        reader.close()


def _while_ready(reader: "_SourceReader", is_full: IsFull) -> Iterator[Group]:
    is_ready = True
    while is_ready:
        reader.read(until=is_full, timeout=_STALL_SECONDS)
        samples = reader.take()
        is_ready = reader.has_met_request
        yield Group(samples, is_ready)


class _SourceReader:
    """Reads a source on one thread, and only on request.

    Unless the source stalls, its code therefore never runs at the same time as the caller's.
    """

    def __init__(self, source: Iterator[Values]) -> None:
        self.is_busy = False
        """The last request timed out, and is still open."""
        self.has_met_request = False
        self.is_exhausted = False
        self.error: BaseException | None = None
        self._source = source
        self._samples: list[Values] = []
        self._lock = threading.Lock()
        self._requests: SimpleQueue[IsFull | None] = SimpleQueue()
        self._answers: SimpleQueue[bool | BaseException] = SimpleQueue()
        # A daemon, since a source that never comes back must not keep the program from ending.
        threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._serve,),
            name="delegate-source",
            daemon=True,
        ).start()

    def read(self, until: IsFull, timeout: float | None) -> None:
        """Reads until there are enough samples to `take`. An open request is finished instead."""
        if not self.is_busy:
            self._requests.put(until)
        self.is_busy = True
        self.has_met_request = False
        try:
            answer = self._answers.get(timeout=timeout)
        except Empty:
            return
        self.is_busy = False
        if isinstance(answer, bool):
            self.has_met_request = answer
            return
        self.is_exhausted = True
        if not isinstance(answer, StopIteration):
            self.error = answer

    def take(self) -> list[Values]:
        with self._lock:
            samples = self._samples
            self._samples = []
        return samples

    def close(self) -> None:
        self._requests.put(None)

    def _serve(self) -> None:
        try:
            while is_enough := self._requests.get():
                self._answers.put(self._gather(is_enough))
        except BaseException as end:  # the caller raises it, if it is not the end of the source
            self._answers.put(end)

    def _gather(self, is_enough: IsFull) -> bool:
        """False if the time ran out first."""
        deadline = time.monotonic() + _GATHER_SECONDS
        while True:
            with self._lock:
                if self._samples and is_enough(self._samples):
                    return True
                if self._samples and time.monotonic() > deadline:
                    return False
            sample = next(self._source)
            with self._lock:
                self._samples.append(sample)
