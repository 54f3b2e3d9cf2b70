"""Tries files in TFLite Micro, on inputs that give a sound kernel no cause to fail."""

import math
from collections.abc import Sequence

import numpy as np

from accelerator_server.backends.tflite_micro.worker import ARENA_SIZES
from accelerator_server.backends.worker_process import WorkerProcess
from delegate.formats.tflite.flatbuffer import unpack
from delegate.formats.tflite.schema import TENSOR_TYPES, Table
from delegate.ir.tensors import DTYPES, Array
from delegate.runtime.budget import Abandoned


class MicroTrials:
    def __init__(self, worker: WorkerProcess, abandoned: Abandoned) -> None:
        self._worker, self._abandoned = worker, abandoned

    def attempt(
        self,
        content: bytes,
        inputs: Sequence[Array] | None = None,
        arena: int | None = None,
        seconds: float = math.inf,
    ) -> int | str:
        """Loads a file, and runs it if there are inputs. Gives the bytes of the arena that it used,
        or else why it failed, which may be a crash. It is stopped some time after `seconds`."""
        used: int | str = self._worker.attempt(
            "attempt", content, inputs, arena, abandoned=self._abandoned, seconds=seconds
        )
        return used

    def run(self, content: bytes, seconds: float = math.inf) -> list[Array] | str:
        """Inputs on which the file runs, or else why it failed on the first that were tried."""
        graph = unpack(content).subgraphs[0]
        tensors = [graph.tensors[index] for index in indices(graph.inputs)]
        if problem := next(filter(None, map(_unfit_as_input, tensors)), None):
            return problem
        # Ones suit a divisor, and zeros an index.
        has_integers = any(_is_plain_integer(tensor) for tensor in tensors)
        problems = []
        for integer in (1, 0) if has_integers else (1,):
            inputs = [_filled(tensor, integer) for tensor in tensors]
            outcome = self.attempt(content, inputs, seconds=seconds)
            if not isinstance(outcome, str):
                return inputs
            problems.append(outcome)
        return problems[0]

    def objection(self, content: bytes) -> str | None:
        outcome = self.run(content)
        return outcome if isinstance(outcome, str) else None


def indices(vector: Array | None) -> list[int]:
    """A file may leave out a vector that is empty."""
    return [] if vector is None else [int(index) for index in vector]


def _dtype_name(tensor: Table) -> str:
    return TENSOR_TYPES.get(tensor.type, "unknown").lower()


def _unfit_as_input(tensor: Table) -> str | None:
    shape = indices(tensor.shape)
    if (name := _dtype_name(tensor)) not in DTYPES:
        return f"TFLite Micro cannot be given an input of type {name}"
    if min(shape, default=0) < 0 or math.prod(shape) * DTYPES[name].itemsize > ARENA_SIZES[-1]:
        return f"TFLite Micro's arena cannot hold an input of shape {shape}"
    return None


def _zero_point(tensor: Table) -> int | None:
    quantization = tensor.quantization
    if quantization is None or quantization.scale is None or not len(quantization.scale):
        return None
    return next(iter(indices(quantization.zeroPoint)), 0)


def _is_plain_integer(tensor: Table) -> bool:
    return DTYPES[_dtype_name(tensor)].kind in "iub" and _zero_point(tensor) is None


def _filled(tensor: Table, integer: int) -> Array:
    """Real values are positive, which suits a divisor, a root and the size of a box."""
    dtype, zero_point = DTYPES[_dtype_name(tensor)], _zero_point(tensor)
    value = integer if _is_plain_integer(tensor) else 1
    if dtype.kind in "iu" and zero_point is not None:
        limits = np.iinfo(dtype)
        value = min(max(zero_point + 1, limits.min), limits.max)
    return np.full(indices(tensor.shape), value, dtype)
