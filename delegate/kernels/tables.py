"""LiteRT's interpolated tables for functions of int16 values, on int64 arrays."""

from collections.abc import Callable

import numpy as np

from delegate.ir.tensors import Array
from delegate.kernels.fixed_point import round_half_away

RealFunction = Callable[[Array], Array]
"""Takes float32 and gives float32."""


def rounded_once(function: RealFunction) -> RealFunction:
    """A NumPy function as C's library has it in float32. NumPy's own is less exact."""
    return lambda x: np.asarray(function(x.astype(np.float64)), np.float32)


def fill_int16(
    function: RealFunction,
    input_scale: float,
    input_zero_point: int,
    output_scale: float,
    output_zero_point: int,
) -> Array:
    """The 513 samples that `look_up_int16` takes. The output's range must be symmetric."""
    ends = np.array([-32768, 32767], np.float32)
    low, high = np.float32(input_scale) * (ends - input_zero_point)
    least, most = np.float32(output_scale) * (ends - output_zero_point)
    step, gain = (high - low) / 512, 65536 / (most - least)
    points = low + np.arange(513, dtype=np.float32) * step
    with np.errstate(all="ignore"):
        # Far beyond what int16 holds, but finite, so that an overflow saturates.
        values, middles, last = (
            np.clip(function(x) * gain, -1e30, 1e30)
            for x in (points, points[:-1] + step / 2, np.array([high]))
        )
    samples = round_half_away(values[:-1])
    # Each sample is moved by half of the error that interpolation makes midway to the next.
    errors = round_half_away((values[1:] + samples) / 2) - round_half_away(middles)
    table = np.append(samples - round_half_away(errors / 2), round_half_away(last))
    return np.asarray(np.clip(table, -32768, 32767), np.int64)


def look_up_int16(table: Array, x: Array) -> Array:
    """Interpolates between the samples, which are 128 stored values apart."""
    index = 256 + (x >> 7)
    base = table[index]
    slope = _wrapped(table[index + 1] - base)
    return _wrapped(base + ((slope * (x & 127) + 64) >> 7))


def _wrapped(x: Array) -> Array:
    return np.asarray(x).astype(np.int16).astype(np.int64)


def _sigmoid_samples() -> Array:
    """The sigmoid of i / 24 in Q0.16, raised by half of the gap between the curve and a chord."""
    before, at, after = (65536 / (1 + np.exp(-(np.arange(256) + d) / 24)) for d in (-0.5, 0, 0.5))
    samples = np.array(np.rint(at + (2 * at - before - after) / 4), np.int64)
    samples[-1] = 65535
    return samples


_SIGMOID = _sigmoid_samples()


def sigmoid_int16(x: Array, scale: float = 2.0**-12) -> Array:
    """The sigmoid of x * scale, in Q0.15."""
    position = _position(x, scale, (-12,))
    upper = _interpolated(np.abs(position), 9, 32767 << 10)
    return np.where(position >= 0, upper + 512, (1 << 25) - upper + 511) >> 10


def tanh_int16(x: Array, scale: float = 2.0**-12) -> Array:
    """The tanh of x * scale, in Q0.15. It is 2 * sigmoid(2x) - 1."""
    position = _position(x, scale, (-12, -11))
    upper = _interpolated(np.abs(position), 8, 65535 << 8) - (1 << 23)
    return np.asarray(np.where(position >= 0, upper + 128, 127 - upper) >> 8)


def power_of_two(scale: float) -> int | None:
    """The exponent, if LiteRT takes the scale for a power of two. It allows a little slack."""
    exponent = float(np.log2(scale))
    return round(exponent) if abs(exponent - round(exponent)) < 1e-3 else None


def _position(x: Array, scale: float, exact_powers: tuple[int, ...]) -> Array:
    """x * scale, in units of 1 / (24 * 512)."""
    if (power := power_of_two(scale)) is not None and power in exact_powers:
        return np.asarray(x * (3 << (power + 12)))
    factor, shift = min(scale * 24 * 512, 2.0**31), 0
    while factor <= 32767 / 2 and shift <= 30:
        factor, shift = factor * 2, shift + 1
    return np.asarray((x * int(factor) + ((1 << shift) >> 1)) >> shift)


def _interpolated(position: Array, bits: int, saturated: int) -> Array:
    index = np.minimum(position >> bits, 254)
    base, fraction = _SIGMOID[index], position & ((1 << bits) - 1)
    between = (base << bits) + fraction * (_SIGMOID[index + 1] - base)
    return np.where(position >> bits > 254, saturated, between)
