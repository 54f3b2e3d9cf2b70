"""Runs samples on the CPU path and on each device, in this process or in a worker."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from delegate.data.bridge import Bridge
from delegate.data.feeds import Feed
from delegate.planner.plan import Plan
from delegate.session.delegate import Delegate
from delegate.session.parsed import ParsedModel
from delegate.session.session import Session, engine_of


class Result(NamedTuple):
    """Of one sample in one place."""

    outputs: Feed
    fell_back: bool


@dataclass(frozen=True)
class Scorer:
    """Gives a Result for the CPU path, for each device, and last for the original if there is
    one."""

    model: ParsedModel
    delegates: Sequence[Callable[[], AbstractContextManager[Delegate]]]
    original: ParsedModel | None
    bridge: Bridge
    """From the samples, which are the original's if there is one, to the model."""

    @contextmanager
    def __call__(self) -> Iterator[Callable[[Iterable[Feed]], Iterable[Sequence[Result]]]]:
        with ExitStack() as stack:
            places = [None, *(stack.enter_context(make()) for make in self.delegates)]
            sessions = [stack.enter_context(Session(self.model, place)) for place in places]
            original = None
            if self.original is not None:
                original = stack.enter_context(Session(self.original))
            yield partial(self._results, sessions, original, threading.Lock())

    def _results(
        self,
        sessions: Sequence[Session],
        original: Session | None,
        lock: threading.Lock,
        samples: Iterable[Feed],
    ) -> Iterator[Sequence[Result]]:
        last_streams = []
        if original:
            samples, as_given = itertools.tee(samples)
            samples = map(self.bridge.inputs, samples)
            last_streams.append(run_each(original, as_given, lock))
        cpu_feeds, *device_feeds = itertools.tee(samples, len(sessions))
        streams = [run_each(sessions[0], cpu_feeds, lock)]
        for session, feeds in zip(sessions[1:], device_feeds, strict=True):
            results = run_each(session, feeds, lock)
            if _is_off_the_device(session.plan):
                results = (Result(outputs, fell_back=True) for outputs, _ in results)
            streams.append(results)
        return zip(*streams, *last_streams, strict=True)


def run_each(
    session: Session, samples: Iterable[Feed], lock: AbstractContextManager[object] | None = None
) -> Iterator[Result]:
    """A model with state starts each sample afresh, so that their order does not matter.

    `lock` is for threads that share the session.
    """
    engine = engine_of(session)
    if not engine.has_state:
        yield from itertools.starmap(Result, engine.run_many(samples))
        return
    for sample in samples:
        with lock or nullcontext():
            session.reset()
            result = Result(*next(engine.run_many([sample])))
        yield result


def _is_off_the_device(plan: Plan) -> bool:
    has_failed = any(
        reason.code == "device_failed" for node in plan.nodes for reason in node.reasons
    )
    return has_failed or not plan.partitions
