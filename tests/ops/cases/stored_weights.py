"""Cases for constants that a file stores sparse or packed."""

import numpy as np

from delegate.formats.tflite.schema import schema
from tests.ops.draw import FLOAT, case


def _restore(builder, data):
    """Replaces the bytes of the latest constant, and gives its table."""
    builder._model.buffers[-1].data = np.frombuffer(data.tobytes(), np.uint8)
    return builder._graph.tensors[-1]


def sparse_constant(builder, dense, block):
    """Compressed rows, of blocks of `block` columns."""
    tensor = builder.constant(dense)
    blocks = dense.reshape(*dense.shape[:-1], -1, block)
    kept = blocks.any(-1)
    levels = [schema.DimensionMetadataT(denseSize=dim) for dim in blocks.shape]
    levels[-2] = schema.DimensionMetadataT(
        format=schema.DimensionType.SPARSE_CSR,
        arraySegmentsType=schema.SparseIndexVector.Uint16Vector,
        arraySegments=schema.Uint16VectorT([0, *np.cumsum(kept.sum(-1)).tolist()]),
        arrayIndicesType=schema.SparseIndexVector.Uint8Vector,
        arrayIndices=schema.Uint8VectorT(np.nonzero(kept)[-1].tolist()),
    )
    blocked = [dense.ndim - 1] if block > 1 else []
    count = dense.ndim + len(blocked)
    sparsity = schema.SparsityParametersT(list(range(count)), blocked, levels[:count])
    _restore(builder, blocks[kept]).sparsity = sparsity
    return tensor


@case("DENSIFY", FLOAT, emits="ADD")
def densify(draw):
    block = draw.pick(1, 2, 4)
    shape = [*draw.shape((1, 3)), block * draw.int(1, 5)]
    dense = draw.values(shape, np.float32) * (draw.rng.random(shape) < 0.2)
    dense.flat[0] = 1
    return draw.builder.op(
        "ADD", draw.input(shape), draw.emit(sparse_constant(draw.builder, dense, block))
    )


def int4_constant(draw, shape, scale):
    values = draw.rng.integers(-7, 8, shape).astype(np.int8)
    tensor = draw.builder.constant(values, scale=scale)
    nibbles = np.append(values, np.zeros(values.size % 2, np.int8)).view(np.uint8) & 15
    _restore(draw.builder, nibbles[::2] | nibbles[1::2] << 4).type = schema.TensorType.INT4
    return tensor


@case("DEQUANTIZE", FLOAT)
def dequantize_int4(draw):
    shape = draw.shape()
    return draw.builder.op("MUL", draw.input(shape), draw.emit(int4_constant(draw, shape, 0.1)))


@case("FULLY_CONNECTED CONV_2D", ["qint8"])
def layer_with_int4_weights(draw):
    cells = [2, 3] if draw.op == "CONV_2D" else []
    channels, depth, kind = draw.int(2, 7), 2 * draw.int(1, 9), draw.type()
    weights = int4_constant(draw, [channels, *cells, depth], 0.125)
    bias = draw.builder.constant(draw.values([channels], np.int32), scale=kind["scale"] * 0.125)
    return draw.emit(draw.input([3, *cells, depth], kind), weights, bias, **draw.type(reach=30))
