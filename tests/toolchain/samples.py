"""Small quantized models, and devices in this process."""

import numpy as np

from accelerator_server import SimulatedDevice
from delegate import Delegate
from delegate.testing import ModelBuilder

INT8 = {"dtype": "int8", "scale": 0.05}


def on(chip, **options):
    return Delegate(SimulatedDevice(chip), **options)


def convolve(builder, x, outputs, size=3, **options):
    shape = (outputs, size, size, x.shape[-1])
    values = np.random.default_rng(outputs).normal(0, 30, shape).clip(-127, 127)
    weights = builder.constant(values, "int8", scale=0.002)
    bias = builder.constant(np.zeros(outputs), "int32", scale=0.0001)
    return builder.op("CONV_2D", x, weights, bias, **{"padding": "SAME", **INT8, **options})


def convolutions(count=2, side=16, channels=16, **options):
    builder = ModelBuilder()
    x = builder.input("x", [1, side, side, channels], **INT8)
    for _ in range(count):
        x = convolve(builder, x, channels, **options)
    return builder.build(x)


def between_convolutions(op, *more_inputs, in_float=False):
    """The op is node 1, or node 2 if it is in float."""
    builder = ModelBuilder()
    x = convolve(builder, builder.input("x", [1, 8, 8, 4], **INT8), 8)
    if in_float:
        x = builder.op(op, builder.op("DEQUANTIZE", x), *more_inputs)
        x = builder.op("QUANTIZE", x, **INT8)
    else:
        x = builder.op(op, x, *more_inputs, **INT8)
    return builder.build(convolve(builder, x, 4))


def resnet18():
    builder = ModelBuilder()

    def halving(x, outputs, size):
        return convolve(builder, x, outputs, size, stride_w=2, stride_h=2)

    x = halving(builder.input("x", [1, 224, 224, 3], **INT8), 64, 7)
    pool = {"filter_width": 3, "filter_height": 3, "stride_w": 2, "stride_h": 2}
    x = builder.op("MAX_POOL_2D", x, padding="SAME", **pool)
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        is_wider = width > x.shape[-1]
        inner = halving(x, width, 3) if is_wider else convolve(builder, x, width)
        shortcut = halving(x, width, 1) if is_wider else x
        x = builder.op("ADD", convolve(builder, inner, width), shortcut, **INT8)
    return builder.build(builder.op("MEAN", x, np.int32([1, 2]), **INT8))
