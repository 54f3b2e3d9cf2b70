"""Resizes the height and width of a channels-last tensor, by LiteRT's rule for each type."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from delegate.ir.tensors import Array
from delegate.kernels.context import BindContext
from delegate.kernels.fixed_point import round_half_away

_UNIT = 1024  # signed types are resized on a grid of this many steps to a pixel


class Tap(NamedTuple):
    """For each output position along an axis, an input position and its weight."""

    position: Array
    weight: Array


@dataclass(frozen=True)
class Sampling:
    """Where the output's pixels lie in the input. Each method takes one axis's two dims."""

    align_corners: bool
    half_pixel_centers: bool

    def nearest(self, old: int, new: int) -> Array:
        places = self._scaled(old, new)
        whole = round_half_away(places) if self.align_corners else places
        return np.minimum(whole.astype(np.intp), old - 1)

    def linear(self, old: int, new: int) -> tuple[Tap, Tap]:
        return _taps(self._scaled(old, new) - self._half, old)

    def fixed_point(self, old: int, new: int) -> tuple[Tap, Tap]:
        length, steps = self._ratio(old, new)
        step = (_UNIT * length + steps // 2) // steps
        start = step // 2 - _UNIT // 2 if self.half_pixel_centers else 0
        return _taps((np.arange(new) * step + start) / _UNIT, old)

    @property
    def _half(self) -> np.float32:
        return np.float32(0.5 * self.half_pixel_centers)

    def _ratio(self, old: int, new: int) -> tuple[int, int]:
        return (old - 1, new - 1) if self.align_corners and new > 1 else (old, new)

    def _scaled(self, old: int, new: int) -> Array:
        length, steps = np.array(self._ratio(old, new), np.float32)
        return np.asarray((np.arange(new, dtype=np.float32) + self._half) * (length / steps))


def nearest(ctx: BindContext, grid: Sampling) -> None:
    x, out = ctx.input(), ctx.output()
    rows, columns = (grid.nearest(x.shape[axis], out.shape[axis]) for axis in (1, 2))
    _gather(ctx, x, rows, columns, ctx.scratch(_halfway(x, out)[1], x.dtype), out)


def bilinear_float(ctx: BindContext, grid: Sampling) -> None:
    _interpolate(ctx, grid.linear, ctx.input(), ctx.output())


def bilinear_signed(ctx: BindContext, grid: Sampling, zero_point: int) -> None:
    """Exact weights on a fixed-point grid, with halves rounded away from the stored zero."""
    x, out = ctx.input(), ctx.output()
    stored, result = ctx.scratch(x.shape, np.float64), ctx.scratch(out.shape, np.float64)
    ctx.call(np.add, x, zero_point, stored)
    _interpolate(ctx, grid.fixed_point, stored, result)
    ctx.call(np.multiply, result, 1 + 2.0**-48, result)  # moves a tie, and nothing else
    ctx.call(np.rint, result, result)
    ctx.call(np.subtract, result, zero_point, out, casting="unsafe")


def bilinear_unsigned(ctx: BindContext, grid: Sampling, zero_point: int) -> None:
    """Four float32 terms. Their rounding errors decide ties, so the order is LiteRT's."""
    x, out = ctx.input(), ctx.output()
    stored, term, total = (ctx.scratch(like.shape) for like in (x, out, out))
    halfway = ctx.scratch(_halfway(x, out)[1])
    ctx.call(np.add, x, zero_point, stored)
    ctx.call(total.fill, 0)
    rows, columns = (grid.linear(x.shape[axis], out.shape[axis]) for axis in (1, 2))
    for column, row in itertools.product(columns, rows):
        _gather(ctx, stored, row.position, column.position, halfway, term)
        _weigh(ctx, term, 1, row.weight)
        _weigh(ctx, term, 2, column.weight)
        ctx.call(np.add, total, term, total)
    ctx.call(np.add, total, 0.5, total)
    ctx.call(np.floor, total, total)
    ctx.call(np.subtract, total, zero_point, out, casting="unsafe")


def _taps(places: Array, dim: int) -> tuple[Tap, Tap]:
    # When it enlarges by hundreds of times, LiteRT's fixed-point grid runs off the end of the input
    # and it reads past the edge. Here the edge is repeated.
    low, high = np.floor(places).clip(0, dim - 1), np.ceil(places).clip(0, dim - 1)
    share = places - low
    return Tap(low.astype(np.intp), 1 - share), Tap(high.astype(np.intp), share)


def _halfway(x: Array, out: Array) -> tuple[int, tuple[int, ...]]:
    """The axis to resize first, which is the one that leaves less, and the shape that it leaves."""
    batch, height, width, channels = x.shape
    if height * out.shape[2] <= out.shape[1] * width:
        return 2, (batch, height, out.shape[2], channels)
    return 1, (batch, out.shape[1], width, channels)


def _gather(
    ctx: BindContext, x: Array, rows: Array, columns: Array, halfway: Array, out: Array
) -> None:
    first, indices = _halfway(x, out)[0], {1: rows, 2: columns}
    _take(ctx, x, first, indices[first], halfway)
    _take(ctx, halfway, 3 - first, indices[3 - first], out)


def _interpolate(
    ctx: BindContext, taps: Callable[[int, int], tuple[Tap, Tap]], x: Array, out: Array
) -> None:
    first, shape = _halfway(x, out)
    halfway = ctx.scratch(shape, x.dtype)
    for axis, source, target in ((first, x, halfway), (3 - first, halfway, out)):
        other = ctx.scratch(target.shape, x.dtype)
        pair = taps(source.shape[axis], target.shape[axis])
        for tap, term in zip(pair, (target, other), strict=True):
            _take(ctx, source, axis, tap.position, term)
            _weigh(ctx, term, axis, tap.weight)
        ctx.call(np.add, target, other, target)


def _take(ctx: BindContext, x: Array, axis: int, index: Array, out: Array) -> None:
    ctx.call(x.take, index, axis, out, "clip")  # the default mode would copy `out` twice


def _weigh(ctx: BindContext, term: Array, axis: int, weight: Array) -> None:
    lines = term.reshape(*term.shape[:2], -1)  # NumPy is slow over a short last axis
    factors = weight[:, np.newaxis] if axis == 1 else np.repeat(weight, term.shape[3])
    ctx.call(np.multiply, lines, factors, lines)
