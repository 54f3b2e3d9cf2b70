"""One client's stream: its constants, its prepared models, and the answer to each request."""

import itertools
import logging
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from accelerator_server.faults import DropConnection
from accelerator_server.rpc.capacity import Capacity, Job, Quota
from accelerator_server.rpc.constants import ConstantStore
from accelerator_server.rpc.logs import event
from accelerator_server.rpc.screening import require_known_operations, screened_verdicts
from accelerator_server.simulator.device import device_error
from delegate import telemetry
from delegate.device.promises import passed_on
from delegate.device.protocol import Device, Execution, Handle, runs_many, serialized
from delegate.device.wire import answers
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.device.wire.models import decode_model, named_sizes
from delegate.device.wire.pieces import Bulk
from delegate.device.wire.tensors import decode_tensor, in_runs
from delegate.errors import DeviceError, ModelError, OpError, ResultCode
from delegate.ir.model import AcceleratorModel
from delegate.ir.tensors import Array
from delegate.kernels import fused
from delegate.runtime.program import check_inputs
from delegate.text import quoted

_MOST_NAME_CHARACTERS = 200
_MOST_FRAMING_BYTES = 192  # for a tensor's type, shape and place in a reply


@dataclass(frozen=True)
class _ClientModel:
    device: Device
    handle: Handle
    model: AcceleratorModel
    constants: list[bytes]
    priority: str
    kept_outputs: dict[int, Array] = field(default_factory=dict)
    """The outputs that wait here for a later run, by number."""

    def release(self) -> None:
        self.device.release(self.handle)


