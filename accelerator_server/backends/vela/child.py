"""The child process that runs Vela's command once for each line on its stdin.

Starting Vela takes ten times as long as compiling a small model, so one child serves many. It is
run as a script, and imports nothing of ours.
"""

import faulthandler
import json
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

IDLE_SECONDS = 30
"""Then it ends, and so gives back its memory."""


def _end_in(seconds: float, quiet: int) -> None:
    """This timer needs no interpreter lock, so it also ends a compile whose parent was killed."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=quiet)


@contextmanager
def _ending_with_the_parent() -> Iterator[None]:
    """During a compile, only its end comes on stdin. On Linux, the signal of that is fatal."""
    if sys.platform != "linux":
        yield
        return
    import fcntl

    flags = fcntl.fcntl(sys.stdin, fcntl.F_GETFL)
    fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sys.stdin, fcntl.F_SETFL, flags | os.O_ASYNC)
    try:
        yield
    finally:
        fcntl.fcntl(sys.stdin, fcntl.F_SETFL, flags)


def _status(arguments: list[str]) -> int:
    from ethosu.vela.vela import main

    try:
        return int(main(arguments))
    except SystemExit as exit_request:
        return int(bool(exit_request.code))
    except Exception as error:
        print(*traceback.format_exception_only(error), file=sys.stderr)
        return 1


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    quiet = os.open(os.devnull, os.O_WRONLY)
    for line in sys.stdin:
        request = json.loads(line)
        _end_in(request["seconds"], quiet)
        os.chdir(request["folder"])
        for stream, name in ((sys.stdout, "stdout"), (sys.stderr, "stderr")):
            with Path(name).open("wb") as log:
                os.dup2(log.fileno(), stream.fileno())
        with _ending_with_the_parent():
            status = _status(request["arguments"])
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(quiet, stream.fileno())
        os.chdir(Path.cwd().parent)  # Windows cannot delete a folder that is in use
        print(status, file=replies, flush=True)
        _end_in(IDLE_SECONDS, quiet)


if __name__ == "__main__":
    _serve()
