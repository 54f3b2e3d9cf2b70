"""A Device that passes each call on to another, unless a fault strikes it."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from accelerator_server.faults.data import Fault
from accelerator_server.faults.script import Armed, DropConnection, RecordedCall, Script, wait_out
from delegate.device.promises import keeps_promises, without_promises
from delegate.device.protocol import (
    Compilation,
    CompilingDevice,
    Device,
    DeviceInfo,
    Execution,
    Handle,
    Reason,
    Verdict,
    as_offered,
    serialized,
)
from delegate.errors import DeviceError, ResultCode
from delegate.ir.model import AcceleratorModel
from delegate.ir.tensors import Array

_suspended = ContextVar("suspended", default=False)


@contextmanager
def suspended() -> Iterator[None]:
    """This thread's calls are not struck, counted or recorded.

    Start a server within this: it asks each device for its name, which is no client's call.
    """
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


@dataclass(frozen=True, eq=False)
class _Recorded:
    handle: Handle
    model: AcceleratorModel
    death: threading.Event


class FaultyDevice:
    """Wraps any Device. A `crash` kills this process, unless a Script says how else to die.

    Of the faults due on a call, delays and hangs come first. Then the first that ends the call
    fires; or, if there is none, all that spoil the answer do.
    """

    def __init__(self, device: Device, faults: Iterable[Fault] | Script) -> None:
        self.wrapped = device
        self._script = faults if isinstance(faults, Script) else Script(faults)

    def info(self) -> DeviceInfo:
        self._begin("info", None, {})
        return as_offered(self.wrapped.info(), self.wrapped)

    def supported_operations(self, model: AcceleratorModel, **options: Any) -> Sequence[Verdict]:
        call, due = self._begin("supported_operations", model, options)
        verdicts = list(self.wrapped.supported_operations(model, **options))
        if self._script.always_fails_to_prepare(call) or not keeps_promises(self.wrapped):
            verdicts = without_promises(verdicts)
        for armed in _of_kind(due, "refuse"):
            armed.fire(call)
            for position in call.positions(armed.fault.op):
                verdicts[position] = Verdict([*verdicts[position].reasons, _reason(armed.fault)])
        for armed in _of_kind(due, "miscount"):
            armed.fire(call)
            by = armed.fault.by
            verdicts = verdicts[:by] if by < 0 else verdicts + [Verdict()] * by
        return verdicts

    def host_operations(self, model: AcceleratorModel, **options: Any) -> Sequence[Verdict]:
        """The host is not the device, so no fault strikes this."""
        return cast(CompilingDevice, self.wrapped).host_operations(model, **options)

    def compile(self, content: bytes, **options: Any) -> Compilation:
        self._begin("compile", None, options)
        return cast(CompilingDevice, self.wrapped).compile(content, **options)

    def prepare(self, model: AcceleratorModel, **options: Any) -> Handle:
        death = self._script.death
        self._begin("prepare", model, options)
        return _Recorded(self.wrapped.prepare(model, **options), model, death)

    def serialize(self, handle: Handle) -> bytes:
        return serialized(self.wrapped, _checked(handle).handle)

    def execute(self, handle: Handle, inputs: Sequence[Array], **options: Any) -> Execution:
        call, due = self._begin("execute", _checked(handle), options, inputs)
        execution = self.wrapped.execute(handle.handle, inputs, **options)
        for armed in due:
            armed.fire(call)
            execution = replace(execution, outputs=_corrupted(execution.outputs, armed.fault.what))
        return execution

    def release(self, handle: Handle) -> None:
        prepared = _checked(handle)
        try:
            self._begin("release", prepared, {})
        except DeviceError:
            with suppress(DeviceError):  # nobody releases twice, so the model would stay for good
                self.wrapped.release(prepared.handle)
            raise
        self.wrapped.release(prepared.handle)

    def _begin(
        self,
        name: str,
        subject: AcceleratorModel | _Recorded | None,
        options: Mapping[str, Any],
        inputs: Sequence[Array] = (),
    ) -> tuple[RecordedCall, list[Armed]]:
        """Lets faults delay or end a call. Returns those that are to spoil its answer."""
        script = self._script
        model: AcceleratorModel | None
        if isinstance(subject, _Recorded):
            model = subject.model
            death = subject.death
        else:
            model = subject
            death = script.death
        sent = {key: value for key, value in options.items() if key not in ("abandoned", "budget")}
        call = RecordedCall(
            name, model, tuple(map(np.array, inputs)) if script.record else (), sent
        )
        if _suspended.get():
            return call, []
        if (due := script.admit(call, death)) is None:
            if name == "release":  # the clearing up that a real death would have done
                return call, []
            raise DropConnection("the device has crashed")
        for armed in _of_kind(due, "delay", "hang"):
            armed.fire(call)
            wait_out(armed, death, options.get("abandoned"))
        ending = ["fail", "drop", "crash"]
        if name == "prepare":
            ending.append("refuse")
        for armed in _of_kind(due, *ending):
            armed.fire(call)
            if armed.fault.kind == "crash":
                script.die()
            raise _error(armed.fault, call)
        return call, _of_kind(due, "refuse", "miscount", "corrupt")


def _checked(handle: Handle) -> _Recorded:
    if not isinstance(handle, _Recorded):
        raise DeviceError(ResultCode.BAD_STATE, "no model is prepared under that handle")
    return handle


def _of_kind(due: Sequence[Armed], *kinds: str) -> list[Armed]:
    return [armed for armed in due if armed.fault.kind in kinds]


def _reason(fault: Fault) -> Reason:
    return Reason("op", fault.message or f"a scripted fault refuses {fault.op}")


def _error(fault: Fault, call: RecordedCall) -> DeviceError:
    at_fault = call.positions(fault.op)
    if fault.kind == "refuse":
        return DeviceError(ResultCode.BAD_DATA, _reason(fault).message, operations=at_fault)
    if fault.kind == "fail":
        message = f"a scripted fault failed {call.name}" + (f" of {fault.op}" if fault.op else "")
        return DeviceError(fault.code, fault.message or message, operations=at_fault)
    return DropConnection(f"scripted {fault}")


def _corrupted(outputs: Sequence[Array], what: str) -> Sequence[Array]:
    if what == "count":
        return outputs[:-1]
    if what == "shape":
        return [output[np.newaxis] for output in outputs]
    if what == "dtype":
        return [np.zeros(o.shape, np.int8 if o.dtype == np.uint8 else np.uint8) for o in outputs]
    return [_inverted(output) for output in outputs]


def _inverted(array: Array) -> Array:
    """Every bit flipped, so that no element keeps its value."""
    flat = array.flatten()
    bits = flat if flat.dtype == np.bool_ else flat.view(np.uint8)
    np.invert(bits, out=bits)
    return flat.reshape(array.shape)
