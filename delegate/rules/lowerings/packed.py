"""Dequantizes packed weights for a device that cannot multiply by them. The first way that it
takes is the one that keeps them smallest."""

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir.insertion import Purpose
from delegate.ir.tensors import Quantization
from delegate.kernels.bit_packing import byte_values
from delegate.ops.base import Op
from delegate.ops.indexing import Gather
from delegate.ops.layers import FullyConnected
from delegate.ops.packed import BlockDequantize, BlockFullyConnected, Packed
from delegate.ops.quantization import Dequantize
from delegate.ops.shapes import Reshape
from delegate.rules.registry import decomposes

_MOST_SCALES = 2**16
"""For one DEQUANTIZE, whose scales are part of its type."""


def _unpacked(emit: Builder, op: Op, *inputs: Value) -> Value:
    details = emit.source.packed_types[:1]
    return emit.insert(Purpose.PACKED_WEIGHTS, op, *inputs, details=details)[0]


def _layer(emit: Builder, x: Value, weights: Value, bias: Value | None) -> Value:
    return emit(FullyConnected(keep_dims=x.rank != 2), x, weights, bias)


@decomposes(BlockFullyConnected)
def unpack_on_the_device(
    emit: Builder,
    x: Value,
    data: Value,
    scales: Value,
    points: Value | None = None,
    bias: Value | None = None,
) -> Value:
    op = BlockDequantize(**emit.source.attributes())
    return _layer(emit, x, _unpacked(emit, op, data, scales, *filter(None, [points])), bias)


def _from_int8(
    emit: Builder[Packed], data: Value, scales: Value, points: Value | None = None
) -> Value | None:
    """Each block becomes a channel of an int8 tensor."""
    op = emit.source
    size = min(op.block_size, op.depth)
    factors = scales.need("the scales")
    if (
        "int" not in op.element
        or op.depth % size
        or factors.size > _MOST_SCALES
        or scales.dtype != np.float32
    ):
        return None
    offsets = op.offset if points is None else points.need("the zero points").reshape(-1, 1)
    centred = (op.steps(data.need("the weights")).reshape(-1, size) - offsets) * np.sign(
        factors
    ).reshape(-1, 1)
    if not np.array_equal(centred, centred.astype(np.int8)) or not np.isfinite(factors).all():
        return None
    quantization = Quantization(tuple(np.abs(factors).ravel().tolist()), (0,) * factors.size, 0)
    real = _unpacked(emit, Dequantize(), emit.constant(centred, np.int8, quantization))
    return emit.reshape(real, (*data.shape[:-1], op.depth))


@decomposes(BlockFullyConnected)
def unpack_to_int8(
    emit: Builder[Packed],
    x: Value,
    data: Value,
    scales: Value,
    points: Value | None = None,
    bias: Value | None = None,
) -> Value | None:
    weights = _from_int8(emit, data, scales, points)
    return weights and _layer(emit, x, weights, bias)


@decomposes(BlockFullyConnected)
def unpack_beforehand(
    emit: Builder[Packed],
    x: Value,
    data: Value,
    scales: Value,
    points: Value | None = None,
    bias: Value | None = None,
) -> Value:
    real = emit.source.real(
        data.need("the weights"),
        scales.need("the scales"),
        points and points.need("the zero points"),
    )
    return _layer(emit, x, emit.constant(real, x.dtype), bias)


@decomposes(BlockDequantize)
def look_each_byte_up(
    emit: Builder[Packed], data: Value, scales: Value, points: Value | None = None
) -> Value:
    op = emit.source
    table = emit.constant(byte_values(op.element), scales.dtype)
    values = emit(Gather(), table, emit.cast(data, np.int32))
    values = emit.slice(
        emit.reshape(values, (*data.shape[:-1], data.shape[-1] * table.shape[1])), -1, 0, op.depth
    )
    owners = emit.constant(np.arange(op.depth) // op.block_size, np.int32)

    def spread(x: Value) -> Value:
        return emit(Gather(axis=x.rank - 1), emit.cast(x, scales.dtype), owners)

    y = (values - (spread(points) if points else op.offset)) * spread(scales)
    return _unpacked(emit, Reshape(), y, emit.ints(y.shape)) if y.is_constant else y
