"""Lowerings of resizes and averages, which take weighted means along one axis at a time."""

from dataclasses import replace

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.shape_env import known_ints
from delegate.ir.tensors import Array
from delegate.kernels.clamp import Activation
from delegate.kernels.resize import Sampling
from delegate.ops.layers import Conv2D, DepthwiseConv2D
from delegate.ops.pooling import AveragePool2D
from delegate.ops.reduction import Mean, resolve_axes
from delegate.ops.resize import Resize, ResizeBilinear, ResizeNearestNeighbor
from delegate.rules.lowerings.copies import taken
from delegate.rules.lowerings.filters import Filter
from delegate.rules.lowerings.pieces import MOST_PIECES, around, has_fixed_shapes, interleaved
from delegate.rules.registry import When, lowers

_MOST_WEIGHTS = 2**20
"""Of the matrix that maps one axis."""
_WIDTH_THEN_HEIGHT = (2, 1)
"""Rows are the cheaper to move, so they come last, when an enlarged image is largest."""


@lowers(ResizeNearestNeighbor, name="resize", storable=True, when=When.NAMED)
def repeat_pixels(emit: Builder[Resize], x: Value, size: Value) -> Value | None:
    if not _is_resizable(emit, x):
        return None
    for axis in _WIDTH_THEN_HEIGHT:
        old, new = dims.static((x.shape[axis], emit.outputs[0].shape[axis]))
        sources = emit.source.grid.nearest(old, new)
        factor = new // old
        if factor <= MOST_PIECES and np.array_equal(sources, np.arange(old).repeat(factor)):
            x = interleaved(emit, [x] * factor, axis)
        elif copied := taken(emit, x, axis, sources.tolist()):
            x = copied
        elif _has_real_values(x) and old * new <= _MOST_WEIGHTS:
            x = _by_matrix(emit, x, axis, np.eye(old)[sources])
        else:
            return None
    return x


@lowers(ResizeBilinear, name="resize", storable=True, when=When.NAMED)
def interpolate_each_axis(emit: Builder[Resize], x: Value, size: Value) -> Value | None:
    if not (_is_resizable(emit, x) and _has_real_values(x)):
        return None
    if x.operand.is_quantized:
        emit.inexact(
            "each axis is rounded in turn, and the pixels lie where the float op has them,"
            " not on the CPU's grid of 1/1024"
        )
    grid = emit.source.grid
    for axis in _WIDTH_THEN_HEIGHT:
        old, new = dims.static((x.shape[axis], emit.outputs[0].shape[axis]))
        factor, rest = divmod(new, old)
        if old == new:
            continue
        if not (rest or grid.align_corners) and factor <= MOST_PIECES:
            x = _by_phase(emit, x, axis, factor, grid)
        elif old * new <= _MOST_WEIGHTS:
            x = _by_matrix(emit, x, axis, _interpolation(grid, old, new))
        else:
            return None
    return x


def _is_resizable(emit: Builder, x: Value) -> bool:
    return has_fixed_shapes(emit) and x.type.quantization == emit.outputs[0].type.quantization


def _has_real_values(x: Value) -> bool:
    return x.type.kind in ("float32", "qint8", "quint8", "qint16")


def _interpolation(grid: Sampling, old: int, new: int) -> Array:
    shares = np.zeros((new, old))
    for tap in grid.linear(old, new):
        shares[np.arange(new), tap.position] += tap.weight
    return shares


def _by_matrix(
    emit: Builder, x: Value, axis: int, shares: Array, activation: Activation = "NONE"
) -> Value:
    """Each new row or column is a weighted mean of the old, by a row of `shares`."""
    lines = emit.move_axis(x, axis, -1)
    op = Conv2D(activation=activation)
    return emit.move_axis(Filter.averaging(shares, x.type).apply(emit, op, lines, x.type), -1, axis)


def _by_phase(emit: Builder, x: Value, axis: int, factor: int, grid: Sampling) -> Value:
    """With a whole factor, every nth new line mixes two neighbours in the same proportion."""
    size = x.shape[axis]
    first, last = emit.slice(x, axis, 0, 1), emit.slice(x, axis, size - 1, size)
    with_previous, with_next = emit.concat([first, x], axis), emit.concat([x, last], axis)
    (depth,) = dims.static(x.shape[3:])
    phases = []
    for phase in range(factor):
        offset = (phase + 0.5) / factor - 0.5 if grid.half_pixel_centers else phase / factor
        if offset == 0:
            phases.append(x)
            continue
        share = offset % 1
        kernel = Filter.averaging(np.array([[1 - share, share]]), x.type)
        pair = kernel.weights.reshape((1, 2, 1, 1) if axis == 1 else (1, 1, 2, 1))
        kernel = kernel.repeated(depth, np.tile(pair, depth))
        lines = with_previous if offset < 0 else with_next
        phases.append(kernel.apply(emit, DepthwiseConv2D(), lines, x.type))
    return interleaved(emit, phases, axis)


@lowers(AveragePool2D, name="average_pool", storable=True, when=When.NAMED)
def average_each_axis(emit: Builder[AveragePool2D], x: Value) -> Value | None:
    """A matrix can give the windows at the edges their own divisors."""
    if not _is_resizable(emit, x) or x.type.kind not in ("float32", "qint8", "qint16"):
        return None
    if x.operand.is_quantized:
        emit.inexact("each axis is rounded in turn: up to 1 step off")
    op = emit.source
    for axis in _WIDTH_THEN_HEIGHT:
        old, new = dims.static((x.shape[axis], emit.outputs[0].shape[axis]))
        if old * new > _MOST_WEIGHTS:
            return None
        before, _ = op.window.margins(axis - 1, old)
        starts = np.arange(new)[:, np.newaxis] * op.stride[axis - 1] - before
        covered = (starts <= np.arange(old)) & (np.arange(old) < starts + op.size[axis - 1])
        if not covered.any(1).all():
            return None
        activation = op.activation if axis == _WIDTH_THEN_HEIGHT[-1] else "NONE"
        x = _by_matrix(emit, x, axis, covered / covered.sum(1, keepdims=True), activation)
    return x


@lowers(Mean, name="mean_axes", storable=True, when=When.NAMED)
def mean_across_an_image(emit: Builder[Mean], x: Value, axes: Value) -> Value | None:
    """Neighbouring axes become the width of one image, which is what a pool can average over."""
    if not (has_fixed_shapes(emit) and (listed := known_ints(axes.operand))):
        return None
    reduced = resolve_axes(listed, x.rank)
    first, last = min(reduced), max(reduced)
    if any(x.shape[axis] != 1 and axis not in reduced for axis in range(first, last)):
        return None
    before, after = around(x, first)[0], around(x, last)[2]
    shape = (1, before, dims.product(x.shape[first : last + 1]), after)
    if shape == x.shape:
        return None
    out = emit.outputs[0].type
    op = replace(emit.source, keep_dims=True)
    return emit.reshape(emit(op, emit.reshape(x, shape), [2], like=out), out.shape)
