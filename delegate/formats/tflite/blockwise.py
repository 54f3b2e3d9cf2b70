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


def on_blocks(op: Op, source: Source, blocks: Blocks) -> Op:
    """`op` is what the operator would be with plain weights."""
    usual_inputs = [*source.inputs, None][:3]  # the bias may be omitted
    source.inputs = [*usual_inputs, blocks.scales, blocks.zero_points]
    form = {"element": blocks.element, "depth": blocks.depth, "block_size": blocks.block_size}

    def decompose(
        emit: Builder, x: Value, data: Value, bias: Value | None, *parameters: Value | None
    ) -> Value:
        def by_row(values: Value | None) -> Value | None:
            if values is None:
                return None
            return emit.reshape(emit.cast(values, np.float32), (data.shape[0], -1))

        scales, points = map(by_row, parameters)
        if not isinstance(op, FullyConnected):  # an EMBEDDING_LOOKUP, where `x` has the ids
            picked = [emit(Gather(), rows, x) if rows else None for rows in (data, scales, points)]
            return emit(BlockDequantize(**form), *picked)
        rows = x
        if not op.keep_dims and x.shape[1:] != (blocks.depth,):
            rows = emit.reshape(x, (-1, blocks.depth))
        y = emit(BlockFullyConnected(**form), rows, data, scales, points, bias)
        return y if op.activation == "NONE" else emit(_CLAMPS[op.activation](), y)

    return Decomposition(source_name=op.name, decompose=decompose)
