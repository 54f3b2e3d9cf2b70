"""The forms that Qualcomm's back end takes, and then computes wrongly."""

import numpy as np

from tests.support.unsigned_ops import RealInput, parameter, quantized_op


def _layer(op, image, filter_shape, **attributes):
    axis = 3 if op == "DEPTHWISE_CONV_2D" else 0

    def build(draw):
        weights = draw.weights(filter_shape, axis)
        return attributes, draw.varying(image), weights, draw.bias(filter_shape[axis])

    return quantized_op(op, "uint8", "int8/channel", build=build)


def pointwise(faulty):
    return _layer("CONV_2D", (2 if faulty else 1, 8, 8, 20), (4, 1, 1, 20), stride=(2, 2))


def shallow_depthwise(faulty):
    depth = 4 if faulty else 5
    return _layer("DEPTHWISE_CONV_2D", (1, 8, 8, depth), (1, 2, 2, depth), stride=(2, 2))


def dilated_depthwise(faulty):
    image = (1, 9 if faulty else 10, 10, 40)
    return _layer("DEPTHWISE_CONV_2D", image, (1, 3, 3, 40), dilation=(2, 2))


def average(faulty):
    window = {"size": (3, 3), "stride": (2, 2), "padding": "SAME"}
    image = (1, 6, 9, 3) if faulty else (1, 9, 6, 3)
    return quantized_op("AVERAGE_POOL_2D", "uint8", build=lambda d: (window, d.varying(image)))


def _curve(op, low, high, seed=0):
    x = RealInput(np.linspace(low, high, 64))
    return quantized_op(op, "uint16", seed=seed, build=lambda draw: ({}, x))


def _gather(shape, axis, indices):
    def build(draw):
        return {"axis": axis}, draw.varying(shape), parameter(indices)

    return quantized_op("GATHER", "uint8", build=build)


FAULTY_FORMS = {
    "pointwise": pointwise,
    "shallow depthwise": shallow_depthwise,
    "dilated depthwise": dilated_depthwise,
    "average": average,
    "logistic": lambda faulty: _curve("LOGISTIC", -1, 1, seed=int(faulty)),
    "tanh": lambda faulty: _curve("TANH", -1, 1, seed=int(faulty)),
    "log": lambda faulty: _curve("LOG", 1, 50 if faulty else 60),
    "gather to rank 5": lambda faulty: _gather((1 + faulty, 3, 4, 8), 2, [[1, 2], [3, 0]]),
    "gather a row": lambda faulty: _gather((4, 3, 5), 2, [[1, 4, 2]] if faulty else [1, 4, 2]),
}
"""Each gives a faulty form if it is passed True, and else one nearby that is sound."""
