"""A Device on the other side of a gRPC connection."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from delegate.device.client.cancellation import Cancellation
from delegate.device.client.checked import malformed
from delegate.device.client.connection import Connection as Connection
from delegate.device.client.constants import digest, upload
from delegate.device.client.failures import LOST, Deadline, InterruptedStreamError, ReplayError
from delegate.device.client.server_tensors import ServerTensor
from delegate.device.client.stream import Stream
from delegate.device.protocol import Compilation, DeviceInfo, Execution, Verdict
from delegate.device.wire import answers
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.device.wire.models import encode_model
from delegate.device.wire.pieces import Bulk
from delegate.device.wire.tensors import decode_dtype, encode_tensor, fits_a_message, in_runs
from delegate.errors import DeviceError, ModelError, ResultCode
from delegate.ir.model import AcceleratorModel
from delegate.ir.tensors import MAX_TENSOR_BYTES, Array

RELEASE_SECONDS = 4

_Answer = TypeVar("_Answer")

_UPLOAD_ROUNDS = 5  # more than one is needed only if the server drops constants in between
_MORE_STREAMS = 2


class _Location(NamedTuple):
    """Where a model is prepared. Handles are numbered for each stream."""

    stream: Stream
    handle: int


@dataclass
class _RemoteModel:
    """A model, and its handle on the stream where it was last prepared."""

    model: AcceleratorModel
    options: Mapping[str, Any]
    location: _Location
    released: bool = False
    lost_at: _Location | None = None
    """Where the device has said that it no longer has the model."""
    replay: Future[None] | None = None

    @property
    def is_gone(self) -> bool:
        return self.location is self.lost_at or not self.location.stream.is_open


class RemoteDevice:
    """Each call also takes a `deadline`, in place of its timeout."""

    def __init__(
        self,
        connection: Connection,
        name: str | None = None,
        prepare_timeout: float = 300,
        execute_timeout: float = 60,
    ) -> None:
        self._connection = connection
        self._info = connection.use(name)
        self.runs_many = self._info.name in connection.running_many
        self._prepare_timeout, self._execute_timeout = prepare_timeout, execute_timeout
        self._lock = threading.Lock()

    def info(self) -> DeviceInfo:
        return self._info

    def supported_operations(
        self, model: AcceleratorModel, *, deadline: Deadline | None = None, **options: Any
    ) -> Sequence[Verdict]:
        deadline = deadline or Deadline("supported_operations", self._prepare_timeout)
        return self._query(pb.Query(), model, options, deadline)

    def host_operations(
        self, model: AcceleratorModel, *, deadline: Deadline | None = None, **options: Any
    ) -> Sequence[Verdict]:
        deadline = deadline or Deadline("host_operations", self._prepare_timeout)
        return self._query(pb.Query(for_host=True), model, options, deadline)

    def compile(
        self, content: bytes, *, deadline: Deadline | None = None, **options: Any
    ) -> Compilation:
        deadline = deadline or Deadline("compile", self._prepare_timeout)
        file = np.frombuffer(content, np.uint8)
        request = pb.Request(compile=pb.Compile(device=self._info.name, sha256=digest(file)))
        answers.encode_options(options, request.compile.options)
        request.compile.samples.extend(map(answers.encode_sample, options.get("samples", ())))
        _, reply = _with_resending(self._send, request, {digest(file): file}, deadline)
        return answers.decode_compilation(_expect(reply, "compiled").compiled)

    def prepare(
        self, model: AcceleratorModel, *, deadline: Deadline | None = None, **options: Any
    ) -> _RemoteModel:
        deadline = deadline or Deadline("prepare", self._prepare_timeout)
        return _RemoteModel(
            model, options, _with_resending(self._prepare, model, options, deadline)
        )

    def execute(
        self,
        handle: _RemoteModel,
        inputs: Sequence[Array],
        *,
        capture: Sequence[int] = (),
        deadline: Deadline | None = None,
        **options: Any,
    ) -> Execution:
        deadline = deadline or Deadline("execute", self._execute_timeout)
        _check_handle(handle)
        if not fits_a_message(inputs):
            message = f"the inputs are above the limit of {MAX_TENSOR_BYTES:,} bytes for one run"
            raise DeviceError(ResultCode.RESOURCE_EXHAUSTED_PERSISTENT, message)
        if capture and not all(0 <= index < len(handle.model.operands) for index in capture):
            raise DeviceError(ResultCode.BAD_DATA, "an operand to capture does not exist")
        call = pb.Execute(capture=capture, runs=options.get("runs"), hold=options.get("hold"))
        abandoned = options.get("abandoned")
        cancellation = abandoned if isinstance(abandoned, Cancellation) else None
        location, reply, bulk = _with_resending(
            self._execute, handle, inputs, call, deadline, cancellation
        )

        def on_server(tensor: pb.Tensor) -> ServerTensor:
            if not call.hold:
                raise ModelError("it holds an output that it was not asked to")
            return ServerTensor(
                decode_dtype(tensor.dtype), tuple(tensor.shape), location, tensor.held
            )

        try:
            return answers.decode_execution(_expect(reply, "executed").executed, on_server, bulk)
        except ModelError as error:
            raise malformed(str(error)) from None

    def execute_many(
        self, handle: _RemoteModel, runs: Sequence[Sequence[Array]], **options: Any
    ) -> list[Execution]:
        """Only if the server's device `runs_many`."""
        answer = self.execute(handle, [x for run in runs for x in run], runs=len(runs), **options)
        try:
            return list(map(Execution, in_runs(answer.outputs, len(runs))))
        except ModelError as error:
            raise malformed(str(error)) from None

    def serialize(self, handle: _RemoteModel, *, deadline: Deadline | None = None) -> bytes:
        _check_handle(handle)
        stream, number = handle.location
        request = pb.Request(serialize=pb.Serialize(handle=number))
        reply = stream.call(request, deadline or Deadline("serialize", self._prepare_timeout))
        return _expect(reply, "serialized").serialized.content

    def release(self, handle: _RemoteModel, *, deadline: Deadline | None = None) -> None:
        _check_handle(handle)
        handle.released = True
        _free(handle.location, deadline or Deadline("release", RELEASE_SECONDS))

    def _execute(
        self,
        handle: _RemoteModel,
        inputs: Sequence[Array | ServerTensor],
        call: pb.Execute,
        deadline: Deadline,
        cancellation: Cancellation | None,
    ) -> tuple[object, pb.Reply, Bulk | None]:
        if handle.is_gone:
            self._await_replay(handle, deadline)
        location = handle.location
        call.takes_pieces = self._connection.takes_pieces
        try:
            return location, *_run_on(location, inputs, call, deadline, cancellation)
        except DeviceError as error:
            if error.code in (*LOST, ResultCode.BAD_STATE) and location is handle.location:
                handle.lost_at = location
            raise

    def _await_replay(self, handle: _RemoteModel, deadline: Deadline) -> None:
        """Prepares the model again, on a thread of its own.

        That goes on after this run's deadline. Otherwise a prepare that takes longer than a run's
        timeout could never finish.
        """
        self._connection.stream(deadline)
        with self._lock:
            if not handle.is_gone:
                return
            if handle.replay is None or handle.replay.done():
                handle.replay = Future()
                threading.Thread(
                    target=self._replay,
                    args=(handle, handle.replay),
                    name="delegate-replay",
                    daemon=True,
                ).start()
            replay = handle.replay
        try:
            replay.result(deadline.left())
        except TimeoutError:
            raise deadline.missed(self._connection.address) from None
        except DeviceError as error:
            kind = ReplayError if type(error) is DeviceError else type(error)
            raise kind(error.code, error.message, operations=error.operations) from None

    def _replay(self, handle: _RemoteModel, done: Future[None]) -> None:
        deadline = Deadline("prepare", self._prepare_timeout)
        try:
            with suppress(DeviceError):
                _free(handle.location, deadline)
            handle.location = self._prepare(handle.model, handle.options, deadline)
            if handle.released:  # meanwhile, by another thread
                _free(handle.location, deadline)
        except Exception as error:
            done.set_exception(error)
        else:
            done.set_result(None)

    def _prepare(
        self, model: AcceleratorModel, options: Mapping[str, Any], deadline: Deadline
    ) -> _Location:
        request = pb.Request()
        constants = self._fill_in(request.prepare, model, options)
        request.prepare.serialized = options.get("serialized", b"")
        stream, reply = self._send(request, constants, deadline)
        return _Location(stream, _expect(reply, "prepared").prepared.handle)

    def _query(
        self,
        query: pb.Query,
        model: AcceleratorModel,
        options: Mapping[str, Any],
        deadline: Deadline,
    ) -> Sequence[Verdict]:
        request = pb.Request(query=query)
        constants = self._fill_in(request.query, model, options)
        _, reply = _with_resending(self._send, request, constants, deadline)
        return answers.decode_verdicts(_expect(reply, "verdicts").verdicts)

    def _fill_in(
        self, call: pb.Query | pb.Prepare, model: AcceleratorModel, options: Mapping[str, Any]
    ) -> Mapping[bytes, Array]:
        """Returns the constants that the call names by their hashes."""
        call.device = self._info.name
        answers.encode_options(options, call.options)
        try:
            return encode_model(model, digest, call.model)
        except ModelError as error:
            raise DeviceError(ResultCode.BAD_DATA, str(error)) from None

    def _send(
        self, request: pb.Request, constants: Mapping[bytes, Array], deadline: Deadline
    ) -> tuple[Stream, pb.Reply]:
        """Uploads those of the constants that the server lacks."""
        stream = self._connection.stream(deadline)
        for _ in range(_UPLOAD_ROUNDS):
            reply = stream.call(request, deadline)
            if not reply.HasField("missing"):
                return stream, reply
            if not constants.keys() >= set(reply.missing.sha256):
                raise malformed("it asks for constants that the model does not name")
            upload(stream, {sha256: constants[sha256] for sha256 in reply.missing.sha256}, deadline)
        raise malformed("it keeps asking for constants that were sent")


