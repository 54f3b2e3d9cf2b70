"""One bidirectional stream, on which any number of threads wait for their own replies."""

import itertools
from dataclasses import dataclass
from queue import Empty, SimpleQueue

import grpc
from google.protobuf.message import DecodeError

from delegate.client.call import LONGEST_READ_SECONDS, Call
from delegate.client.credentials import REFUSED, Credentials
from delegate.client.failures import Deadline, InterruptedStreamError
from delegate.core.errors import DeviceError, ResultCode
from delegate.wire.answers import code_of_status, decode_error
from delegate.wire.generated import accelerator_pb2 as pb

_CONNECT = f"/{pb.DESCRIPTOR.services_by_name['Accelerator'].full_name}/Connect"
_LEAST_SECONDS = 1e-6  # on the wire, 0 is no limit


@dataclass(slots=True)
class Pending:
    """A request that has been sent."""

    id: int
    deadline: Deadline
    answer: SimpleQueue[pb.Reply | None]


class Stream:
    def __init__(
        self, channel: grpc.Channel, address: str, credentials: Credentials, spins: bool
    ) -> None:
        self._address, self._credentials = address, credentials
        self._ids = itertools.count(1)
        self._waiting: dict[int, Pending] = {}
        self._ending: DeviceError | None = None
        self._call = Call(
            channel,
            _CONNECT,
            credentials.metadata,
            spins=spins,
            awaited=self._waiting,
            received=self._deliver,
            ended=self._end,
        )

    @property
    def is_open(self) -> bool:
        return self._ending is None

    def call(self, request: pb.Request, deadline: Deadline) -> pb.Reply:
        return self.wait(self.send(request, deadline))

    def send(self, request: pb.Request, deadline: Deadline) -> Pending:
        pending = Pending(next(self._ids), deadline, SimpleQueue())
        request.id, request.timeout_seconds = pending.id, deadline.left() or _LEAST_SECONDS
        message = request.SerializeToString()
        self._waiting[pending.id] = pending
        if self._ending is None:
            self._call.send(message)
        else:  # the reader may have woken everyone before this request was listed
            pending.answer.put(None)
        return pending

    def wait(self, pending: Pending) -> pb.Reply:
        """The reply, unless it is an error or does not come in time."""
        try:
            if pending.deadline.left() > LONGEST_READ_SECONDS:
                self._call.read_for(pending.answer)
            else:
                self._call.read_elsewhere()
            reply = pending.answer.get(timeout=pending.deadline.left())
        except Empty:
            if self._cancel(pending):
                raise pending.deadline.missed(self._address) from None
            reply = pending.answer.get()
        except BaseException:  # such as Ctrl-C
            self._cancel(pending)
            raise
        if reply is None:
            assert self._ending
            raise type(self._ending)(self._ending.code, self._ending.message)
        if reply.HasField("error"):
            if reply.error.code == pb.MISSED_DEADLINE_TRANSIENT and not pending.deadline.left():
                raise pending.deadline.missed(self._address)
            raise decode_error(reply.error)
        return reply

    def close(self) -> None:
        self._call.close()

    def _cancel(self, pending: Pending) -> bool:
        """False if it is too late: the reader has passed on the reply."""
        if self._waiting.pop(pending.id, None) is None:
            return False
        self._call.send(pb.Request(cancel=pb.Cancel(request_id=pending.id)).SerializeToString())
        return True

    def _deliver(self, data: bytes) -> None:
        try:
            reply = pb.Reply.FromString(data)
        except DecodeError:
            self._call.cancel(grpc.StatusCode.INTERNAL, "a reply cannot be parsed")
            return
        # It stays listed until it is answered, so that `_end` finds it if Ctrl-C strikes here.
        if pending := self._waiting.get(reply.id):
            pending.answer.put(reply)
        if self._waiting.pop(reply.id, None) is None and reply.HasField("prepared"):
            release = pb.Release(handle=reply.prepared.handle)  # too late, so nobody else will
            self._call.send(pb.Request(id=next(self._ids), release=release).SerializeToString())

    def _end(self, status: grpc.StatusCode, details: str) -> None:
        self._ending = self._ending or self._loss(status, self._credentials.masked(details))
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
