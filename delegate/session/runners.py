"""Runs one graph at whatever shapes come: on one deployment, or on one per shape.

The runs of one batch have the same shapes.
"""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache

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
    """Asks and prepares for each new set of shapes, and releases the least recently used."""

    def __init__(self, first: Deployment, deploy: Callable[[ShapeInference], Deployment]) -> None:
        inference = first.schedule.inference
        self._graph, self._deploy, self._latest = inference.graph, deploy, first
        key = tuple(static(inference.tensors[index].shape) for index in self._graph.inputs)
        self._deployments: dict[_Key, Deployment] = {key: first}
        self._users: Counter[Deployment] = Counter()
        self._lock = threading.Lock()

    @property
    def schedule(self) -> Schedule:
        """That of the latest run."""
        return self._latest.schedule

    def run_batch(self, batch: Sequence[Values], contexts: Sequence[RunContext]) -> list[Values]:
        key = tuple([batch[0][index].shape for index in self._graph.inputs])
        if contexts[0].progress.is_look_ahead and key not in self._deployments:
            raise CannotTellError
        deployment = self._acquire(key)
        try:
            return deployment.run(batch, contexts)
        finally:
            with self._lock:
                self._users[deployment] -= 1
                self._retire(deployment)

    def close(self) -> None:
        with self._lock:
            while self._deployments:
                self._retire(self._deployments.popitem()[1])

    def _acquire(self, key: _Key) -> Deployment:
        with self._lock:
            if not self._deployments:
                raise DelegateError("the Session is closed")
            deployment = self._deployments.pop(key, None)
            if deployment is None:
                inference = at_shapes(self._graph, dict(zip(self._graph.inputs, key, strict=True)))
                deployment = self._deploy(inference)
                deployment.prepare()
            self._deployments[key] = deployment
            self._users[deployment] += 1
            self._latest = deployment
            # Evicting comes after preparing, so that the server never lets go of the constants.
            if len(self._deployments) > SHAPES_PREPARED:
                self._retire(self._deployments.pop(next(iter(self._deployments))))
            return deployment

    def _retire(self, deployment: Deployment) -> None:
        """Releases a deployment once it is neither cached nor running."""
        if self._users[deployment] == 0 and deployment not in self._deployments.values():
            del self._users[deployment]
            deployment.close()


Runner = AnyShapeRunner | PerShapeRunner
