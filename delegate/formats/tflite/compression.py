"""Constants that a TFLite file stores sparse, or several to a byte."""

import math

import numpy as np

from delegate.errors import ModelError
from delegate.formats.tflite.schema import Table, schema
from delegate.ir.tensors import Array

PACKED = {"int4": ("int8", 4), "uint4": ("uint8", 4), "int2": ("int8", 2)}
"""For each packed type, the 8-bit type that it is unpacked to, and its bits in the file."""


def densified(values: Array, shape: tuple[int, ...], sparsity: Table) -> Array:
    """The flat dense tensor. It is stored as a tree, with a level for each axis and block axis."""
    offsets = np.zeros(1, np.int64)
    for level, (dim, stride) in zip(sparsity.dimMetadata, _axes(shape, sparsity), strict=True):
        if level.format == schema.DimensionType.DENSE:
            offsets = (offsets[:, np.newaxis] + np.arange(dim) * stride).ravel()
            continue
        segments, indices = _vector(level.arraySegments), _vector(level.arrayIndices)
        counts = np.diff(segments)
        if len(segments) != len(offsets) + 1 or segments[0] or counts.min(initial=0) < 0:
            raise ModelError("its sparse segments do not fit its shape")
        indices = indices[: segments[-1]]
        if len(indices) < segments[-1] or counts.max(initial=0) > dim:
            raise ModelError("its sparse segments do not fit its indices")
        if indices.size and not 0 <= indices.min() <= indices.max() < dim:
            raise ModelError("a sparse index is outside its shape")
        offsets = np.repeat(offsets, counts) + indices * stride
    if len(values) < len(offsets):
        raise ModelError(f"it stores {len(values):,} values, and its indices name {len(offsets):,}")
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[offsets] = values[: len(offsets)]
    return dense


def _axes(shape: tuple[int, ...], sparsity: Table) -> list[tuple[int, int]]:
    """The dim of each level, and its stride in the dense tensor."""
    levels = sparsity.dimMetadata
    order = _ints(sparsity.traversalOrder)
    blocked = _ints(sparsity.blockMap)
    count = len(shape) + len(blocked)
    if not levels or len(levels) != count or sorted(order) != list(range(count)):
        raise ModelError("its sparse layout does not fit its rank")
    axes = [(dim, math.prod(shape[axis + 1 :])) for axis, dim in enumerate(shape)]
    for axis in blocked:
        size = levels[order.index(len(axes))].denseSize
        if not 0 <= axis < len(shape) or size <= 0 or axes[axis][0] % size:
            raise ModelError("its sparse blocks do not fit its shape")
        dim, stride = axes[axis]
        axes[axis] = (dim // size, stride * size)
        axes.append((size, stride))
    return [axes[axis] for axis in order]


def _ints(vector: Array | None) -> list[int]:
    return [] if vector is None else [int(item) for item in vector]


def _vector(table: Table) -> Array:
    return np.asarray([] if table is None or table.values is None else table.values, np.int64)
