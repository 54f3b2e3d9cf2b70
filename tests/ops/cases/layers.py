"""Cases for layers with weights, and for matrix products."""

import math
import struct

import numpy as np

from tests.ops.draw import FLOAT, Q8, Q16, case
from tests.support.litert import XNNPACK


def weights_and_bias(draw, shape, axis, x_type, bias_is_optional=False):
    """The weights, the bias, and the output's type with any option that goes with it."""
    channels = shape[axis]
    omitted = bias_is_optional and draw.flag()
    if not draw.quantized:
        return draw.constant(shape), None if omitted else draw.constant([channels]), {}
    if draw.kind == "quint8":
        kind = draw.type(reach=1)
    else:
        count = draw.pick(1, channels)
        kind = {"dtype": np.int8, "scale": [draw.scale(0.002, 0.01) for _ in range(count)]}
    values = draw.values(shape, kind["dtype"]).clip(-127, None)
    weights = draw.builder.constant(values, **kind, axis=axis)
    scales = np.float32(x_type["scale"]) * np.float32(kind["scale"])
    steps = 256 if draw.kind == "qint16" else 1
    bias_type, options = _bias_type(draw)
    values = draw.rng.integers(-9000 * steps, 9000 * steps, channels)
    bias = draw.builder.constant(values, bias_type, scale=scales)
    reach = 128 * steps * x_type["scale"] * math.sqrt(math.prod(shape) / channels)
    return weights, None if omitted else bias, draw.type(reach=reach) | options


def _bias_type(draw):
    if draw.kind != "qint16":
        return "int32", {}
    if draw.op == "DEPTHWISE_CONV_2D" or not draw.int(0, 2):
        return "int64", {}
    name = draw.pick("int32", "int64")
    return name, {"quantized_bias_type": name}


def hybrid_weights(draw, shape, axis, per_channel=None):
    count = shape[axis] if (draw.flag() if per_channel is None else per_channel) else 1
    scales = [draw.scale(0.002, 0.01) for _ in range(count)]
    return draw.builder.constant(draw.values(shape, np.int8).clip(-127), scale=scales, axis=axis)


def awkward_rows(draw, shape):
    """A float input in which some rows are all zero, some positive and some negative."""
    values = draw.values(shape, np.float32)
    for row in (*values.reshape(-1, shape[-1]), *values[1:]):
        row[...] = draw.pick(row, row, row, 0, abs(row), -abs(row))
    return draw.input(shape, "float32", values)


def window(draw, sizes=(1, 12)):
    """The shape of an image but for its channels, the window's size, and the op's options."""
    size, dilation = draw.pick((1, 1), (3, 3), draw.pair(1, 5)), draw.pick((1, 1), draw.pair(1, 3))
    padding = draw.pick("SAME", "VALID")
    spans = [(s - 1) * d * (padding == "VALID") for s, d in zip(size, dilation, strict=True)]
    image = [draw.int(1, 3), *(span + draw.int(*sizes) for span in spans)]
    stride = draw.pick((1, 1), (2, 2), draw.pair(1, 4))
    options = {"stride": stride, "dilation": dilation, "padding": padding}
    return image, size, options | {"activation": draw.activation()}


def _filter_shape(draw, size, groups=1):
    """The filter's shape, its axis of output channels, and the input's channels."""
    if draw.op == "DEPTHWISE_CONV_2D":
        channels = draw.int(1, 9)
        return [1, *size, channels * draw.pick(1, 1, 2, 3)], 3, channels
    depth = draw.int(1, 9)
    return [groups * draw.int(1, 8), *size, depth], 0, groups * depth


def _convolve(draw, sizes):
    image, size, options = window(draw, sizes)
    shape, axis, channels = _filter_shape(draw, size, draw.pick(1, 1, 2, 3))
    kind = draw.type()
    weights, bias, out = weights_and_bias(draw, shape, axis, kind)
    return draw.emit(draw.input([*image, channels], kind), weights, bias, **options, **out)


