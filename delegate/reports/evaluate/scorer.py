"""Runs samples on the CPU path and on each device, in this process or in a worker."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from delegate.data.classes import best_classes
from delegate.data.feeds import adapted, real_values
from delegate.data.scoring import Noise
from delegate.formats import ModelSource
from delegate.ir.tensors import Array
from delegate.passes.host_ops import is_stateful
from delegate.planner.plan import Plan
from delegate.session.delegate import Delegate
from delegate.session.interface import ShapesByName, TensorInfo
from delegate.session.session import Session

Feed = dict[str, Array]


class Score(NamedTuple):
    """Of one sample in one place."""

    best: tuple[int, ...]
    """The five highest classes, the highest first."""
    noise: Noise
    fell_back: bool
    outputs: dict[str, Array] | None
    """Real values, if the user's metric needs them."""


@dataclass(frozen=True)
class Scorer:
    """Gives a Score for the CPU path, for each device, and last for the original if there is
    one."""

    model: ModelSource
    delegates: Sequence[Callable[[], AbstractContextManager[Delegate]]]
    original: ModelSource | None
    signature: str | None
    input_shapes: ShapesByName | None
    scored: tuple[int, int] | None
    """The position of the output that has the classes, and how many those are."""
    keeps_outputs: bool

    @contextmanager
    def __call__(self) -> Iterator[Callable[[Iterable[Feed]], Iterable[list[Score]]]]:
        with ExitStack() as stack:
            places = [None, *(stack.enter_context(make()) for make in self.delegates)]
            opened = partial(Session, signature=self.signature, input_shapes=self.input_shapes)
            sessions = [stack.enter_context(opened(self.model, place)) for place in places]
            if self.original is not None:
                sessions.append(stack.enter_context(Session(self.original)))
            yield partial(self._scores, sessions, threading.Lock())

    def _scores(
        self, sessions: Sequence[Session], lock: threading.Lock, samples: Iterable[Feed]
    ) -> Iterator[list[Score]]:
        source = sessions[-1 if self.original is not None else 0].inputs
        copies = itertools.tee(samples, len(sessions))
        streams = [_results(*pair, source, lock) for pair in zip(sessions, copies, strict=True)]
        is_absent = [
            0 < i <= len(self.delegates) and _is_off_the_device(s.plan)
            for i, s in enumerate(sessions)
        ]
        for results in zip(*streams, strict=True):
            on_cpu, scores = list(results[0][0].values()), []
            for place, (outputs, fell_back) in enumerate(results):
                own, noise, best = list(outputs.values()), Noise(), list[int]()
                noise.add(*((on_cpu, own) if place > len(self.delegates) else (own, on_cpu)))
                if self.scored is not None:
                    best = best_classes(own[self.scored[0]], self.scored[1])
                kept = outputs if self.keeps_outputs else None
                scores.append(Score(tuple(best), noise, fell_back or is_absent[place], kept))
            yield scores


def _results(
    session: Session, samples: Iterator[Feed], source: Sequence[TensorInfo], lock: threading.Lock
) -> Iterator[tuple[Feed, bool]]:
    """A model with state starts each sample afresh, so that their order does not matter."""

    def converted(sample: Feed) -> Feed:
        if session.inputs == source:
            return sample
        real = {
            i.name: real_values(sample[i.name], i) if i.quantization else sample[i.name]
            for i in source
        }
        return adapted(real, session.inputs, may_move_channels=True)

    def afresh(sample: Feed) -> tuple[Feed, bool]:
        with lock:
            session.reset()
            return next(session._run_many([sample], None))

    given = map(converted, samples)
    has_state = any(is_stateful(a.graph) for a in session._planning.inferences.values())
    for outputs, fell_back in map(afresh, given) if has_state else session._run_many(given, None):
        yield {i.name: real_values(outputs[i.name], i) for i in session.outputs}, fell_back


def _is_off_the_device(plan: Plan) -> bool:
    has_failed = any(
        reason.code == "device_failed" for node in plan.nodes for reason in node.reasons
    )
    return has_failed or not plan.partitions
