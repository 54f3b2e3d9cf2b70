"""Quantizes a layer's weights and its bias."""

from dataclasses import replace

import numpy as np

from delegate.ir.tensors import Array, DType, Operand, Quantization, TensorType, dequantize_array
from delegate.rules.quantization.ranges import quantization_for, stored_scale
from delegate.rules.quantization.schemes import WeightType

_LEAST_MULTIPLIER = 2.0**-22
"""The smallest factor from a sum to the output. Chips store it with a shift, of which some have
only 24. Finer weights would change no result."""
_LARGEST_INT4 = 7
_CLIPPED_SHARES = np.linspace(1, 0.4, 13, dtype=np.float32)


def weight_type(stored: Operand) -> WeightType:
    if stored.quantization.source_type == "int4":
        return "int4"
    return "uint8" if stored.dtype == np.uint8 else "int8"


def stored_limits(kind: TensorType) -> tuple[int, int]:
    if kind.quantization and kind.quantization.source_type == "int4":
        return -_LARGEST_INT4, _LARGEST_INT4
    limits = np.iinfo(kind.dtype)
    return int(limits.min), int(limits.max)


def quantized(values: Array, kind: TensorType, name: str = "") -> Operand:
    q = kind.quantization
    assert q
    along = [-1 if axis == q.axis else 1 for axis in range(values.ndim)]
    scales = np.array(q.scales, np.float32).reshape(along)
    points = np.array(q.zero_points, np.float32).reshape(along)
    with np.errstate(over="ignore"):  # a value that stands for an infinity saturates
        steps = np.rint(np.nan_to_num(values) / scales + points).clip(*stored_limits(kind))
    return Operand.constant(np.asarray(steps, kind.dtype, order="C"), q, name)


def dequantized(x: Operand) -> Array:
    return dequantize_array(x.value, x.quantization, np.float32)


def quantize_weights(
    weights: Operand, axis: int | None, kind: WeightType = "int8", *, in_pairs: bool = False
) -> Operand:
    """With a scale along `axis`, or one for all.

    With `in_pairs`, the sum of each two neighbours in a row fits int8 too. Its product with any
    byte then fits 16 bits.
    """
    values = weights.value
    if kind == "uint8":
        q = quantization_for((float(values.min()), float(values.max())), np.dtype(np.uint8))
        return quantized(values, TensorType(np.dtype(np.uint8), (), q), weights.name)
    other_axes = tuple(each for each in range(values.ndim) if each != axis)
    peaks = np.atleast_1d(np.maximum(values.max(other_axes), -values.min(other_axes)))
    if in_pairs:
        peaks = np.maximum(peaks, _pair_sums(values).max(None if axis is None else 1))
    peaks = np.where(peaks > 0, peaks, peaks.max() or 1)  # a dead channel takes any scale
    steps = _int4_steps(values, other_axes, peaks) if kind == "int4" else peaks / 127
    scales = tuple(map(stored_scale, steps))
    q = Quantization(scales, (0,) * len(scales), axis if len(scales) > 1 else None)
    if kind == "int4":
        q = replace(q, source_type=kind)
    return quantized(values, TensorType(np.dtype(np.int8), (), q), weights.name)


def _pair_sums(weights: Array) -> Array:
    """Their sizes, as [outputs, pairs]."""
    rows = weights.reshape(len(weights), -1)
    return np.abs(np.add.reduceat(rows, np.arange(0, rows.shape[1], 2), 1))


def _int4_steps(values: Array, other_axes: tuple[int, ...], peaks: Array) -> Array:
    """With so few levels, the least error comes from clipping the largest weights."""
    along = [1 if axis in other_axes else -1 for axis in range(values.ndim)]
    errors = []
    for share in _CLIPPED_SHARES:
        steps = (share * peaks / _LARGEST_INT4).reshape(along)
        rounded = np.rint(values / steps).clip(-_LARGEST_INT4, _LARGEST_INT4) * steps
        errors.append(np.atleast_1d(np.square(rounded - values).sum(other_axes)))
    return np.asarray(_CLIPPED_SHARES[np.argmin(errors, 0)] * peaks / _LARGEST_INT4)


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
    stored: Operand, bias: Array, bias_type: DType, x: TensorType, out: Quantization
) -> tuple[Operand, Operand]:
    """The layer's weights and bias. `stored` is rounded again only where a scale must grow."""
    assert x.quantization
    scale = x.quantization.scale
    # A huge bias must fit its type, with room for the sum. NPUs keep 40 bits of an int64 bias.
    bias_bits = 38 if bias_type == np.int64 else 30
    least_sum_scale = np.maximum(np.abs(bias) / 2.0**bias_bits, _LEAST_MULTIPLIER * out.scale)
    stored = _with_least_scales(stored, least_sum_scale / scale)
    scales = tuple(stored_scale(scale * each) for each in stored.quantization.scales)
    q = Quantization(scales, (0,) * len(scales), 0 if len(scales) > 1 else None)
    return stored, quantized(bias.astype(np.float64), TensorType(bias_type, (), q))


def _with_least_scales(stored: Operand, least: Array) -> Operand:
    old = stored.quantization
    floors = least if old.axis is not None else least.max(initial=0)
    if (np.array(old.scales) >= floors).all():
        return stored
    new = replace(old, scales=tuple(map(stored_scale, np.maximum(old.scales, floors))))
    return quantized(dequantized(stored), TensorType(stored.dtype, (), new), stored.name)
