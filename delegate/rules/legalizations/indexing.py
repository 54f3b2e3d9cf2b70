"""Indexing and moves that TFLite has only in a narrower form."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.insertion import Purpose
from delegate.ops import (
    elementwise,
    indexing,
    layers,
    logic,
    sampling,
    scattering,
    shapes,
    sorting,
    splitting,
)
from delegate.rules.registry import legalizes


def _from_start(emit: Builder, indices: Value, sizes: Sequence[dims.Dim] | dims.Dim) -> Value:
    """Chips and small runtimes have these ops, and no integer FLOOR_MOD or SELECT."""
    indices = emit.cast(indices, np.int32)
    at_most_zero = emit(elementwise.Minimum(), indices, indices.like(0))
    minus_one_if_negative = emit(elementwise.Maximum(), at_most_zero, indices.like(-1))
    return indices - minus_one_if_negative * emit.ints(sizes)


@legalizes(indexing.Gather, indexing.GatherNd)
def without_negative_indices(
    emit: Builder[indexing.Gather | indexing.GatherNd], x: Value, indices: Value
) -> Value | None:
    op = emit.source
    if not op.from_end:
        return None
    if isinstance(op, indexing.Gather):
        indices = _from_start(emit, indices, x.shape[op.axis])
    else:
        indices = _from_start(emit, indices, x.shape[: indices.operand.expected_shape[-1]])
    return emit(replace(op, from_end=False), x, indices, like=emit.outputs[0].type)


def _coordinates(emit: Builder, x: Value, indices: Value, axis: int) -> Value:
    """For each of the indices along an axis, all the coordinates that it stands for."""
    columns = []
    for own, size in enumerate(indices.shape):
        if own == axis % x.rank:
            column = _from_start(emit, indices, x.shape[axis])
        else:
            counted = emit.unsqueeze(emit.counting(size), range(1, x.rank - own))
            column = emit.broadcast(counted, indices.shape)
        columns.append(emit.unsqueeze(column, [x.rank]))
    return emit.concat(columns, x.rank)


@legalizes(scattering.GatherElements)
def gather_elements(emit: Builder[scattering.GatherElements], x: Value, indices: Value) -> Value:
    return emit(indexing.GatherNd(), x, _coordinates(emit, x, indices, emit.source.axis))


@legalizes(scattering.ScatterElements)
def scatter_elements(
    emit: Builder[scattering.ScatterElements], x: Value, indices: Value, updates: Value
) -> Value:
    op = emit.source
    coordinates = _coordinates(emit, x, indices, op.axis)
    return emit(scattering.ScatterNdUpdate(combine=op.combine), x, coordinates, updates)


@legalizes(scattering.ScatterNdUpdate)
def scatter_into(
    emit: Builder[scattering.ScatterNdUpdate], x: Value, indices: Value, updates: Value
) -> Value | None:
    combine = emit.source.combine
    depth = indices.shape[-1]
    if combine not in ("none", "add") or not isinstance(depth, int):
        return None
    indices = _from_start(emit, indices, x.shape[:depth])
    spread = emit(indexing.ScatterNd(), updates, indices, x.shape)
    if combine == "add":
        return x + spread
    ones = emit.broadcast(emit.constant(1, np.int32), updates.shape)
    is_hit = emit.cast(emit(indexing.ScatterNd(), ones, indices, x.shape), bool)
    return emit(logic.SelectV2(), is_hit, spread, x)


@legalizes(shapes.Squeeze)
def copy(emit: Builder[shapes.Squeeze], x: Value) -> Value | None:
    if emit.source.axes != ():
        return None
    if x.is_constant:
        return emit.insert(Purpose.COPY, shapes.Reshape(), x, emit.ints(x.shape))[0]
    return emit(shapes.Reshape(), x, emit(shapes.ShapeOf(), x), like=x.type)


@legalizes(splitting.Split)
def split_by_sizes(emit: Builder, x: Value, axis: Value) -> Sequence[Value] | None:
    """SPLIT_V takes int64, which SPLIT does not."""
    if x.dtype != np.int64 or axis.data is None:
        return None
    sizes = [y.shape[axis.data.item()] for y in emit.outputs]
    types = [y.type for y in emit.outputs]
    return emit.several(splitting.SplitV(count=len(sizes)), x, sizes, axis, like=types)


@legalizes(sampling.Resample)
def resample_by_matrices(
    emit: Builder[sampling.Resample],
    x: Value,
    scales: Value | None = None,
    sizes: Value | None = None,
    *rest: Value,
) -> Value | None:
    """Resizes one axis at a time, by the matrix that the op makes of an identity matrix."""
    op = emit.source
    amounts = scales or sizes
    is_plain = op.aspect == "stretch" and op.coordinates != "tf_crop_and_resize"
    if not (is_plain and amounts and amounts.is_constant and x.dtype == np.float32):
        emit.needs("constant sizes, and neither a region nor an aspect ratio")
        return None
    for position, axis in enumerate(op.axes):
        old = x.shape[axis]
        if not isinstance(old, int):
            if x.shape[axis] == emit.outputs[0].shape[axis]:
                continue
            emit.needs("a static shape")
            return None
        amount = emit.slice(amounts, 0, position, position + 1)
        unit = np.eye(old, dtype=np.float32)
        given = (amount, None) if scales else (None, amount)
        matrix = emit(replace(op, axes=(0,)), emit.constant(unit), *given).need("it")
        if np.array_equal(matrix, unit):
            continue
        if op.mode == "nearest":
            x = emit(indexing.Gather(axis=axis), x, matrix.argmax(1).tolist())
        else:
            rows = emit.move_axis(x, axis, -1)
            resized = emit(layers.FullyConnected(keep_dims=True), rows, emit.constant(matrix))
            x = emit.move_axis(resized, -1, axis)
    return x


@legalizes(indexing.OneHot)
def axis_from_the_start(emit: Builder[indexing.OneHot], *inputs: Value) -> Value | None:
    axis = emit.source.axis
    out = emit.outputs[0]
    return (
        emit(indexing.OneHot(axis=axis % out.rank), *inputs, like=out.type) if axis < -1 else None
    )


@legalizes(sorting.TopK)
def narrow_indices(emit: Builder, x: Value, k: Value) -> Sequence[Value] | None:
    if emit.outputs[1].dtype != np.int64:
        return None
    values, indices = emit.several(emit.source, x, k, like=[emit.outputs[0].type, np.int32])
    return values, emit.cast(indices, np.int64)
