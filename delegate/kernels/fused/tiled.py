"""Binds the loop for an integer layer's products, whose sums are exact and so have any order.

It reads a convolution's windows where they are, and its weights are packed once. OpenBLAS's AVX2
kernels need the windows copied out, and pack both factors for each product.
"""

from collections.abc import Callable
from functools import cache
from types import ModuleType

import numpy as np
from threadpoolctl import ThreadpoolController

from delegate.ir.tensors import Array
from delegate.kernels.context import BindContext
from delegate.kernels.epilogue import RowWriter, evenly
from delegate.kernels.fused.rescaling import flat
from delegate.kernels.packed_weights import aligned
from delegate.kernels.products import Product
from delegate.kernels.windows import Window

_AVX2_KERNELS = ("Haswell", "Zen")
_TILE_ROWS, _LANES = 6, 16
_BLOCK = 2**16
"""So many inputs and sums stay in cache until they are rescaled."""
_LEAST_BLOCK_ROWS = 60
_MOST_ROWS = 2**20
"""Each takes 8 bytes outside the arena."""


def dense(weights: Array, otherwise: Product) -> Product:
    """As `products.dense`."""
    channels, depth = weights.shape
    panels = cache(lambda: _panels(weights))

    def bind(ctx: BindContext, x: Array, out: Array, emit: RowWriter) -> None:
        if not (loops := _loops_for(ctx, out.size // channels, channels, depth)):
            otherwise(ctx, x, out, emit)
            return
        starts, taps = np.arange(0, x.size, depth), np.arange(depth)
        _bind(loops, ctx, x, starts, taps, panels, out.reshape(-1, channels), emit)

    return bind


def convolution(weights: Array, otherwise: Product, window: Window) -> Product:
    """As `products.convolution`."""
    channels, depth = len(weights), weights.shape[3]
    panels = cache(lambda: _panels(weights.reshape(channels, -1)))

    def bind(ctx: BindContext, x: Array, out: Array, emit: RowWriter) -> None:
        is_grouped = x.shape[3] != depth
        if is_grouped or not (loops := _loops_for(ctx, out.size // channels, channels, depth)):
            otherwise(ctx, x, out, emit)
            return
        padded = window.pad(ctx, x)
        windows = window.view(padded, out)
        offsets = [
            np.arange(size) * (stride // padded.itemsize)
            for size, stride in zip(windows.shape, windows.strides, strict=True)
        ]
        starts, taps = (np.ravel(sum(np.ix_(*part))) for part in (offsets[:3], offsets[3:]))
        _bind(loops, ctx, padded, starts, taps, panels, out.reshape(-1, channels), emit)

    return bind


def _loops_for(ctx: BindContext, rows: int, channels: int, depth: int) -> ModuleType | None:
    has_a_tile = _TILE_ROWS <= rows <= _MOST_ROWS and channels >= _LANES and depth > 0
    return ctx.loops() if has_a_tile and _beats_blas() else None


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _beats_blas() -> bool:
    """The loop has one thread, and is known to be the faster only beside these kernels."""
    return any(
        library.get("architecture") in _AVX2_KERNELS and library["num_threads"] == 1
        for library in _blas().info()
    )


def _panels(weights: Array) -> Array:
    """The last one ends with the last channel."""
    channels = len(weights)
    firsts = np.minimum(np.arange(0, channels, _LANES), channels - _LANES)
    return aligned(weights[firsts[:, np.newaxis] + np.arange(_LANES)].mT).ravel()


def _bind(
    loops: ModuleType,
    ctx: BindContext,
    x: Array,
    starts: Array,
    taps: Array,
    panels: Callable[[], Array],
    out: Array,
    emit: RowWriter,
) -> None:
    rows, channels = out.shape
    starts, taps = starts.astype(np.uint64), taps.astype(np.uint64)
    most = max(_BLOCK // (channels + x.size // rows), _LEAST_BLOCK_ROWS)
    step = -(-evenly(rows, most) // _TILE_ROWS) * _TILE_ROWS
    firsts = range(0, rows - _TILE_ROWS + 1, step)
    for first, end in zip(firsts, [*firsts[1:], rows], strict=True):
        sums = out[first:end]
        ctx.call(loops.tiled_product, flat(x), starts[first:end], taps, panels(), flat(sums))
        emit(sums, sums)
