"""One client's stream: reads its requests, answers them side by side, and ends it.

The log gives a `reason` for each end:

- `closed`: the client closed the stream, died or missed a ping.
- `idle`: it did nothing for `idle_seconds`. The status is `OK`.
- `shutdown`: SIGTERM or SIGINT. The status is `OK` if its calls in flight are answered in time.
- `unread`: replies were unread for `idle_seconds`. The status is `CANCELLED`.
- `dropped`: a scripted `drop`. The status is `CANCELLED`.

`OK` means that nothing failed: a client opens another stream, prepares again, and sends what had no
reply.
"""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import NamedTuple, Protocol

import grpc
from google.protobuf.message import DecodeError

from accelerator_server.faults import DropConnection
from accelerator_server.rpc.capacity import Capacity, Job
from accelerator_server.rpc.client_state import ClientState
from accelerator_server.rpc.logs import event
from accelerator_server.rpc.parsing import Unparsed, parse_request
from delegate.device.wire.answers import encode_error
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.device.wire.pieces import PieceJoiner, pieces_of
from delegate.errors import DeviceError, ResultCode
from delegate.ir.tensors import Array

_MOST_UNSENT_REPLIES = 256
_MOST_SPARE_THREADS = 16


class Observer(Protocol):
    def answered(self, call: str, code: str, seconds: float) -> None: ...


class _UnsentReply(NamedTuple):
    id: int
    message: bytes
    bulk: Sequence[Array]
    """The tensors that go in pieces before it."""
    size: int


