"""The integer arithmetic of LiteRT's reference kernels, on Python ints and int64 arrays alike.

These functions are the definition. Faster forms elsewhere must agree with them on every input.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from delegate.ir.numerics import Rounding
from delegate.ir.tensors import Array

Ints = Any
"""A Python int or an int64 array."""

INT32_MAX = 2**31 - 1


def round_half_away(values: npt.ArrayLike) -> Array:
    """C's `round`. Adding a half first would carry the largest value below a half up to 1."""
    whole = np.trunc(values)
    return np.asarray(whole + np.trunc(2 * np.nan_to_num(values - whole)))


def high_product(a: Ints, b: Ints) -> Ints:
    """The product of two Q0.31 numbers, with halves rounded up."""
    return (a * b + 2**30) >> 31


def shift_right(x: Ints, bits: Ints) -> Ints:
    """x / 2**bits, with halves rounded away from zero."""
    return (x + ((1 << bits) >> 1) - ((x < 0) & (bits > 0))) >> bits


def saturate(x: Ints, bits: int = 32) -> Ints:
    """x, clamped to the range of a signed integer of that many bits."""
    low, high = -(1 << (bits - 1)), (1 << (bits - 1)) - 1
    return min(max(x, low), high) if isinstance(x, int) else np.clip(x, low, high)


class Multiplier(NamedTuple):
    """A real factor, or one per channel, as significand * 2**(exponent - 31)."""

    significand: Ints
    exponent: Ints

    @classmethod
    def of(cls, real: npt.ArrayLike) -> "Multiplier":
        fraction, power = np.frexp(np.minimum(np.asarray(real, np.float64), 2.0**31))
        significand = np.floor(fraction * 2**31 + 0.5).astype(np.int64)
        carry = significand >> 31
        exponent = power + carry
        kept = exponent >= -31
        return cls((significand >> carry) * kept, exponent * kept)

    def apply(self, x: Ints, rounding: Rounding = "reference") -> Ints:
        """x times the factor, rounded after the shift and, unless "single", after the product."""
        left, right = np.maximum(self.exponent, 0), np.maximum(-self.exponent, 0)
        widened = saturate(x << left) if np.any(left) else x
        if rounding == "single":
            return (((widened * self.significand) >> (30 + right)) + 1) >> 1
        return shift_right(high_product(widened, self.significand), right)

    def narrowed(self) -> tuple[Ints, Ints]:
        """The 15-bit significand and the right shift with which 64-bit values are rescaled."""
        return np.minimum((self.significand + 2**15) >> 16, 2**15 - 1), 15 - np.int64(self.exponent)


def rescaler(real: npt.ArrayLike, rounding: Rounding) -> Callable[[Ints], Ints]:
    """Multiplication by `real` in fixed point."""
    return partial(Multiplier.of(real).apply, rounding=rounding)


# exp(-2**k) for k from -2 to 4, in Q0.31.
_EXP_POWERS = tuple(round(np.exp(-(2.0**k)) * 2**31) for k in range(-2, 5))


def exp_of_negative(x: Array) -> Array:
    """exp(x) in Q0.31 for x <= 0 in Q5.26, as gemmlowp computes it."""
    quarter = 1 << 24
    within = (x & (quarter - 1)) - quarter  # in [-1/4, 0); the rest is a sum of powers of two
    t = (within << 5) + (1 << 28)  # the Taylor series is taken about -1/8
    square = high_product(t, t)
    higher = shift_right(high_product(square, square), 2) + high_product(square, t)
    series = t + shift_right(high_product(higher, round(2**31 / 3)) + square, 1)
    at_centre = round(np.exp(-1 / 8) * 2**31)
    result = at_centre + high_product(at_centre, series)
    for bit, factor in enumerate(_EXP_POWERS):
        result = np.where((within - x) & (quarter << bit), high_product(result, factor), result)
    return np.where(x == 0, INT32_MAX, result)


def reciprocal_of_one_plus(x: Ints) -> Ints:
    """1 / (1 + x) in Q0.31 for x in [0, 1), by three rounds of Newton's method in Q2.29."""
    half = (x + 2**31) >> 1
    guess = round(48 / 17 * 2**29) + high_product(half, round(-32 / 17 * 2**29))
    for _ in range(3):
        guess = guess + (high_product(guess, (1 << 29) - high_product(half, guess)) << 2)
    return saturate(guess << 1)


def bit_length(x: Array) -> Array:
    return np.asarray(np.frexp(x)[1], np.int64)