@case("CONV_2D DEPTHWISE_CONV_2D", FLOAT + Q8 + Q16)
def convolution(draw):
    return _convolve(draw, (1, 12))


@case("CONV_2D DEPTHWISE_CONV_2D", Q8 + Q16)
def large_enough_for_blocks(draw):
    return _convolve(draw, (60, 100))


@case("CONV_2D", FLOAT + Q8 + Q16)
def long_filter_on_long_rows(draw):
    depth, kind = draw.int(1, 2), draw.type()
    shape = [draw.pick(1, 1, 3, 8), draw.int(1, 2), draw.int(30, 260), depth]
    weights, bias, out = weights_and_bias(draw, shape, 0, kind)
    x = draw.input([*draw.pair(2, 3), draw.int(300, 2000), depth], kind)
    options = {"stride": (1, draw.int(1, 3)), "padding": draw.pick("SAME", "VALID")}
    return draw.emit(x, weights, bias, **options, **out)


@case("CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED", Q8)
def last_bits_of_the_multiplier(draw):
    """Vast sums, a unit apart, cross a step of the output. Any error in the factor moves it."""
    x_type = draw.type() | {"zero_point": 0 if draw.kind == "qint8" else 128}
    weights_type = draw.type() | {"zero_point": 0}
    product = x_type["scale"] * weights_type["scale"]
    out = x_type | {"scale": float(np.float32(product * 2**23 * draw.rng.uniform(1, 2)))}
    shape = [1, 1] if draw.op == "FULLY_CONNECTED" else [1, 1, 1, 1]
    bias = [round(100.5 * out["scale"] / product)]
    inputs = [
        draw.input([1, 16, 16, 1], x_type, np.arange(256, dtype=np.uint8).view(x_type["dtype"])),
        draw.constant(shape, weights_type, [1]),
        draw.constant([1], {"dtype": np.int32, "scale": product}, bias),
    ]
    if draw.op == "TRANSPOSE_CONV":
        inputs[:2] = [1, 16, 16, 1], inputs[1], inputs[0]
    return draw.emit(*inputs, **out)


def _transposed(draw):
    """The shapes of a transposed convolution's input, filter and output, and its options."""
    size, stride = draw.pair(1, 5), draw.pick((1, 1), (2, 2), draw.pair(1, 4))
    padding, (depth, channels) = draw.pick("SAME", "VALID"), draw.pair(1, 9)
    batch, image = draw.int(1, 3), draw.pair(1, 8)
    grown = [
        (dim - 1) * step + (1 if padding == "SAME" else taps) + draw.int(0, step - 1)
        for dim, taps, step in zip(image, size, stride, strict=True)
    ]
    shapes = [batch, *image, depth], [channels, *size, depth], [batch, *grown, channels]
    return *shapes, {"stride": stride, "padding": padding}


@case("TRANSPOSE_CONV", FLOAT + Q8 + Q16)
def transposed(draw):
    image, shape, grown, options = _transposed(draw)
    kind = draw.type()
    weights, bias, out = weights_and_bias(draw, shape, 0, kind, bias_is_optional=True)
    inputs = [grown, weights, draw.input(image, kind), *([bias] if bias else [])]
    return draw.emit(*inputs, activation=draw.activation(), **options, **out)


@case("TRANSPOSE_CONV", FLOAT, hybrid="dequantize")
def hybrid_transposed(draw):
    image, shape, grown, options = _transposed(draw)
    weights, bias = hybrid_weights(draw, shape, 0), draw.constant(shape[:1])
    return draw.emit(grown, weights, awkward_rows(draw, image), bias, **options)


