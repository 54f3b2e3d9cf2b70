"""Sums of products on BLAS: dense layers and convolutions."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import TypeAlias

import numpy as np

from delegate.ir.tensors import Array, DType
from delegate.kernels.context import BindContext
from delegate.kernels.epilogue import RowWriter
from delegate.kernels.packed_weights import PackedWeights
from delegate.kernels.windows import Window, copy_runs

Product: TypeAlias = Callable[[BindContext, Array, Array, RowWriter], None]
"""Binds the product of an input with prepared weights, handing sums and output rows to `emit`.

The sums have the weights' type: float32, or float64 where float32 would not be exact."""

# Patches are gathered and multiplied this many elements at a time, so that they stay in cache and
# the scratch does not grow with the batch.
_BLOCK = 2**16
_FEWEST_PATCHES = 64


def dense(weights: Array) -> Product:
    """Rows of the input times `weights`, which are [outputs, depth]."""
    for_few_rows = cache(lambda: _dense(PackedWeights(weights)))
    for_many_rows = cache(lambda: _dense(PackedWeights(weights, narrow=True)))

    def bind(ctx: BindContext, x: Array, out: Array, emit: RowWriter) -> None:
        has_many = out.size >= _FEWEST_PATCHES * len(weights) and weights.dtype == np.float32
        product = for_many_rows() if has_many else for_few_rows()
        product(ctx, x, out, emit)

    return bind


def _dense(packed: PackedWeights) -> Product:
    def bind(ctx: BindContext, x: Array, out: Array, emit: RowWriter) -> None:
        depth, channels = packed.depth, packed.channels
        out = out.reshape(-1, channels)
        x = x.reshape(len(out), depth)
        sums = room_for_sums(ctx, out, packed.dtype)
        # Blocks pay only while the weights, which each block reads again, are small.
        step = max(_BLOCK // channels, 8 * depth, 1)
        for start in range(0, len(out), step):
            rows = slice(start, start + step)
            target = out[rows]
            part = target if sums is out else sums[rows]
            packed.multiply(ctx, x[rows], part)
            emit(part, target)

    return bind


def convolution(weights: Array, window: Window) -> Product:
    """`weights` are [outputs, height, width, depth]. A deeper input is split into groups."""
    channels, _, _, depth = weights.shape
    packed = PackedWeights(weights.reshape(channels, -1), narrow=True)
    pointwise = _dense(packed) if is_pointwise(window) else None

    def bind(ctx: BindContext, x: Array, out: Array, emit: RowWriter) -> None:
        groups = x.shape[3] // depth
        if pointwise and groups == 1:
            pointwise(ctx, x, out, emit)
            return
        windows = window.view(window.pad(ctx, x, dtype=packed.dtype), out)
        windows = np.moveaxis(windows.reshape(*windows.shape[:5], groups, depth), 5, 0)
        patch = groups * packed.depth
        limit = max(_BLOCK, 2 * packed.depth * channels, _FEWEST_PATCHES * patch)
        buffer = ctx.scratch(min(windows.size, limit), packed.dtype)
        sums = room_for_sums(ctx, out, packed.dtype)
        for block in blocks(out, limit // patch):
            source, target = windows[:, *block], out[block]
            part = target if sums is out else sums[block]
            patches = buffer[: source.size].reshape(source.shape)
            copy_runs(ctx, patches, source)
            rows = patches.reshape(groups, -1, packed.depth)
            if groups == 1:
                packed.multiply(ctx, rows[0], part.reshape(-1, channels))
            else:
                grouped = packed.matrix.reshape(packed.depth, groups, -1).swapaxes(0, 1)
                result = part.reshape(-1, groups, channels // groups).swapaxes(0, 1)
                ctx.call(np.matmul, rows, grouped, result)
            emit(part, target)

    return bind


def volumetric(weights: Array, deep: Window, window: Window) -> Product:
    """`weights` are [outputs, frames, height, width, depth], and `deep` slides over the frames.

    The frames under each window are laid side by side as channels, for a 2-D convolution.
    """
    planar = convolution(np.moveaxis(weights, 1, 3).reshape(len(weights), *window.size, -1), window)

    def bind(ctx: BindContext, x: Array, out: Array, emit: RowWriter) -> None:
        batch, frames, height, width, depth = x.shape
        stacked = ctx.scratch((batch, out.shape[1], height * width, *deep.size, depth))
        padded = deep.pad(ctx, x.reshape(batch, frames, height * width, depth))
        copy_runs(ctx, stacked, deep.view(padded, stacked))
        images = stacked.reshape(batch * out.shape[1], height, width, deep.size[0] * depth)
        planar(ctx, images, out.reshape(-1, *out.shape[2:]), emit)

    return bind


def is_pointwise(window: Window) -> bool:
    """Whether each output pixel reads just the input pixel in its own place."""
    is_unpadded = window.padding in ("SAME", "VALID", (0, 0, 0, 0))  # SAME adds nothing at size 1
    return window.size == window.stride == (1, 1) and is_unpadded


def room_for_sums(ctx: BindContext, out: Array, dtype: DType) -> Array:
    return out if out.dtype == dtype else ctx.scratch(out.shape, dtype)


def blocks(out: Array, pixels: int) -> Iterator[tuple[slice, slice, slice]]:
    """Contiguous parts of `out` with at most that many pixels: images, rows or pieces of a row."""
    batch, height, width = out.shape[:3]
    images, rows = max(pixels // (height * width), 1), max(pixels // width, 1)
    for image in range(0, batch, images):
        for row in range(0, height, rows):
            for at in range(0, width, pixels):
                yield slice(image, image + images), slice(row, row + rows), slice(at, at + pixels)
