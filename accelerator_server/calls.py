"""Streaming gRPC calls whose events are read by the threads that wait for them.

grpcio's own server passes every message through one more Python thread, which all clients share.
This uses the layer below, which is not public, as `delegate.client.call` does at the other end.
"""

import importlib
import logging
import threading
from collections.abc import Callable
from typing import Any

import grpc

from accelerator_server import logs

_core = importlib.import_module("grpc._cython.cygrpc")

_SENT, _RECEIVED, _FINISHED, _ENDED = range(4)


class Call:
    """One thread at a time may receive, and one may send. Any of them may be the one that reads."""

    def __init__(self, arrival: Any, queue: Any) -> None:
        self._call, self._queue = arrival.call, queue
        self.metadata: dict[str, str | bytes] = dict(arrival.invocation_metadata)
        self.peer: str = self._call.peer().decode()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._done: dict[int, Any] = {}
        self._is_open = self._is_read = self._is_finishing = False
        self._followers = 0

    def accept(self, ended: Callable[[], None]) -> None:
        """Must be followed by `drain`. `ended` is called on whichever thread hears of the end."""
        self._ended, self._is_open = ended, True
        opening = _core.SendInitialMetadataOperation((), 0), _core.ReceiveCloseOnServerOperation(0)
        self._call.start_server_batch(opening, _ENDED)

    def receive(self) -> bytes | None:
        """None once the client has said all, or is gone."""
        event = self._perform(_RECEIVED, _core.ReceiveMessageOperation(0))
        return event and event.batch_operations[0].message()  # type: ignore[no-any-return]

    def send(self, message: bytes) -> None:
        """Returns once the client has room for it, or is gone."""
        self._perform(_SENT, _core.SendMessageOperation(message, 0))

    def finish(self) -> None:
        """Ends the call with OK, and does not wait."""
        with self._lock:
            if self._is_open:
                self._is_open, self._is_finishing = False, True
                status = _core.SendStatusFromServerOperation((), _core.StatusCode.ok, b"", 0)
                self._call.start_server_batch((status,), _FINISHED)

    def abort(self, status: grpc.StatusCode, details: str) -> None:
        self._call.cancel(status.value[0], details.encode())

    def drop(self) -> None:
        """Ends the call with no status, as a broken connection would."""
        self._call.cancel()

    def drain(self) -> None:
        """Waits for the end. Freeing a queue with events to come would stall every thread."""
        self._wait(_ENDED)
        if self._is_finishing:
            self._wait(_FINISHED)

    def _perform(self, tag: int, operation: object) -> Any:
        with self._lock:
            if not self._is_open:
                return None
            self._call.start_server_batch((operation,), tag)
        self._wait(tag)
        return self._done.pop(tag)

    def _wait(self, tag: int) -> None:
        while True:
            with self._lock:
                while self._is_read and tag not in self._done:
                    self._followers += 1
                    self._changed.wait()
                    self._followers -= 1
                if tag in self._done:
                    return
                self._is_read = True
            event = self._queue.poll()
            with self._lock:
                self._done[event.tag], self._is_read = event, False
                self._is_open &= event.tag != _ENDED
                if self._followers:
                    self._changed.notify_all()
            if event.tag == _ENDED:
                self._ended()
                del self._ended  # its owner holds this call in turn
            if event.tag == tag:
                return


class Listener:
    """Takes one method's calls from a server that has not started. No interceptor sees them."""

    def __init__(self, server: Any, method: str, on_call: Callable[[Call], None]) -> None:
        self._state, self._method, self._on_call = server._state, method, on_call
        self._arrivals = _core.CompletionQueue()
        self._state.server.register_completion_queue(self._arrivals)
        self._state.server.register_method(method)

    def start(self) -> None:
        """After the server's own start. It ends when the server stops."""
        threading.Thread(target=self._listen, name="accelerator-listen", daemon=True).start()

    def _listen(self) -> None:
        while call := self._next():
            try:
                self._on_call(call)
            except Exception as error:  # such as no more threads, which may pass
                call.abort(grpc.StatusCode.UNAVAILABLE, "the server could not take the stream")
                logs.event("stream_failed", logging.ERROR, error, peer=call.peer)
            del call

    def _next(self) -> Call | None:
        queue = _core.CompletionQueue()
        with self._state.lock:  # under which grpcio frees a stopped server
            try:
                self._state.server.request_registered_call(
                    queue, self._arrivals, self._method, None
                )
            except ValueError:  # it is stopping
                return None
        arrival = self._arrivals.poll()
        return Call(arrival, queue) if arrival.success else None
