"""Ops that make a tensor from a few values, or list what a tensor holds."""

import math
from typing import Any

import numpy as np

from delegate.errors import OpError
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.ir.shape_env import ShapeEnv, need_rank
from delegate.ir.tensors import MAX_RANK, Array, Operand, TensorType, check_shape
from delegate.kernels import plain
from delegate.kernels.context import Kernel, PrepareContext
from delegate.ops.base import Movement, Op
from delegate.ops.copying import need_one
from delegate.ops.rearranging import BroadcastTo
from delegate.ops.reduction import changed_quantization
from delegate.ops.signatures import Signatures

_INT64 = np.dtype(np.int64)


class Fill(BroadcastTo, name="FILL"):
    """Repeats the scalar in input 0, to the shape in input 1."""

    def infer(self, env: ShapeEnv, x: Operand, shape: Operand) -> Shape:
        need_rank(x, "the value", 0)
        return super().infer(env, x, shape)


class Range(Op, name="RANGE"):
    """Counts from a start to just before a limit. The step must lead towards the limit."""

    signatures = Signatures("T T T -> T", T="float|index")
    shape_inputs = (0, 1, 2)
    traces = True

    def infer(self, env: ShapeEnv, start: Operand, limit: Operand, step: Operand) -> Shape:
        for operand in (start, limit, step):
            need_one(env, operand, "each of the start, the limit and the step")
        known = [
            operand.data.item() for operand in (start, limit, step) if operand.data is not None
        ]
        if len(known) < 3 or not dims.is_static(known[2:]):
            return (env.unknown(),)
        return (_steps(*known),)

    def compute(self, start: Array, limit: Array, step: Array) -> Array:
        count = _steps(start.item(), limit.item(), step.item())
        values = np.full(dims.static([count]), step.item(), start.dtype)
        values[:1] = start.item()
        return np.add.accumulate(values, out=values)  # LiteRT rounds after each step too


class Where(Op, name="WHERE"):
    """The coordinates of the elements that are not zero, a row for each."""

    reads_stored_values = True
    signatures = Signatures("any -> int64")

    zero_point: int = 0
    """The stored value that stands for zero."""

    def output_types(self, x: Operand) -> list[TensorType]:
        return [TensorType(_INT64, ())]

    def infer(self, env: ShapeEnv, x: Operand) -> Shape:
        return env.unknown(), x.rank

    def compute(self, x: Array) -> Array:
        chosen = x != self.zero_point
        check_shape((int(np.count_nonzero(chosen)), x.ndim), _INT64)
        return np.argwhere(chosen)


class Unique(Op, name="UNIQUE"):
    """The distinct values in order of first appearance, and each element's index among them."""

    signatures = Signatures("T -> T index", T="any")

    def limitation(self, prep: PrepareContext) -> str | None:
        return changed_quantization(self, prep)

    def output_types(self, x: Operand) -> list[TensorType]:
        return [x.type, TensorType(np.dtype(np.int32), ())]

    def infer(self, env: ShapeEnv, x: Operand) -> list[Shape]:
        need_rank(x, "the input", 1)
        return [(env.unknown(),), x.shape]

    def compute(self, x: Array) -> list[Array]:
        _, first, groups = np.unique(x, return_index=True, return_inverse=True, equal_nan=False)
        order = np.argsort(first)
        return [x[first[order]], np.argsort(order)[groups]]


class MatrixDiag(Op, name="MATRIX_DIAG"):
    """Makes each row the diagonal of a matrix. The rest is zeros: the zero point, if quantized."""

    signatures = Signatures("T -> T", T="any")

    def infer(self, env: ShapeEnv, diagonal: Operand) -> Shape:
        need_rank(diagonal, "the diagonal", 1, MAX_RANK)
        return (*diagonal.shape, diagonal.shape[-1])

    def compute(self, diagonal: Array) -> Array:
        zeros = np.zeros((*diagonal.shape, diagonal.shape[-1]), diagonal.dtype)
        return _set_diagonal(zeros, diagonal)

    def prepare(self, prep: PrepareContext, diagonal: Operand) -> Kernel:
        return plain.on_centred(prep, self.compute)


class MatrixSetDiag(Movement, name="MATRIX_SET_DIAG"):
    signatures = Signatures("T T -> T", T="any")
    traces = False

    def infer(self, env: ShapeEnv, x: Operand, diagonal: Operand) -> Shape:
        need_rank(x, "the input", 2, MAX_RANK)
        needed = (*x.shape[:-2], dims.minimum(*x.shape[-2:]))
        env.same_shape(diagonal.shape, needed, "the shapes of the new diagonal and the old")
        return x.shape

    def compute(self, x: Array, diagonal: Array) -> Array:
        return _set_diagonal(x.copy(), diagonal)


def _set_diagonal(matrices: Array, diagonal: Array) -> Array:
    places = np.arange(diagonal.shape[-1])
    matrices[..., places, places] = diagonal
    return matrices


def _steps(start: Any, limit: Any, step: float) -> Dim:
    """The length of a range. Its ends are floats, or integers that may be symbolic."""
    if step == 0:
        raise OpError("the step is 0")
    span = limit - start if step > 0 else start - limit
    if isinstance(span, int | float) and span < 0:
        raise OpError(f"steps of {step} do not lead from {start} to {limit}")
    if isinstance(step, int):
        length: Dim = (span + abs(step) - 1) // abs(step)
        return length
    with np.errstate(all="ignore"):
        count = abs((np.float32(limit) - np.float32(start)) / np.float32(step))
    if not math.isfinite(count):
        raise OpError(f"the range from {start} to {limit} in steps of {step} has no end")
    return math.ceil(count)
