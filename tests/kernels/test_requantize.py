"""Rescaling in floating point equals LiteRT's integer rule for every sum that a layer can reach."""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, Session
from delegate.kernels import requantize
from delegate.testing import ModelBuilder
from tests.support.litert import LiteRt, assert_all_close


@pytest.mark.parametrize("activation", ["NONE", "RELU"])
@pytest.mark.parametrize("seed", range(4))
def test_every_reachable_sum(seed, activation, npu):
    """Weights of (1, 127) on all pairs of int8 values reach every sum from -16,384 to 16,256."""
    rng, channels = np.random.default_rng(seed), 48
    exponents = rng.uniform(-11, -3, channels)
    scales = 2 ** np.where(np.arange(channels) % 4, exponents, exponents.round())
    builder = ModelBuilder()
    x = builder.input("x", [1, 256, 256, 2], np.int8, scale=1)
    weights = builder.constant(np.tile(np.int8([1, 127]), (channels, 1, 1, 1)), scale=scales)
    bias = builder.constant(rng.integers(-5000, 5000, channels), np.int32, scale=scales)
    out = {"scale": rng.choice([1, 0.73]), "zero_point": int(rng.integers(-128, 100))}
    model = builder.build(builder.op("CONV_2D", x, weights, bias, activation=activation, **out))
    pairs = np.moveaxis(np.mgrid[-128:128, -128:128], 0, -1).astype(np.int8)[np.newaxis]

    assert_all_close(Session(model, npu).run(pairs), LiteRt(model).run([pairs]))


@pytest.mark.parametrize(("activation", "bias"), [("NONE", 20_000), ("RELU", 120_000)])
def test_the_sums_that_float32_misses(activation, bias, mocker):
    """Small multipliers, and every sum from -127,000 to 127,000."""
    rng, channels, sums = np.random.default_rng(0), 48, np.arange(-127_000, 127_000)
    many, ones = np.divmod(sums, 127)
    x = np.stack([ones, *((many + part) // 8 for part in range(8))], -1).astype(np.int8)
    scales = 2 ** rng.uniform(-10, -7, channels)
    builder = ModelBuilder()
    inputs = (
        builder.input("x", [1, 500, 508, 9], np.int8, scale=1),
        builder.constant(np.tile(np.int8([1, *[127] * 8]), (channels, 1, 1, 1)), scale=scales),
        builder.constant(rng.integers(-bias, bias, channels), np.int32, scale=scales),
    )
    zero_point = -128 if activation == "RELU" else 3
    model = builder.build(
        builder.op("CONV_2D", *inputs, activation=activation, scale=1, zero_point=zero_point)
    )
    x, replace = x.reshape(inputs[0].shape), mocker.spy(requantize._Misses, "replace")

    with Delegate(SimulatedDevice(), require_full=True, on_error="raise") as npu:
        assert_all_close(Session(model, npu).run(x), LiteRt(model).run([x]))
    assert replace.called


@pytest.mark.parametrize("op", ["CONV_2D", "FULLY_CONNECTED"])
def test_sums_too_large_for_float32(op, npu):
    """The bias cancels all but the low bits of sums near 2**26, which float32 would lose."""
    rng, depth = np.random.default_rng(0), 2500
    stored = rng.integers(120, 128, (4, depth)).astype(np.int8)
    values = np.full((3, depth), 127, np.int8)
    values[[0, 1, 2], [5, 6, 7]] = [126, 127, 126]
    cells = [1, 1] if op == "CONV_2D" else []
    builder = ModelBuilder()
    x = builder.input("x", [3, *cells, depth], np.int8, scale=1, zero_point=-128)
    weights = builder.constant(stored.reshape(4, *cells, depth), scale=1)
    bias = builder.constant(61 - 255 * stored.sum(1), np.int32, scale=1)
    model = builder.build(builder.op(op, x, weights, bias, scale=1))
    inputs = [values.reshape(x.shape)]
    (wanted,) = LiteRt(model).run(inputs)

    assert abs(wanted).max() < 100
    assert_all_close(Session(model, npu).run(inputs), [wanted])
