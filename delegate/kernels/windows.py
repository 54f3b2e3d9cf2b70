"""Sliding windows over the height and width of a channels-last tensor."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import as_strided

from delegate.errors import OpError
from delegate.ir.dims import Dim
from delegate.ir.tensors import Array
from delegate.kernels.context import BindContext

Pair = tuple[int, int]
Padding = Literal["SAME", "VALID"] | tuple[int, int, int, int]
"""SAME and VALID as in TensorFlow, or the cells to add at the top, bottom, left and right."""

_FILLED_WHOLE = 2**15  # up to this many elements, one call that fills them all beats four


@dataclass(frozen=True)
class Window:
    size: Pair
    stride: Pair
    dilation: Pair
    padding: Padding

    def __post_init__(self) -> None:
        for what in ("size", "stride", "dilation"):
            if not all(0 < value < 2**31 for value in getattr(self, what)):
                raise OpError(f"the window's {what} must be positive, but is {getattr(self, what)}")
        if isinstance(self.padding, tuple) and min(self.padding) < 0:
            raise OpError(f"the padding {self.padding} is negative")

    def span(self, axis: int) -> int:
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    def count(self, axis: int, dim: Dim) -> Dim:
        """How many windows fit along an axis: 0 is the height, 1 the width."""
        stride = self.stride[axis]
        if self.padding == "SAME":
            return (dim + stride - 1) // stride
        added = 0 if self.padding == "VALID" else sum(self.padding[2 * axis : 2 * axis + 2])
        count = (dim + added - self.span(axis)) // stride + 1
        if isinstance(count, int) and count < 0:
            raise OpError(f"a window of {self.span(axis)} does not fit a dim of {dim}")
        return count

    def margins(self, axis: int, dim: int) -> Pair:
        """The padding before and after an axis."""
        if self.padding == "VALID":
            return 0, 0
        if self.padding == "SAME":
            covered = (dim - 1) // self.stride[axis] * self.stride[axis] + self.span(axis)
            total = max(covered - dim, 0)
            return total // 2, total - total // 2
        return self.padding[2 * axis], self.padding[2 * axis + 1]

    def pad(
        self, ctx: BindContext, x: Array, fill: float = 0, dtype: npt.DTypeLike = "float32"
    ) -> Array:
        """`x` with its margins, as `dtype`. It is copied only if need be."""
        batch, height, width, channels = x.shape
        (top, bottom), (left, right) = self.margins(0, height), self.margins(1, width)
        has_the_type = x.dtype == dtype
        never_pads = self.padding == "VALID" or (self.padding == "SAME" and self.size == (1, 1))
        if has_the_type and never_pads:
            return x
        # The scratch is taken even if this shape has no margins, since a smaller one may have some.
        shape = (batch, top + height + bottom, left + width + right, channels)
        padded = ctx.scratch(shape, dtype)
        if has_the_type and shape == x.shape:
            return x
        rows, columns = slice(top, top + height), slice(left, left + width)
        sides = [padded[:, rows, :left], padded[:, rows, columns.stop :]]
        fill_margins(ctx, padded, [padded[:, :top], padded[:, rows.stop :], *sides], fill)
        ctx.call(padded[:, rows, columns].__setitem__, ..., x)
        return padded

    def view(self, padded: Array, out: Array) -> Array:
        """All the windows, as [batch, out row, out column, window row, window column, channel]."""
        image, row, column, channel = padded.strides
        strides = (
            image,
            row * self.stride[0],
            column * self.stride[1],
            row * self.dilation[0],
            column * self.dilation[1],
            channel,
        )
        return as_strided(padded, (*out.shape[:3], *self.size, padded.shape[3]), strides)


def fill_margins(ctx: BindContext, whole: Array, margins: list[Array], fill: float) -> None:
    """Sets at least the `margins` of `whole`, whose other cells are written afterwards."""
    margins = [margin for margin in margins if margin.size]
    if margins and fill == 0 and whole.size <= _FILLED_WHOLE:
        ctx.call(whole.reshape(-1).view(np.uint8).fill, 0)  # a memset
    else:
        for margin in margins:
            ctx.call(margin.fill, fill)


def copy_runs(ctx: BindContext, target: Array, source: Array) -> None:
    """Copies between arrays of one type and shape, moving each contiguous run as a single item."""
    if not source.size:
        return
    axes, run = source.ndim, source.itemsize
    while axes and all(
        a.shape[axes - 1] == 1 or a.strides[axes - 1] == run for a in (source, target)
    ):
        axes -= 1
        run *= source.shape[axes]
    if source.itemsize < run <= 256:
        shape = (*source.shape[:axes], run // source.itemsize)
        target, source = (
            as_strided(a, shape, (*a.strides[:axes], a.itemsize)).view(f"V{run}")
            for a in (target, source)
        )
    ctx.call(target.__setitem__, ..., source)
