"""Quantizes float rows to int8 as a model runs, and scales their integer products back."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from delegate.ir.tensors import Array
from delegate.kernels.fixed_point import round_half_away

Rule = Literal["xnnpack", "asymmetric", "symmetric"]
"""XNNPACK's rule, or one of the two in LiteRT's hybrid kernels."""

PADDING_ROWS = 15
"""Kernels read parameters in tiles of 16 rows, so the last row's are repeated this many times."""

_ONE = np.float32(1)


def quantize_rows(x: Array, axes: tuple[int, ...], rule: Rule) -> tuple[Array, Array, Array]:
    """The quantized values, scales and zero points, as float32. A row is what `axes` span."""
    low = x.min(axes, keepdims=True, initial=0)
    high = x.max(axes, keepdims=True, initial=0)
    return _RULES[rule](x, low, high)


def pack_parameters(scales: Array, zero_points: Array) -> Array:
    """[rows + PADDING_ROWS, 2]: each row's scale and zero point."""
    parameters = np.empty((scales.size + PADDING_ROWS, 2), np.float32)
    parameters[: scales.size] = np.stack([scales.ravel(), zero_points.ravel()], 1)
    parameters[scales.size :] = parameters[scales.size - 1] if scales.size else (1, 0)
    return parameters


def unpack_parameters(parameters: Array, x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Views of the scales and the zero points that broadcast against `x`."""
    shape = [1 if axis - x.ndim in axes else dim for axis, dim in enumerate(x.shape)]
    rows = parameters[:-PADDING_ROWS]
    return rows[:, 0].reshape(shape), rows[:, 1].reshape(shape)


def _xnnpack(x: Array, low: Array, high: Array) -> tuple[Array, Array, Array]:
    factor = np.where(low == high, _ONE, 255 / (high - low))
    low, high = low * factor, high * factor
    zero_point = np.where((low - 128) + (high + 127) > 0, -128 - low, 127 - high)
    zero_point = np.rint(zero_point.clip(-128, 127))
    return (np.rint(x * factor) + zero_point).clip(-128, 127), 1 / factor, zero_point


def _asymmetric(x: Array, low: Array, high: Array) -> tuple[Array, Array, Array]:
    """As LiteRT's vector kernel: the range is a float32, and rounding precedes the zero point."""
    flat = low == high
    step = np.where(flat, 1, (high - low).astype(np.float64) / 255)
    from_low, from_high = low / step, high / step
    offset = np.where(128 - from_low < 127 + from_high, -128 - from_low, 127 - from_high)
    zero_point = np.where(flat, 0, round_half_away(offset.clip(-128, 127))).astype(np.float32)
    scale = step.astype(np.float32)
    return (round_half_away(x * (1 / scale)) + zero_point).clip(-128, 127), scale, zero_point


def _symmetric(x: Array, low: Array, high: Array) -> tuple[Array, Array, Array]:
    peak = np.where(low == high, np.float32(127), np.maximum(-low, high))
    return round_half_away(x * (127 / peak)).clip(-127, 127), peak / 127, np.zeros_like(peak)


_RULES: dict[Rule, Callable[[Array, Array, Array], tuple[Array, Array, Array]]] = {
    "xnnpack": _xnnpack,
    "asymmetric": _asymmetric,
    "symmetric": _symmetric,
}
