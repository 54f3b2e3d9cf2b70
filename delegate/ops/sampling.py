"""Ops that read a tensor between its elements, as ONNX defines them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Literal

import numpy as np

from delegate.errors import OpError
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.ir.shape_env import ShapeEnv, known_dims, need_rank, resolve_axis
from delegate.ir.tensors import Array, Operand, format_shape
from delegate.kernels import resample
from delegate.kernels.context import PrepareContext
from delegate.kernels.resample import Coordinates, Mode, Rounding, Stretch
from delegate.ops.base import Op
from delegate.ops.signatures import Signatures

_FINEST_EXACT_SCALE = 64
"""A scale that is a whole number of these parts gives dims that can be followed symbolically."""
_MOST_SAMPLES = 2**26


class Resample(Op, name="RESAMPLE"):
    """ONNX's Resize of any axes, to either scales or sizes. Integers are rounded and saturate."""

    signatures = Signatures(
        "T float32? index? float|float64? -> T",
        T="float|float64|int8|uint8|int16|uint16|index|bool",
    )
    shape_inputs = (1, 2)
    scale_inputs = (1, 3)

    axes: tuple[int, ...]
    mode: Mode = "nearest"
    coordinates: Coordinates = "half_pixel"
    rounding: Rounding = "round_prefer_floor"
    aspect: Literal["stretch", "not_larger", "not_smaller"] = "stretch"
    antialias: bool = False
    exclude_outside: bool = False
    cubic_coefficient: float = -0.75
    outside_value: float = 0.0

    def limitation(self, prep: PrepareContext) -> str | None:
        if prep.out.dtype == bool and self.mode != "nearest":
            return "booleans cannot be interpolated"
        return None

    def infer(
        self,
        env: ShapeEnv,
        x: Operand,
        scales: Operand | None = None,
        sizes: Operand | None = None,
        region: Operand | None = None,
    ) -> Shape:
        axes = [resolve_axis(axis, x.rank) for axis in self.axes]
        if len(set(axes)) < len(axes):
            raise OpError(f"the axes {format_shape(axes)} name one axis twice")
        given = scales or sizes
        if given is None or (scales and sizes):
            raise OpError("it needs either scales or sizes")
        env.same_shape(given.shape, (len(axes),), "the shapes of the scales or sizes and the axes")
        if region:
            env.same_shape(region.shape, (2 * len(axes),), "the region's shape and the one needed")
        old = [x.shape[axis] for axis in axes]
        new: list[Dim | None] = [None] * len(axes)
        if scales and scales.data is not None:
            new = list(map(_scaled, old, scales.data.tolist()))
        elif sizes and (wanted := known_dims(sizes)) is not None:
            if any(isinstance(dim, int) and dim < 0 for dim in wanted):
                raise OpError(f"the sizes {format_shape(wanted)} are negative")
            if self.aspect == "stretch":
                new = list(wanted)
            elif dims.is_static([*old, *wanted]):
                new = [
                    stretch.new for stretch in self.fitted(dims.static(old), dims.static(wanted))
                ]
        shape = list(x.shape)
        for axis, dim in zip(axes, new, strict=True):
            if x.shape[axis] == 0 and isinstance(dim, int) and dim:
                raise OpError(f"the input {x.type} has no elements to resize")
            shape[axis] = env.unknown() if dim is None else dim
        return tuple(shape)

    def fitted(self, old: tuple[int, ...], sizes: tuple[int, ...]) -> list[Stretch]:
        scales = [np.float32(b) / np.float32(a or 1) for a, b in zip(old, sizes, strict=True)]
        if self.aspect == "stretch":
            return list(map(Stretch, old, sizes, map(float, scales)))
        choose = min if self.aspect == "not_larger" else max
        scale = choose(scales, default=np.float32(1))
        return [Stretch(n, math.floor(float(scale * n) + 0.5), float(scale)) for n in old]

    def compute(
        self,
        x: Array,
        scales: Array | None = None,
        sizes: Array | None = None,
        region: Array | None = None,
    ) -> Array:
        axes = [axis % x.ndim for axis in self.axes]
        old = tuple(x.shape[axis] for axis in axes)
        if sizes is not None:
            stretches = self.fitted(old, tuple(sizes.tolist()))
        else:
            assert scales is not None
            pairs = zip(old, scales.tolist(), strict=True)
            stretches = [Stretch(n, int(np.float32(scale) * n), scale) for n, scale in pairs]
        if region is not None:
            ends = zip(stretches, *region.reshape(2, -1).tolist(), strict=True)
            stretches = [Stretch(s.old, s.new, s.scale, start, end) for s, start, end in ends]
        rounds = x.dtype.kind != "f" and self.mode != "nearest"
        y = x.astype(np.float64) if rounds else x
        outside = []
        # Shrinking first keeps what lies between no larger than the input or the output.
        for axis, stretch in sorted(zip(axes, stretches, strict=True), key=lambda s: s[1].scale):
            if (stretch.scale, stretch.start, stretch.end) != (1, 0, 1):
                places = stretch.places(self.coordinates)
                y = self._resampled(y, axis, stretch, places)
                if self.coordinates == "tf_crop_and_resize":
                    beyond = (places < 0) | (places > stretch.old - 1)
                    outside.append(resample.along(beyond, axis, x.ndim))
        if outside:
            y = np.where(
                reduce(np.logical_or, outside), np.array(self.outside_value).astype(y.dtype), y
            )
        if rounds:
            y = np.rint(y).clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        return y.astype(x.dtype, copy=False)

    def _resampled(self, x: Array, axis: int, stretch: Stretch, places: Array) -> Array:
        if self.mode == "nearest":
            return x.take(stretch.nearest(places, self.rounding), axis)
        narrowing = min(stretch.scale, 1) if self.antialias else 1
        positions, weights = resample.taps(places, self.mode, self.cubic_coefficient, narrowing)
        if self.exclude_outside:
            weights *= (positions >= 0) & (positions < stretch.old)
        return resample.blend(x, axis, positions, weights)

    def permuted(self, order: Sequence[int], *inputs: Operand | None) -> Op | None:
        return replace(self, axes=tuple(order.index(axis % len(order)) for axis in self.axes))


