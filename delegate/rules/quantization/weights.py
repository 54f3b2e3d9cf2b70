"""Quantizes a layer's weights and its bias."""

from dataclasses import replace

import numpy as np

from delegate.ir.tensors import Array, Operand, Quantization, TensorType, dequantize_array
from delegate.rules.quantization.ranges import quantization_for, stored_scale

_LEAST_MULTIPLIER = 2.0**-28
"""The smallest factor from a sum to the output. Runtimes store it as 32 bits and a shift."""


def quantized(values: Array, kind: TensorType, name: str = "") -> Operand:
    q = kind.quantization
    limits = np.iinfo(kind.dtype)
    assert q
    along = [-1 if axis == q.axis else 1 for axis in range(values.ndim)]
    scales = np.array(q.scales, np.float32).reshape(along)
    points = np.array(q.zero_points, np.float32).reshape(along)
    with np.errstate(over="ignore"):  # a value that stands for an infinity saturates
        steps = np.rint(np.nan_to_num(values) / scales + points).clip(limits.min, limits.max)
    return Operand.constant(np.asarray(steps, kind.dtype, order="C"), q, name)


def dequantized(x: Operand) -> Array:
    return dequantize_array(x.value, x.quantization, np.float32)


def quantize_weights(weights: Operand, axis: int | None, *, unsigned: bool = False) -> Operand:
    """With a scale along `axis`, or one for all."""
    values = weights.value
    if unsigned:
        q = quantization_for((float(values.min()), float(values.max())), np.dtype(np.uint8))
        return quantized(values, TensorType(np.dtype(np.uint8), (), q), weights.name)
    other_axes = tuple(each for each in range(values.ndim) if each != axis)
    peaks = np.atleast_1d(np.maximum(values.max(other_axes), -values.min(other_axes)))
    peaks = np.where(peaks > 0, peaks, peaks.max() or 1)  # a dead channel takes any scale
    scales = tuple(map(stored_scale, peaks / 127))
    q = Quantization(scales, (0,) * len(scales), axis if len(scales) > 1 else None)
    return quantized(values, TensorType(np.dtype(np.int8), (), q), weights.name)


def coarsened(stored: Operand, weights: Array, factor: float) -> Operand:
    """With steps that are about so many times as large, and so with fewer levels and more zeros.

    A compressed weight's bits follow its channel's spread and not its peak, so the steps do too.
    """
    if factor == 1:
        return stored
    old = stored.quantization
    scales = np.array(old.scales)
    other_axes = tuple(each for each in range(weights.ndim) if each != old.axis)
    spreads = np.atleast_1d(np.sqrt(np.square(weights).mean(other_axes)))
    if not spreads.any():
        return stored
    usual_step = np.median(scales[spreads > 0] / spreads[spreads > 0])
    larger = np.maximum(scales, factor * usual_step * spreads)
    new = replace(old, scales=tuple(map(stored_scale, larger)))
    return quantized(weights, TensorType(stored.dtype, (), new), stored.name)


def quantize_layer(
    stored: Operand, bias: Array, x: TensorType, out: Quantization
) -> tuple[Operand, Operand]:
    """The layer's weights and bias. `stored` is rounded again only where a scale must grow."""
    assert x.quantization
    scale = x.quantization.scale
    is_wide = x.dtype.itemsize == 2
    # A huge bias must fit its type, with room for the sum. NPUs keep 40 bits of an int64 bias.
    bias_bits = 38 if is_wide else 30
    least_sum_scale = np.maximum(np.abs(bias) / 2.0**bias_bits, _LEAST_MULTIPLIER * out.scale)
    stored = _with_least_scales(stored, least_sum_scale / scale)
    scales = tuple(stored_scale(scale * each) for each in stored.quantization.scales)
    q = Quantization(scales, (0,) * len(scales), 0 if len(scales) > 1 else None)
    dtype = np.dtype(np.int64 if is_wide else np.int32)
    return stored, quantized(bias.astype(np.float64), TensorType(dtype, (), q))


def _with_least_scales(stored: Operand, least: Array) -> Operand:
    old = stored.quantization
    floors = least if old.axis is not None else least.max(initial=0)
    if (np.array(old.scales) >= floors).all():
        return stored
    new = replace(old, scales=tuple(map(stored_scale, np.maximum(old.scales, floors))))
    return quantized(dequantized(stored), TensorType(stored.dtype, (), new), stored.name)
