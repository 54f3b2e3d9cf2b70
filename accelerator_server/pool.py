"""A device that runs in several processes, so that one server can use all its cores.

The server's own process keeps the sockets, the limits and the faults. A model is prepared in a
worker when a run first finds that one free.
"""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast

from threadpoolctl import threadpool_limits

from accelerator_server.backends.worker_process import WorkerProcess
from accelerator_server.rpc.limits import Limits
from delegate.device.promises import passed_on
from delegate.device.protocol import (
    Compilation,
    CompilingDevice,
    Device,
    DeviceInfo,
    Handle,
    Verdict,
    as_offered,
    runs_many,
)
from delegate.errors import ConfigError, DeviceError, ResultCode
from delegate.ir.model import AcceleratorModel
from delegate.ir.tensors import Array
from delegate.runtime.budget import Abandoned, Budget, given_up
from delegate.text import quoted


class _Hosted:
    """One worker's device. Models go by the pool's numbers."""

    def __init__(
        self, make: Callable[[], Device], budget: tuple[int, int, float], abandoned: Abandoned
    ) -> None:
        threadpool_limits(1)
        self._device: Any = make()
        self._budget, self._abandoned = Budget(*budget), abandoned
        self._handles: dict[int, Handle] = {}

    def prepare(self, number: int, model: AcceleratorModel, options: dict[str, Any]) -> None:
        self._handles[number] = self._device.prepare(
            model, budget=self._budget, abandoned=self._abandoned, **options
        )

    def run(self, method: str, number: int, inputs: object, options: dict[str, Any]) -> object:
        return getattr(self._device, method)(
            self._handles[number], inputs, abandoned=self._abandoned, **options
        )

    def release(self, number: int) -> None:
        self._device.release(self._handles.pop(number))


class PooledDevice:
    """The workers share the limit on working memory equally."""

    def __init__(self, make: Callable[[], Device], count: int, limits: Limits) -> None:
        self._local = make()
        if not runs_many(self._local):
            raise ConfigError(
                f"--workers is for simulated devices, not {quoted(self._local.info().name)}"
            )
        budget = limits.tensor_bytes, limits.arena_bytes, limits.total_arena_bytes // count
        self._workers = [
            WorkerProcess("a worker", partial(_Hosted, make, budget)) for _ in range(count)
        ]
        self._idle, self._changed = self._workers.copy(), threading.Condition()
        self._models: dict[int, tuple[AcceleratorModel, dict[str, Any]]] = {}
        self._numbers = itertools.count(1)

    def info(self) -> DeviceInfo:
        return as_offered(self._local.info(), self._local)

    def supported_operations(self, model: AcceleratorModel, **options: Any) -> Sequence[Verdict]:
        return passed_on(self._local, self._local.supported_operations(model, **options))

    def host_operations(self, model: AcceleratorModel, **options: Any) -> Sequence[Verdict]:
        return cast(CompilingDevice, self._local).host_operations(model, **options)

    def compile(self, content: bytes, **options: Any) -> Compilation:
        return cast(CompilingDevice, self._local).compile(content, **options)

    def prepare(self, model: AcceleratorModel, **options: Any) -> int:
        abandoned, number = options.pop("abandoned", None), next(self._numbers)
        options.pop("budget", None)
        self._models[number] = model, options
        try:
            with self._worker_with(number, abandoned):
                return number
        except BaseException:
            del self._models[number]
            raise

    def execute(self, handle: int, inputs: Sequence[Array], **options: Any) -> Any:
        return self._run("execute", handle, inputs, **options)

    def execute_many(self, handle: int, runs: Sequence[Sequence[Array]], **options: Any) -> Any:
        return self._run("execute_many", handle, runs, **options)

    def release(self, handle: int) -> None:
        """A worker that is busy lets go of the model when it is done."""
        self._model(handle)
        del self._models[handle]
        with self._changed:
            holders = [worker for worker in self._idle if handle in worker.loaded]
            self._idle = [worker for worker in self._idle if worker not in holders]
        for worker in holders:
            self._give_back(worker)

    def _run(
        self, method: str, number: int, inputs: object, abandoned: Abandoned = None, **options: Any
    ) -> Any:
        with self._worker_with(number, abandoned) as worker:
            return worker.call("run", method, number, inputs, options, abandoned=abandoned)

    def _model(self, number: int) -> tuple[AcceleratorModel, dict[str, Any]]:
        if (found := self._models.get(number)) is None:
            raise DeviceError(ResultCode.BAD_STATE, f"no model is prepared as {number}")
        return found

    @contextmanager
    def _worker_with(self, number: int, abandoned: Abandoned) -> Iterator[WorkerProcess]:
        model = self._model(number)
        with self._changed:
            while not self._changed.wait_for(lambda: self._idle, 0.1):
                if abandoned and abandoned():
                    raise given_up()
            worker = min(self._idle, key=lambda w: (number not in w.loaded, len(w.loaded)))
            self._idle.remove(worker)
        try:
            if number not in worker.loaded:
                worker.call("prepare", number, *model, abandoned=abandoned)
                worker.loaded.add(number)
            yield worker
        finally:
            self._give_back(worker)

    def _give_back(self, worker: WorkerProcess) -> None:
        with suppress(DeviceError):  # one that has died holds nothing
            for number in [n for n in worker.loaded if n not in self._models]:
                worker.loaded.remove(number)
                worker.call("release", number)
        with self._changed:
            self._idle.append(worker)
            self._changed.notify()
