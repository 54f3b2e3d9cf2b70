"""Compiles the loops into Numba's cache, for the parent process whose id is its argument.

It ends with that process. What it has compiled by then stays.
"""

import importlib
import os
import sys
import threading
import time

_POLL_SECONDS = 0.1


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with, args=[int(sys.argv[1])], daemon=True).start()
    importlib.import_module("delegate.kernels.fused.loops")
