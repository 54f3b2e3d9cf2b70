"""Transposed convolution, as one ordinary convolution whose channels are then interleaved.

Along an axis, the output cells that are a whole number of strides apart form a *phase*. Each phase
is a stride-1 convolution of the input with every stride-th tap of the filter, in reverse.
"""

import itertools

import numpy as np

from delegate.ir.tensors import Array, check_shape
from delegate.kernels.context import BindContext
from delegate.kernels.epilogue import RowWriter
from delegate.kernels.products import Product, convolution
from delegate.kernels.windows import Window


def transposed_convolution(weights: Array, window: Window) -> Product:
    """`weights` are [outputs, height, width, depth]. `window` leads from output to input."""
    if window.dilation != (1, 1):
        return _tap_by_tap(weights, window)
    channels, depth, dtype = len(weights), weights.shape[3], weights.dtype
    # Where the stride is longer than the filter, the other phases are all zero.
    down, across = (min(window.span(axis), window.stride[axis]) for axis in (0, 1))
    rows, columns = (-(-window.span(axis) // window.stride[axis]) for axis in (0, 1))
    shape = (channels, rows * down, columns * across, depth)
    check_shape(shape, dtype)
    spread = np.zeros(shape, dtype)
    spread[:, : window.size[0], : window.size[1]] = weights
    by_phase = spread.reshape(channels, rows, down, columns, across, depth)[:, ::-1, :, ::-1]
    product = convolution(
        by_phase.transpose(0, 2, 4, 1, 3, 5).reshape(-1, rows, columns, depth),
        Window((rows, columns), (1, 1), (1, 1), (rows - 1, rows - 1, columns - 1, columns - 1)),
    )

    def bind(ctx: BindContext, x: Array, out: Array, emit: RowWriter) -> None:
        image = (len(x), x.shape[1] + rows - 1, x.shape[2] + columns - 1)
        phases = ctx.scratch((*image, channels, down, across), dtype)
        sums = out if out.dtype == dtype else ctx.scratch(out.shape, dtype)
        ctx.call(sums.fill, 0)
        if x.size:
            product(ctx, x, phases.reshape(*image, -1), lambda sums, rows: None)
            for row, column in itertools.product(range(down), range(across)):
                from_rows, to_rows = _placed(window, 0, row, image[1], out.shape[1])
                from_columns, to_columns = _placed(window, 1, column, image[2], out.shape[2])
                source = phases[:, from_rows, from_columns, :, row, column]
                ctx.call(sums[:, to_rows, to_columns].__setitem__, ..., source)
        emit(sums, out)

    return bind


def _tap_by_tap(weights: Array, window: Window) -> Product:
    """Adds each tap's products where they land. Phases would multiply by a dilation's gaps too."""
    channels, depth, dtype = len(weights), weights.shape[3], weights.dtype
    product = convolution(weights.reshape(-1, 1, 1, depth), Window((1, 1), (1, 1), (1, 1), "VALID"))

    def bind(ctx: BindContext, x: Array, out: Array, emit: RowWriter) -> None:
        taps = ctx.scratch((*x.shape[:3], channels, *window.size), dtype)
        sums = out if out.dtype == dtype else ctx.scratch(out.shape, dtype)
        ctx.call(sums.fill, 0)
        if x.size:
            product(ctx, x, taps.reshape(*x.shape[:3], -1), lambda sums, rows: None)
            for row, column in itertools.product(*map(range, window.size)):
                top, left = row * window.dilation[0], column * window.dilation[1]
                from_rows, to_rows = _placed(window, 0, top, x.shape[1], out.shape[1])
                from_columns, to_columns = _placed(window, 1, left, x.shape[2], out.shape[2])
                target = sums[:, to_rows, to_columns]
                ctx.call(np.add, target, taps[:, from_rows, from_columns, :, row, column], target)
        emit(sums, out)

    return bind


def _placed(window: Window, axis: int, phase: int, count: int, dim: int) -> tuple[slice, slice]:
    """Which of a phase's `count` cells fall inside an output of that dim, and where."""
    stride = window.stride[axis]
    origin = phase - window.margins(axis, dim)[0]
    first = max(-(origin // stride), 0)
    last = max(min(count, -((origin - dim) // stride)), first)
    return slice(first, last), slice(origin + first * stride, origin + last * stride, stride)
