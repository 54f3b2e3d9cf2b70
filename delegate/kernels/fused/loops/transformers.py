"""Parts of GELU, norms and attention in float32. Their sums and exponentials are NumPy's."""

import numpy as np
from numba import int32, njit, types, uint64

from delegate.ir.tensors import Array
from delegate.kernels.fused.loops.signatures import (
    FLOAT,
    INT,
    OFFSETS,
    OPTIONS,
    OUT_SINGLES,
    SINGLES,
)


@njit(inline="always")
def _size_in_the_tail(x: float, end: float) -> float:
    return end if abs(x) > end else abs(x)


@njit(types.void(SINGLES, FLOAT, OUT_SINGLES), **OPTIONS)
def gelu_exponents(x: Array, end: float, exponents: Array) -> None:
    """The steps of `curves.gelu` before its exponential, which only NumPy's gives to the bit."""
    for i in range(len(x)):
        size = _size_in_the_tail(x[i], end)
        exponents[i] = size * size * FLOAT(-0.5)


@njit(types.void(SINGLES, FLOAT, SINGLES, OUT_SINGLES), **OPTIONS)
def gelu_from_exponentials(x: Array, end: float, series: Array, exponentials: Array) -> None:
    """Its other steps. The results replace the exponentials."""
    c0, c1, c2, c3, c4, c5, c6, c7, c8, c9 = series
    for i in range(len(x)):
        size = _size_in_the_tail(x[i], end)
        t = FLOAT(3) / (size + FLOAT(3))
        tail = ((((t * c0 + c1) * t + c2) * t + c3) * t + c4) * t
        tail = (((((tail + c5) * t + c6) * t + c7) * t + c8) * t + c9) * t
        positive = FLOAT(0) if x[i] < 0 else x[i]
        exponentials[i] = positive - tail * size * exponentials[i]


@njit(inline="always")
def _ordered(bits: int) -> int:
    """A float's bits as an integer that is ordered as the float is, and back."""
    return int32(bits ^ int32(int32(bits >> 31) & 0x7FFFFFFF))


@njit(types.void(SINGLES, SINGLES, SINGLES, SINGLES, OUT_SINGLES), **OPTIONS)
def scale_rows(x: Array, by_row: Array, scale: Array, bias: Array, out: Array) -> None:
    """x * by_row * scale + bias, as a norm ends."""
    size = uint64(len(scale))
    for row in range(uint64(len(by_row))):
        at, factor = row * size, by_row[row]
        for i in range(size):
            out[at + i] = x[at + i] * factor * scale[i] + bias[i]


@njit(types.void(OUT_SINGLES, SINGLES, OFFSETS, INT), **OPTIONS)
def mask_and_shift(scores: Array, mask: Array, starts: Array, length: int) -> None:
    """In place: adds to each row the mask from its start, and takes off its largest value.

    Floats are compared by their bits, which is vectorized. NaN spreads through the softmax anyway.
    """
    bits, size = scores.view(np.int32), uint64(length)
    largest = np.empty(1, np.int32)
    largest_float = largest.view(np.float32)
    for row in range(uint64(len(starts))):
        at, start = row * size, starts[row]
        for i in range(size):
            scores[at + i] += mask[start + i]
        top = int32(-(2**31))
        for i in range(size):
            top = max(top, _ordered(bits[at + i]))
        largest[0] = _ordered(top)
        shift = largest_float[0]
        for i in range(size):
            scores[at + i] -= shift
