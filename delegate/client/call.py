"""A streaming gRPC call whose events are read by the thread that waits for them.

grpcio's own streaming call passes each round trip through three more Python threads, which takes as
long as a small model does. This uses the layer below, on which grpcio builds its blocking calls.
That layer is not public. The only other module that touches it is `accelerator_server.calls`.
"""

import gc
import importlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sized
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import grpc

from delegate.client.spinning import Spinning

_core = importlib.import_module("grpc._cython.cygrpc")

_PATIENCE_SECONDS = 0.05
LONGEST_READ_SECONDS = 2 * _PATIENCE_SECONDS
_CLOSE_SECONDS = 1

_STATUSES = {status.value[0]: status for status in grpc.StatusCode}
_OPENED, _SENT, _RECEIVED, _SPUN, _KICKED, _ENDED = range(6)


class Call:
    """One thread at a time has the turn to read, and passes every message to `received`.

    gRPC's read takes no timeout. So a keeper thread kicks out a caller who has waited for long, and
    reads in its place. It also reads while `awaited` is not empty and no caller does, and once the
    call is quiet, to hear of its end. `ended` comes after the last message.
    """

    def __init__(
        self,
        channel: Any,
        method: str,
        metadata: tuple[tuple[str, str], ...],
        *,
        spins: bool,
        awaited: Sized,
        received: Callable[[bytes], None],
        ended: Callable[[grpc.StatusCode, str], None],
    ) -> None:
        self._awaited, self._received, self._ended = awaited, received, ended
        opening = (
            ((_core.SendInitialMetadataOperation(metadata, 0),), _SENT),
            ((_core.ReceiveInitialMetadataOperation(0),), _OPENED),
            ((_core.ReceiveStatusOnClientOperation(0),), _ENDED),
        )
        # With gRPC's fork support on, a child would wait forever for this call to be read.
        _core.fork_unregister_channel(channel)
        self._call = channel._channel.segregated_call(
            0, method.encode(), None, None, metadata, None, opening
        )
        self._lock, self._turn = threading.Lock(), threading.Lock()
        self._due = len(opening)
        """Never more than the events to come: gRPC frees the call with its last one."""
        self._unsent: deque[bytes] = deque()
        self._sending, self._receiving, self._is_over = True, False, False
        self._spinning, self._is_spun = Spinning(spins), False
        self._reads = 0
        self._nudges: SimpleQueue[None] = SimpleQueue()
        self._keeper = threading.Thread(target=self._keep, name="delegate-replies", daemon=True)
        self._keeper.start()

    def send(self, message: bytes) -> None:
        try:
            with self._lock:
                if self._sending:
                    self._unsent.append(message)
                else:
                    self._sending = True
                    self._start(_SENT, _core.SendMessageOperation(message, 0))
        except BaseException:
            self._abandon()
            raise

    def read_for(self, answer: SimpleQueue[Any]) -> None:
        """Reads until `answer` is filled, or else leaves that to another thread."""
        try:
            if self._turn.acquire(blocking=False):
                self._reads += 1
                until = self._spinning.begin(alone=len(self._awaited) == 1)
                while answer.empty():
                    if self._read(spin=time.monotonic() < until) in (_KICKED, _ENDED):
                        break
                self._spinning.end()
                self._end_turn()
        except BaseException:
            self._abandon()
            raise

    def read_elsewhere(self) -> None:
        if self._nudges.empty():  # each stale one would later take a turn from a caller
            self._nudges.put(None)

    def cancel(self, status: grpc.StatusCode, details: str) -> None:
        self._call.cancel(status.value[0], details)
        self.read_elsewhere()

    def close(self) -> None:
        """Waits for the call to end, since closing its channel may shut gRPC down."""
        self.cancel(grpc.StatusCode.CANCELLED, "it was closed")
        if threading.current_thread() is not self._keeper:  # as it may be, in a finalizer
            self._keeper.join(_CLOSE_SECONDS)

    def _keep(self) -> None:
        try:
            while self._is_needed():
                if self._turn.acquire(blocking=False):
                    while (event := self._read()) != _ENDED:
                        if event == _RECEIVED and not self._awaited:
                            break
                    self._end_turn()
                else:
                    with self._lock:
                        self._start(_KICKED)
        except BaseException:
            self._abandon()
            raise

    def _is_needed(self) -> bool:
        """Waits for a nudge, or for a while in which no caller has begun to read."""
        seen = None
        while seen != (seen := self._reads):
            with suppress(Empty):
                self._nudges.get(timeout=_PATIENCE_SECONDS)
                break
        return not self._is_over

    def _end_turn(self) -> None:
        self._turn.release()
        if self._awaited or self._unsent or self._is_over:
            self.read_elsewhere()

    def _read(self, spin: bool = False) -> int:
        """Deals with the next event, and tells its kind."""
        if spin:
            os.sched_yield()
        with self._lock:
            if self._is_over:
                return _ENDED
            if not self._receiving:
                self._receiving = True
                self._start(_RECEIVED, _core.ReceiveMessageOperation(0))
            if spin and not self._is_spun:
                self._is_spun = True
                self._start(_SPUN)  # an empty batch completes at once
        event = self._next_event()
        if event.tag == _ENDED:
            with self._lock:
                self._is_over = True
            while self._due > 0:
                self._next_event()
            (status,) = event.batch_operations
            self._ended(_STATUSES.get(status.code(), grpc.StatusCode.UNKNOWN), status.details())
        return int(event.tag)

    def _next_event(self) -> Any:
        event = self._call.next_event()
        with self._lock:
            self._due -= 1
            if event.tag == _SPUN:
                self._is_spun = False
            elif event.tag == _SENT:
                self._sending = bool(self._unsent)
                if self._sending:
                    self._start(_SENT, _core.SendMessageOperation(self._unsent.popleft(), 0))
        if event.tag == _RECEIVED and (message := event.batch_operations[0].message()) is not None:
            self._receiving = False
            self._received(message)
        return event

    def _start(self, tag: int, *operations: object) -> None:
        if not self._is_over:
            self._due += self._call.operate(operations, tag)  # False once the call is freed

    def _abandon(self) -> None:
        """Ctrl-C can strike between an event and its handling, so the call cannot go on."""
        self._is_over = True
        # It can also strike inside grpcio's `with`, and leave its lock held against other threads.
        for part in gc.get_referents(*gc.get_referents(self._call)):
            if isinstance(part, threading.Condition):
                with suppress(RuntimeError):  # it is not held
                    part.release()
        status, details = grpc.StatusCode.UNAVAILABLE, "a call was interrupted"
        self.cancel(status, details)
        self._ended(status, details)
