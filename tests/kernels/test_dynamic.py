"""Hybrid layers quantize their input to the same steps as LiteRT, at and near ties too."""

import numpy as np
import pytest

from delegate import Session
from delegate.testing import ModelBuilder
from tests.support.litert import LiteRt, assert_all_close


@pytest.mark.parametrize("op", ["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"])
@pytest.mark.parametrize("exact", [True, False])
def test_values_halfway_between_steps(op, exact):
    """On the CPU path, since a device is given another rule or dequantized weights."""
    rng, images, depth = np.random.default_rng(0), 64, 12
    low, high = (-100, 155) if exact else rng.uniform(0.1, 9, (2, images)) * [[-1], [1]]
    step = np.reshape((high - low) / 255, (-1, 1))
    x = np.float32((np.trunc(rng.uniform(low, high, (depth, images)).T / step) + 0.5) * step)
    x[:, 0], x[:, 1] = low, high
    x, scales = x.reshape(images, 1, 1, depth), np.arange(1, depth + 1)
    builder, options = ModelBuilder(), {}
    if op == "CONV_2D":
        weights = builder.constant(np.eye(depth).reshape(depth, 1, 1, depth), np.int8, scale=scales)
    elif op == "DEPTHWISE_CONV_2D":
        weights = builder.constant(np.ones((1, 1, 1, depth)), np.int8, scale=scales, axis=3)
    else:
        weights = builder.constant(np.eye(depth), np.int8, scale=1)
        options = {"asymmetric_quantize_inputs": True}
    inputs = builder.input("x", x.shape), weights, np.zeros(depth, np.float32)
    model = builder.build(builder.op(op, *inputs, **options))

    assert_all_close(Session(model).run(x), LiteRt(model).run([x]), 1e-5)
