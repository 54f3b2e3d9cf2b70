"""Normalization, and softmax with its relatives."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from delegate.errors import OpError, UnsupportedError
from delegate.formats.onnx.registry import converts
from delegate.formats.slides import Slide, windows
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.shape_env import resolve_axis
from delegate.ops import elementwise, indexing, logic, normalization, reduction, sorting, unary
from delegate.ops.transformer import LayerNorm, RmsNorm

_STASH_TYPES = {1: np.float32, 10: np.float16, 11: np.float64}


def _softmax(emit: Builder, x: Value, axis: int) -> Value:
    return emit(normalization.Softmax(axis=-1 if axis == x.rank - 1 else axis), x)


def _log_softmax(emit: Builder, x: Value, axis: int) -> Value:
    return emit(normalization.LogSoftmax(axis=-1 if axis == x.rank - 1 else axis), x)


def _hardmax(emit: Builder, x: Value, axis: int) -> Value:
    first = emit(sorting.ArgMax(), x, axis)
    op = indexing.OneHot(axis=axis)
    return emit(op, first, x.shape[axis], x.like(1), x.like(0), like=x.dtype)


Rule = Callable[[Builder, Value, int], Value]


def _along_axis(rule: Rule, emit: Builder, x: Value, *, axis: int = -1) -> Value:
    return rule(emit, x, resolve_axis(axis, x.rank))


def _from_axis_on(rule: Rule, emit: Builder, x: Value, *, axis: int = 1) -> Value:
    """Before opset 13, the axis and all those after it count as one."""
    axis = resolve_axis(axis, x.rank)
    rows = emit.reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:])))
    return emit.reshape(rule(emit, rows, axis), x.shape)


for _name, _rule in {"Softmax": _softmax, "LogSoftmax": _log_softmax, "Hardmax": _hardmax}.items():
    converts(_name)(partial(_from_axis_on, _rule))
    converts(_name, since=13)(partial(_along_axis, _rule))


def _mean(emit: Builder, x: Value, axes: Sequence[int]) -> Value:
    return emit(reduction.Mean(keep_dims=True), x, list(axes))


def _moments(emit: Builder, x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, each element's distance from it, and the variance."""
    mean = _mean(emit, x, axes)
    centred = x - mean
    return mean, centred, _mean(emit, centred * centred, axes)


def _standardized(emit: Builder, x: Value, axes: Sequence[int], epsilon: float) -> Value:
    _, centred, variance = _moments(emit, x, axes)
    return centred * emit(unary.Rsqrt(), variance + epsilon)


def _wide(emit: Builder, x: Value) -> Value:
    """Squares overflow float16 from 256 on."""
    return emit.cast(x, np.promote_types(x.dtype, np.float32))


def _stashed(emit: Builder, x: Value, stash_type: int) -> Value:
    if stash_type not in _STASH_TYPES:
        raise UnsupportedError(f"the stash_type {stash_type} is not supported")
    return emit.cast(x, _STASH_TYPES[stash_type])


def _per_channel(emit: Builder, values: Value, x: Value) -> Value:
    """Shaped to broadcast against `x`. A vector is a batch with one channel."""
    channels = x.shape[1] if x.rank > 1 else 1
    emit.env.same_shape(values.shape, (channels,), "the shapes of a parameter and the channels")
    return emit.unsqueeze(values, range(1, x.rank - 1))


@converts("BatchNormalization")
def batch_normalization(
    emit: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Value]:
    running = []
    if training_mode:
        own_mean, _, own_variance = _moments(emit, _wide(emit, x), [0, *range(2, x.rank)])
        pairs = [
            (old, emit.cast(emit.reshape(own, old.shape), old.dtype))
            for old, own in ((mean, own_mean), (variance, own_variance))
        ]
        running = [old * momentum + own * (1 - momentum) for old, own in pairs]
        mean, variance = (own for _, own in pairs)
    scale, bias, mean, variance = (_wide(emit, t) for t in (scale, bias, mean, variance))
    factor = scale / emit(unary.Sqrt(), variance + epsilon)
    factor, offset = (
        emit.cast(_per_channel(emit, t, x) if spatial else t, x.dtype)
        for t in (factor, bias - mean * factor)
    )
    return [x * factor + offset, *running]


