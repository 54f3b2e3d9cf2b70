"""Small models of which an Ethos-U leaves some nodes to kernels that want memory of their own."""

import numpy as np

from delegate.testing import ModelBuilder
from tests.toolchain.samples import INT8, between_convolutions, convolutions, convolve


def _with_float_part(part, channels=8):
    builder = ModelBuilder()
    x = convolve(builder, builder.input("x", [1, 16, 16, 4], **INT8), channels)
    return builder.build(part(builder, builder.op("DEQUANTIZE", x)))


def float_kernels():
    def part(builder, x):
        x = builder.op("MIRROR_PAD", x, np.int32([[0, 0], [1, 1], [1, 1], [0, 0]]), mode="REFLECT")
        x = builder.op("ADD_N", x, builder.op("ELU", x), builder.op("SIN", x))
        x = builder.op("BATCH_MATMUL", x, x, adj_x=True)
        return builder.op("SOFTMAX", builder.op("MEAN", x, np.int32([1, 2])), beta=1.0)

    return _with_float_part(part)


def wide_host_convolution():
    """With a tiny plan, the runtime needs most as it prepares."""

    def part(builder, x):
        x = builder.op("MEAN", x, np.int32([1, 2]), keep_dims=True)
        return builder.op("CONV_2D", x, np.ones([600, 1, 1, 1], "f"), np.zeros(600, "f"))

    return _with_float_part(part, channels=1)


def transposed_convolution():
    builder = ModelBuilder()
    x = convolve(builder, builder.input("x", [1, 8, 8, 4], **INT8), 8)
    weights = builder.constant(
        np.full([6, 5, 5, 8], 99), "int8", scale=[0.002] * 6, zero_point=[0] * 6, axis=0
    )
    shape = np.int32([1, 40, 40, 6])
    y = builder.op("TRANSPOSE_CONV", shape, weights, x, stride=5, padding="SAME", **INT8)
    return builder.build(convolve(builder, y, 4))


def many_host_nodes():
    def part(builder, x):
        x = builder.op("MEAN", x, np.int32([1, 2]))
        for _ in range(60):
            x = builder.op("COS", x)
        return x

    return _with_float_part(part, channels=1)


def running_sum():
    builder = ModelBuilder()
    x = convolve(builder, builder.input("x", [1, 8, 8, 4], **INT8), 8)
    start = builder.subgraph()
    start.node(
        "ASSIGN_VARIABLE", [start.resource("sum"), start.constant(np.full(x.shape, 9), **INT8)], 0
    )
    builder.node("CALL_ONCE", [], 0, init_subgraph_index=1)
    handle = builder.resource("sum")
    (earlier,) = builder.node("READ_VARIABLE", [handle], [builder.tensor(x.shape, **INT8)])
    total = builder.op("ADD", earlier, x, **INT8)
    builder.node("ASSIGN_VARIABLE", [handle, total], 0)
    return builder.build(total)


HOST_MODELS = {
    "tiny": lambda: convolutions(count=1, side=1, channels=1),
    "float_island": lambda: between_convolutions("SIN", in_float=True),
    **{
        each.__name__: each
        for each in (
            float_kernels,
            wide_host_convolution,
            transposed_convolution,
            many_host_nodes,
            running_sum,
        )
    },
}
