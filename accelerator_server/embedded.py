"""The server that a `Delegate` starts for itself. A client waits for it, so it parses no options.

Usage: python -m accelerator_server.embedded PARENT_PID ADDRESS [DEVICE]
Without a device, it hosts all the built-in ones.
"""

import gc
import logging
import os
import shutil
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

from delegate.device.wire.addresses import socket_path
from delegate.errors import DelegateError

_PARENT_POLL_SECONDS = 0.1
# It ends with its parent, which may be idle, or stopped in a debugger, for long.
_LIMITS = {"idle_seconds": 0, "keepalive_seconds": 0}


def main(parent: str, address: str, *devices: str) -> None:
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    logging.disable()  # nobody reads or trims a child's log
    logging.captureWarnings(True)
    gc.disable()  # modules last, so the collector need never look through them
    from threadpoolctl import threadpool_limits

    from accelerator_server.devices import open_device
    from accelerator_server.profiles.profile import built_in_names
    from accelerator_server.rpc.limits import Limits
    from accelerator_server.rpc.server import serve

    gc.freeze()
    gc.enable()
    threadpool_limits(1)  # requests run side by side, and BLAS threads would fight over the cores
    try:
        hosted = map(open_device, devices or built_in_names())
        server = serve(*hosted, listen=address, limits=_LIMITS)
    except DelegateError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    with suppress(BrokenPipeError):
        print(f"listening on {server.address}", flush=True)
    # A pipe from the parent would not do: processes that it forks would hold that open.
    while not stop.wait(_PARENT_POLL_SECONDS) and int(parent) == os.getppid():
        pass
    server.close(Limits().shutdown_seconds if stop.is_set() else 0)
    if path := socket_path(address):  # the folder was made for this server alone
        for scratch in Path(path).parent.glob("vela-*"):
            shutil.rmtree(scratch, ignore_errors=True)
        with suppress(OSError):
            Path(path).parent.rmdir()
    os._exit(0)  # without waiting for kernels whose clients are gone


if __name__ == "__main__":
    main(*sys.argv[1:])
