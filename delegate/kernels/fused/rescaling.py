"""Binds the loops that rescale a layer's sums."""

from types import ModuleType
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from delegate.ir.tensors import Array
from delegate.kernels.clamp import Bounds
from delegate.kernels.context import BindContext
from delegate.kernels.epilogue import RowWriter

_LEAST_PERIOD = 256
"""Constants are repeated up to this length, so that a loop over few channels is still long."""


class Float64Rule(NamedTuple):
    """The constants of `loops.rescale`, each one number or one for each channel."""

    how: str
    factors: npt.ArrayLike
    before: npt.ArrayLike = 0
    after: npt.ArrayLike = 0
    shifts: npt.ArrayLike = 0


def in_float64(loops: ModuleType, ctx: BindContext, rule: Float64Rule, bounds: Bounds) -> RowWriter:
    constants = (rule.before, rule.factors, rule.after, rule.shifts)
    tiles = [_tiled(ctx, each, np.float64) for each in constants]
    how = getattr(loops, rule.how)

    def emit(sums: Array, out: Array) -> None:
        ctx.call(loops.rescale, flat(sums), flat(out), *tiles, how, *np.array(bounds, np.float32))

    return emit


def in_float32(
    loops: ModuleType,
    ctx: BindContext,
    constants: list[Array],
    misses: tuple[Array, Array, Array],
    bounds: Bounds,
) -> RowWriter:
    """`constants` are the factors, the offsets and any shifts. The sums are in the output."""
    factors, offsets, shifts = (*(_tiled(ctx, c, np.float32) for c in constants), _NONE)[:3]
    channels, old, new = misses

    def emit(sums: Array, out: Array) -> None:
        if channels.size:
            ctx.call(loops.replace_sums, flat(out), out.shape[-1], channels, old, new)
        ctx.call(
            loops.rescale_in_float32,
            flat(out),
            factors,
            offsets,
            shifts,
            *np.array(bounds, np.float32),
        )

    return emit


def flat(x: Array) -> Array:
    return x.reshape(-1, copy=False)


def _tiled(ctx: BindContext, constant: npt.ArrayLike, dtype: npt.DTypeLike) -> Array:
    channels = ctx.output().shape[-1]
    row = np.broadcast_to(np.asarray(constant, dtype), channels)
    return np.tile(row, -(-_LEAST_PERIOD // channels))


_NONE = np.empty(0, np.float32)