@converts("InstanceNormalization")
def instance_normalization(
    emit: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    y = emit.cast(_standardized(emit, _wide(emit, x), range(2, x.rank), epsilon), x.dtype)
    return y * _per_channel(emit, scale, x) + _per_channel(emit, bias, x)


@converts("LayerNormalization")
def layer_normalization(
    emit: Builder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> list[Value]:
    if outputs == 1 and stash_type == 1 and x.dtype != np.float64:
        return [emit(LayerNorm(axis=axis, epsilon=epsilon), x, scale, bias)]
    axes = range(resolve_axis(axis, x.rank), x.rank)
    mean, centred, variance = _moments(emit, _stashed(emit, x, stash_type), axes)
    inverse = emit(unary.Rsqrt(), variance + epsilon)
    y = emit.cast(centred * inverse, x.dtype) * scale
    return [y + bias if bias else y, mean, inverse]


@converts("RMSNormalization")
def rms_normalization(
    emit: Builder,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    if stash_type == 1 and x.dtype == scale.dtype != np.float64:
        return emit(RmsNorm(axis=axis, epsilon=epsilon), x, scale)
    x = _stashed(emit, x, stash_type)
    energy = _mean(emit, x * x, range(resolve_axis(axis, x.rank), x.rank))
    return emit.cast(x * emit(unary.Rsqrt(), energy + epsilon), scale.dtype) * scale


@converts("GroupNormalization")
def group_normalization(
    emit: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    opset: int,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    batch, channels, *rest = x.shape
    if num_groups < 1 or (isinstance(channels, int) and channels % num_groups):
        raise OpError(f"{channels} channels cannot be split into {num_groups} groups")
    groups = emit.reshape(x, (batch, num_groups, channels // num_groups * dims.product(rest)))
    y = emit.cast(_standardized(emit, _stashed(emit, groups, stash_type), [2], epsilon), x.dtype)
    if opset >= 21:  # before that, the scale and the bias are per group
        y = emit.reshape(y, x.shape)
    return emit.reshape(y * _per_channel(emit, scale, y) + _per_channel(emit, bias, y), x.shape)


@converts("MeanVarianceNormalization")
def mean_variance_normalization(
    emit: Builder, x: Value, *, axes: tuple[int, ...] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    _, centred, variance = _moments(emit, _wide(emit, x), axes or range(x.rank))
    return emit.cast(centred / (emit(unary.Sqrt(), variance) + epsilon), x.dtype)


@converts("LpNormalization")
def lp_normalization(emit: Builder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    """L2_NORMALIZATION would differ for a norm below its floor of 1e-6."""
    if p not in (1, 2):
        raise UnsupportedError(f"p must be 1 or 2, not {p}")
    wide = _wide(emit, x)
    sizes = emit(unary.Abs(), wide) if p == 1 else wide * wide
    total = emit(reduction.Sum(keep_dims=True), sizes, [axis])
    norm = total if p == 1 else emit(unary.Sqrt(), total)
    norm = emit(logic.SelectV2(), emit(logic.Equal(), norm, norm.like(0)), norm.like(1), norm)
    return emit.cast(wide / norm, x.dtype)


@converts("LRN")
def lrn(
    emit: Builder,
    x: Value,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Value:
    slide = Slide(size, before=(size - 1) // 2, after=size // 2)
    if size % 2:
        op = normalization.LocalResponseNormalization(
            radius=size // 2, bias=bias, alpha=alpha / size, beta=beta
        )
        return emit.move_axis(emit(op, emit.move_axis(x, 1, -1)), -1, 1)
    energy = emit(reduction.Mean(), windows(emit, x * x, 1, slide), [2])
    return x * emit(elementwise.Pow(), energy * alpha + bias, x.like(-beta))
