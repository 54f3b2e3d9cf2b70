"""Rounds a layer's weights so that its output, and not each weight, is as near as can be.

Columns are rounded in turn, and each one's error is made up for in the later ones, as far as their
inputs go with its own (Frantar and others, GPTQ, 2022). The bias takes the mean error.
"""

from dataclasses import dataclass

import numpy as np

from delegate.ir.tensors import Array, Operand
from delegate.rules.quantization.layer_inputs import Moments, Unfolding
from delegate.rules.quantization.weights import dequantized

_LEAST_DAMPING = 0.01
_COLUMNS_AT_ONCE = 64


@dataclass(frozen=True)
class RoundedLayer:
    weights: Operand
    bias_change: Array
    """To add to the float bias."""


def rounded_layer(
    unfolding: Unfolding,
    weights: Array,
    nearest: Operand,
    moments: Moments,
    input_factors: Array,
    *,
    compensates: bool,
) -> RoundedLayer:
    """`nearest` has the weights rounded one by one, and its scales are kept.

    Each input channel has been multiplied by its factor since the moments were taken.
    """
    factors = unfolding.by_column(input_factors)
    stored = nearest
    if compensates:
        covariance = moments.covariance * factors[:, :, None] * factors[:, None, :]
        stored = _compensated(unfolding, weights, nearest, _damped(covariance, moments.count))
    errors = unfolding.matrices(dequantized(stored) - weights)
    mean_errors = unfolding.weights(errors * (moments.mean * factors)[:, np.newaxis])
    axis = unfolding.op.channel_axis % weights.ndim
    others = tuple(each for each in range(weights.ndim) if each != axis)
    return RoundedLayer(stored, -mean_errors.sum(others))


def _damped(covariance: Array, rows: int) -> Array:
    """With few rows for its columns, most of a covariance is chance, and fresh samples differ."""
    columns = covariance.shape[-1]
    variances = np.diagonal(covariance, axis1=1, axis2=2).clip(0)
    typical = variances.mean(1, keepdims=True)
    added = _LEAST_DAMPING * typical + variances * min(columns / rows / 4, 1) + (typical == 0)
    return np.asarray(covariance + added[:, :, None] * np.eye(columns))


def _compensated(unfolding: Unfolding, weights: Array, nearest: Operand, hessian: Array) -> Operand:
    quantization = nearest.quantization
    along = [-1 if axis == quantization.axis else 1 for axis in range(weights.ndim)]
    scales = np.array(quantization.scales, np.float32).reshape(along)
    zero_point = quantization.zero_points[0]
    limits = np.iinfo(nearest.dtype)
    lowest = -limits.max if limits.min else limits.min  # signed weights are symmetric

    # The inputs that vary most go first, while there are most columns left to make up for them.
    order = np.argsort(-np.diagonal(hessian, axis1=1, axis2=2), 1, kind="stable")
    blocks = np.arange(len(order))[:, np.newaxis, np.newaxis]
    hessian = hessian[blocks, order[:, :, np.newaxis], order[:, np.newaxis, :]]
    steps = np.take_along_axis(unfolding.matrices(weights / scales), order[:, np.newaxis], 2)
    whole = _rounded_in_turn(steps, hessian, lowest - zero_point, limits.max - zero_point)
    whole = np.take_along_axis(whole, np.argsort(order, 1)[:, np.newaxis], 2)
    data = np.asarray(unfolding.weights(whole) + zero_point, nearest.dtype, order="C")
    return Operand.constant(data, quantization, nearest.name)


def _rounded_in_turn(steps: Array, hessian: Array, lowest: int, highest: int) -> Array:
    """With H = U D Uᵀ and U upper triangular, the loss is a sum of one square for each column:
    its own error, plus the errors before it by their entries in U. Each is made least in turn."""
    upper = np.linalg.cholesky(hessian[:, ::-1, ::-1])[:, ::-1, ::-1]
    feedback = upper / np.diagonal(upper, axis1=1, axis2=2)[:, np.newaxis, :]
    feedback = np.ascontiguousarray(feedback.transpose(0, 2, 1), np.float32)
    wanted = np.ascontiguousarray(steps.transpose(0, 2, 1), np.float32)  # a row for each column
    errors = np.zeros_like(wanted)
    for start in range(0, wanted.shape[1], _COLUMNS_AT_ONCE):
        end = min(start + _COLUMNS_AT_ONCE, wanted.shape[1])
        aims = wanted[:, start:end] + feedback[:, start:end, :start] @ errors[:, :start]
        for column in range(start, end):
            recent = feedback[:, column, np.newaxis, start:column] @ errors[:, start:column]
            whole = np.rint(aims[:, column - start] + recent[:, 0]).clip(lowest, highest)
            errors[:, column] = wanted[:, column] - whole
    return np.asarray(np.rint(wanted - errors).transpose(0, 2, 1))
