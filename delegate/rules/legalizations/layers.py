"""Layers and pools with paddings, dilations, groups or types that TFLite lacks."""

from dataclasses import replace

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ops import convolutions, elementwise, layers, matmul, padding, pooling, reduction
from delegate.rules.registry import legalizes


def _margins(padding: tuple[int, ...]) -> list[list[int]]:
    return [[0, 0], list(padding[:2]), list(padding[2:]), [0, 0]]


def _padded(emit: Builder, x: Value, margins: tuple[int, ...], fill: Value | None = None) -> Value:
    amounts = emit.constant(_margins(margins), np.int32)
    return emit(padding.PadV2(), x, amounts, fill) if fill else emit(padding.Pad(), x, amounts)


@legalizes(layers.Conv2D, layers.DepthwiseConv2D)
def pad_first(emit: Builder[layers.Convolution], x: Value, *others: Value | None) -> Value | None:
    op = emit.source
    if isinstance(op.padding, str):
        return None
    padded = _padded(emit, x, op.padding)
    return emit(replace(op, padding="VALID"), padded, *others, like=emit.outputs[0].type)


@legalizes(pooling.MaxPool2D, pooling.AveragePool2D)
def pad_a_pool(emit: Builder[pooling.Pool], x: Value) -> Value | None:
    """The padding counts towards neither a maximum nor an average."""
    op = emit.source
    out = emit.outputs[0].type
    if isinstance(op.padding, str):
        return None
    valid = replace(op, padding="VALID")
    if isinstance(op, pooling.MaxPool2D):
        lowest = np.iinfo(x.dtype).min if x.operand.is_quantized else np.finfo(x.dtype).min
        fill = emit.constant(lowest, x.dtype, x.type.quantization)
        return emit(valid, _padded(emit, x, op.padding, fill), like=out)
    if x.operand.is_quantized:
        return None
    plain = replace(valid, activation="NONE")
    ones = emit.broadcast(x.like(1), (1, *x.shape[1:3], 1))
    total, share = (emit(plain, _padded(emit, y, op.padding)) for y in (x, ones))
    return emit(elementwise.Mul(activation=op.activation), total, 1 / share)


@legalizes(convolutions.TransposeConv)
def plain_transpose_conv(
    emit: Builder[convolutions.TransposeConv],
    x: Value,
    weights: Value,
    bias: Value | None = None,
    shape: Value | None = None,
) -> Value | None:
    """TFLite's has no groups, dilation or explicit padding, and is given its output's shape.

    Each application of this rule removes one of those differences.
    """
    op = emit.source
    out = emit.outputs[0].type
    outputs, _, _, depth = dims.static(weights.shape)
    if (groups := x.operand.expected_shape[-1] // depth) > 1:
        return None if weights.operand.is_quantized else _by_group(emit, x, weights, bias, groups)
    if op.dilation != (1, 1):
        dilated = _dilated(emit, weights, op.dilation)
        return dilated and emit(replace(op, dilation=(1, 1)), x, dilated, bias, shape, like=out)
    if isinstance(op.padding, str):
        return None if shape else emit(op, x, weights, bias, out.shape, like=out)
    top, bottom, left, right = op.padding
    whole = (out.shape[0], out.shape[1] + top + bottom, out.shape[2] + left + right, outputs)
    y = emit(replace(op, padding="VALID"), x, weights, bias, whole, like=out)
    y = emit.slice(y, 1, top, -bottom) if bottom else emit.slice(y, 1, top)
    return emit.slice(y, 2, left, -right) if right else emit.slice(y, 2, left)


def _by_group(emit: Builder, x: Value, weights: Value, bias: Value | None, groups: int) -> Value:
    """The source convolution on each group of channels, with the results joined."""
    outputs, _, _, depth = dims.static(weights.shape)
    size = outputs // groups
    shape = (*emit.outputs[0].shape[:3], size)
    parts = []
    for i in range(groups):
        channels = emit.slice(x, 3, i * depth, (i + 1) * depth)
        own_weights = emit.slice(weights, 0, i * size, (i + 1) * size)
        own_bias = bias and emit.slice(bias, 0, i * size, (i + 1) * size)
        parts.append(emit(emit.source, channels, own_weights, own_bias, shape))
    return emit.concat(parts, 3)


def _dilated(emit: Builder, weights: Value, dilation: tuple[int, ...]) -> Value | None:
    """The weights with zeros between them. None unless they are constant and 0 is stored as 0."""
    quantization = weights.type.quantization
    if weights.data is None or (quantization and any(quantization.zero_points)):
        return None
    outputs, height, width, depth = dims.static(weights.shape)
    down, across = dilation
    spread = np.zeros((outputs, (height - 1) * down + 1, (width - 1) * across + 1, depth))
    spread[:, ::down, ::across] = weights.data
    return emit.constant(spread, weights.dtype, quantization)


@legalizes(matmul.BatchMatMul)
def integer_product(
    emit: Builder[matmul.BatchMatMul], a: Value, b: Value, *rows: Value
) -> Value | None:
    op = emit.source
    if a.type.kind not in ("int32", "int64"):
        return None
    a = emit.move_axis(a, -2, -1) if op.transpose_a else a
    b = b if op.transpose_b else emit.move_axis(b, -2, -1)
    return emit(reduction.Sum(), emit.unsqueeze(a, [-2]) * emit.unsqueeze(b, [-3]), [-1])
