"""Builds quantized models of one op."""

import numpy as np

from delegate.testing import ModelBuilder


def single(op, shape, *others, dtype="int8", **options):
    """`others` are constants, or functions of the builder that give a tensor."""
    builder = ModelBuilder()
    x = builder.input("x", shape, dtype, scale=0.05)
    rest = [other(builder) if callable(other) else other for other in others]
    inputs = [options.pop("shape_first"), rest[0], x] if "shape_first" in options else [x, *rest]
    return builder.build(builder.op(op, *inputs, **options))


def constant(shape, value=1, dtype="int8", scale=0.01):
    return lambda builder: builder.constant(np.full(shape, value), dtype, scale=scale)


def varying(shape, dtype="int8", scale=0.05):
    return lambda builder: builder.input("other", shape, dtype, scale=scale)


def bias(count, value=0, dtype="int32"):
    return constant([count], value, dtype, 0.0005)
