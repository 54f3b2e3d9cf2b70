"""One bidirectional stream, on which any number of threads wait for their own replies."""

import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue

import grpc
from google.protobuf.message import DecodeError

from delegate import telemetry
from delegate.device.client.cancellation import Cancellation
from delegate.device.client.credentials import REFUSED, Credentials
from delegate.device.client.failures import Deadline, InterruptedStreamError
from delegate.device.wire.answers import code_of_status, decode_error
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.device.wire.pieces import Bulk, PieceJoiner, pieces_of
from delegate.device.wire.tensors import MAX_MESSAGE_BYTES
from delegate.errors import DeviceError, ResultCode

_CONNECT = f"/{pb.DESCRIPTOR.services_by_name['Accelerator'].full_name}/Connect"
_LEAST_SECONDS = 1e-6  # on the wire, 0 is no limit
_CLOSE_SECONDS = 1


@dataclass(slots=True)
class Pending:
    """A request that has been sent."""

    id: int
    deadline: Deadline
    answer: SimpleQueue[pb.Reply | None]
    bulk: Bulk | None


class Stream:
    """A thread of its own opens the gRPC call and reads it.

    Callers touch only queues, so Ctrl-C can never leave one of gRPC's locks held.
    """

    def __init__(self, channel: grpc.Channel, address: str, credentials: Credentials) -> None:
        self._channel, self._address, self._credentials = channel, address, credentials
        self._ids = itertools.count(1)
        self._waiting: dict[int, Pending] = {}
        self._ending: DeviceError | None = None
        self._is_closed = False
        self._outbox: SimpleQueue[bytes | Iterator[bytes] | None] = SimpleQueue()
        self._joiner = PieceJoiner(MAX_MESSAGE_BYTES)
        self._reader = threading.Thread(target=self._read, name="delegate-replies", daemon=True)
        self._reader.start()

    @property
    def is_open(self) -> bool:
        return self._ending is None

    def call(
        self,
        request: pb.Request,
        deadline: Deadline,
        cancellation: Cancellation | None = None,
        bulk: Bulk | None = None,
    ) -> pb.Reply:
        request.traceparent = telemetry.traceparent()
        try:
            pending = self.send(request, deadline, bulk)
            if cancellation is None:
                return self.wait(pending)
            with cancellation.stopping(partial(self._give_up, pending)):
                return self.wait(pending)
        except BaseException:  # such as Ctrl-C
            self._cancel(request.id)
            raise

    def send(self, request: pb.Request, deadline: Deadline, bulk: Bulk | None = None) -> Pending:
        pending = Pending(next(self._ids), deadline, SimpleQueue(), bulk)
        request.id, request.timeout_seconds = pending.id, deadline.left() or _LEAST_SECONDS
        message = request.SerializeToString()
        self._waiting[pending.id] = pending
        if self._ending is None:
            has_pieces = bulk and bulk.to_send
            self._outbox.put(self._after_pieces(pending, message) if has_pieces else message)
        else:  # the reader may have woken everyone before this request was listed
            pending.answer.put(None)
        return pending

    def wait(self, pending: Pending) -> pb.Reply:
        """The reply, unless it is an error or does not come in time."""
        try:
            reply = pending.answer.get(timeout=pending.deadline.left())
        except Empty:
            if self._cancel(pending.id):
                raise pending.deadline.missed(self._address) from None
            reply = pending.answer.get()
        if reply is None:
            assert self._ending
            raise type(self._ending)(self._ending.code, self._ending.message)
        if reply.HasField("error"):
            if reply.error.code == pb.MISSED_DEADLINE_TRANSIENT and not pending.deadline.left():
                raise pending.deadline.missed(self._address)
            raise decode_error(reply.error)
        return reply

    def close(self) -> None:
        """Closes the channel too."""
        self._is_closed = True
        self._channel.close()
        if threading.current_thread() is not self._reader:  # as it may be, in a finalizer
            self._reader.join(_CLOSE_SECONDS)

    def _after_pieces(self, pending: Pending, message: bytes) -> Iterator[bytes]:
        """Each is made when gRPC has sent the last, unless the caller has left."""
        assert pending.bulk
        for piece in pieces_of(pending.bulk.to_send):
            if pending.id not in self._waiting:
                return
            yield pb.Request(id=pending.id, piece=piece).SerializeToString()
        yield message

    def _requests(self) -> Iterator[bytes]:
        while (item := self._outbox.get()) is not None:
            yield from [item] if isinstance(item, bytes) else item
            del item

    def _give_up(self, pending: Pending) -> None:
        if self._cancel(pending.id):
            error = pb.Error(code=pb.INCOMPLETE, message="the call was cancelled")
            pending.answer.put(pb.Reply(id=pending.id, error=error))

    def _cancel(self, request_id: int) -> bool:
        """False if it is too late: the reader has passed on the reply."""
        if self._waiting.pop(request_id, None) is None:
            return False
        self._outbox.put(pb.Request(cancel=pb.Cancel(request_id=request_id)).SerializeToString())
        return True

    def _read(self) -> None:
        status, details = grpc.StatusCode.CANCELLED, "it was closed"
        try:
            connect: grpc.StreamStreamMultiCallable[bytes, bytes]
            connect = self._channel.stream_stream(_CONNECT)
            call = connect(self._requests(), metadata=self._credentials.metadata)
            for data in call:
                self._deliver(pb.Reply.FromString(data))
                del data  # or its tensors would stay for as long as the stream is quiet
            status = grpc.StatusCode.OK
        except grpc.RpcError as error:
            status, details = error.code(), error.details() or ""
            error.__traceback__ = None  # the error is the call, and its frames refer to it
        except DecodeError:
            status, details = grpc.StatusCode.INTERNAL, "a reply cannot be parsed"
            call.cancel()
        except ValueError:  # gRPC raises this if the channel is closed already
            pass
        finally:
            self._end(status, details)

    def _deliver(self, reply: pb.Reply) -> None:
        if reply.HasField("piece"):
            self._joiner.add(reply.id, reply.piece)
            return
        received = self._joiner.take(reply.id).received
        if pending := self._waiting.pop(reply.id, None):
            if pending.bulk:
                pending.bulk.received = received
            pending.answer.put(reply)
        elif reply.HasField("prepared"):  # too late, so nobody else will release it
            release = pb.Release(handle=reply.prepared.handle)
            self._outbox.put(pb.Request(id=next(self._ids), release=release).SerializeToString())

    def _end(self, status: grpc.StatusCode, details: str) -> None:
        if self._is_closed:  # gRPC's own status for that depends on its timing
            status, details = grpc.StatusCode.CANCELLED, "it was closed"
        self._ending = self._loss(status, self._credentials.masked(details))
        self._outbox.put(None)
        for pending in self._waiting.copy().values():
            pending.answer.put(None)

    def _loss(self, status: grpc.StatusCode, details: str) -> DeviceError:
        if status == grpc.StatusCode.OK:
            return InterruptedStreamError(
                ResultCode.DEAD_OBJECT, f"{self._address} ended the stream"
            )
        if status in REFUSED:
            return self._credentials.refusal()
        message = f"lost the connection to {self._address}: {details}"
        if status == grpc.StatusCode.UNAVAILABLE:
            return InterruptedStreamError(ResultCode.DEAD_OBJECT, message)
        # gRPC has one status for a server that is full and for a message that will never fit.
        if status == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
            return DeviceError(ResultCode.RESOURCE_EXHAUSTED_PERSISTENT, message)
        return DeviceError(code_of_status(status), message)
