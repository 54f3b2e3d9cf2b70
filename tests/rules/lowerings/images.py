"""Models of one op on an image, in any kind of number, each with an input for it."""

import numpy as np

from delegate.testing import ModelBuilder

KINDS = ("float32", "int8", "uint8", "int16")
SCALE = 0.05


class Image:
    """Each method but `pick` gives a model of one op on `x`."""

    def __init__(self, kind, shape, seed=0):
        self.kind, self.shape = kind, tuple(shape)
        self.rng = np.random.default_rng(seed)
        self.builder = ModelBuilder()
        if kind == "float32":
            self.quantization = {}
            self.data = self.rng.normal(size=shape).astype(kind)
        else:
            zero_point = {"int8": -9, "uint8": 140, "int16": 0}[kind]
            self.quantization = {"scale": SCALE, "zero_point": zero_point}
            limits = np.iinfo(kind)
            self.data = self.rng.integers(limits.min, limits.max, shape, kind, endpoint=True)
        self.x = self.builder.input("x", shape, kind, **self.quantization)

    def op(self, name, *more, **options):
        return self.builder.build(self.builder.op(name, self.x, *more, **options))

    def conv(self, outputs, size, **options):
        weights, bias, out = self._filter((outputs, *size, self.shape[3]), 0)
        return self.op("CONV_2D", weights, bias, **out, **options)

    def depthwise(self, multiplier, size, **options):
        weights, bias, out = self._filter((1, *size, self.shape[3] * multiplier), 3)
        options["depth_multiplier"] = multiplier
        return self.op("DEPTHWISE_CONV_2D", weights, bias, **out, **options)

    def transposed(self, outputs, size, stride, padding, **options):
        weights, bias, out = self._filter((outputs, *size, self.shape[3]), 0)
        sizes = np.multiply(self.shape[1:3], stride)
        if padding == "VALID":
            sizes += np.subtract(size, stride)
        shape = np.int32([self.shape[0], *sizes, outputs])
        inputs = (shape, weights, self.x, bias)
        y = self.builder.op(
            "TRANSPOSE_CONV", *inputs, stride=stride, padding=padding, **out, **options
        )
        return self.builder.build(y)

    def pad_with(self, margins, stored):
        value = self.builder.constant(stored, self.kind, **self.quantization)
        return self.op("PADV2", margins, value)

    def _filter(self, shape, axis):
        """Weights, a bias, and the quantization of an output that seldom clips."""
        constant, outputs = self.builder.constant, shape[axis]
        if self.kind == "float32":
            weights, bias = (self.rng.normal(size=each).astype("f") for each in (shape, outputs))
            return constant(weights), constant(bias), {}
        stored = self.rng.integers(-127, 128, shape)
        if self.kind == "uint8":
            scales = 0.01
            weights = constant(stored + 128, "uint8", scale=scales, zero_point=121)
        else:
            scales = self.rng.uniform(0.005, 0.01, outputs).astype("f")
            weights = constant(stored, "int8", scale=scales, axis=axis)
        wide = "int64" if self.kind == "int16" else "int32"
        bias = constant(self.rng.integers(-999, 999, outputs), wide, scale=scales * SCALE)
        terms = stored.size // outputs
        return weights, bias, self.quantization | {"scale": SCALE * np.sqrt(terms)}
