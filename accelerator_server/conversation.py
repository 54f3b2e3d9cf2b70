"""One client's stream: reads its requests, answers them side by side, and ends it."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import grpc
from google.protobuf.message import DecodeError

from accelerator_server.calls import Call
from accelerator_server.capacity import Capacity, Job
from accelerator_server.faults import DropConnection
from accelerator_server.logs import event
from accelerator_server.parsing import Unparsed, parse_request
from accelerator_server.tenant import Tenant
from delegate.core.errors import DeviceError
from delegate.wire.answers import encode_error
from delegate.wire.generated import accelerator_pb2 as pb

_MOST_UNSENT_REPLIES = 256
_MOST_SPARE_THREADS = 16
_PATIENCE_SECONDS = 0.05
_PROBE_EVERY = 128


class Observer(Protocol):
    def answered(self, call: str, code: str, seconds: float) -> None: ...


class Conversation:
    """Its threads take turns to read, and each answers the request that it read.

    Handing a request to a worker, and its reply back, would cost two more thread wake-ups a call.
    Only one thread at a time sends. The others leave their replies to it, so a client that does
    not read holds up that one, and the reader once the backlog is full.

    Even waking the next reader slows a small model by a tenth. So while a client has never had two
    requests in flight, one thread serves its runs, and a watcher starts a reader if one takes long.
    Now and then a run gets a reader at once, to find out whether that is still the client's way.
    """

    def __init__(
        self,
        number: int,
        tenant: Tenant,
        capacity: Capacity,
        stream: Call,
        observer: Observer | None,
        on_freed: Callable[["Conversation"], None],
    ) -> None:
        self.number, self._tenant, self._observer = number, tenant, observer
        self._limits, self._workers = capacity.limits, capacity.workers
        self._stream, self._on_freed = stream, on_freed
        self.ending: str | None = None
        """Why the stream is ending, once that is known. No request is started after that."""
        self.ended = threading.Event()
        self._reading, self._lock = threading.Lock(), threading.Lock()
        self._room = threading.Condition(self._lock)
        self._threads = self._idle = 1
        self._jobs: set[Job] = set()
        self._backlog: deque[tuple[pb.Reply, int]] = deque()
        self._backlog_bytes = 0
        self._sending = False
        self._active = time.monotonic()
        self._admitted, self._overlaps = 0, False
        self._unattended = threading.Event()

    def start(self) -> None:
        self._stream.accept(self._on_ended)
        threading.Thread(target=self._watch, name="accelerator-watch", daemon=True).start()
        try:
            self._start_thread()
        except RuntimeError:
            self._on_ended()
            raise

    def retire(self, why: str) -> None:
        """Ends the stream with OK, once the requests that were started are answered."""
        with self._lock:
            self.ending = self.ending or why
            self._finish_if_done()

    def end_if_idle(self, since: float) -> None:
        with self._lock:
            if self._active > since or (self._jobs and not self._sending):
                return
            stuck = self._sending
            self.ending = self.ending or ("unread" if stuck else "idle")
            self._finish_if_done()
        if stuck:  # a status would wait behind the replies
            self._stream.drop()

    def _start_thread(self) -> None:
        threading.Thread(target=self._take_turns, name="accelerator-stream", daemon=True).start()

    def _add_reader(self) -> None:
        with suppress(RuntimeError):  # no more threads, so a busy one reads on when it is done
            self._start_thread()
            self._threads += 1
            self._idle += 1

    def _watch(self) -> None:
        while self._unattended.wait():
            seen = self._admitted
            if self.ended.wait(_PATIENCE_SECONDS):
                return
            with self._lock:
                if self._admitted == seen and not self.ended.is_set():
                    self._unattended.clear()
                    if self._threads and not self._reading.locked():
                        self._add_reader()

    def _take_turns(self) -> None:
        while job := self._next():
            spare = self._complete(job, self._answer(job), was_busy=True)
            del job  # or its tensors would stay for as long as the stream is quiet
            if spare:
                self._leave()
                break
        else:
            self.retire("closed")
            self._leave()
            self._stream.drain()  # so that jobs which are still running hear if the client goes

    def _leave(self) -> None:
        with self._lock:
            self._threads -= 1
            if self._threads:
                return
        self._tenant.close()
        self._on_freed(self)

    def _next(self) -> Job | None:
        """The next request that may take long. None once the stream has ended."""
        with self._reading:
            while (request := self._receive()) is not None:
                if job := self._admit(request):
                    return job
                del request
            return None

    def _receive(self) -> pb.Request | Unparsed | None:
        if (data := self._stream.receive()) is None:
            return None
        try:
            return parse_request(self._limits, data)
        except DecodeError:
            self._stream.abort(grpc.StatusCode.INTERNAL, "a request cannot be parsed")
            return None

    def _admit(self, request: pb.Request | Unparsed) -> Job | None:
        """Deals with a request on the spot, or sees to it that another thread reads on."""
        job = Job(pb.Request(id=request.id) if isinstance(request, Unparsed) else request)
        call = job.request.WhichOneof("call")
        with self._lock:
            while len(self._backlog) >= _MOST_UNSENT_REPLIES:
                self._room.wait()
            if call == "cancel":
                for other in self._jobs:
                    if other.request.id == job.request.cancel.request_id:
                        other.cancel()
                return None
            if self.ending:
                return None
            crowded = len(self._jobs) >= self._limits.requests
            self._admitted += 1
            self._overlaps |= call == "execute" and bool(self._jobs)
            self._jobs.add(job)
            if not self._sending:
                self._active = job.arrival
            # An upload is stored before the next is read, since chunks have an order.
            if not (crowded or call in ("upload", None)):
                self._idle -= 1
                eager = call != "execute" or self._overlaps or self._admitted % _PROBE_EVERY == 0
                if eager and not self._idle:
                    self._add_reader()
                if not self._unattended.is_set():
                    self._unattended.set()
                return job
        if isinstance(request, Unparsed):
            what = "bytes of a request, besides tensors' data,"
            refusal = self._limits.excess("structure_bytes", request.structure_bytes, what)
            self._complete(job, refusal)
        elif call in ("upload", "release", None):
            self._complete(job, self._answer(job))
        else:
            self._complete(job, self._limits.reached("requests", "requests from one client"))
        return None

    def _answer(self, job: Job) -> pb.Reply | DeviceError:
        if (priority := self._tenant.priority(job.request)) is None:
            return self._tenant.answer(job)
        try:
            self._workers.enter(job, priority)
        except DeviceError as error:
            return error.with_traceback(None)
        try:
            if job.abandoned():
                return job.why_abandoned()
            if self._backlog_bytes > self._limits.unread_bytes:
                return self._limits.reached("unread_bytes", "bytes of unread replies")
            return self._tenant.answer(job)
        finally:
            self._workers.leave()

    def _complete(self, job: Job, answer: pb.Reply | DeviceError, was_busy: bool = False) -> bool:
        """Replies. True if this thread is no longer needed."""
        self._report(job, answer)
        if isinstance(answer, DropConnection):
            self.ending = self.ending or "dropped"
            self._stream.drop()
        if isinstance(answer, DeviceError):
            answer = pb.Reply(id=job.request.id, error=encode_error(answer))
        with self._lock:
            self._jobs.remove(job)
            spare = was_busy and self._idle >= (_MOST_SPARE_THREADS if self._overlaps else 1)
            self._idle += was_busy and not spare
            if self._sending:
                size = answer.ByteSize()
                self._backlog.append((answer, size))
                self._backlog_bytes += size
                return spare
            self._sending, self._active = True, time.monotonic()
        while True:
            self._stream.send(answer.SerializeToString())
            with self._lock:
                self._active = time.monotonic()
                if not self._backlog:
                    self._sending = False
                    self._finish_if_done()
                    return spare
                answer, size = self._backlog.popleft()
                self._backlog_bytes -= size
                self._room.notify()

    def _report(self, job: Job, answer: pb.Reply | DeviceError) -> None:
        if not (self._observer or isinstance(answer, DeviceError)):
            return
        call, code = job.request.WhichOneof("call") or "unknown", "NO_ERROR"
        if isinstance(answer, DeviceError):
            code = answer.code.value
            fields = {"id": job.request.id, "call": call, "code": code, "message": answer.message}
            event("request_failed", logging.INFO, None, client=self.number, **fields)
        if self._observer:
            self._observer.answered(call, code, time.monotonic() - job.arrival)

    def _finish_if_done(self) -> None:
        if self.ending and not (self._jobs or self._sending):
            self._stream.finish()

    def _on_ended(self) -> None:
        with self._lock:
            self.ending = self.ending or "closed"
            for job in self._jobs:
                job.cancel()
            self.ended.set()
            self._unattended.set()
