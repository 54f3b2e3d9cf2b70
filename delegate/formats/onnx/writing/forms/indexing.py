"""Ops that read and write at indices, and that make indices."""

import numpy as np

from delegate.errors import UnsupportedError
from delegate.formats.onnx.writing.emitter import DraftTensor, Emitter
from delegate.formats.onnx.writing.forms.elementwise import where
from delegate.formats.onnx.writing.forms.registry import writes
from delegate.graph.value import Value
from delegate.kernels.linear import is_signed_in_disguise
from delegate.ops.base import Op
from delegate.ops.creation import Where
from delegate.ops.indexing import Gather, OneHot
from delegate.ops.scattering import GatherElements, ScatterElements, ScatterNdUpdate


def _indices(onnx: Emitter, indices: Value) -> DraftTensor:
    return onnx.stored(indices) if indices.type.kind in ("int32", "int64") else onnx.ints(indices)


@writes("GATHER")
def gather(onnx: Emitter, op: Gather, x: Value, indices: Value) -> DraftTensor:
    axis = op.axis % x.rank
    shared = op.batch_dims + indices.rank if op.batch_dims < 0 else op.batch_dims
    if not shared:
        return onnx("Gather", x, _indices(onnx, indices), axis=axis)
    coordinates = onnx("Unsqueeze", onnx.ints(indices), onnx.ints([-1]))
    if axis == shared:
        return onnx("GatherND", x, coordinates, batch_dims=shared)
    # GatherND indexes the axis after the shared ones, so those between go behind it and back.
    order = [*range(shared), axis, *range(shared, axis), *range(axis + 1, x.rank)]
    y = onnx("GatherND", onnx("Transpose", x, perm=order), coordinates, batch_dims=shared)
    end = indices.rank + axis - shared
    back = [*range(shared), *range(indices.rank, end), *range(shared, indices.rank)]
    return onnx("Transpose", y, perm=[*back, *range(end, onnx.out.rank)])


@writes("EMBEDDING_LOOKUP")
def look_up(onnx: Emitter, op: Op, table: Value, ids: Value) -> DraftTensor:
    rows = onnx.stored(table)
    if table.dtype != onnx.out.dtype and is_signed_in_disguise(table.type):
        rows = onnx.cast(rows, np.int8)
    quantization = table.type.quantization
    if quantization and table.operand.is_quantized and onnx.in_float:
        rows = onnx.dequantized(rows, quantization)
    return onnx("Gather", rows, _indices(onnx, ids))


@writes("GATHER_ND")
def gather_nd(onnx: Emitter, op: Op, x: Value, indices: Value) -> DraftTensor:
    if indices.shape[-1] == 0:
        raise UnsupportedError("ONNX's GatherND needs at least one coordinate")
    return onnx("GatherND", x, onnx.ints(indices))


@writes("GATHER_ELEMENTS")
def gather_elements(onnx: Emitter, op: GatherElements, x: Value, indices: Value) -> DraftTensor:
    return onnx("GatherElements", x, _indices(onnx, indices), axis=op.axis)


@writes("SCATTER_ELEMENTS")
def scatter_elements(
    onnx: Emitter, op: ScatterElements, x: Value, indices: Value, updates: Value
) -> DraftTensor:
    at = _indices(onnx, indices)
    return onnx("ScatterElements", x, at, updates, axis=op.axis, reduction=op.combine)


@writes("SCATTER_ND_UPDATE")
def scatter_into(
    onnx: Emitter, op: ScatterNdUpdate, x: Value, indices: Value, updates: Value
) -> DraftTensor:
    return onnx("ScatterND", x, onnx.ints(indices), updates, reduction=op.combine)


@writes("SCATTER_ND")
def scatter(onnx: Emitter, op: Op, updates: Value, indices: Value, shape: Value) -> DraftTensor:
    values = onnx.real(updates)
    zeros = onnx("Expand", onnx.constant(0, values.dtype), onnx.ints(shape))
    return onnx("ScatterND", zeros, onnx.ints(indices), values, reduction="add")


@writes("ONE_HOT")
def one_hot(
    onnx: Emitter, op: OneHot, indices: Value, depth: Value, on: Value, off: Value
) -> DraftTensor:
    """ONNX's OneHot would count a negative index from the end."""
    rank = onnx.out.rank
    axis = op.axis % rank
    classes = onnx("Range", onnx.ints(0), onnx.cast(onnx.scalar(depth), np.int64), onnx.ints(1))
    along_axis = onnx("Reshape", classes, onnx.ints([-1] + [1] * (rank - 1 - axis)))
    wanted = onnx("Unsqueeze", onnx.ints(indices), onnx.ints([axis]))
    is_on = onnx("Equal", wanted, along_axis, gives=bool)
    return where(onnx, is_on, onnx.scalar(on), onnx.scalar(off))


@writes("RANGE")
def count(onnx: Emitter, op: Op, *limits: Value) -> DraftTensor:
    return onnx("Range", *map(onnx.scalar, limits))


@writes("WHERE")
def coordinates_of(onnx: Emitter, op: Where, x: Value) -> DraftTensor:
    if not x.rank:
        raise UnsupportedError("ONNX's runtimes disagree on the NonZero of a scalar")
    is_set = onnx.stored(x)
    if x.dtype != bool:
        zero = onnx.constant(op.zero_point, x.dtype)
        is_set = onnx("Not", onnx("Equal", is_set, zero, gives=bool))
    return onnx("Transpose", onnx("NonZero", is_set, gives=np.int64), perm=[1, 0])
