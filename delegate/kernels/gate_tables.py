"""Sigmoid and tanh in gemmlowp's 16-bit fixed point, which LiteRT's integer LSTM uses.

They differ from the interpolated tables of its LOGISTIC and TANH, which the LSTMs of TFLite Micro
and of an Ethos-U use. Each table here has a Q0.15 result for every int16, placed so that a negative
value is an index from the end.
"""

import math
from functools import cache

import numpy as np

from delegate.ir.tensors import Array
from delegate.kernels.fixed_point import Ints, saturate, shift_right
from delegate.kernels.tables import sigmoid_int16, tanh_int16

ONE = 2**15 - 1
"""The nearest that Q0.15 comes to 1."""

_ONE_IN_Q2 = 2**13


@cache
def sigmoid_table() -> Array:
    """For arguments in Q3.12."""
    x = _every_int16()
    upper = saturate(_two_over_one_plus(_exp_of_negative(-abs(x), 3)) << 1, 16)
    return np.where(x == 0, 2**14, np.where(x > 0, upper, ONE - upper))


@cache
def tanh_table(integer_bits: int) -> Array:
    x = _every_int16()
    decay = _exp_of_negative(-abs(x), integer_bits + 1)  # the same bits, read as twice the value
    return np.asarray(np.sign(x) * saturate((_two_over_one_plus(decay) - _ONE_IN_Q2) << 2, 16))


@cache
def interpolated_sigmoid_table() -> Array:
    """For arguments in Q3.12."""
    return sigmoid_int16(_every_int16())


@cache
def interpolated_tanh_table(integer_bits: int) -> Array:
    return tanh_int16(_every_int16(), 2.0 ** (integer_bits - 15))


def _every_int16() -> Array:
    return np.arange(2**16).astype(np.int16).astype(np.int64)


def _times(a: Ints, b: Ints) -> Ints:
    return (a * b + 2**14) >> 15


def _exp_of_negative(x: Array, integer_bits: int) -> Array:
    quarter = 1 << (13 - integer_bits)
    within = (x & (quarter - 1)) - quarter  # in [-1/4, 0); the rest is a sum of powers of two
    t = (within << integer_bits) + 2**12  # the Taylor series is taken about -1/8
    square = _times(t, t)
    higher = shift_right(_times(square, square), 2) + _times(square, t)
    series = t + shift_right(_times(higher, round(2**15 / 3)) + square, 1)
    at_centre = round(math.exp(-1 / 8) * 2**15)
    result = saturate(at_centre + _times(at_centre, series), 16)
    for bit in range(integer_bits + 2):
        factor = round(math.exp(-(2.0 ** (bit - 2))) * 2**15)
        result = np.where((within - x) & (quarter << bit), _times(result, factor), result)
    return np.where(x == 0, ONE, result)


def _two_over_one_plus(x: Array) -> Ints:
    """In Q2.13, by three rounds of Newton's method."""
    half = (x + 2**15) >> 1
    guess = round(48 / 17 * _ONE_IN_Q2) + _times(half, round(-32 / 17 * _ONE_IN_Q2))
    for _ in range(3):
        guess = guess + (_times(guess, _ONE_IN_Q2 - _times(half, guess)) << 2)
    return guess
