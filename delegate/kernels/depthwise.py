"""Depthwise convolutions, a band of rows at a time, so that the padded copy stays in cache."""

import itertools
import math
from types import ModuleType

import numpy as np
from numpy.lib.stride_tricks import as_strided

from delegate.ir.tensors import Array, DType
from delegate.kernels.context import BindContext
from delegate.kernels.epilogue import RowWriter
from delegate.kernels.fused.rescaling import flat
from delegate.kernels.products import Product, blocks, convolution, room_for_sums
from delegate.kernels.windows import Window, copy_runs, fill_margins

_BAND = 2**17  # elements of the padded copy
_FUSED_RUN, _FUSED_BAND = 512, 2**15  # elements of one inner loop, and of one call
_COLUMNS_FOR_TILES = 12


def depthwise(weights: Array, window: Window, *, is_exact: bool = False) -> Product:
    """`weights` are [outputs, 1, height, width], with one or more outputs per input channel.

    If the sums are exact, their order is free, and the fused loop gives the same.
    """
    of_one_channel = convolution(np.moveaxis(weights, 1, 3), window)
    taps = np.ascontiguousarray(np.moveaxis(weights[:, 0], 0, 2))

    def bind(ctx: BindContext, x: Array, out: Array, emit: RowWriter) -> None:
        if x.shape[3] == 1:
            of_one_channel(ctx, x, out, emit)
            return
        if is_exact and x.shape[3] == out.shape[3] and x.size and (loops := ctx.loops()):
            _bind_fused(loops, ctx, window, taps, x, out, emit)
            return
        band = _Band(ctx, window, x, out, taps.dtype)
        # With column and channel merged into one long axis, einsum's inner loop is vectorized.
        tiled = np.tile(taps, out.shape[2])
        sums = room_for_sums(ctx, out, taps.dtype)
        for images, rows, _ in blocks(out, band.output_rows * out.shape[2]):
            target = out[images, rows]
            part = target if sums is out else sums[images, rows]
            windows = band.windows(x[images], rows.start, target.shape[1])
            ctx.call(
                np.einsum, "nhijx,ijx->nhx", windows, tiled, out=part.reshape(*part.shape[:2], -1)
            )
            emit(part, target)

    return bind


def _bind_fused(
    loops: ModuleType,
    ctx: BindContext,
    window: Window,
    taps: Array,
    x: Array,
    out: Array,
    emit: RowWriter,
) -> None:
    _, height, columns, depth = out.shape
    margins = (window.margins(axis, x.shape[axis + 1])[0] for axis in (0, 1))
    sizes = (*x.shape[1:], columns, *window.size, *window.stride, *window.dilation, *margins)
    geometry = np.array(sizes, np.int64)
    if taps.dtype == np.float32 and depth >= loops.LANES and columns >= _COLUMNS_FOR_TILES:
        loop, weights, more = loops.depthwise_in_tiles, taps.ravel(), []
    else:
        pixels = min(max(_FUSED_RUN // depth, 1), columns) if window.stride[1] == 1 else 1
        with_zeros = np.pad(taps.reshape(-1, depth), [(0, 1), (0, 0)])
        loop, weights, more = loops.depthwise, np.tile(with_zeros, pixels).ravel(), [pixels]
    sums = room_for_sums(ctx, out, taps.dtype)
    step = max(_FUSED_BAND // (columns * depth), 1)
    for image, first in itertools.product(range(len(out)), range(0, height, step)):
        target = out[image, first : first + step]
        part = target if sums is out else sums[image, first : first + step]
        ctx.call(loop, flat(x[image]), weights, flat(part), geometry, first, *more)
        emit(part, target)


class _Band:
    """A padded copy of some input rows, in which the pixels under a window column are adjacent.

    At a stride of 1 they are so in the row itself. At any other, a row is copied as one line for
    each column of the window.
    """

    def __init__(
        self, ctx: BindContext, window: Window, x: Array, out: Array, dtype: DType
    ) -> None:
        self._ctx, self._window = ctx, window
        batch, height, self._columns, channels = out.shape
        self._top, self._left = (window.margins(axis, x.shape[axis + 1])[0] for axis in (0, 1))
        self._is_split = window.stride[1] > 1
        if self._is_split:
            self._row = (window.size[1], self._columns, channels)
        else:
            self._row = (1, self._columns + window.span(1) - 1, channels)
        row = math.prod(self._row)
        image = self._input_rows(height)
        # Bands overlap by nearly a window's height, so a band of few rows would copy too much.
        room = min(batch * image * row, max(_BAND, 2 * window.span(0) * row))
        self._memory = ctx.scratch(room, dtype)
        whole_images = room // (image * row)
        if whole_images:
            output_rows = whole_images * height
        else:
            output_rows = (room // row - window.span(0)) // window.stride[0] + 1
        self.output_rows = output_rows
        """How many rows of output one band gives."""
        self._has_margins = False

    def windows(self, x: Array, first: int, count: int) -> Array:
        """Records the copy for that many output rows, from the `first`.

        Returns it as [image, output row, window row, window column, output column and channel].
        """
        window, shape = self._window, (len(x), self._input_rows(count), *self._row)
        copy = self._memory[: math.prod(shape)].reshape(shape)
        self._fill(copy, x, first * window.stride[0] - self._top)
        image, row, line, pixel, channel = copy.strides
        column = line if self._is_split else pixel * window.dilation[1]
        return as_strided(
            copy,
            (len(x), count, *window.size, self._columns * copy.shape[4]),
            (image, row * window.stride[0], row * window.dilation[0], column, channel),
        )

    def _fill(self, copy: Array, x: Array, top: int) -> None:
        rows, source = _inside(x, 1, top, 1, copy.shape[1])
        margins = [copy[:, : rows.start], copy[:, rows.stop :]]
        moves = []
        for tap, line in enumerate(np.moveaxis(copy, 2, 0)):
            left = tap * self._window.dilation[1] - self._left
            columns, pixels = _inside(source, 2, left, self._window.stride[1], line.shape[2])
            if not self._has_margins:  # no later band is larger, or writes to these
                margins += [line[:, :, : columns.start], line[:, :, columns.stop :]]
            moves.append((line[:, rows, columns], pixels))
        fill_margins(self._ctx, copy, margins, 0)
        self._has_margins = True
        for target, pixels in moves:
            if (target.dtype, target.shape) == (pixels.dtype, pixels.shape):
                copy_runs(self._ctx, target, pixels)
            elif pixels.size:
                repeated = target.reshape(*pixels.shape, -1, copy=False)
                self._ctx.call(repeated.__setitem__, ..., pixels[..., np.newaxis])

    def _input_rows(self, output_rows: int) -> int:
        return (output_rows - 1) * self._window.stride[0] + self._window.span(0)


def _inside(x: Array, axis: int, start: int, step: int, count: int) -> tuple[slice, Array]:
    """Takes `count` positions along an axis, from `start` by `step`. Returns which of them lie
    within `x`, and the cells of `x` at those."""
    first = min(max(-(start // step), 0), count)
    cells = range(x.shape[axis])[max(start + first * step, 0) :: step][: count - first]
    taken = x[(slice(None),) * axis + (slice(cells.start, cells.stop, step),)]
    return slice(first, first + len(cells)), taken
