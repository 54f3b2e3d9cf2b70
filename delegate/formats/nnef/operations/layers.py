"""Convolutions and matrix products."""

from collections.abc import Sequence
from typing import Any

from delegate.errors import OpError, UnsupportedError
from delegate.formats.channels_first import convolve, convolve_transposed
from delegate.formats.nnef.operations.elementwise import literal
from delegate.formats.nnef.operations.registry import operation
from delegate.formats.nnef.operations.windows import NnefWindow
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.dims import Dim
from delegate.ir.shape_env import need_rank
from delegate.ir.tensors import TensorType
from delegate.ops.layers import FullyConnected
from delegate.ops.matmul import BatchMatMul


@operation("conv")
def conv(
    emit: Builder,
    x: Value,
    weights: Value,
    bias: Value | None,
    *,
    groups: int,
    like: TensorType | None = None,
    **window: Any,
) -> Value:
    _check_filter(x, weights)
    x, slides = NnefWindow(**window).forward(
        emit, x, weights.shape[2:], natural=("constant", "ignore")
    )
    bias = _per_channel(emit, bias, weights.shape[0])
    return convolve(emit, x, weights, bias, slides, groups or _depthwise(x.shape[1]), like)


@operation("deconv")
def deconv(
    emit: Builder,
    x: Value,
    weights: Value,
    bias: Value | None,
    *,
    groups: int,
    output_shape: Sequence[int] = (),
    **attributes: Any,
) -> Value:
    _check_filter(x, weights)
    window = NnefWindow(**attributes)
    x, slides = window.extended(emit, x, window.backward(emit, x, weights.shape[2:], output_shape))
    groups = groups or _depthwise(output_shape[1] if output_shape else x.shape[1])
    channels = weights.shape[1] * groups
    if output_shape:
        emit.env.same_shape(
            tuple(output_shape[:2]),
            (x.shape[0], channels),
            "the batch and channels of output_shape and of the result",
        )
    return convolve_transposed(emit, x, weights, _per_channel(emit, bias, channels), slides, groups)


@operation("separable_conv")
def separable_conv(
    emit: Builder, x: Value, plane: Value, point: Value, bias: Value, *, groups: int, **window: Any
) -> Value:
    return conv(emit, conv(emit, x, plane, None, groups=0, **window), point, bias, groups=groups)


@operation("separable_deconv")
def separable_deconv(
    emit: Builder, x: Value, plane: Value, point: Value, bias: Value, *, groups: int, **window: Any
) -> Value:
    mixed = deconv(emit, x, point, None, groups=groups)
    return deconv(emit, mixed, plane, bias, groups=0, **window)


@operation("linear")
def linear(
    emit: Builder, x: Value, weights: Value, bias: Value | None, *, like: TensorType | None = None
) -> Value:
    need_rank(x.operand, "the input", 2)
    need_rank(weights.operand, "the filter", 2)
    emit.env.same(x.shape[1], weights.shape[1], "the channels of the input and of the filter")
    return emit(FullyConnected(), x, weights, _per_channel(emit, bias, weights.shape[0]), like=like)


@operation("matmul")
def matmul(emit: Builder, a: Value, b: Value, *, transposeA: bool, transposeB: bool) -> Value:
    if a.rank != b.rank or a.rank < 2:
        raise OpError(f"{a.type} and {b.type} must have one rank, of at least 2")
    if b.rank == 2 and b.is_constant and not transposeA:
        return linear(emit, a, b if transposeB else emit.transpose(b, (1, 0)), None)
    return emit(BatchMatMul(transpose_a=transposeA, transpose_b=transposeB), a, b)


def _check_filter(x: Value, weights: Value) -> None:
    if x.rank != weights.rank or x.rank < 2:
        raise OpError(f"the filter {weights.type} does not fit the input {x.type}")


def _depthwise(channels: Dim) -> int:
    if not isinstance(channels, int):
        raise UnsupportedError(f"with groups = 0 the channels must be known, but are {channels}")
    return channels


def _per_channel(emit: Builder, bias: Value | None, channels: Dim) -> Value | None:
    """Khronos's executor takes a vector for [1, channels] too."""
    if bias is None or literal(bias) == 0:
        return None
    if bias.shape == (channels,):
        return bias
    if (count := dims.product(bias.shape)) != 1 and bias.shape[:2] != (1, count):
        raise OpError(f"the bias must be one value or [1, {channels}], but is {bias.type}")
    flat = emit.reshape(bias, (count,))
    return emit.broadcast(flat, (channels,)) if count == 1 else flat