def _run_on(
    location: _Location,
    inputs: Sequence[Array | ServerTensor],
    call: pb.Execute,
    deadline: Deadline,
    cancellation: Cancellation | None,
) -> tuple[pb.Reply, Bulk | None]:
    stream, number = location
    bulk = Bulk() if call.takes_pieces else None
    request = pb.Request(execute=call)
    request.execute.handle = number
    try:
        for array in inputs:
            if isinstance(array, ServerTensor) and array.location is location:
                request.execute.inputs.add(held=array.number)
            else:
                encode_tensor(np.asarray(array), request.execute.inputs.add(), bulk)
    except ModelError as error:
        raise DeviceError(ResultCode.BAD_DATA, str(error)) from None
    try:
        return stream.call(request, deadline, cancellation, bulk), bulk
    except DeviceError as error:
        uses_server_tensors = any(tensor.held for tensor in request.execute.inputs)
        if error.code != ResultCode.BAD_STATE or not uses_server_tensors:
            raise
    # The server has dropped those tensors, in a run whose results the session never took, as after
    # Ctrl-C. Their values are computed here and sent.
    return _run_on(location, [np.asarray(array) for array in inputs], call, deadline, cancellation)


def _with_resending(call: Callable[..., _Answer], *arguments: Any) -> _Answer:
    """Makes a call again if its stream ends first, as a stream does after a long idle time.

    That is safe because a device keeps no state. If the server is gone, the next stream says so.
    """
    for _ in range(_MORE_STREAMS):
        try:
            return call(*arguments)
        except InterruptedStreamError:
            continue
    return call(*arguments)


def _free(location: _Location, deadline: Deadline) -> None:
    stream, number = location
    with suppress(InterruptedStreamError):  # a stream's models end with it
        if stream.is_open:
            stream.call(pb.Request(release=pb.Release(handle=number)), deadline)


def _check_handle(handle: object) -> None:
    if not isinstance(handle, _RemoteModel) or handle.released:
        raise DeviceError(ResultCode.BAD_STATE, "no model is prepared under that handle")


def _expect(reply: pb.Reply, result: str) -> pb.Reply:
    if not reply.HasField(result):
        raise malformed(f"it is {reply.WhichOneof('result') or 'empty'}, not {result}")
    return reply
