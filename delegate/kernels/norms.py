"""Division by the length of a vector, or by the energy of a window, along one axis."""

import numpy as np

from delegate.ir.numerics import Rounding
from delegate.ir.tensors import Array
from delegate.kernels import fixed_point as fixed

_LEAST_LENGTH = 1e-6


def unit_length(x: Array, axis: int) -> Array:
    lengths = np.sqrt(np.square(x).sum(axis, keepdims=True))
    return np.asarray(x / np.maximum(lengths, _LEAST_LENGTH))


def unit_length_in_fixed_point(x: Array, axis: int, rounding: Rounding, *, signed: bool) -> Array:
    """Centred values at a scale of 1/128. LiteRT rounds a little differently for each type."""
    x = x.astype(np.int64)
    significand, exponent = inverse_root(np.square(x).sum(axis, keepdims=True))
    if signed:
        exponent = exponent + 7
    else:
        x = x << 7
    return np.asarray(fixed.Multiplier(significand, exponent).apply(x, rounding)).clip(-128, 127)


def inverse_root(x: Array) -> fixed.Multiplier:
    """1 / sqrt(x) by five rounds of Newton's method in Q3.28, or 1 where x is 0."""
    pairs = (29 - np.frexp(np.maximum(x, 1))[1].astype(np.int64)) // 2
    normal = (x << 2 * np.maximum(pairs, 0)) >> 2 * np.maximum(-pairs, 0)  # from 2**27 to 2**29
    half, times = fixed.shift_right(normal >> 1, 1), fixed.high_product
    guess = np.full_like(x, 1 << 28)
    for _ in range(5):
        cube = fixed.saturate(times(times(guess, guess), guess) << 6)
        guess = fixed.saturate((times(3 << 27, guess) - times(half, cube)) << 3)
    significand = times(guess, round(0.5**0.5 * 2**31)) << np.maximum(pairs - 11, 0)
    return fixed.Multiplier(
        np.where(x > 1, significand, fixed.INT32_MAX), np.minimum(pairs - 11, 0)
    )


def window_energy(x: Array, axis: int, radius: int) -> Array:
    """For each element, the sum of the squares within `radius` of it."""
    squares = np.square(x).swapaxes(0, axis)
    sums = squares.copy("K")
    for offset in range(1, min(radius + 1, len(squares))):
        sums[offset:] += squares[:-offset]
        sums[:-offset] += squares[offset:]
    return np.asarray(sums.swapaxes(0, axis))
