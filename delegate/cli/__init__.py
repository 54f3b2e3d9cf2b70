"""The `delegate` command. It imports little here, where Ctrl-C would print a traceback."""

import io
import os
import sys

from delegate.cli.signals import exiting_on_signals
from delegate.errors import DelegateError, DeviceError, NoReproducerError, PlacementError


def main() -> None:
    """Exit status: 0 done, 1 a check failed, 2 bad usage or input, 3 device failure."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC reads this when it is imported
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with exiting_on_signals():
            _run_command()
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            print(f"error: {error}", file=sys.stderr)
        sys.stdout = None  # or Python would flush it, and fail, again as it exits
        sys.exit(2)
    except MemoryError:
        print("error: there is not enough memory", file=sys.stderr)
        sys.exit(2)
    except DelegateError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_exit_status(error))


def _run_command() -> None:
    from delegate.cli.start import importing, likely_server

    try:
        with likely_server(sys.argv[1:]):
            with importing():
                from delegate.cli.commands import build_app

                app = build_app(*sys.argv[1:2])
            app(prog_name="delegate")
    finally:
        print(end="", flush=True)  # a full disk shows only now


def _exit_status(error: DelegateError) -> int:
    if isinstance(error, DeviceError):
        return 3
    if isinstance(error, PlacementError | NoReproducerError):
        return 1
    return 2
