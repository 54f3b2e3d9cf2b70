"""LiteRT's fixed-point rules for quantized ops that work element by element.

Each takes the operands, the output last, then any rounding, and gives an `IntegerRule`. Scales are
combined in float64 or in float32 just as LiteRT does, since the last bit of a multiplier can decide
a rounding.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from delegate.ir.numerics import Rounding
from delegate.ir.tensors import Array, Operand
from delegate.kernels.fixed_point import (
    INT32_MAX,
    Multiplier,
    bit_length,
    high_product,
    reciprocal_of_one_plus,
    rescaler,
    round_half_away,
    saturate,
    shift_right,
)
from delegate.kernels.norms import inverse_root
from delegate.kernels.pair_rules import Aligned, FixedPointPair, RoundedToEven
from delegate.kernels.pointwise import IntegerRule, is_symmetric_int16
from delegate.kernels.tables import power_of_two

Combine = Callable[[Array, Array], Any]


def rescaled(x: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
    return rescaler(_scale(x) / _scale(out), rounding)


def linear(
    combine: Combine, a: Operand, b: Operand, out: Operand, rounding: Rounding
) -> IntegerRule:
    """A sum or a difference."""
    aligned, unit = _aligned(a, b, 15 if a.dtype == np.int16 else 20)
    return FixedPointPair(combine, aligned, Multiplier.of(unit / _scale(out)), rounding)


def shifted(combine: Combine, a: Operand, b: Operand, out: Operand) -> IntegerRule | None:
    """An int16 sum or difference, if one input has the output's scale and a shift aligns both."""
    first, second, target = (power_of_two(o.quantization.scale) for o in (a, b, out))
    if first is None or second is None or target != max(first, second):
        return None
    if not is_symmetric_int16(a, b, out):
        return None
    left, right = (min(max(first, second) - power, 31) for power in (first, second))
    return lambda x, y: combine(shift_right(x, left), shift_right(y, right))


