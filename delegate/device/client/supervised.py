"""A Device whose transient failures are retried, and which is left alone while it is lost."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from delegate.device.client.failures import LOST, TRANSIENT, Deadline, DeadlineError, FatalError
from delegate.device.client.health import Health
from delegate.device.client.remote import RELEASE_SECONDS, RemoteDevice
from delegate.device.protocol import (
    Compilation,
    CompilingDevice,
    Device,
    DeviceInfo,
    Execution,
    Handle,
    Verdict,
    runs_many,
    serialized,
)
from delegate.errors import DeviceError
from delegate.ir.model import AcceleratorModel
from delegate.ir.tensors import Array
from delegate.log import log

_Answer = TypeVar("_Answer")

_RETRY_PAUSES = (0.01, 0.05, 0.2)


class Supervised:
    def __init__(
        self, device: Device, health: Health, prepare_timeout: float, execute_timeout: float
    ) -> None:
        self._device, self._health = device, health
        self._prepare_timeout, self._execute_timeout = prepare_timeout, execute_timeout
        # A call into this process cannot be interrupted, so only a server is given the deadline.
        self._is_remote = isinstance(device, RemoteDevice)
        self.runs_many = device.runs_many if isinstance(device, RemoteDevice) else runs_many(device)

    def info(self) -> DeviceInfo:
        return self._device.info()

    def supported_operations(self, model: AcceleratorModel, **options: Any) -> Sequence[Verdict]:
        deadline = Deadline("supported_operations", self._prepare_timeout)
        return self._call(self._device.supported_operations, (model,), options, deadline)

    def host_operations(self, model: AcceleratorModel, **options: Any) -> Sequence[Verdict]:
        deadline = Deadline("host_operations", self._prepare_timeout)
        device = cast(CompilingDevice, self._device)
        return self._call(device.host_operations, (model,), options, deadline)

    def compile(self, content: bytes, **options: Any) -> Compilation:
        deadline = Deadline("compile", self._prepare_timeout)
        device = cast(CompilingDevice, self._device)
        return self._call(device.compile, (content,), options, deadline)

    def prepare(self, model: AcceleratorModel, **options: Any) -> Handle:
        deadline = Deadline("prepare", self._prepare_timeout)
        return self._call(self._device.prepare, (model,), options, deadline)

    def serialize(self, handle: Handle) -> bytes:
        return serialized(self._device, handle)

    def execute(
        self,
        handle: Handle,
        inputs: Sequence[Array],
        *,
        deadline: Deadline | None = None,
        **options: Any,
    ) -> Execution:
        """The call ends at `deadline` or after the execute timeout, whichever is sooner."""
        return self._call(self._device.execute, (handle, inputs), options, self._sooner(deadline))

    def execute_many(
        self, handle: Handle, runs: Sequence[Sequence[Array]], deadline: Deadline | None
    ) -> object:
        device: Any = self._device
        return self._call(device.execute_many, (handle, runs), {}, self._sooner(deadline))

    def _sooner(self, deadline: Deadline | None) -> Deadline:
        if deadline is None or deadline.left() > self._execute_timeout:
            return Deadline("execute", self._execute_timeout)
        return deadline

    def release(self, handle: Handle) -> None:
        """Never retried, as that could free another model. A lost server is not waited for."""
        seconds = 0 if self._health.lost else min(self._execute_timeout, RELEASE_SECONDS)
        options = {"deadline": Deadline("release", seconds)} if self._is_remote else {}
        try:
            self._device.release(handle, **options)
        except DeadlineError as error:
            if seconds:
                self._health.report(error)
            raise

    def _call(
        self,
        method: Callable[..., _Answer],
        arguments: tuple[Any, ...],
        options: dict[str, Any],
        deadline: Deadline,
    ) -> _Answer:
        if self._health.lost:
            self._health.require(deadline.left())
        if self._is_remote:
            options["deadline"] = deadline
        pauses = iter(_RETRY_PAUSES)
        while True:
            try:
                return method(*arguments, **options)
            except FatalError:
                raise
            except DeviceError as error:
                # Only a probe can tell a slow model from a server that has stopped.
                if error.code in LOST or isinstance(error, DeadlineError):
                    self._health.report(error)
                pause = next(pauses, None)
                if error.code not in TRANSIENT or pause is None or pause >= deadline.left():
                    raise
                log.debug("%s failed with %s, and is made again", deadline.call, error.code.value)
            time.sleep(pause)