def _scaled(dim: Dim, scale: float) -> Dim | None:
    if not 0 < scale < 2**31:
        raise OpError(f"a scale must be positive and finite, but one is {scale:g}")
    if isinstance(dim, int):
        return int(np.float32(scale) * dim)
    parts = scale * _FINEST_EXACT_SCALE
    return dim * int(parts) // _FINEST_EXACT_SCALE if parts.is_integer() else None


class GridSample(Op, name="GRID_SAMPLE"):
    """Reads [batch, channels, ...] at points from -1 to 1, whose last coordinate comes first."""

    signatures = Signatures("T float|float64 -> T", T="float|float64")

    mode: Mode = "linear"
    padding: Literal["zeros", "border", "reflection"] = "zeros"
    align_corners: bool = False

    def infer(self, env: ShapeEnv, x: Operand, grid: Operand) -> Shape:
        need_rank(x, "the input", 3, 6)
        need_rank(grid, "the grid", x.rank)
        env.same(grid.shape[-1], x.rank - 2, "the numbers of coordinates and of axes")
        if 0 in x.shape[2:]:
            raise OpError(f"the input {x.type} has no elements to sample")
        batch = env.same(x.shape[0], grid.shape[0], "the batches of the input and the grid")
        return batch, x.shape[1], *grid.shape[1:-1]

    def compute(self, x: Array, grid: Array) -> Array:
        axes = map(self._taps, np.moveaxis(grid, -1, 0)[::-1], x.shape[2:])
        images = resample.along(np.arange(len(x)), 0, x.ndim - 1)
        pixels = np.moveaxis(x, 1, -1)
        total = np.zeros((*grid.shape[:-1], x.shape[1]), x.dtype)
        for corner in itertools.product(*axes):
            positions, weights = zip(*corner, strict=True)
            weight = reduce(np.multiply, weights).astype(x.dtype)[..., np.newaxis]
            total += np.where(weight == 0, 0, pixels[images, *positions] * weight)
        return np.moveaxis(total, -1, 1)

    def _taps(self, points: Array, dim: int) -> list[tuple[Array, Array]]:
        if self.align_corners:
            places = (points + 1) / 2 * (dim - 1)
        else:
            places = ((points + 1) * dim - 1) / 2
        places = places.clip(-(2.0**40), 2.0**40)
        if self.mode == "nearest":
            positions, weights = np.rint([places]).astype(np.intp), np.ones((1, *places.shape))
        else:
            positions, weights = resample.taps(places, self.mode, -0.75)
        if self.padding == "zeros":
            weights *= (positions >= 0) & (positions < dim)
        elif self.padding == "reflection":
            # The mirror stands on the last pixel if corners are aligned, and else just past it.
            period = max(2 * (dim - 1 if self.align_corners else dim), 1)
            positions %= period
            last = period if self.align_corners else period - 1
            positions = np.minimum(positions, last - positions)
        return list(zip(positions.clip(0, dim - 1), weights, strict=True))