def squared_difference(a: Operand, b: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
    aligned, unit = _aligned(a, b, 7)
    back = Multiplier.of(unit * unit / out.quantization.scale)
    return FixedPointPair(lambda x, y: (x - y) ** 2, aligned, back, rounding)


def product(a: Operand, b: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
    scales = (_scale(a), _scale(b), _scale(out))
    if a.dtype != out.dtype and scales == (2.0**-15, 2.0**-15, 2.0**-7):
        # LiteRT assumes these scales whenever the product of two int16 is narrowed to 8 bits.
        return lambda x, y: shift_right(_high_product_int16(x, y), 8)
    multiplier = Multiplier.of(scales[0] * scales[1] / scales[2])
    return FixedPointPair(np.multiply, None, multiplier, rounding)


def quotient(a: Operand, b: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
    """For a quotient below half a step LiteRT may shift by more than 31 bits, which C leaves
    undefined, and gives any value. Here that gives 0."""
    significand, exponent = Multiplier.of(_scale(a) / (_scale(b) * _scale(out)))

    def rule(x: Array, y: Array) -> Array:
        x, y = np.where(y < 0, -x, x), np.maximum(np.abs(y), 1)
        length = bit_length(y)
        inverse = reciprocal_of_one_plus((y << (32 - length)) - 2**31)
        headroom = 31 - bit_length(np.where(x < 0, ~x, x))
        back = Multiplier(significand, -np.clip(length - 1 + headroom - exponent, 0, 40))
        return np.asarray(back.apply(high_product(x << headroom, inverse), rounding))

    return rule


def comparison(compare: Combine, a: Operand, b: Operand, rounding: Rounding) -> IntegerRule:
    """LiteRT compares real values rounded to 1/256. That would confuse whole steps of a finer
    scale; it fails for a scale of 1 or more, and orders int16 by its stored values. In those three
    cases the real values are compared exactly."""
    first, second = a.quantization.scale, b.quantization.scale
    orders_int16 = a.dtype == np.int16 and compare not in (np.equal, np.not_equal)
    if orders_int16 or max(first, second) >= 1 or min(first, second) < 2**-8:
        return lambda x, y: compare(x * first, y * second)
    left, right = Multiplier.of(first), Multiplier.of(second)
    return lambda x, y: compare(left.apply(x << 8, rounding), right.apply(y << 8, rounding))


def leaky_relu(alpha: float, x: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
    above = rescaled(x, out, rounding)
    below = Multiplier.of(_scale(x) * abs(alpha) / _scale(out))
    sign = -1 if alpha < 0 else 1
    return lambda v: np.where(v >= 0, above(v), sign * below.apply(v, rounding))


def prelu(x: Operand, alpha: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
    above = rescaled(x, out, rounding)
    below = Multiplier.of(_scale(x) * _scale(alpha) / _scale(out))
    return lambda v, slope: np.where(v >= 0, above(v), below.apply(v * slope, rounding))


def hard_swish(
    x: Operand, out: Operand, precision: type[np.floating[Any]] = np.float32
) -> IntegerRule | None:
    """In 16-bit arithmetic, if the input has 8 bits and the scales allow it."""
    fine = precision(_scale(x)) / 128
    to_output, to_gate = (Multiplier.of(fine / precision(s)) for s in (_scale(out), 3 / 32768))
    if x.dtype.itemsize > 1 or to_output.exponent > 0:
        return None
    output_factor, gate_factor = (m.narrowed()[0] for m in (to_output, to_gate))
    exponent = int(to_gate.exponent)

    def rule(v: Array) -> Array:
        v = v << 7
        # The gate is x / 3 in Q0.15, where saturation does the clamping.
        gate = _high_product_int16(saturate(v << max(exponent - 1, 0), 16), gate_factor)
        gate = saturate(gate << 1, 16) if exponent > 0 else shift_right(gate, -exponent)
        gated = ((gate + 2**15) >> 1) * _high_product_int16(v, output_factor)
        return np.asarray(shift_right(np.sign(gated) * (abs(gated) >> 15), -to_output.exponent))

    return rule


def square_root(x: Operand, out: Operand) -> IntegerRule:
    """LiteRT truncates here, and does not round."""
    scale, step = np.float32(_scale(x)), np.float32(_scale(out))
    return lambda v: np.trunc(np.sqrt(scale * np.maximum(v, 0).astype(np.float32)) / step)


def inverse_square_root(x: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
    return scaled_inverse_root(1 / (np.sqrt(_scale(x)) * _scale(out)), rounding)


def scaled_inverse_root(factor: float, rounding: Rounding) -> IntegerRule:
    """For 8-bit inputs, by way of the inverse root in Q11.20."""
    significand, exponent = Multiplier.of(factor)
    back = Multiplier(significand, max(exponent - 20, -40))

    def rule(v: Array) -> Array:
        root, power = inverse_root(np.maximum(v, 1))
        in_q20 = Multiplier(root, power + 20).apply(1)
        return np.where(v > 0, back.apply(in_q20, rounding), INT32_MAX)

    return rule


def nearest(x: Operand, out: Operand) -> Callable[[Array], Array]:
    """Centred values of `x` at the output's scale, for ops where LiteRT ignores scales."""
    ratio = np.float64(x.quantization.scale / out.quantization.scale)
    return lambda v: round_half_away(v * ratio)


def _scale(operand: Operand) -> float:
    return operand.quantization.scale


def _aligned(a: Operand, b: Operand, headroom: int) -> tuple[Aligned, float]:
    """Also gives the scale that both inputs then have."""
    common = 2 * max(_scale(a), _scale(b))
    left, right = (Multiplier.of(_scale(operand) / common) for operand in (a, b))
    return Aligned(headroom, left, right), common / 2**headroom


def _high_product_int16(a: Array, b: Array) -> Any:
    return saturate((a * b + 2**14) >> 15, 16)


def to_even(function: Callable[..., Array], inputs: Sequence[Operand], out: Operand) -> IntegerRule:
    return RoundedToEven(function, tuple(map(_scale, inputs)), _scale(out))
