"""Runs one graph at whatever shapes come: on one deployment, or on one per shape.

The runs of one batch have the same shapes.
"""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import lru_cache

from delegate.device.client.failures import Deadline
from delegate.errors import DelegateError
from delegate.graph.shape_inference import ShapeInference
from delegate.ir.dims import is_static, static
from delegate.planner.placement import Schedule
from delegate.planner.shaping import at_shapes
from delegate.session.deployment import Deployment
from delegate.session.pipeline import RunContext, Values
from delegate.session.progress import CannotTellError
from delegate.session.shape_check import ShapeCheck

SHAPES_PREPARED = 8
"""How many sets of input shapes a graph keeps prepared on a static-only device."""
_SHAPES_CHECKED = 256

_Key = tuple[tuple[int, ...], ...]


class _Batched:
    def run(self, inputs: Values, context: RunContext) -> Values:
        return self.run_batch([inputs], [context])[0]

    def run_batch(self, batch: Sequence[Values], contexts: Sequence[RunContext]) -> list[Values]:
        raise NotImplementedError


class AnyShapeRunner(_Batched):
    """Prepares once. New shapes are checked here, so wrong ones are never the device's fault."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        graph, tensors = self.schedule.inference.graph, self.schedule.inference.tensors
        self._inputs = graph.inputs
        self._is_static = all(is_static(tensors[index].shape) for index in graph.inputs)
        self._check = lru_cache(_SHAPES_CHECKED)(ShapeCheck(self.schedule).check)

    @property
    def schedule(self) -> Schedule:
        return self._deployment.schedule

    def run_batch(self, batch: Sequence[Values], contexts: Sequence[RunContext]) -> list[Values]:
        if not self._is_static:
            self._check(tuple([batch[0][index].shape for index in self._inputs]))
        return self._deployment.run(batch, contexts)

    def close(self) -> None:
        self._deployment.close()


class PerShapeRunner(_Batched):
    """Asks and prepares for each new set of shapes, and releases the least recently used.

    If a run's timeout passes first, the CPU stands in, and that work goes on for later runs.
    """

    def __init__(self, first: Deployment, deploy: Callable[[ShapeInference], Deployment]) -> None:
        inference = first.schedule.inference
        self._graph, self._deploy, self._latest = inference.graph, deploy, first
        key = tuple(static(inference.tensors[index].shape) for index in self._graph.inputs)
        self._deployments: dict[_Key, Deployment] = {key: first}
        self._users: Counter[Deployment] = Counter()
        self._adding: Future[None] | None = None
        """One set of shapes is added at a time."""
        self._stand_in: tuple[_Key, Deployment] | None = None
        self._lock = threading.Lock()

    @property
    def schedule(self) -> Schedule:
        """That of the latest run."""
        return self._latest.schedule

    def run_batch(self, batch: Sequence[Values], contexts: Sequence[RunContext]) -> list[Values]:
        key = tuple([batch[0][index].shape for index in self._graph.inputs])
        if contexts[0].progress.is_look_ahead and key not in self._deployments:
            raise CannotTellError
        deployment = self._acquire(key, contexts[0].progress.deadline)
        if deployment is None:
            return self._run_late(key, batch, contexts)
        try:
            return deployment.run(batch, contexts)
        finally:
            with self._lock:
                self._users[deployment] -= 1
                self._retire(deployment)

    def close(self) -> None:
        with self._lock:
            self._stand_in = None
            while self._deployments:
                self._retire(self._deployments.popitem()[1])

    def _acquire(self, key: _Key, deadline: Deadline | None) -> Deployment | None:
        """None if the deadline passes first."""
        while True:
            with self._lock:
                if not self._deployments:
                    raise DelegateError("the Session is closed")
                if deployment := self._deployments.get(key):
                    self._deployments[key] = self._latest = self._deployments.pop(key)
                    self._users[deployment] += 1
                    return deployment
                adding = self._adding
                is_own = adding is None or adding.done()
                if adding is None or is_own:
                    adding = self._adding = Future()
            if is_own and deadline:
                arguments = key, adding
                threading.Thread(None, self._add, "delegate-plan", arguments, daemon=True).start()
            elif is_own:
                self._add(key, adding)
            if not wait([adding], deadline.left() if deadline else None).done:
                return None
            if is_own:
                adding.result()

    def _add(self, key: _Key, done: Future[None]) -> None:
        try:
            deployment = self._deploy(self._inference_at(key))
            deployment.prepare()
            with self._lock:
                if self._deployments:
                    self._deployments[key] = deployment
                self._retire(deployment)  # if the session has been closed meanwhile
                # Evicting comes after preparing, so that the server never lets go of the constants.
                if len(self._deployments) > SHAPES_PREPARED:
                    self._retire(self._deployments.pop(next(iter(self._deployments))))
                self._stand_in = None
        except BaseException as error:  # Ctrl-C too, or later runs would wait for ever
            done.set_exception(error)
        else:
            done.set_result(None)

    def _run_late(
        self, key: _Key, batch: Sequence[Values], contexts: Sequence[RunContext]
    ) -> list[Values]:
        for progress in (context.progress for context in contexts):
            if self not in progress.fallen:
                self._latest.miss_deadline()
                progress.fallen.add(self)
        stand_in = self._stand_in
        if stand_in is None or stand_in[0] != key:
            stand_in = self._stand_in = key, self._latest.on_the_cpu(self._inference_at(key))
        return stand_in[1].run(batch, contexts)

    def _inference_at(self, key: _Key) -> ShapeInference:
        return at_shapes(self._graph, dict(zip(self._graph.inputs, key, strict=True)))

    def _retire(self, deployment: Deployment) -> None:
        """Releases a deployment once it is neither cached nor running."""
        if self._users[deployment] == 0 and deployment not in self._deployments.values():
            del self._users[deployment]
            deployment.close()


Runner = AnyShapeRunner | PerShapeRunner
