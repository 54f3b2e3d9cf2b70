"""Rescales a layer's sums."""

import numpy as np
from numba import njit, types, uint64

from delegate.ir.tensors import Array
from delegate.kernels.fused.loops.signatures import (
    DOUBLES,
    FLOAT,
    INT,
    INTS,
    OPTIONS,
    OUT_SINGLES,
    SINGLES,
)

FLOOR, FLOOR_THEN_EVEN, AWAY, EVEN = range(4)
"""How `rescale` rounds."""


@njit(types.void(OUT_SINGLES, SINGLES, SINGLES, SINGLES, FLOAT, FLOAT), **OPTIONS)
def rescale_in_float32(
    sums: Array, factors: Array, offsets: Array, shifts: Array, low: float, high: float
) -> None:
    """In place: floor(sum * factor + offset), then rint of that * shift if there are any.

    The constants are for some whole rows, and repeat.
    """
    period = len(factors)
    for start in range(0, len(sums), period):
        at, count = uint64(start), uint64(min(period, len(sums) - start))
        if len(shifts):
            for i in range(count):
                level = np.rint(np.floor(sums[at + i] * factors[i] + offsets[i]) * shifts[i])
                sums[at + i] = min(max(level, low), high)
        else:
            for i in range(count):
                level = np.floor(sums[at + i] * factors[i] + offsets[i])
                sums[at + i] = min(max(level, low), high)


@njit(types.void(OUT_SINGLES, INT, INTS, SINGLES, SINGLES), **OPTIONS)
def replace_sums(sums: Array, depth: int, channels: Array, old: Array, new: Array) -> None:
    for miss in range(len(channels)):
        for i in range(uint64(channels[miss]), uint64(len(sums)), uint64(depth)):
            if sums[i] == old[miss]:
                sums[i] = new[miss]


@njit(inline="always")
def _rounded(
    total: float, before: float, factor: float, after: float, shift: float, how: int
) -> float:
    if how == FLOOR:
        return np.floor((total + before) * factor + after)
    if how == FLOOR_THEN_EVEN:
        return np.rint(np.floor(total * factor + after) * shift)
    if how == EVEN:
        return np.rint((total + before) * factor / after)
    real = (total + before) * factor
    return np.trunc(real + np.copysign(after, real))


@njit(
    [
        types.void(s, OUT_SINGLES, DOUBLES, DOUBLES, DOUBLES, DOUBLES, INT, FLOAT, FLOAT)
        for s in (SINGLES, DOUBLES)
    ],
    **OPTIONS,
)
def rescale(
    sums: Array,
    out: Array,
    before: Array,
    factors: Array,
    after: Array,
    shifts: Array,
    how: int,
    low: float,
    high: float,
) -> None:
    """In float64. `out` may be `sums`, which a vector loop would refuse without the copy."""
    period = len(factors)
    levels = np.empty(period, np.float32)
    for start in range(0, len(sums), period):
        at, count = uint64(start), uint64(min(period, len(sums) - start))
        if how == FLOOR:
            for i in range(count):
                levels[i] = _rounded(sums[at + i], before[i], factors[i], after[i], 0.0, FLOOR)
        elif how == FLOOR_THEN_EVEN:
            for i in range(count):
                levels[i] = _rounded(
                    sums[at + i], 0.0, factors[i], after[i], shifts[i], FLOOR_THEN_EVEN
                )
        elif how == EVEN:
            for i in range(count):
                levels[i] = _rounded(sums[at + i], before[i], factors[i], after[i], 0.0, EVEN)
        else:
            for i in range(count):
                levels[i] = _rounded(sums[at + i], before[i], factors[i], after[i], 0.0, AWAY)
        for i in range(count):
            out[at + i] = min(max(levels[i], low), high)
