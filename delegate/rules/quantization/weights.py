"""Quantizes a layer's weights and its bias."""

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


def quantize_weights(
    weights: Operand, axis: int | None, *, unsigned: bool = False, least_scale: Array | float = 0
) -> Operand:
    """With a scale along `axis`, or one for all. No scale is below `least_scale`."""
    values = weights.value
    if unsigned:
        low, high = min(float(values.min()), 0), max(float(values.max()), 0)
        span = low, max(high, low + 255 * float(np.max(least_scale)))
        q = quantization_for(span, np.dtype(np.uint8))
        return quantized(values, TensorType(np.dtype(np.uint8), (), q), weights.name)
    other_axes = tuple(each for each in range(values.ndim) if each != axis)
    peaks = np.atleast_1d(np.maximum(values.max(other_axes), -values.min(other_axes)))
    peaks = np.where(peaks > 0, peaks, peaks.max() or 1)  # a dead channel takes any scale
    floors = np.max(least_scale) if axis is None else least_scale
    scales = tuple(map(stored_scale, np.maximum(peaks / 127, floors)))
    q = Quantization(scales, (0,) * len(scales), axis if len(scales) > 1 else None)
    return quantized(values, TensorType(np.dtype(np.int8), (), q), weights.name)


def quantize_layer(
    weights: Operand,
    bias: Array,
    x: TensorType,
    out: Quantization,
    axis: int,
    *,
    per_channel: bool,
    means: Array | None = None,
) -> tuple[Operand, Operand]:
    """With the input channels' `means`, the bias makes up for the mean error of the weights."""
    assert x.quantization
    scale = x.quantization.scale
    is_wide = x.dtype.itemsize == 2
    # A huge bias must fit its type, with room for the sum. NPUs keep 40 bits of an int64 bias.
    bias_bits = 38 if is_wide else 30
    least_sum_scale = np.maximum(np.abs(bias) / 2.0**bias_bits, _LEAST_MULTIPLIER * out.scale)
    least_scale = least_sum_scale / scale
    is_unsigned = x.dtype == np.uint8
    stored = quantize_weights(
        weights, axis if per_channel else None, unsigned=is_unsigned, least_scale=least_scale
    )
    if means is not None:
        errors = dequantized(stored) - weights.value
        errors = errors * np.repeat(means, errors.shape[-1] // len(means))
        bias = bias - errors.sum(tuple(each for each in range(errors.ndim) if each != axis))
    scales = tuple(stored_scale(scale * each) for each in stored.quantization.scales)
    q = Quantization(scales, (0,) * len(scales), 0 if len(scales) > 1 else None)
    dtype = np.dtype(np.int64 if is_wide else np.int32)
    return stored, quantized(bias.astype(np.float64), TensorType(dtype, (), q))
