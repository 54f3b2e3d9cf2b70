"""Rounds a layer's weights so that its output, and not each weight, is as near as can be.

Columns are rounded in turn, and each one's error is made up for in the later ones, as far as their
inputs go with its own (Frantar and others, GPTQ, 2022). The bias takes the mean error.

A channel of few weights also gets the best of many scales, since on some grids they all happen to
lie near a step.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from delegate.ir.tensors import Array, Operand
from delegate.rules.quantization.layer_inputs import Moments, Unfolding
from delegate.rules.quantization.weights import dequantized, stored_limits

_LEAST_DAMPING = 0.01
_COLUMNS_AT_ONCE = 64
_MOST_SCALES = 128
_TRIED_WEIGHTS = 2304
"""For a channel, its weights times the scales that are tried. With more weights, luck evens out."""
_FEWEST_SCALES = 8
_MOST_GROWTH = 1.1


@dataclass(frozen=True)
class RoundedLayer:
    weights: Operand
    bias_change: Array
    """To add to the float bias."""
    coarseness: float = 1
    """How many times larger its steps are than 8 bits allow."""


def rounded_layer(
    unfolding: Unfolding,
    weights: Array,
    nearest: Operand,
    moments: Moments,
    input_factors: Array,
    *,
    compensates: bool,
) -> RoundedLayer:
    """`nearest` has the weights rounded one by one.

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
    scales = np.array(quantization.scales, np.float32)
    zero_point = quantization.zero_points[0]
    lowest, highest = stored_limits(nearest.type)
    lowest = max(lowest, -highest)  # signed weights are symmetric
    round_steps = partial(
        _rounded_in_turn, lowest=lowest - zero_point, highest=highest - zero_point
    )

    # The inputs that vary most go first, while there are most columns left to make up for them.
    order = np.argsort(-np.diagonal(hessian, axis1=1, axis2=2), 1, kind="stable")
    blocks = np.arange(len(order))[:, np.newaxis, np.newaxis]
    hessian = hessian[blocks, order[:, :, np.newaxis], order[:, np.newaxis, :]]
    steps = unfolding.matrices(weights / scales.reshape(along))
    steps = np.take_along_axis(steps, order[:, np.newaxis], 2)

    tries = min(_TRIED_WEIGHTS // steps.shape[2], _MOST_SCALES)
    has_a_scale_for_each_row = scales.size == steps.shape[0] * steps.shape[1]
    if has_a_scale_for_each_row and tries >= _FEWEST_SCALES:
        whole, growths = _on_the_best_grids(steps, hessian, round_steps, tries)
        quantization = replace(quantization, scales=tuple((scales * growths.ravel()).tolist()))
    else:
        whole = round_steps(steps, hessian)
    whole = np.take_along_axis(whole, np.argsort(order, 1)[:, np.newaxis], 2)
    data = np.asarray(unfolding.weights(whole) + zero_point, nearest.dtype, order="C")
    return Operand.constant(data, quantization, nearest.name)


def _on_the_best_grids(
    steps: Array, hessian: Array, round_steps: Callable[[Array, Array], Array], tries: int
) -> tuple[Array, Array]:
    """Each row in whole steps, and the factor by which its scale has grown."""
    blocks, rows, columns = steps.shape
    growths = np.geomspace(1, _MOST_GROWTH, tries, dtype=np.float32)
    wanted = (steps[:, :, np.newaxis] / growths[:, np.newaxis]).reshape(blocks, -1, columns)
    whole = round_steps(wanted, hessian)
    errors = wanted - whole
    losses = (errors @ hessian.astype(np.float32) * errors).sum(2).reshape(blocks, rows, tries)
    best = np.argmin(losses * growths**2, 2)
    whole = whole.reshape(blocks, rows, tries, columns)
    return np.take_along_axis(whole, best[:, :, None, None], 2)[:, :, 0], growths[best]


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
