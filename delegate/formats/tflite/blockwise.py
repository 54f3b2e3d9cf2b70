"""The two operators that take weights with blockwise quantization."""

import numpy as np

from delegate.formats.tflite.source import Source
from delegate.formats.tflite.tensors import Blocks
from delegate.graph.builder import Builder
from delegate.graph.decomposition import Decomposition
from delegate.graph.value import Value
from delegate.ops import activations
from delegate.ops.base import Op
from delegate.ops.indexing import Gather
from delegate.ops.layers import FullyConnected
from delegate.ops.packed import BlockDequantize, BlockFullyConnected

_CLAMPS = {
    "RELU": activations.Relu,
    "RELU6": activations.Relu6,
    "RELU_N1_TO_1": activations.ReluN1To1,
}


def on_blocks(op: Op, s: Source, blocks: Blocks) -> Op:
    """`op` is what the operator would be with plain weights."""
    s.inputs = [*(*s.inputs, None)[:3], blocks.scales, blocks.zero_points]
    form = {"element": blocks.element, "depth": blocks.depth, "block_size": blocks.block_size}

    def decompose(
        emit: Builder, x: Value, data: Value, bias: Value | None, *parameters: Value | None
    ) -> Value:
        scales, points = (
            c and emit.reshape(emit.cast(c, np.float32), (data.shape[0], -1)) for c in parameters
        )
        if not isinstance(op, FullyConnected):
            return emit(
                BlockDequantize(**form),
                *(c and emit(Gather(), c, x) for c in (data, scales, points)),
            )
        rows = (
            x
            if op.keep_dims or x.shape[1:] == (blocks.depth,)
            else emit.reshape(x, (-1, blocks.depth))
        )
        y = emit(BlockFullyConnected(**form), rows, data, scales, points, bias)
        return y if op.activation == "NONE" else emit(_CLAMPS[op.activation](), y)

    return Decomposition(source_name=op.name, decompose=decompose)
