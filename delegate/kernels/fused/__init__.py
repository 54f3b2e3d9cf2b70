"""The `fast` extra has loops that Numba compiles, for the few hot spots.

They are for an integer layer's products and their rescaling, for tables, sums and products of
quantized tensors, for float GELU, norms and attention, and for weights of 2 or 4 bits.

Each gives the bits that its NumPy kernel does, so a session's results stay the same when they are
loaded. Only products with packed weights differ, in the last bits of their floats. A loop has one
thread. If you let BLAS have several, it goes on computing the matrix products.

Loading the loops pauses a process for about a second. The first time after an install, they are
also compiled, for some 15 s. A short command or a tiny model pays for neither, since a process
loads them only in these cases:

- It has spent a second in the kernels that they replace, and no run of the last 30 s had a timeout
  below 30 s. A child process compiles them, while the runs go on.
- It opens a model with `preference="sustained_speed"`. That is for an app with short timeouts.
- It prepares a product with 2^18 packed weights or more.

`DELEGATE_FUSED_LOOPS=always` loads them as the first model is prepared, which suits a shared
server. With `never`, they are not used.
"""

import importlib
import importlib.util
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from types import ModuleType

from delegate.errors import ConfigError
from delegate.log import log

SETTING = "DELEGATE_FUSED_LOOPS"
_SECONDS_TO_REPAY = 1.0
_URGENT_SECONDS = 30


class LoopLoader:
    def __init__(self) -> None:
        self._loops: ModuleType | None = None
        self._has_tried = False
        self._seconds = 0.0
        self._no_pause_until = 0.0
        self._compiling: threading.Thread | None = None
        self._lock = threading.Lock()

    @property
    def are_in_use(self) -> bool:
        return self._loops is not None and _setting() != "never"

    def loaded(self) -> ModuleType | None:
        """The module `loops`, if kernels that are bound now are to use it."""
        if _setting() == "always":
            return self.load()
        return self._loops if self.are_in_use else None

    def load(self) -> ModuleType | None:
        """None without the extra."""
        if _setting() == "never":
            return None
        with self._lock:
            if not self._has_tried:
                self._loops = _imported()
                self._has_tried = True
        return self._loops

    def note_timeout(self, seconds: float) -> None:
        """A run has this timeout. If that is short, more such runs are to be expected."""
        if seconds < _URGENT_SECONDS:
            self._no_pause_until = time.monotonic() + _URGENT_SECONDS

    def count(self, seconds: float) -> None:
        """Kernels that the loops could speed up have run for so long."""
        self._seconds += seconds
        if self._has_tried or self._seconds <= _SECONDS_TO_REPAY or _setting() == "never":
            return
        if time.monotonic() < self._no_pause_until:
            return
        with self._lock:
            self._compiling = self._compiling or _compiling_in_a_child()
        if not self._compiling.is_alive():
            self.load()


LOADER = LoopLoader()


def _setting() -> str:
    setting = os.environ.get(SETTING) or "auto"
    if setting not in ("auto", "always", "never"):
        raise ConfigError(f"{SETTING} is auto, always or never, not {setting!r}")
    return setting


def _compiling_in_a_child() -> threading.Thread:
    """A thread that ends when Numba's cache is filled. Compiling here would hold Python's lock."""

    def run() -> None:
        if importlib.util.find_spec("numba") and not getattr(sys, "frozen", False):
            command = [sys.executable, "-P", "-m", f"{__name__}.compiling", str(os.getpid())]
            environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
            with suppress(OSError):
                quiet = subprocess.DEVNULL
                subprocess.call(command, stdin=quiet, stdout=quiet, stderr=quiet, env=environment)

    thread = threading.Thread(target=run, name="delegate-compile", daemon=True)
    thread.start()
    return thread


def _imported() -> ModuleType | None:
    try:
        return importlib.import_module(f"{__name__}.loops")
    except (ImportError, RuntimeError) as error:  # the latter if Numba has no folder for its cache
        log.info("the fused loops are not used: %s", error)
        return None