class RoiAlign(Op, name="ROI_ALIGN"):
    """Pools regions (left, top, right, bottom) of [batch, channels, height, width] to one size."""

    signatures = Signatures("T T index -> T", T="float|float64")

    size: tuple[int, int] = (1, 1)
    mode: Literal["avg", "max"] = "avg"
    samples: int = 0
    """Along each side of a bin. With 0, there is about one to a pixel."""
    scale: float = 1.0
    half_pixel: bool = True

    def infer(self, env: ShapeEnv, x: Operand, regions: Operand, images: Operand) -> Shape:
        need_rank(x, "the input", 4)
        need_rank(images, "the batch indices", 1)
        env.same_shape(regions.shape, (*images.shape, 4), "the regions' shape and the one needed")
        if min(self.size) < 1 or self.samples < 0 or 0 in x.shape[2:]:
            raise OpError(f"{x.type} cannot be pooled to {self.size} by {self.samples} samples")
        return regions.shape[0], x.shape[1], *self.size

    def compute(self, x: Array, regions: Array, images: Array) -> Array:
        if not (np.isfinite(regions).all() and ((images >= 0) & (images < len(x))).all()):
            raise OpError("a region is not finite, or is of an image that is not in the batch")
        out = np.zeros((len(regions), x.shape[1], *self.size), x.dtype)
        corners = regions * self.scale - (0.5 if self.half_pixel else 0.0)
        for result, (left, top, right, bottom), image in zip(out, corners, images, strict=True):
            sides = [bottom - top, right - left]
            if not self.half_pixel:
                sides = [max(side, 1) for side in sides]
            steps = [side / bins for side, bins in zip(sides, self.size, strict=True)]
            counts = [self.samples or math.ceil(min(step, _MOST_SAMPLES)) for step in steps]
            if min(counts) <= 0:
                continue
            if result.size * counts[0] * counts[1] >= _MOST_SAMPLES:
                raise OpError(f"a region would take more than {_MOST_SAMPLES:,} samples")
            rows, columns = map(_bin_taps, (top, left), steps, self.size, counts, x.shape[2:])
            terms = (
                x[image][:, row[:, :, None, None], column] * np.multiply.outer(down, across)
                for (row, down), (column, across) in itertools.product(rows, columns)
            )
            # ONNX takes the largest of the four weighted terms, not of their sums.
            if self.mode == "max":
                result[...] = reduce(np.maximum, terms).max((2, 4))
            else:
                result[...] = reduce(np.add, terms).mean((2, 4))
        return out


def _bin_taps(
    start: float, step: float, bins: int, count: int, dim: int
) -> list[tuple[Array, Array]]:
    """Two taps of [bins, count]. A sample more than a pixel outside has no weight."""
    places = start + np.add.outer(np.arange(bins), (np.arange(count) + 0.5) / count) * step
    positions, weights = resample.taps(places.clip(0, dim - 1), "linear", 0)
    weights *= (places >= -1) & (places <= dim)
    return list(zip(positions.clip(0, dim - 1), weights, strict=True))