class StreamHandler:
    """One thread reads requests, others work on them, and gRPC's handler thread sends the replies.

    A client that does not read holds up the sender, and then the reader once the backlog is full.
    """

    def __init__(
        self,
        number: int,
        client: ClientState,
        capacity: Capacity,
        context: grpc.ServicerContext,
        observer: Observer | None,
        on_freed: Callable[["StreamHandler"], None],
    ) -> None:
        self.number, self._client, self._observer = number, client, observer
        self._limits, self._workers = capacity.limits, capacity.workers
        self._context, self._on_freed = context, on_freed
        self.ending: str | None = None
        """Why the stream is ending, once that is known. No request is started after that."""
        self.ended = threading.Event()
        self._lock = threading.Lock()
        self._room = threading.Condition(self._lock)
        self._threads = 1  # the reader
        self._idle_threads = 0
        self._jobs: set[Job] = set()
        self._todo: SimpleQueue[Job | None] = SimpleQueue()
        self._backlog: SimpleQueue[_UnsentReply | None] = SimpleQueue()
        self._joiner = PieceJoiner(self._limits.message_bytes)
        self._unsent = 0
        """The number of replies in the backlog, plus the one that is being sent."""
        self._backlog_bytes = 0
        self._is_garbled = False
        self._last_active = time.monotonic()

    def start(self, requests: Iterator[bytes]) -> None:
        """Raises RuntimeError if there are no more threads."""
        self._start_thread(lambda: self._read(requests))
        # gRPC's callbacks are in a reference cycle, which would keep the replies in memory.
        weak_on_ended = weakref.WeakMethod(self._on_ended)

        def on_ended() -> None:
            if method := weak_on_ended():
                method()

        if not self._context.add_callback(on_ended):  # it has ended already
            self._on_ended()

    def replies(self) -> Iterator[bytes]:
        """gRPC asks for the next once the client has had room for the last."""
        while (reply := self._backlog.get()) is not None:
            with self._lock:
                self._backlog_bytes -= reply.size
            for piece in pieces_of(reply.bulk) if reply.bulk else ():
                yield pb.Reply(id=reply.id, piece=piece).SerializeToString()
                self._last_active = time.monotonic()
            yield reply.message
            del reply
            with self._lock:
                self._unsent -= 1
                self._last_active = time.monotonic()
                self._room.notify()
        if self._is_garbled:
            self._context.abort(grpc.StatusCode.INTERNAL, "a request cannot be parsed")

    def retire(self, why: str) -> None:
        """Ends the stream with OK, once the requests that were started are answered."""
        with self._lock:
            self.ending = self.ending or why
            self._finish_if_done()

    def end_if_idle(self, since: float) -> None:
        with self._lock:
            stuck = self._unsent > 0
            if self._last_active > since or (self._jobs and not stuck):
                return
            self.ending = self.ending or ("unread" if stuck else "idle")
            self._finish_if_done()
        if stuck:  # a status would wait behind the replies
            self._context.cancel()

    def _start_thread(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            finally:
                self._leave()

        threading.Thread(target=run, name="accelerator-stream", daemon=True).start()

    def _leave(self) -> None:
        with self._lock:
            self._threads -= 1
            if self._threads:
                return
        self._client.close()
        self._on_freed(self)

    def _read(self, requests: Iterator[bytes]) -> None:
        try:
            for data in requests:
                request = parse_request(self._limits, data)
                del data  # or its tensors would stay for as long as the stream is quiet
                if isinstance(request, pb.Request) and request.HasField("piece"):
                    self._joiner.add(request.id, request.piece)
                    self._last_active = time.monotonic()
                else:
                    self._admit(request)
                del request
        except grpc.RpcError:  # the client is gone
            pass
        except DecodeError:
            self._is_garbled = True
            self._backlog.put(None)
        finally:
            self.retire("closed")
            self._todo.put(None)

    def _work(self) -> None:
        while job := self._todo.get():
            answer = self._answer(job)
            with self._lock:
                is_spare = self._idle_threads >= _MOST_SPARE_THREADS
                if not is_spare:
                    self._idle_threads += 1
            self._complete(job, answer)
            del job, answer
            if is_spare:
                return
        self._todo.put(None)  # for the next idle thread

    def _admit(self, request: pb.Request | Unparsed) -> None:
        """Deals with a request on the spot, or hands it to a thread if it may take long."""
        parsed = pb.Request(id=request.id) if isinstance(request, Unparsed) else request
        job = Job(parsed, self._joiner.take(request.id))
        call = job.request.WhichOneof("call")
        with self._lock:
            self._room.wait_for(lambda: self._unsent <= _MOST_UNSENT_REPLIES or self.ended.is_set())
            if call == "cancel":
                for other in self._jobs:
                    if other.request.id == job.request.cancel.request_id:
                        other.cancel()
                return
            if self.ending:
                return
            crowded = len(self._jobs) >= self._limits.requests
            self._jobs.add(job)
            if not self._unsent:
                self._last_active = job.arrival
            # An upload is stored before the next is read, since chunks have an order.
            if not (crowded or call in ("upload", None)) and self._reserve_thread():
                self._todo.put(job)
                return
        if isinstance(request, Unparsed):
            what = "bytes of a request, besides tensors' data,"
            refusal = self._limits.excess("structure_bytes", request.structure_bytes, what)
            self._complete(job, refusal)
        elif crowded and call not in ("upload", "release", None):
            self._complete(job, self._limits.reached("requests", "requests from one client"))
        else:
            self._complete(job, self._answer(job))

    def _reserve_thread(self) -> bool:
        """False if the process can start no more."""
        if self._idle_threads:
            self._idle_threads -= 1
            return True
        try:
            self._start_thread(self._work)
        except RuntimeError:
            return False
        self._threads += 1
        return True

    def _answer(self, job: Job) -> pb.Reply | DeviceError:
        if (priority := self._client.priority(job.request)) is None:
            return self._client.answer(job)
        try:
            self._workers.enter(job, priority)
        except DeviceError as error:
            return error.with_traceback(None)
        try:
            if job.abandoned():
                return job.why_abandoned()
            if self._backlog_bytes > self._limits.unread_bytes:
                return self._limits.reached("unread_bytes", "bytes of unread replies")
            return self._client.answer(job)
        finally:
            self._workers.leave()

    def _complete(self, job: Job, answer: pb.Reply | DeviceError) -> None:
        self._report(job, answer)
        if isinstance(answer, DropConnection):
            self.ending = self.ending or "dropped"
            self._context.cancel()
        if isinstance(answer, DeviceError):
            answer = pb.Reply(id=job.request.id, error=encode_error(answer))
        bulk = job.bulk.to_send if answer.HasField("executed") else []
        message = answer.SerializeToString()
        reply = _UnsentReply(answer.id, message, bulk, len(message) + sum(x.nbytes for x in bulk))
        with self._lock:
            self._jobs.remove(job)
            if not self._unsent:
                self._last_active = time.monotonic()
            self._unsent += 1
            self._backlog_bytes += reply.size
            self._backlog.put(reply)
            self._finish_if_done()

    def _report(self, job: Job, answer: pb.Reply | DeviceError) -> None:
        if not (self._observer or isinstance(answer, DeviceError)):
            return
        call, code = job.request.WhichOneof("call") or "unknown", "NO_ERROR"
        if isinstance(answer, DeviceError):
            code = answer.code.value
            fields = {"id": job.request.id, "call": call, "code": code}
            if (call, answer.code) != ("execute", ResultCode.BAD_DATA):  # it may quote a value
                fields["message"] = answer.message
            event("request_failed", logging.INFO, None, client=self.number, **fields)
        if self._observer:
            self._observer.answered(call, code, time.monotonic() - job.arrival)

    def _finish_if_done(self) -> None:
        if self.ending and not self._jobs:
            self._backlog.put(None)

    def _on_ended(self) -> None:
        with self._lock:
            self.ending = self.ending or "closed"
            for job in self._jobs:
                job.cancel()
            self.ended.set()
            self._backlog.put(None)
            self._room.notify()
