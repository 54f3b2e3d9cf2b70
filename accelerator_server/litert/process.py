"""Starts the worker, calls it, and starts it again after it has died."""

import multiprocessing
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from accelerator_server.litert.worker import Runtime, serve
from delegate.errors import DeviceError, ResultCode

_POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 5
"""How long a call may go on once its caller has left. Then the worker is taken to hang."""


class WorkerProcess:
    """Hold `lock` around calls."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._running: tuple[BaseProcess, Connection] | None = None
        self.lock = threading.Lock()
        self.loaded: set[object] = set()
        """The keys of the models that this worker has."""

    def call(
        self, method: str, *arguments: Any, abandoned: Callable[[], bool] | None = None
    ) -> Any:
        process, pipe = self._running = self._running or self._start()
        try:
            pipe.send((method, arguments))
            left = None
            while not pipe.poll(_POLL_SECONDS):
                left = left or (time.monotonic() if abandoned and abandoned() else None)
                if left and time.monotonic() > left + _PATIENCE_SECONDS:
                    process.kill()
            error, result = pipe.recv()
        except (EOFError, OSError):
            self.close()
            code = process.exitcode or 0
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise DeviceError(ResultCode.OP_FAILED, f"LiteRT crashed ({how})") from None
        if error:
            raise DeviceError(ResultCode.OP_FAILED, f"LiteRT failed: {error}")
        return result

    def close(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            self.loaded.clear()
            pipe.close()
            process.join(1)
            process.kill()
            process.join()

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        with theirs:
            process = context.Process(target=serve, args=(theirs, self._runtime), daemon=True)
            process.start()
        return process, ours
