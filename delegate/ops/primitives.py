"""Integer primitives that accelerators have and model formats do not. Only lowerings emit them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from delegate.ir.dims import Shape
from delegate.ir.shape_env import ShapeEnv, broadcast_shapes, need_rank, resolve_axis
from delegate.ir.tensors import Array, Operand, TensorType
from delegate.kernels import fixed_point as fixed
from delegate.kernels import plain
from delegate.kernels.context import Kernel, PrepareContext
from delegate.kernels.working import centred_range
from delegate.ops.base import OnAxis, Op
from delegate.ops.elementwise import Elementwise, Pointwise
from delegate.ops.signatures import Signatures

INT32 = TensorType(np.dtype(np.int32), ())


class Table(Op, name="TABLE"):
    """Looks each value up in its own entry, or interpolates int16 in 512 slope-and-base words.

    Entries are stored values, in ascending order of the input. A word covers 128 inputs: its low
    half is the first result, and its high half is the rise over all 128. Both halves are signed.
    A 16-bit input with a table of its own type has an entry for each of its 65,536 values.
    """

    signatures = Signatures("q8 T -> T", T="q8|qint16|quint16|int32") + Signatures(
        "qint16 uint32 -> qint16", "qint16 qint16 -> qint16", "quint16 quint16 -> quint16"
    )
    storage = "in_place"

    def keeps_rows(self, *inputs: Any) -> bool:
        return inputs[1].data is not None

    def infer(self, env: ShapeEnv, x: Operand, table: Operand) -> Shape:
        need_rank(table, "the table", 1)
        entries = 512 if table.dtype == np.uint32 else 256**x.dtype.itemsize
        env.same(table.shape[0], entries, f"the table's length and {entries}")
        return x.shape

    def output_types(self, x: Operand, table: Operand) -> list[TensorType]:
        return [x.type if table.dtype == np.uint32 else table.type]

    def compute(self, x: Array, table: Array) -> Any:
        position = x.astype(np.int32) - np.iinfo(x.dtype).min
        if table.dtype != np.uint32:
            return table.take(position)
        words = table.take(position >> 7)
        base, slope = (half.astype(np.int16).astype(np.int32) for half in (words, words >> 16))
        return self.interpolate(base, slope, position & 127)

    @staticmethod
    def interpolate(base: Array, slope: Array, offset: Array) -> Array:
        """The result `offset` inputs into a word's 128. It wraps, as LiteRT's does."""
        return np.asarray(base + ((slope * offset + 64) >> 7)).astype(np.int16)

    def permuted(self, order: Sequence[int], *inputs: Operand | None) -> Op | None:
        return self


class Rescale(Elementwise, name="RESCALE"):
    """Multiplies by a Q0.31 factor, then shifts right, each optional and rounded, and saturates.

    Zero points are honoured and scales are not. The product's halves are rounded up, and the
    shift's away from zero. A negative count shifts nothing.
    """

    signatures = Signatures("q8|qint16|int32 int32? int32? -> q8|qint16|int32")

    def infer(self, env: ShapeEnv, *inputs: Operand | None) -> Shape:
        return broadcast_shapes(*(operand.shape for operand in inputs if operand))

    def output_types(self, *inputs: Operand | None) -> list[TensorType]:
        return [INT32]

    def prepare(self, prep: PrepareContext, *inputs: Operand | None) -> Kernel:
        low, high = centred_range(prep.out.type)

        def rescale(x: Array, factor: Array | None = None, count: Array | None = None) -> Any:
            x = x.astype(np.int64)
            if factor is not None:
                x = fixed.high_product(x, factor)
            if count is not None:
                x = fixed.shift_right(x, _within(count.astype(np.int64), 0, 33))
            return _within(x, low, high)

        return plain.on_working(prep, rescale)


class LeftShift(Pointwise, name="LEFT_SHIFT"):
    """The result saturates. A negative count shifts nothing."""

    signatures = Signatures("int32 int32 -> int32")

    @staticmethod
    def function(x: Array, count: Array) -> Any:
        return _within(x.astype(np.int64) << _within(count, 0, 31), -(2**31), fixed.INT32_MAX)


class CountLeadingZeros(Pointwise, name="COUNT_LEADING_ZEROS"):
    """It is 32 for zero, and 0 for a negative number."""

    signatures = Signatures("int32 -> int32")

    @staticmethod
    def function(x: Array) -> Any:
        return 32 - np.frexp(x.astype(np.uint32))[1]


class SaturatingSum(OnAxis, name="SATURATING_SUM"):
    """Sums along one axis, which is kept, in a wide accumulator. The result saturates."""

    signatures = Signatures("int32 -> int32")

    axis: int = -1

    def infer(self, env: ShapeEnv, x: Operand) -> Shape:
        axis = resolve_axis(self.axis, x.rank)
        return (*x.shape[:axis], 1, *x.shape[axis + 1 :])

    def compute(self, x: Array) -> Any:
        return _within(x.sum(self.axis, np.int64, keepdims=True), -(2**31), fixed.INT32_MAX)


def _within(x: Array, low: int, high: int) -> Any:
    """`np.clip`, which costs several times as much on the few values of a row's total."""
    return np.minimum(np.maximum(x, low), high)
