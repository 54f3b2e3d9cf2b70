"""Runs Vela's command in child processes, which all of a server's devices share."""

import atexit
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from accelerator_server.backends.vela import child
from delegate.errors import DeviceError, ResultCode
from delegate.runtime.budget import Abandoned

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5
"""The child's own timer is this much later than ours, so that we know why it has ended."""
_LONGEST_MESSAGE = 300
_PREAMBLE = re.compile(
    "RuntimeError: |Compilation failed: (Error: )?|,? Failed to parse TFLite file"
)
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONIOENCODING": "utf-8",
    "PYTHONWARNINGS": "ignore",
}


class VelaFailedError(Exception):
    """Vela crashed or refused the file. The message says how."""


class _Child:
    def __init__(self) -> None:
        # A process of `multiprocessing` would run the user's script again as it starts.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", child.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=os.environ | _ENVIRONMENT,
        )
        self._last_used = time.monotonic()

    @property
    def is_ready(self) -> bool:
        is_about_to_end = time.monotonic() - self._last_used > child.IDLE_SECONDS - _GRACE_SECONDS
        return self._process.poll() is None and not is_about_to_end

    def run(
        self, arguments: Sequence[str], folder: Path, seconds: float, abandoned: Abandoned
    ) -> None:
        process = self._process
        assert process.stdin
        assert process.stdout
        deadline = time.monotonic() + seconds
        request = {
            "arguments": arguments,
            "folder": str(folder),
            "seconds": seconds + _GRACE_SECONDS,
        }
        with self._watched(deadline, abandoned):
            with suppress(OSError):  # it has died, as reading shows
                print(json.dumps(request), file=process.stdin, flush=True)
            status = process.stdout.readline().strip()
        self._last_used = time.monotonic()
        if status == "0":
            return
        if status:
            raise VelaFailedError(f"Vela refuses the file: {_last_words(folder)}")
        if abandoned and abandoned():
            raise DeviceError(ResultCode.INCOMPLETE, "nobody waits for the compile any more")
        if time.monotonic() >= deadline:
            raise DeviceError(
                ResultCode.MISSED_DEADLINE_PERSISTENT,
                f"Vela did not finish within {seconds:g} s, the profile's vela.timeout_seconds",
            )
        code = process.wait()
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        raise VelaFailedError(f"Vela crashes ({how})")

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError), self._process:  # closes the pipes, and waits
            pass

    @contextmanager
    def _watched(self, deadline: float, abandoned: Abandoned) -> Iterator[None]:
        finished = threading.Event()

        def watch() -> None:
            while not finished.wait(_POLL_SECONDS):
                if time.monotonic() >= deadline or (abandoned and abandoned()):
                    self._process.kill()
                    return

        watcher = threading.Thread(target=watch, name="vela-deadline", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            finished.set()
            watcher.join()


class _Children:
    """As many as there are cores, at most."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """After a fork, the children are the other process's."""
        self._idle: list[_Child] = []
        self._room = threading.Semaphore(os.cpu_count() or 1)

    @contextmanager
    def borrowed(self) -> Iterator[_Child]:
        with self._room:
            borrowed = self._ready()
            try:
                yield borrowed
            except BaseException:  # a failure may have left it in any state
                borrowed.close()
                raise
            self._idle.append(borrowed)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _ready(self) -> _Child:
        with suppress(IndexError):
            while not (idle := self._idle.pop()).is_ready:
                idle.close()
            return idle
        return _Child()


_children = _Children()
atexit.register(_children.close)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_children.forget)


def run_vela(arguments: Sequence[str], folder: Path, seconds: float, abandoned: Abandoned) -> str:
    """Runs the command in that folder, and returns what it printed."""
    with _children.borrowed() as vela:
        vela.run(arguments, folder, seconds, abandoned)
    return _log(folder, "stdout") + _log(folder, "stderr")


def _log(folder: Path, name: str) -> str:
    return (folder / name).read_text("utf-8", "replace")


def _last_words(folder: Path) -> str:
    lines = _log(folder, "stderr").strip().splitlines() or _log(folder, "stdout").splitlines()[-1:]
    words = " ".join(" ".join(lines).split())
    return _PREAMBLE.sub("", words)[-_LONGEST_MESSAGE:]
