"""Operations on images. NNAPI gives a width before a height, and may put channels first."""

import numpy as np

from delegate.ir.tensors import Operand, TensorType
from tests.conformance.emitter import scalar
from tests.conformance.rules.tensors import ACTIVATIONS, direct

_TO_NHWC, _TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
_SCHEMES = {1: "SAME", 2: "VALID"}


def in_either_layout(rule):
    """The first boolean input, if any, says that channels come first.

    `rule` gets the inputs before it, and any that follow it as `later`.
    """

    def transposing(emit, x, *inputs):
        flag = next((i for i, value in enumerate(inputs) if isinstance(value, bool)), len(inputs))
        before, after = inputs[:flag], inputs[flag + 1 :]
        later = {"later": after} if after else {}
        if not any(inputs[flag : flag + 1]):
            return rule(emit, x, *before, **later)
        result = rule(emit, emit("TRANSPOSE", x, _TO_NHWC), *before, **later)
        return emit("TRANSPOSE", result, _TO_NCHW)

    return transposing


def _window(parameters, own=0):
    """The attributes in a padding, strides, `own` parameters of the op's and an activation."""
    *padding, stride_x, stride_y = parameters[: -1 - own]
    if len(padding) == 1:
        padding = _SCHEMES[padding[0]]
    else:
        left, right, top, bottom = padding
        padding = (top, bottom, left, right)
    activation = ACTIVATIONS[parameters[-1]]
    return {"padding": padding, "stride": (stride_y, stride_x), "activation": activation}


def convolution(name, own=0):
    """The shapes imply a depth multiplier or a number of groups, so `own` skips it."""

    def rule(emit, x, weights, bias, *parameters, later=(1, 1)):
        return emit.result(name, x, weights, bias, dilation=later[::-1], **_window(parameters, own))

    return rule


def transpose_conv(emit, x, weights, bias, *parameters):
    *parameters, channels_first = parameters
    shape = parameters.pop(0) if isinstance(parameters[0], Operand) else None
    if shape and channels_first:
        shape = emit("GATHER", shape, _TO_NHWC)

    def rule(emit, x):
        return emit.result("TRANSPOSE_CONV", x, weights, bias, shape, **_window(parameters))

    return in_either_layout(rule)(emit, x, channels_first)


def pool(name):
    def rule(emit, x, *parameters):
        width, height = parameters[-3:-1]
        return emit.result(name, x, size=(height, width), **_window(parameters, own=2))

    return rule


def resize(name):
    def rule(emit, x, width, height, later=(False,)):
        size = (height, width)
        if isinstance(width, float):
            size = np.floor(np.float32(size) * np.float32(x.shape[1:3]))
        flags = dict(zip(("align_corners", "half_pixel_centers"), later, strict=False))
        return emit.result(name, x, size, **flags)

    return rule


def batch_to_space(emit, x, block):
    return emit.result("BATCH_TO_SPACE_ND", x, block, [[0, 0], [0, 0]])


def instance_normalization(emit, x, gamma, beta, epsilon):
    """In float32 throughout, so that a float16 result is rounded only once."""
    wide = TensorType(np.dtype(np.float32), ())
    x = emit("CAST", x, to=[wide])
    centred = emit("SUB", x, emit("MEAN", x, (1, 2), keep_dims=True))
    variance = emit("MEAN", emit("SQUARE", centred), (1, 2), keep_dims=True)
    deviation = emit("SQRT", emit("ADD", variance, scalar(epsilon, wide)))
    scaled = emit("DIV", emit("MUL", centred, scalar(gamma, wide)), deviation)
    return emit.result("CAST", emit("ADD", scaled, scalar(beta, wide)))


_CHANNELS_LAST = {
    "AVERAGE_POOL_2D": pool("AVERAGE_POOL_2D"),
    "BATCH_TO_SPACE_ND": batch_to_space,
    "CONV_2D": convolution("CONV_2D"),
    "DEPTHWISE_CONV_2D": convolution("DEPTHWISE_CONV_2D", own=1),
    "DEPTH_TO_SPACE": direct("DEPTH_TO_SPACE", 1, ("block_size",)),
    "GROUPED_CONV_2D": convolution("CONV_2D", own=1),
    "INSTANCE_NORMALIZATION": instance_normalization,
    "L2_POOL_2D": pool("L2_POOL_2D"),
    "MAX_POOL_2D": pool("MAX_POOL_2D"),
    "RESIZE_BILINEAR": resize("RESIZE_BILINEAR"),
    "RESIZE_NEAREST_NEIGHBOR": resize("RESIZE_NEAREST_NEIGHBOR"),
    "SPACE_TO_BATCH_ND": direct("SPACE_TO_BATCH_ND"),
    "SPACE_TO_DEPTH": direct("SPACE_TO_DEPTH", 1, ("block_size",)),
}
RULES = {
    **{name: in_either_layout(rule) for name, rule in _CHANNELS_LAST.items()},
    "TRANSPOSE_CONV_2D": transpose_conv,
}
