"""Forms that TFLite has an op for, and ONNX has not."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.matching import need
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ops.base import Op
from delegate.ops.blocks import BatchToSpace, DepthToSpace, SpaceToBatch, SpaceToDepth
from delegate.ops.elementwise import Add
from delegate.ops.layers import Convolution, DepthwiseConv2D, FullyConnected
from delegate.ops.matmul import BatchMatMul
from delegate.ops.padding import Pad
from delegate.ops.pooling import AveragePool2D
from delegate.ops.shapes import View
from delegate.ops.signal import Dft, Rfft2d
from delegate.ops.unary import ComplexPart, Sqrt
from delegate.rules.lowerings.copies import blocks_by_rows, rows_of_blocks
from delegate.rules.lowerings.hybrid import dequantize_weights, is_hybrid
from delegate.rules.registry import When, rule

rule(When.FOR_ONNX, DepthToSpace)(rows_of_blocks)
rule(When.FOR_ONNX, SpaceToDepth)(blocks_by_rows)


@rule(When.FOR_ONNX, Op)
def with_real_weights(emit: Builder, *inputs: Value | None) -> Sequence[Value] | None:
    if not is_hybrid(emit.source, [x and x.operand for x in inputs]):
        return None
    return dequantize_weights(emit, *inputs)


@rule(When.FOR_ONNX, FullyConnected)
def product_then_bias(
    emit: Builder[FullyConnected], x: Value, weights: Value, bias: Value | None = None, *_: Value
) -> Value | None:
    op = emit.source
    if not (op.keep_dims and x.rank > 2 and x.dtype.kind == weights.dtype.kind == "f"):
        return None
    y = emit(BatchMatMul(transpose_b=True), x, weights)
    if bias is None and op.activation == "NONE":
        return y
    return emit(Add(activation=op.activation), y, emit.reshape(bias, [-1]) if bias else y.like(0))


@rule(When.FOR_ONNX, FullyConnected)
def on_rows(
    emit: Builder[FullyConnected], x: Value, weights: Value, *others: Value | None
) -> Value | None:
    """Only Gemm adds an integer bias before it rounds, and it takes a matrix."""
    out = emit.outputs[0]
    if x.shape[1:] == weights.shape[1:]:
        return None
    rows = emit.reshape(x, (-1, weights.shape[1]))
    y = emit(replace(emit.source, keep_dims=False), rows, weights, *others, like=out.type)
    return emit.reshape(y, out.shape)


@rule(When.FOR_ONNX, SpaceToBatch)
def pad_then_split_blocks(emit: Builder, x: Value, block: Value, margins: Value) -> Value | None:
    if block.data is None or margins.data is None:
        return None
    sizes, out = block.data.tolist(), emit.outputs[0]
    count = len(sizes)
    rest = x.shape[1 + count :]
    if margins.data.any():
        x = emit(Pad(), x, emit.constant(np.pad(margins.data, [(1, len(rest)), (0, 0)])))
    split = [dim for pair in zip(out.shape[1:], sizes, strict=False) for dim in pair]
    grid = emit.reshape(x, (x.shape[0], *split, *rest))
    within, blocks = range(2, 2 * count + 1, 2), range(1, 2 * count, 2)
    order = [*within, 0, *blocks, *range(2 * count + 1, grid.rank)]
    return emit.reshape(emit.transpose(grid, order), out.shape)


@rule(When.FOR_ONNX, BatchToSpace)
def join_blocks_then_crop(emit: Builder, x: Value, block: Value, crops: Value) -> Value | None:
    if block.data is None or crops.data is None:
        return None
    sizes, batch = block.data.tolist(), emit.outputs[0].shape[0]
    count = len(sizes)
    grid = emit.reshape(x, (*sizes, batch, *x.shape[1:]))
    pairs = [axis for i in range(count) for axis in (count + 1 + i, i)]
    moved = emit.transpose(grid, [count, *pairs, *range(2 * count + 1, grid.rank)])
    joined = [dim * size for dim, size in zip(x.shape[1:], sizes, strict=False)]
    y = emit.reshape(moved, (batch, *joined, *x.shape[1 + count :]))
    for axis, (before, after) in enumerate(crops.data.tolist(), 1):
        y = emit.slice(y, axis, before, -after) if after else emit.slice(y, axis, before)
    return y


@rule(When.EXPLICIT_PADDING, Convolution)
def take_over_the_pad(
    emit: Builder[Convolution], padded: Value, weights: Value, *others: Value | None
) -> Sequence[Value]:
    """It saves a pass over the image. And some compilers fuse the two wrongly by themselves."""
    _, pad = emit.match.writer(padded, Pad)
    x, amounts, *fill = pad.reads
    need(not fill and amounts.is_constant and x.type.quantization == padded.type.quantization)
    batch, down, across, depth = amounts.operand.value.tolist()
    need(not any([*batch, *depth]) and min(*down, *across) >= 0 and dims.is_static(x.shape[1:3]))
    window = emit.source.window(weights.operand)
    height, width = dims.static(padded.shape[1:3])
    own = (*window.margins(0, height), *window.margins(1, width))
    padding = tuple(int(a + b) for a, b in zip(own, (*down, *across), strict=True))
    return emit.in_place(replace(emit.source, padding=padding), x, weights, *others)  # type: ignore[arg-type]


@rule(When.FOR_QDQ, AveragePool2D)
def average_by_convolving(emit: Builder[AveragePool2D], padded: Value) -> Value:
    """A convolution can take over the PAD before it, which a pool cannot."""
    op, depth = emit.source, padded.shape[-1]
    emit.match.writer(padded, Pad)
    need(op.padding == "VALID" and padded.type.kind == "float32" and isinstance(depth, int))
    weights = np.full(dims.static((1, *op.size, depth)), 1 / math.prod(op.size))
    layer = DepthwiseConv2D(stride=op.stride, activation=op.activation)
    return emit(layer, padded, emit.constant(weights, np.float32))


@rule(When.WITHOUT_COMPLEX, ComplexPart)
def take_the_part_first(emit: Builder, reshaped: Value) -> Value:
    op, view = emit.match.writer(reshaped, View)
    x, *parameters = view.reads
    return emit(op, emit(emit.source, x, like=emit.outputs[0].type), *parameters)


@rule(When.WITHOUT_COMPLEX, ComplexPart)
def transform_into_parts(emit: Builder, spectrum: Value) -> Value | None:
    """DFT gives the real and the imaginary parts along a last axis."""
    _, transform = emit.match.writer(spectrum, Rfft2d)
    x, lengths = transform.reads
    if lengths.data is None:
        return None
    height, width = lengths.data.tolist()
    parts = emit(Dft(onesided=True), emit.unsqueeze(x, [-1]), x.rank - 1, width)
    if not height == x.shape[-2] == 1:
        parts = emit(Dft(), parts, x.rank - 2, height)
    real, imaginary = (emit.squeeze(emit.slice(parts, -1, i, i + 1), [-1]) for i in (0, 1))
    if emit.source.name == "COMPLEX_ABS":
        return emit(Sqrt(), real * real + imaginary * imaginary)
    return real if emit.source.name == "REAL" else imaginary
