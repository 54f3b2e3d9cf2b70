"""The process that holds TFLite Micro's interpreters, so that a kernel's abort ends only this."""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from accelerator_server.backends.worker_process import confine_native_code
from delegate.errors import DeviceError, ResultCode
from delegate.ir.tensors import Array

ARENA_SIZES = (2**26, 2**28, 2**30)
"""Tried in turn. A block this large comes zeroed, as a board's static arena does, and takes memory
only where it is used."""

_ARENA_IS_FULL = re.compile(
    r"Failed to resize buffer|Failed to allocate (tail|temp) memory|Arena size is too small"
)
_ARENA_USED = re.compile(r"Arena allocation total (\d+) bytes")
_SOURCE_FOLDER = re.compile(r"(\./)?(tensorflow|signal)/(\w+/)+")
_MOST_LOG_BYTES = 4096


class _MicroInterpreters:
    def __init__(self) -> None:
        # The runtime prints its reasons from C. They belong in errors, and not on a terminal.
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (lasts as the process does)
        confine_native_code(self._log)

        from tflite_micro.python.tflite_micro import runtime

        self._runtime = runtime
        self._loaded: dict[object, tuple[Any, int]] = {}

    def ready(self) -> None:
        """Answers once the runtime is imported."""

    def attempt(self, content: bytes, inputs: Sequence[Array] | None, arena: int | None) -> int:
        """Loads a file, and runs it if there are inputs. Gives the bytes of the arena in use."""
        interpreter = self._interpreter(content, [arena] if arena else ARENA_SIZES)
        if inputs is not None:
            self._invoke(interpreter, inputs)
        with self._explained("measure"):
            interpreter.print_allocations()
        return int(_ARENA_USED.findall(self._printed())[0])

    def load(self, key: object, content: bytes) -> None:
        graph = self._runtime.schema_fb.Model.GetRootAs(content).Subgraphs(0)
        self._loaded[key] = self._interpreter(content, ARENA_SIZES), graph.OutputsLength()

    def run(self, key: object, inputs: Sequence[Array]) -> list[Array]:
        interpreter, output_count = self._loaded[key]
        self._invoke(interpreter, inputs)
        return [np.asarray(interpreter.get_output(index)) for index in range(output_count)]

    def drop(self, key: object) -> None:
        self._loaded.pop(key, None)

    def _interpreter(self, content: bytes, arena_sizes: Sequence[int]) -> Any:
        size, *larger = arena_sizes
        try:
            with self._explained("load"):
                return self._runtime.Interpreter.from_bytes(content, arena_size=size)
        except DeviceError as error:
            if larger and _ARENA_IS_FULL.search(error.message):
                return self._interpreter(content, larger)
            raise

    def _invoke(self, interpreter: Any, inputs: Sequence[Array]) -> None:
        with self._explained("run"):
            for index, x in enumerate(inputs):
                interpreter.set_input(x, index)
            if status := interpreter.invoke():
                raise RuntimeError(f"it stopped with status {status}")

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        """Turns a failure into an error that quotes what the runtime printed meanwhile."""
        self._log.seek(0)
        self._log.truncate()
        try:
            yield
        except (RuntimeError, ValueError, MemoryError) as error:
            message = f"TFLite Micro cannot {action} it: {self._printed() or error}"
            raise DeviceError(ResultCode.OP_FAILED, message) from None

    def _printed(self) -> str:
        text = os.pread(self._log.fileno(), _MOST_LOG_BYTES, 0).decode(errors="replace")
        lines = (" ".join(line.split()).rstrip(".") for line in text.splitlines())
        return _SOURCE_FOLDER.sub("", "; ".join(filter(None, lines)))


def open_runtime(abandoned: object) -> _MicroInterpreters:
    """The runtime cannot be interrupted."""
    return _MicroInterpreters()