class ClientState:
    """Handles are numbered for each stream, so no client can name another's models."""

    def __init__(self, devices: Mapping[str, Device], capacity: Capacity) -> None:
        self._devices, self._capacity, self._limits = devices, capacity, capacity.limits
        self._constants = ConstantStore(capacity)
        self._models = Quota(capacity.limits, "models", "prepared models for one client")
        self._prepared: dict[int, _ClientModel] = {}
        self._numbers = itertools.count(1)
        self._outputs_lock = threading.Lock()

    def priority(self, request: pb.Request) -> str | None:
        """None for an upload or a release, which is never queued or abandoned."""
        match request.WhichOneof("call"):
            case "execute":
                prepared = self._prepared.get(request.execute.handle)
                return prepared.priority if prepared else ""
            case "query":
                return request.query.options.priority
            case "prepare":
                return request.prepare.options.priority
            case "compile":
                return request.compile.options.priority
            case "serialize":
                return ""
        return None

    def answer(self, job: Job) -> pb.Reply | DeviceError:
        """The reply to the request. A failure is returned, and never raised."""
        request = job.request
        reply = pb.Reply(id=request.id)
        try:
            if request.traceparent and telemetry.is_in_use():
                name = f"accelerator.{request.WhichOneof('call')}"
                with telemetry.span(name, {}, request.traceparent):
                    self._fill_in(job, reply)
            else:
                self._fill_in(job, reply)
        except DropConnection as error:
            return DropConnection(error.message)
        except Exception as error:
            failure = _as_device_error(error)
            if job.abandoned() and self.priority(request) is not None:
                return job.why_abandoned()
            # A copy, since a traceback would keep the device's memory alive.
            return DeviceError(failure.code, failure.message, operations=failure.operations)
        return reply

    def close(self) -> None:
        for number in list(self._prepared):
            try:
                self._forget(number).release()
            except Exception as error:
                event("release_failed", message=_as_device_error(error).message)
        self._constants.close()

    def _fill_in(self, job: Job, reply: pb.Reply) -> None:
        request = job.request
        match request.WhichOneof("call"):
            case "execute":
                fused.LOADER.note_timeout(job.deadline - job.arrival)
                self._execute(request.execute, job, reply)
            case "query":
                self._answer_about_model(request.query, job, reply)
            case "prepare":
                self._answer_about_model(request.prepare, job, reply)
            case "compile":
                self._compile(request.compile, job, reply)
            case "serialize":
                self._serialize(request.serialize, reply)
            case "upload":
                self._constants.upload(request.upload)
                reply.done.SetInParent()
            case "release":
                self._release(request.release.handle)
                reply.done.SetInParent()
            case _:
                raise DeviceError(
                    ResultCode.BAD_DATA, "the request holds no call that this server knows"
                )

    def _device(self, name: str) -> Device:
        if (device := self._devices.get(name)) is None:
            shown = quoted(name[:_MOST_NAME_CHARACTERS])
            raise DeviceError(ResultCode.UNAVAILABLE_DEVICE, f"there is no device {shown}")
        return device

    def _compile(self, call: pb.Compile, job: Job, reply: pb.Reply) -> None:
        compile_file = _optional_method(self._device(call.device), "compile")
        options = answers.decode_options(call.options)
        if call.samples:
            options["samples"] = list(map(answers.decode_sample, call.samples))
        files = self._constants.take([call.sha256])
        try:
            if not files:
                reply.missing.sha256.append(call.sha256)
                return
            content = bytes(files[call.sha256])
            compilation = compile_file(content, abandoned=job.abandoned, **options)
        finally:
            self._constants.give_back(list(files))
        self._limits.check("message_bytes", len(compilation.content), "bytes in the compiled file")
        results = sum(x.nbytes for outputs in compilation.results for x in outputs)
        self._limits.check("message_bytes", results, "bytes in the samples' results")
        answers.encode_compilation(compilation, reply.compiled)

    def _answer_about_model(self, call: pb.Query | pb.Prepare, job: Job, reply: pb.Reply) -> None:
        device = self._device(call.device)
        options = {**answers.decode_options(call.options), "abandoned": job.abandoned}
        self._limits.check_counts(call.model)
        named = named_sizes(call.model)
        self._limits.check("tensor_bytes", max(named.values(), default=0), "bytes in one tensor")
        self._limits.check("constant_bytes", sum(named.values()), "bytes of constants")
        constants = self._constants.take(list(named))
        borrowed = list(constants)
        try:
            if len(constants) < len(named):
                reply.missing.sha256.extend(key for key in named if key not in constants)
                return
            model = decode_model(call.model, constants)
            model.validate()
            self._limits.check_sizes(model)
            if isinstance(call, pb.Query):
                ask = device.supported_operations
                if call.for_host:
                    ask = _optional_method(device, "host_operations")
                verdicts = screened_verdicts(model, partial(ask, **options))
                answers.encode_verdicts(passed_on(device, verdicts), reply.verdicts)
            else:
                require_known_operations(model)
                if call.serialized:
                    options["serialized"] = call.serialized
                handle = self._prepare(device, model, options)
                reply.prepared.handle = number = next(self._numbers)
                priority = call.options.priority
                self._prepared[number] = _ClientModel(device, handle, model, borrowed, priority)
                borrowed = []  # the model gives them back when it is released
        finally:
            self._constants.give_back(borrowed)

    def _prepare(self, device: Device, model: AcceleratorModel, options: dict[str, Any]) -> Handle:
        with ExitStack() as undo:
            for quota in (self._models, self._capacity.models):
                quota.take()
                undo.callback(quota.give_back)
            handle = device.prepare(model, budget=self._capacity.budget, **options)
            undo.pop_all()
        return handle

    def _serialize(self, call: pb.Serialize, reply: pb.Reply) -> None:
        if (prepared := self._prepared.get(call.handle)) is None:
            raise _no_such_model(call.handle)
        content = serialized(prepared.device, prepared.handle)
        self._limits.check("message_bytes", len(content), "bytes in the serialized model")
        reply.serialized.content = content

    def _execute(self, call: pb.Execute, job: Job, reply: pb.Reply) -> None:
        if (prepared := self._prepared.get(call.handle)) is None:
            raise _no_such_model(call.handle)
        execution = self._run(prepared, call, job)
        job.bulk.received.clear()
        kept = {}
        if call.hold or prepared.kept_outputs:
            kept = self._keep_outputs(prepared, job, execution.outputs)
        sent = [array for position, array in enumerate(execution.outputs) if position not in kept]
        sent += execution.captured.values()
        size = sum([array.nbytes + _MOST_FRAMING_BYTES for array in sent])
        self._limits.check("message_bytes", size, "bytes of results")
        reply.executed.SetInParent()
        bulk = job.bulk if call.takes_pieces else None
        answers.encode_execution(execution, reply.executed, kept, bulk)
        # They are sent later, and the device may use the same arrays for its next run.
        job.bulk.to_send = [array.copy() for array in job.bulk.to_send]

    def _run(self, prepared: _ClientModel, call: pb.Execute, job: Job) -> Execution:
        limits = self._limits
        limits.check("operands", len(call.inputs), "inputs")
        if job.bulk.received_bytes:
            size = job.bulk.received_bytes + call.ByteSize()
            limits.check("message_bytes", size, "bytes of inputs")
        inputs = [self._input(prepared, tensor, job.bulk) for tensor in call.inputs]
        options: dict[str, Any] = {}
        if call.capture:
            limits.check("operands", len(call.capture), "operands to capture")
            options["capture"] = list(call.capture)
        device: Any = prepared.device
        start = time.perf_counter()
        execution: Execution
        if not call.runs:
            check_inputs(prepared.model, inputs, call.capture)
            execution = device.execute(prepared.handle, inputs, abandoned=job.abandoned, **options)
        elif options or not runs_many(device):
            raise DeviceError(ResultCode.BAD_DATA, "the device takes one run at a time here")
        else:
            runs = in_runs(inputs, call.runs)
            for run in runs:
                check_inputs(prepared.model, run, ())
            executions = device.execute_many(prepared.handle, runs, abandoned=job.abandoned)
            execution = Execution([y for run in executions for y in run.outputs])
        return replace(execution, seconds=execution.seconds or time.perf_counter() - start)

    def _input(self, prepared: _ClientModel, tensor: pb.Tensor, bulk: Bulk) -> Array:
        """The tensor's own data, or the output of an earlier run that it names."""
        held = tensor.held
        array = prepared.kept_outputs.get(held) if held else decode_tensor(tensor, bulk)
        if array is None:
            raise DeviceError(ResultCode.BAD_STATE, f"no tensor is held as {held}")
        self._limits.check("tensor_bytes", array.nbytes, "bytes in one tensor")
        return array

    def _keep_outputs(
        self, prepared: _ClientModel, job: Job, outputs: Sequence[Array]
    ) -> dict[int, int]:
        """Keeps the outputs that the request asks to, and returns their numbers by position.

        They count against the limit on constants. One that does not fit is sent as usual.
        """
        call = job.request.execute
        numbers: dict[int, int] = {}
        with self._outputs_lock:
            if job.abandoned():  # later runs may have overtaken it, and need what they left here
                raise job.why_abandoned()
            self._drop_outputs(prepared, except_for={tensor.held for tensor in call.inputs})
            if self._prepared.get(call.handle) is not prepared:  # released during the run
                return numbers
            for position in set(call.hold).intersection(range(len(outputs))):
                with suppress(DeviceError):
                    self._constants.reserve(outputs[position].nbytes)
                    numbers[position] = next(self._numbers)
                    prepared.kept_outputs[numbers[position]] = outputs[position].copy()
        return numbers

    def _drop_outputs(self, prepared: _ClientModel, except_for: Collection[int] = ()) -> None:
        for number in prepared.kept_outputs.keys() - set(except_for):
            self._constants.refund(prepared.kept_outputs.pop(number).nbytes)

    def _release(self, number: int) -> None:
        prepared = self._forget(number)
        self._constants.release(prepared.constants, is_last=not self._prepared)
        prepared.release()

    def _forget(self, number: int) -> _ClientModel:
        if (prepared := self._prepared.pop(number, None)) is None:
            raise _no_such_model(number)
        with self._outputs_lock:
            self._drop_outputs(prepared)
        self._models.give_back()
        self._capacity.models.give_back()
        return prepared


def _optional_method(device: Device, name: str) -> Any:
    if not hasattr(device, name):
        raise DeviceError(ResultCode.BAD_DATA, f"the device has no {name}")
    return getattr(device, name)


def _no_such_model(number: int) -> DeviceError:
    return DeviceError(ResultCode.BAD_STATE, f"no model is prepared as {number} on this stream")


def _as_device_error(error: Exception) -> DeviceError:
    if isinstance(error, DeviceError):
        return error
    if isinstance(error, OpError):
        return device_error(error)
    if isinstance(error, ModelError):
        return DeviceError(ResultCode.BAD_DATA, str(error))
    if isinstance(error, MemoryError):
        return DeviceError(ResultCode.OUT_OF_MEMORY, "the server is out of memory")
    event("device_raised", logging.ERROR, error)
    return DeviceError(ResultCode.OP_FAILED, f"the device raised {type(error).__name__}: {error}")
