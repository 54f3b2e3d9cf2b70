"""Tables, sums and products of quantized tensors."""

import numpy as np
from numba import int32, njit, types, uint64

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

ADD, SUBTRACT, MULTIPLY = range(3)
"""How two tensors are combined."""
_BLOCK = 1024


@njit(types.void(SINGLES, SINGLES, INT, OUT_SINGLES), **OPTIONS)
def look_up(x: Array, table: Array, lowest: int, out: Array) -> None:
    for i in range(len(out)):
        out[i] = table[uint64(min(max(int(x[i]) - lowest, 0), len(table) - 1))]


@njit(types.void(SINGLES, SINGLES, SINGLES, INT, OUT_SINGLES), **OPTIONS)
def look_up_pairs(a: Array, b: Array, table: Array, lowest: int, out: Array) -> None:
    """The table has 256 entries for each value of `a`."""
    for i in range(len(out)):
        key = int(a[i] * FLOAT(256) + b[i]) - lowest
        out[i] = table[uint64(min(max(key, 0), len(table) - 1))]


@njit(types.void(SINGLES, SINGLES, FLOAT, FLOAT, FLOAT, FLOAT, OUT_SINGLES), **OPTIONS)
def add(a: Array, b: Array, j: float, k: float, low: float, high: float, out: Array) -> None:
    """rint(a * j + b * k), clamped. `out` may be an input."""
    levels = np.empty(_BLOCK, np.float32)
    for start in range(0, len(out), _BLOCK):
        at, count = uint64(start), uint64(min(_BLOCK, len(out) - start))
        for i in range(count):
            levels[i] = np.rint(a[at + i] * j + b[at + i] * k)
        for i in range(count):
            out[at + i] = min(max(levels[i], low), high)


@njit(inline="always")
def _multiplied(x: int, significand: int, left: int, right: int, rounds_once: bool) -> int:
    """As `Multiplier.apply`."""
    widened = min(max(x << left, -(2**31)), 2**31 - 1) if left else x
    product = widened * significand
    if rounds_once:
        return ((product >> (30 + right)) + 1) >> 1
    high = (product + 2**30) >> 31
    return (high + ((1 << right) >> 1) - (high < 0 and right > 0)) >> right


@njit(types.void(SINGLES, SINGLES, INT, INTS, FLOAT, FLOAT, OUT_SINGLES), **OPTIONS)
def combine_in_fixed_point(
    a: Array, b: Array, how: int, constants: Array, low: float, high: float, out: Array
) -> None:
    """As `FixedPointPair`, clamped. `constants` are in the order that `pairs.bind` has them."""
    rounds_once = constants[0] == 1
    significand, left, right = constants[1:4]
    totals = np.empty(_BLOCK, np.int64)
    for start in range(0, len(out), _BLOCK):
        at, count = uint64(start), uint64(min(_BLOCK, len(out) - start))
        if how == MULTIPLY:
            for i in range(count):
                totals[i] = int32(a[at + i]) * int32(b[at + i])
        else:
            headroom, a_significand, a_right, b_significand, b_right = constants[4:]
            for i in range(count):
                x, y = int32(a[at + i]) << headroom, int32(b[at + i]) << headroom
                x = _multiplied(x, a_significand, 0, a_right, rounds_once)
                y = _multiplied(y, b_significand, 0, b_right, rounds_once)
                totals[i] = x + y if how == ADD else x - y
        for i in range(count):
            level = _multiplied(totals[i], significand, left, right, rounds_once)
            out[at + i] = int32(min(max(level, int(low)), int(high)))


@njit(types.void(SINGLES, SINGLES, INT, DOUBLES, FLOAT, FLOAT, OUT_SINGLES), **OPTIONS)
def combine_to_even(
    a: Array, b: Array, how: int, scales: Array, low: float, high: float, out: Array
) -> None:
    """As `RoundedToEven`, clamped."""
    a_scale, b_scale, out_scale = scales
    levels = np.empty(_BLOCK, np.float32)
    for start in range(0, len(out), _BLOCK):
        at, count = uint64(start), uint64(min(_BLOCK, len(out) - start))
        for i in range(count):
            x, y = a[at + i] * a_scale, b[at + i] * b_scale
            real = x + y if how == ADD else x - y if how == SUBTRACT else x * y
            levels[i] = np.rint(real / out_scale)
        for i in range(count):
            out[at + i] = min(max(levels[i], low), high)
