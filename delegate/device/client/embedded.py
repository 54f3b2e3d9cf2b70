"""Starts an accelerator server as a child process, on a socket that only this user can reach."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from delegate.device.wire.addresses import socket_folder
from delegate.errors import ConfigError, DelegateError, DeviceError, ResultCode
from delegate.log import log
from delegate.text import quoted

_READY = b"listening on "
_START_SECONDS = 60
_STOP_SECONDS = 5
_BAD_USAGE = 2

_early: dict[str | None, EmbeddedServer] = {}


def server_for(device: str | None) -> EmbeddedServer:
    """A server that is ready, for a profile or else for all built-in ones."""
    if server := _early.pop(device, None):
        server.wait_until_ready()
        return server
    return EmbeddedServer(_arguments_for(device))


@contextmanager
def starting_early(device: str | None) -> Iterator[None]:
    """Has a server start in the background, for `server_for` to take. If unused, it is ended."""
    with suppress(DelegateError):  # `server_for` will meet the same error, if it is called
        _early[device] = EmbeddedServer(_arguments_for(device), wait=False)
    try:
        yield
    finally:
        if unused := _early.pop(device, None):
            unused.close()


def _arguments_for(device: str | None) -> list[str]:
    if device and device.lower().endswith(".toml"):
        device = str(Path(device).absolute())  # a restart may come after a chdir
    return [] if device is None else [device]


class EmbeddedServer:
    """The child watches this process, and ends when it does, however that happens."""

    def __init__(self, arguments: Sequence[str], *, wait: bool = True) -> None:
        for argument in arguments:
            if "\0" in argument:
                raise ConfigError(f"{quoted(argument)} holds a null character")
        self._arguments = arguments
        self._process: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes] | None = None
        self._lock = threading.RLock()  # the garbage collector may close this during a restart
        self._closed = False
        try:
            # The child must find the packages that this process found, and no others.
            self._path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
            self._folder = socket_folder("npu-delegate-")
            self._owner = self._folder.lstat().st_uid
        except OSError as error:
            raise _not_started(str(error)) from None
        self.address = f"unix:{self._folder / 'socket'}"
        try:
            self._launch()
        except BaseException:
            self.close()
            raise
        if wait:
            self.wait_until_ready()

    def wait_until_ready(self) -> None:
        try:
            self._await_start()
        except BaseException:
            self.close()
            raise

    def revive(self, *, even_if_alive: bool = False) -> None:
        """Starts the server again, on the same address, if it has ended."""
        with self._lock:
            if self._closed or not (even_if_alive or self._has_ended()):
                return
            self._kill()
            try:
                self._launch()
                self._await_start()
            except ConfigError as error:  # its profile has changed since
                raise _not_started(str(error)) from None
            finally:
                if self._closed:
                    self.close()

    def close(self) -> None:
        self._closed = True
        with self._lock:
            self._kill()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _has_ended(self) -> bool:
        return self._process is None or self._process.poll() is not None

    def _kill(self) -> None:
        if self._process:
            self._process.kill()  # it holds nothing that is worth a graceful stop
            self._process.wait()
            if self._process.stdout:
                self._process.stdout.close()
        if self._log:
            self._log.close()

    def _launch(self) -> None:
        command = [sys.executable, "-P", "-m", "accelerator_server.embedded"]
        try:
            self._folder.mkdir(0o700, exist_ok=True)  # a server that is told to stop removes it
            if self._folder.lstat().st_uid != self._owner:
                raise _not_started(f"{self._folder} now belongs to another user")
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                [*command, str(os.getpid()), self.address, *self._arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env={
                    **os.environ,
                    "PYTHONPATH": self._path,
                    "OPENBLAS_NUM_THREADS": "1",
                    "TMPDIR": str(self._folder),  # so a killed compile leaves no copy of a model
                },
                start_new_session=True,  # Ctrl-C is for the application to handle
            )
        except OSError as error:
            self._kill()
            raise _not_started(str(error)) from None
        log.debug("an embedded server is started as process %d", self._process.pid)

    def _await_start(self) -> None:
        process, errors = self._process, self._log
        assert process
        assert errors
        try:
            with errors:
                if not _is_ready(process):
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_STOP_SECONDS)
                    process.kill()
                    process.wait()
                    errors.seek(0)
                    raise _failure(process, errors.read().decode(errors="replace"))
        except OSError as error:
            raise _not_started(str(error)) from None


def _is_ready(process: subprocess.Popen[bytes]) -> bool:
    assert process.stdout
    timer = threading.Timer(_START_SECONDS, process.kill)
    timer.daemon = True
    timer.start()
    try:
        with process.stdout as out:
            return out.readline().startswith(_READY)
    finally:
        timer.cancel()
        timer.join()


def _failure(process: subprocess.Popen[bytes], printed: str) -> Exception:
    lines = printed.strip().splitlines() or ["it printed nothing"]
    last_line = lines[-1].removeprefix("error: ")
    return ConfigError(last_line) if process.returncode == _BAD_USAGE else _not_started(last_line)


def _not_started(why: str) -> DeviceError:
    return DeviceError(ResultCode.UNAVAILABLE_DEVICE, f"the embedded server did not start: {why}")
