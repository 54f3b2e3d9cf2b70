"""Removes the transposes that the choice of layouts leaves, or moves them onto integers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.value import Value, constant
from delegate.ir import dims
from delegate.ops.base import Op
from delegate.ops.layers import FullyConnected
from delegate.ops.quantization import Dequantize, Quantize
from delegate.ops.rearranging import Transpose
from delegate.ops.shapes import Reshape, View
from delegate.rules.registry import When, rule

_IMAGE_RANK = 4


@rule(When.FOLDING, Transpose)
def drop_transpose_in_order(emit: Builder, x: Value, order: Value) -> Value | None:
    is_in_order = order.values == list(range(x.rank))
    return x if is_in_order and x.type == emit.outputs[0].type else None


@rule(When.FOLDING, Transpose)
def merge_transposes(emit: Builder, between: Value, order: Value) -> Sequence[Value] | None:
    op, first = emit.match.private_writer(between, Transpose)
    x, first_order = first.reads
    if first_order.data is None or order.data is None:
        return None
    return emit.in_place(op, x, constant(first_order.data[order.data] % x.rank, np.int32))


@rule(When.FOLDING, Transpose)
def merge_axes_that_move_together(emit: Builder, x: Value, order: Value) -> Value | None:
    """A channel shuffle is reshaped to rank 5 only to be transposed, and few devices have that."""
    if x.rank <= _IMAGE_RANK or order.data is None or not dims.is_static(x.shape) or 0 in x.shape:
        return None
    _, split = emit.match.private_writer(x, View)
    out = emit.outputs[0].type
    source = split.reads[0]
    if not source.type.quantization == x.type.quantization == out.quantization:
        return None
    long_axes = [axis for axis, size in enumerate(x.shape) if size != 1]
    runs: list[list[int]] = []  # of positions among the long axes, in the output's order
    for axis in (order.data % x.rank).tolist():
        if axis not in long_axes:
            continue
        position = long_axes.index(axis)
        if runs and runs[-1][-1] + 1 == position:
            runs[-1].append(position)
        else:
            runs.append([position])
    if len(runs) > _IMAGE_RANK or (out.quantization and out.quantization.axis is not None):
        return None
    in_order = sorted(runs)
    sizes = [dims.product(x.shape[long_axes[position]] for position in run) for run in in_order]
    moved = emit.transpose(emit.reshape(source, sizes), [in_order.index(run) for run in runs])
    return emit.reshape(moved, out.shape)


@rule(When.FOLDING, FullyConnected)
def transpose_the_weights_instead(
    emit: Builder[FullyConnected], rows: Value, weights: Value, *others: Value | None
) -> Sequence[Value] | None:
    """Where an image is transposed only to be flattened for a dense layer."""
    _, flatten = emit.match.private_writer(rows, Reshape)
    moved, target = flatten.reads
    _, transpose = emit.match.private_writer(moved, Transpose)
    image, order = transpose.reads
    if emit.source.shuffled or weights.data is None or not target.is_constant:
        return None
    if order.data is None or order.data[0] != 0:  # the batch must stay first
        return None
    sizes = moved.shape[1:]
    if not dims.product(sizes) == weights.shape[1] == rows.shape[-1]:
        return None
    columns = weights.data.reshape(-1, *dims.static(sizes)).transpose(np.argsort(order.data))
    reordered = Value(object(), replace(weights.operand, data=columns.reshape(weights.data.shape)))
    return emit.source_on(emit(Reshape(), image, target, like=rows.type), reordered, *others)


@rule(When.INTEGER_EDGES, Quantize)
def quantize_before_moving(emit: Builder, moved: Value) -> Sequence[Value] | None:
    op, move = emit.match.private_writer(moved, Op)
    if not (isinstance(op, Transpose | Reshape) and _moves_floats(move.reads)):
        return None
    x, parameter = move.reads
    return emit.in_place(op, emit(emit.source, x, like=emit.outputs[0].type), parameter)


@rule(When.INTEGER_EDGES, Transpose, Reshape)
def dequantize_after_moving(emit: Builder, x: Value, parameter: Value) -> Sequence[Value] | None:
    op, dequantize = emit.match.private_writer(x, Dequantize)
    (stored,) = dequantize.reads
    if stored.is_constant or not _moves_floats([x, parameter]):
        return None
    return emit.in_place(op, emit(emit.source, stored, parameter))


def _moves_floats(inputs: Sequence[Value]) -> bool:
    x, parameter = inputs
    return x.type.kind == "float32" and not x.is_constant and parameter.is_constant
