"""Average, maximum and L2 pooling."""

import numpy as np

from delegate.ir.tensors import Array, DType, Operand
from delegate.kernels.clamp import Bounds, clamp
from delegate.kernels.context import BindContext, Kernel
from delegate.kernels.windows import Window
from delegate.kernels.working import centre, working_dtype


def max_pool(window: Window, x: Operand, out: Operand, bounds: Bounds) -> Kernel:
    def bind(ctx: BindContext) -> None:
        result = ctx.output()
        reduce_windows(ctx, np.maximum, window, -np.inf, ctx.input(), result)
        clamp(ctx, result, bounds, result)

    return bind


def average_pool(window: Window, x: Operand, out: Operand, bounds: Bounds) -> Kernel:
    """Cells in the padding are not counted."""
    zero_point = centre(x.type)
    exact_in_float32 = window.size[0] * window.size[1] << (8 * x.dtype.itemsize) <= 2**24
    dtype: DType = (
        working_dtype(x.type) if zero_point is None or exact_in_float32 else np.dtype(float)
    )

    def bind(ctx: BindContext) -> None:
        source, result = ctx.input(), ctx.output()
        sums = result if dtype == result.dtype else ctx.scratch(result.shape, dtype)
        reduce_windows(ctx, np.add, window, 0, source, sums)
        counts = cell_counts(window, source, result)
        if zero_point is None:
            ctx.call(np.divide, sums, counts.astype(np.float32), result)
        else:
            # Stored values are averaged, with halves nudged away from the stored zero.
            wide = ctx.scratch(result.shape, np.float64)
            ctx.call(np.add, sums, counts * np.float64(zero_point), wide)
            ctx.call(np.multiply, wide, (1 + 2.0**-48) / counts, wide)
            ctx.call(np.rint, wide, wide)
            ctx.call(np.subtract, wide, np.float64(zero_point), result)
        clamp(ctx, result, bounds, result)

    return bind


def l2_pool(window: Window, x: Operand, out: Operand, bounds: Bounds) -> Kernel:
    def bind(ctx: BindContext) -> None:
        source, result = ctx.input(), ctx.output()
        squares = ctx.scratch(source.shape)
        ctx.call(np.square, source, squares)
        reduce_windows(ctx, np.add, window, 0, squares, result)
        ctx.call(np.divide, result, cell_counts(window, source, result).astype(np.float32), result)
        ctx.call(np.sqrt, result, result)
        clamp(ctx, result, bounds, result)

    return bind


def reduce_windows(
    ctx: BindContext, ufunc: np.ufunc, window: Window, fill: float, x: Array, out: Array
) -> None:
    """Reduces each window, first down its rows and then along them."""
    padded = window.pad(ctx, x, fill, out.dtype)
    rows = ctx.scratch((*out.shape[:2], *padded.shape[2:]), out.dtype)
    down = Window((window.size[0], 1), (window.stride[0], 1), window.dilation, "VALID")
    along = Window((1, window.size[1]), (1, window.stride[1]), window.dilation, "VALID")
    for taps, target in (
        (down.view(padded, rows)[:, :, :, :, 0], rows),
        (along.view(rows, out)[:, :, :, 0], out),
    ):
        if 1 < taps.shape[3] <= 3:  # a reduction is slow over so short an axis
            ctx.call(ufunc, taps[:, :, :, 0], taps[:, :, :, 1], out=target)
            if taps.shape[3] == 3:
                ctx.call(ufunc, target, taps[:, :, :, 2], out=target)
        else:
            ctx.call(ufunc.reduce, taps, 3, None, target)


def cell_counts(window: Window, x: Array, out: Array) -> Array:
    """How many cells of each window are inside `x`, shaped to broadcast against `out`."""
    inside = []
    for axis, dim in enumerate(x.shape[1:3]):
        starts = np.arange(out.shape[axis + 1]) * window.stride[axis] - window.margins(axis, dim)[0]
        inside.append(np.minimum(starts + window.size[axis], dim) - np.maximum(starts, 0))
    counts = np.outer(*inside)[..., np.newaxis]
    return np.asarray(counts[0, 0, 0]) if (counts == counts[0, 0, 0]).all() else counts