@case("Convolution2DTransposeBias", FLOAT, resolver=XNNPACK, emits="TRANSPOSE_CONV")
def mediapipe(draw):
    stride, same = draw.pair(1, 3), draw.flag()
    size = [step + draw.int(0, 2) for step in stride]
    (depth, channels), image = draw.pair(1, 9), draw.pair(1, 8)
    grown = [
        dim * step + (0 if same else taps - step)
        for dim, taps, step in zip(image, size, stride, strict=True)
    ]
    x = draw.input([2, *image, depth])
    inputs = [x, draw.constant([channels, *size, depth]), draw.constant([channels])]
    options = struct.pack("<3i", 1 if same else 2, *stride[::-1])
    out = draw.builder.tensor([2, *grown, channels])
    return draw.builder.custom(draw.op, inputs, [out], options)


@case("CONV_3D", FLOAT)
def volume(draw):
    (batch, *image), size, options = window(draw, (1, 6))
    frames, dilation, (depth, channels) = draw.int(1, 3), draw.int(1, 2), draw.pair(1, 5)
    length = draw.int(1, 5) + (frames - 1) * dilation * (options["padding"] == "VALID")
    return draw.emit(
        draw.input([batch, length, *image, depth]),
        draw.constant([frames, *size, depth, channels]),
        *[draw.constant([channels])] * draw.flag(),
        stride_d=draw.int(1, 3),
        dilation_d_factor=dilation,
        **options,
    )


@case("CONV_2D", FLOAT, hybrid="qd8", emits="DYNAMIC_QUANTIZE")
@case("CONV_2D DEPTHWISE_CONV_2D", FLOAT, hybrid="dequantize")
def hybrid_convolution(draw):
    image, size, options = window(draw)
    shape, axis, channels = _filter_shape(draw, size)
    weights = hybrid_weights(draw, shape, axis, per_channel=axis == 3 or None)
    x = awkward_rows(draw, [*image, channels])
    return draw.emit(x, weights, draw.constant([shape[axis]]), **options)


@case("CONV_2D", FLOAT, hybrid="qd8")
def hybrid_pointwise(draw):
    depth, channels = draw.pair(2, 20)
    x = awkward_rows(draw, [2, 3, 4, depth])
    weights = hybrid_weights(draw, [channels, 1, 1, depth], 0)
    return draw.emit(x, weights, draw.constant([channels]), padding=draw.pick("SAME", "VALID"))


@case("FULLY_CONNECTED", FLOAT + Q8 + Q16, tolerance=2e-4)
def dense(draw):
    channels, depth = draw.int(1, 20), draw.pick(draw.int(1, 40), 3000)
    keep = draw.flag()
    shape = [*draw.shape((0, 3)), depth]
    kind = draw.type()
    weights, bias, out = weights_and_bias(draw, [channels, depth], 0, kind, bias_is_optional=True)
    x = draw.input(shape if keep or draw.flag() else [depth, draw.int(1, 4)], kind)
    return draw.emit(x, weights, bias, keep_num_dims=keep, activation=draw.activation(), **out)


@case("FULLY_CONNECTED", Q16)
def int16_weights(draw):
    channels, depth, kind = draw.int(1, 20), draw.pick(draw.int(1, 40), 3000), draw.type()
    scales = np.float32([draw.scale(1e-5, 4e-5) for _ in range(draw.pick(1, channels))])
    weights = draw.builder.constant(draw.values([channels, depth], np.int16), scale=scales)
    name = draw.pick("int32", "int64")
    values = draw.rng.integers(-(2**30), 2**30, channels)
    bias = draw.builder.constant(values, name, scale=scales * np.float32(kind["scale"]))
    out = draw.type(reach=2**15 * kind["scale"] * math.sqrt(depth) * draw.pick(1, 1, 2**10))
    x = draw.input([draw.int(1, 40), depth], kind)
    return draw.emit(x, weights, draw.pick(bias, None), quantized_bias_type=name, **out)


