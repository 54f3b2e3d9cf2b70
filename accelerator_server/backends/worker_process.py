"""An object in a process of its own, which is started again after it has died."""

import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import IO, Any

from delegate.errors import DeviceError, ResultCode
from delegate.processes import end_with_parent, on_interrupt, starting_workers
from delegate.runtime.budget import Abandoned, given_up

_POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 5
"""How long a call may go on once its caller has left. Then the worker is taken to hang."""


class WorkerProcess:
    """Hold `lock` around calls. `make` runs in the worker, and gets a callable that turns true
    when the present call is abandoned. `name` is what errors call it."""

    def __init__(self, name: str, make: Callable[[Callable[[], bool]], object]) -> None:
        self._name, self._make = name, make
        self._context = multiprocessing.get_context("spawn")
        self._is_abandoned = self._context.RawValue("b")
        self._running: tuple[BaseProcess, Connection] | None = None
        self.lock = threading.Lock()
        self.loaded: set[object] = set()
        """The keys of the models that this worker has."""

    def call(self, method: str, *arguments: Any, abandoned: Abandoned = None) -> Any:
        process, pipe = self._running = self._running or self._start()
        try:
            self._is_abandoned.value, left = 0, None
            pipe.send((method, arguments))
            while not pipe.poll(_POLL_SECONDS):
                if not left and abandoned and abandoned():
                    self._is_abandoned.value, left = 1, time.monotonic()
                if left and time.monotonic() > left + _PATIENCE_SECONDS:
                    process.kill()
            error, result = pipe.recv()
        except (EOFError, OSError):
            self.close()
            code = process.exitcode or 0
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise DeviceError(ResultCode.OP_FAILED, f"{self._name} crashed ({how})") from None
        if isinstance(error, str):
            raise DeviceError(ResultCode.OP_FAILED, f"{self._name} failed: {error}")
        if error:
            raise error
        return result

    def attempt(
        self, method: str, *arguments: Any, abandoned: Abandoned, seconds: float = math.inf
    ) -> Any:
        """As `call`, but it takes the lock itself, and the message of a failure or a crash is its
        result. The call is stopped some time after `seconds`."""
        with self.lock:
            deadline = time.monotonic() + seconds

            def is_over() -> bool:
                return bool(abandoned and abandoned()) or time.monotonic() > deadline

            try:
                return self.call(method, *arguments, abandoned=is_over)
            except DeviceError as error:
                return error.message
            finally:
                if abandoned and abandoned():
                    raise given_up()

    def close(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            self.loaded.clear()
            pipe.close()
            process.join(1)
            process.kill()
            process.join()

    def _start(self) -> tuple[BaseProcess, Connection]:
        ours, theirs = self._context.Pipe()
        with theirs, starting_workers():
            arguments = theirs, self._make, self._is_abandoned
            process = self._context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
        return process, ours


def confine_native_code(log: IO[bytes]) -> None:
    """In a worker, sends what native code prints to `log`. An abort then leaves no core file,
    since it is an ordinary answer."""
    for stream in (1, 2):
        os.dup2(log.fileno(), stream)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _serve(pipe: Connection, make: Callable[..., object], is_abandoned: Any) -> None:
    """Answers each (method, arguments) with (error, result), until the other end closes."""
    end_with_parent()
    on_interrupt(signal.SIG_IGN)  # Ctrl-C is the server's to handle
    served = None
    answer: tuple[object, object]
    with suppress(EOFError, OSError):
        while True:
            method, arguments = pipe.recv()
            try:
                served = served or make(lambda: bool(is_abandoned.value))
                answer = None, getattr(served, method)(*arguments)
            except DeviceError as error:
                answer = error, None
            except Exception as error:
                answer = " ".join(str(error).split()) or type(error).__name__, None
            pipe.send(answer)
            del arguments, answer
