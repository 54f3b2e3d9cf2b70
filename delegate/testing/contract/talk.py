"""A stream of raw messages, since the client proper retries or withholds what checks must see."""

import hashlib
import itertools
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any

import grpc

from delegate.device.client.connection import Connection
from delegate.device.client.constants import digest
from delegate.device.client.failures import Deadline
from delegate.device.wire.answers import decode_error, decode_execution
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.device.wire.models import encode_model
from delegate.device.wire.tensors import encode_tensor
from delegate.errors import ResultCode
from delegate.testing.contract.samples import Sample
from delegate.testing.contract.subject import BreachError, compare_outputs, require


class Talk:
    """Takes replies in any order, and only one to each request. It ends with its connection."""

    def __init__(self, connection: Connection, device: str, sample: Sample, timeout: float) -> None:
        self.device, self.sample = device, sample
        self._connection, self._deadline = connection, Deadline("a request", timeout)
        self._outbox: SimpleQueue[pb.Request | None] = SimpleQueue()
        self._replies = connection.raw_stream(iter(self._outbox.get, None), timeout)
        self._replies.add_done_callback(lambda _: self._outbox.put(None))
        self._ids = itertools.count(1)
        self._awaited: set[int] = set()
        self._arrived: dict[int, pb.Reply] = {}

    def another(self) -> "Talk":
        return Talk(self._connection, self.device, self.sample, self._deadline.seconds)

    def send(self, **fields: Any) -> int:
        request = pb.Request(**{"id": next(self._ids), **fields})
        if not request.HasField("cancel"):
            self._awaited.add(request.id)
        self._outbox.put(request)
        return request.id

    def reply(self, number: int) -> pb.Reply:
        while number not in self._arrived:
            try:
                reply = next(self._replies)
            except (grpc.RpcError, StopIteration):
                if (status := self._replies.code()) is grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise self._deadline.missed(self._connection.address) from None
                raise BreachError(f"the stream ended with {status.name} before a reply") from None
            require(reply.id in self._awaited, f"no request awaits the reply with id {reply.id}")
            self._awaited.remove(reply.id)
            self._arrived[reply.id] = reply
        return self._arrived.pop(number)

    def call(self, **fields: Any) -> pb.Reply:
        return self.reply(self.send(**fields))

    def expect(self, wanted: str, what: str, **fields: Any) -> pb.Reply:
        return expect(self.call(**fields), what, wanted)

    def about(self) -> dict[str, Any]:
        """The fields of a Query or a Prepare, with the sample's constants inline."""
        message = pb.Model()
        encode_model(self.sample.model, digest, message)
        for operand, encoded in zip(self.sample.model.operands, message.operands, strict=True):
            if operand.data is not None:
                encoded.data = operand.data.tobytes()
        return {"device": self.device, "model": message}

    def prepare(self, call: dict[str, Any] | None = None) -> int:
        return self.expect("prepared", "a prepare", prepare=call or self.about()).prepared.handle

    def run_of(self, handle: int, seed: int = 0) -> pb.Execute:
        call = pb.Execute(handle=handle)
        encode_tensor(self.sample.run(seed)[0], call.inputs.add())
        return call

    def check_run(self, reply: pb.Reply, seed: int = 0) -> None:
        outputs = decode_execution(expect(reply, "a run", "executed").executed).outputs
        compare_outputs(self.sample, outputs, self.sample.run(seed))

    def run(self, handle: int) -> None:
        self.check_run(self.call(execute=self.run_of(handle)))


def expect(reply: pb.Reply, what: str, *wanted: str | ResultCode) -> pb.Reply:
    """Each of `wanted` is a kind of result, or an error's code."""
    got = shown = reply.WhichOneof("result") or "an empty reply"
    if got == "error":
        error = decode_error(reply.error)
        got, shown = error.code, f"an error: {error}"
    require(got in wanted, f"{what} must get {' or '.join(wanted)}, but got {shown}")
    return reply


def chunks(data: bytes, count: int = 1) -> Iterator[pb.Upload]:
    size, sha256 = -(-len(data) // count), hashlib.sha256(data).digest()
    for offset in range(0, len(data), size):
        part = data[offset : offset + size]
        yield pb.Upload(sha256=sha256, total_size=len(data), offset=offset, data=part)