@case("FULLY_CONNECTED", ("quint8",))
def shuffled_weights(draw):
    rows, channels, depth = draw.pick(1, 4), 4 * draw.int(1, 40), 16 * draw.int(1, 4)
    x_type, weights_type = (draw.type(reach=1) | {"zero_point": 128} for _ in range(2))
    bias_type = {"dtype": np.int32, "scale": x_type["scale"] * weights_type["scale"]}
    x = draw.input([rows, depth], x_type)
    inputs = [
        x,
        draw.constant([channels, depth], weights_type),
        draw.constant([channels], bias_type),
    ]
    out = draw.builder.tensor([rows, channels], **draw.type("qint16", reach=8))
    workspace = draw.builder.tensor([rows, depth], **x_type)
    return draw.builder.node(draw.op, inputs, [out, workspace], weights_format=1)[0]


@case("FULLY_CONNECTED", FLOAT, hybrid="qd8")
@case("FULLY_CONNECTED", FLOAT, hybrid="dequantize")
def hybrid_dense(draw):
    channels, depth = draw.int(1, 20), draw.int(2, 70)
    x = awkward_rows(draw, [*draw.shape((1, 2), (2, 6)), depth])
    return draw.emit(
        x,
        hybrid_weights(draw, [channels, depth], 0),
        draw.pick(None, draw.constant([channels])),
        keep_num_dims=draw.flag(),
        asymmetric_quantize_inputs=draw.flag(),
        activation=draw.pick("NONE", "RELU"),
    )


@case("FULLY_CONNECTED", FLOAT, hybrid="dequantize", emits="DEQUANTIZE")
def int8_weights_labelled_uint8(draw):
    stored = draw.values([5, 16], np.int8).clip(-127).view(np.uint8)
    return draw.emit(draw.input([3, 16]), draw.builder.constant(stored, scale=0.01), None)


def _matrices(draw, options, stack_ranks=(0, 3)):
    stacks = draw.broadcastable(ranks=stack_ranks)
    height, depth, width = (draw.int(1, 9) for _ in range(3))
    a, b = [height, depth], [depth, width]
    return (
        stacks[0] + (a[::-1] if options["adj_x"] else a),
        stacks[1] + (b[::-1] if options["adj_y"] else b),
    )


@case("BATCH_MATMUL", ("float32", "qint8", "qint16"))
def matrix_product(draw):
    options = {"adj_x": draw.flag(), "adj_y": draw.flag()}
    a, b = _matrices(draw, options)
    right = draw.type()
    if draw.kind == "qint16" and draw.flag():
        right = draw.type("qint8") | {"zero_point": 0}
    return draw.emit(draw.input(a), draw.either(b, right), **options, **draw.type(reach=50))


@case("BATCH_MATMUL", ("qint8",))
def last_bits_of_the_matrix_multiplier(draw):
    """As for layers, but with no bias it takes a deep product to make the sums vast."""
    a_type, b_type = (draw.type() | {"zero_point": 0} for _ in range(2))
    product, depth = a_type["scale"] * b_type["scale"], 8000
    scale = float(np.float32(product * 2**21 * draw.rng.uniform(1, 2)))
    whole, rest = divmod(round(30.5 * scale / product / 127), 127)
    a, b = np.zeros((256, depth)), np.full(depth, 127)
    a[:, :whole], a[:, whole], a[:, -1], b[-1] = 127, rest, np.arange(-128, 128), 1
    return draw.emit(
        draw.input(a.shape, a_type, a), draw.constant([depth, 1], b_type, b), scale=scale
    )


@case("BATCH_MATMUL", FLOAT, hybrid="qd8")
@case("BATCH_MATMUL", FLOAT, hybrid="dequantize")
def hybrid_matrix_product(draw):
    options = {"adj_x": False, "adj_y": draw.flag()}
    # With two stack axes, LiteRT's hybrid kernel reads the scales of the wrong rows.
    a, b = _matrices(draw, options, (0, 1))
    weights = hybrid_weights(draw, b, 0, per_channel=False)
    x = awkward_rows(draw, a)
    return draw.emit(x, weights, **options, asymmetric_quantize_inputs=draw.flag())
