"""Ops that read or write the elements that indices name."""

from collections.abc import Sequence

import numpy as np

from delegate.errors import OpError, UnsupportedError
from delegate.formats.onnx.converters.creation import positions
from delegate.formats.onnx.registry import converts, one_of
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir.dims import Shape
from delegate.ir.shape_env import need_rank, resolve_axis
from delegate.ops import creation, elementwise, indexing, scattering


def _may_be_negative(indices: Value) -> bool:
    return indices.data is None or bool((indices.data < 0).any())


def _combine(reduction: str) -> scattering.Combine:
    choices: Sequence[scattering.Combine] = ("none", "add", "mul", "max", "min")
    return one_of("reduction", reduction, *choices)


@converts("Gather")
def gather(emit: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = resolve_axis(axis, x.rank)
    known, dim = indices.data, x.shape[axis]
    if known is not None and isinstance(dim, int):
        indexing.need_within(known, dim, from_end=True)
        if _may_be_negative(indices):
            indices = emit(elementwise.FloorMod(), indices, indices.like(dim))
    return emit(indexing.Gather(axis=axis, from_end=_may_be_negative(indices)), x, indices)


@converts("GatherElements")
def gather_elements(emit: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return emit(scattering.GatherElements(axis=axis), x, indices)


@converts("GatherND")
def gather_nd(emit: Builder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    if not 0 <= batch_dims < min(x.rank, indices.rank):
        raise OpError(f"batch_dims {batch_dims} does not suit {x.type} and {indices.type}")
    if not isinstance(indices.shape[-1], int):
        raise UnsupportedError("the number of coordinates is not fixed")
    emit.env.same_shape(x.shape[:batch_dims], indices.shape[:batch_dims], "the batch dims")
    column = (*indices.shape[:-1], 1)
    batches = [_counting(emit, column, axis) for axis in range(batch_dims)]
    coordinates = emit.concat([*batches, emit.cast(indices, np.int64)], -1)
    return emit(indexing.GatherNd(from_end=_may_be_negative(indices)), x, coordinates)


def _counting(emit: Builder, shape: Shape, axis: int) -> Value:
    """A tensor whose elements are their own coordinates on one axis."""
    line = emit.unsqueeze(positions(emit, shape[axis]), range(1, len(shape) - axis))
    return emit.broadcast(line, shape)


@converts("ScatterElements", "Scatter")
def scatter_elements(
    emit: Builder,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Value:
    op = scattering.ScatterElements(axis=axis, combine=_combine(reduction))
    return emit(op, x, indices, updates)


@converts("ScatterND")
def scatter_nd(
    emit: Builder, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    return emit(scattering.ScatterNdUpdate(combine=_combine(reduction)), x, indices, updates)


@converts("TensorScatter")
def tensor_scatter(
    emit: Builder,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    need_rank(update.operand, "the update", cache.rank)
    axis = resolve_axis(axis, cache.rank)
    places = _counting(emit, update.shape, axis)
    if starts:
        places += emit.unsqueeze(starts, range(1, cache.rank))
    if one_of("mode", mode, "linear", "circular") == "circular":
        places = emit(elementwise.FloorMod(), places, emit.ints(cache.shape[axis], np.int64))
    return emit(scattering.ScatterElements(axis=axis), cache, places, update)


@converts("NonZero")
def non_zero(emit: Builder, x: Value) -> Value:
    return emit.transpose(emit(creation.Where(), x), (1, 0))


@converts("Compress")
def compress(emit: Builder, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    need_rank(condition.operand, "the condition", 1)
    kept = emit.squeeze(emit(creation.Where(), condition), [1])
    return emit(indexing.Gather(axis=axis or 0), emit.reshape(x, [-1]) if axis is None else x, kept)
