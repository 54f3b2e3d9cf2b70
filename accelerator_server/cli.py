"""Starts `accelerator-server`. It imports little here, where Ctrl-C would print a traceback."""

import gc
import os
import signal


def main() -> None:
    # Until the command sets its own handler there is nothing to clean up, so Ctrl-C just ends it.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # Modules last, so the collector need never look through them.
    gc.disable()
    from accelerator_server.command import app

    gc.freeze()
    gc.enable()
    app(prog_name="accelerator-server")
