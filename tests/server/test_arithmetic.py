"""A device's own arithmetic: single and double rounding, and floats in half precision."""

import math
from contextlib import ExitStack

import numpy as np
import pytest

from delegate import Delegate, Session
from delegate.testing import ModelBuilder
from tests.support.data import random_inputs, tflite_path
from tests.support.litert import assert_close

INT8 = np.arange(-128, 128)
PAIRS = np.stack(np.meshgrid(INT8, INT8), -1).reshape(-1, 2)


@pytest.fixture(scope="module")
def devices(tmp_path_factory, address):
    """A server for each kind of arithmetic. Planning fails if any node would run on the CPU."""
    traits = {
        "single": 'rounding = "single"',
        "double": 'rounding = "double"',
        "float16": 'float_precision = "float16"',
    }
    with ExitStack() as stack:
        found = {
            "reference": stack.enter_context(Delegate(address, require_full=True)),
            "allow_fp16": stack.enter_context(
                Delegate(address, require_full=True, allow_fp16=True)
            ),
        }
        for name, trait in traits.items():
            path = tmp_path_factory.mktemp("profiles") / f"{name}.toml"
            path.write_text(f'name = "{name}"\nextends = "reference"\n{trait}\n')
            found[name] = stack.enter_context(Delegate(path, require_full=True))
        yield found


@pytest.fixture(params=["single", "double"])
def rounding(request):
    return request.param


@pytest.fixture(params=["float16", "allow_fp16"])
def half(request, devices):
    return devices[request.param]


def run(device, model, *inputs):
    session = Session(model, device)
    outputs = session.run(dict(zip([i.name for i in session.inputs], inputs, strict=True)))
    return list(outputs.values())


def rescale(x, real, rounding):
    """Each rule in plain integers."""
    fraction, exponent = math.frexp(real)
    product, shift = x.astype(np.int64) * int(fraction * 2**31 + 0.5), -exponent
    if rounding == "single" or shift <= 0:
        return (product + 2 ** (30 + shift)) // 2 ** (31 + shift)
    high = (product + 2**30) // 2**31
    return np.sign(high) * ((abs(high) + 2 ** (shift - 1)) // 2**shift)


@pytest.mark.parametrize(("name", "wanted"), [("reference", 12), ("double", 12), ("single", 11)])
def test_a_sum_just_under_a_half(name, wanted, devices):
    builder, scale = ModelBuilder(), 0.0014402703931141053
    x = builder.input("x", [1, 1, 1, 1], np.int8, scale=1)
    weights = builder.constant(np.int8([[[[1]]]]), scale=scale)
    bias = builder.constant(np.int32([7984]), scale=scale)
    model = builder.build(builder.op("CONV_2D", x, weights, bias, scale=1))

    assert run(devices[name], model, np.zeros(x.shape, np.int8))[0].item() == wanted


@pytest.mark.parametrize("activation", ["NONE", "RELU"])
@pytest.mark.parametrize(("op", "channels"), [("CONV_2D", 48), ("FULLY_CONNECTED", 16)])
def test_every_reachable_sum(op, channels, activation, rounding, devices):
    """Weights of (1, 127) on all pairs of int8 values reach every sum from -16,384 to 16,256."""
    rng, cells = np.random.default_rng(channels), [1, 1] if op == "CONV_2D" else []
    exponents = rng.uniform(-11, 1, channels)
    scales = np.float32(2 ** np.where(np.arange(channels) % 4, exponents, exponents.round()))
    offsets, builder = rng.integers(-5000, 5000, channels), ModelBuilder()
    x = builder.input("x", [None, *cells, 2], np.int8, scale=1)
    weights = builder.constant(np.tile(np.int8([1, 127]), (channels, *cells, 1)), scale=scales)
    bias = builder.constant(offsets, np.int32, scale=scales)
    out = builder.op(op, x, weights, bias, activation=activation, scale=1, zero_point=-20)
    model, sums = builder.build(out), PAIRS @ [1, 127]
    steps = [rescale(sums + b, float(m), rounding) for b, m in zip(offsets, scales, strict=True)]
    wanted = np.clip(np.transpose(steps) - 20, -20 if activation == "RELU" else -128, 127)

    for rows in (slice(None), slice(None, None, 997)):  # few rows take another kernel
        (got,) = run(devices[rounding], model, np.int8(PAIRS[rows]).reshape(-1, *cells, 2))
        np.testing.assert_array_equal(got.reshape(-1, channels), wanted[rows])


def _linear(sign):
    def rule(a, b, by):
        return by(by(a << 20, 0.5) + sign * by(b << 20, 0.125), 2 / 2**20 / 4)

    return rule


# The inputs have scales of 1 and 1/4, and the output has 4.
BINARY = {
    "ADD": _linear(1),
    "SUB": _linear(-1),
    "MUL": lambda a, b, by: by(a * b, 1 / 16),
    "BATCH_MATMUL": lambda a, b, by: by(a * b, 1 / 16),
    "PRELU": lambda a, b, by: np.where(a >= 0, by(a, 1 / 4), by(a * b, 1 / 16)),
}


def assert_follows(rule, got, rounding):
    wanted = {
        name: rule(lambda x, real, name=name: rescale(x, real, name)).clip(-128, 127)
        for name in ("single", "double")
    }
    assert (wanted["single"] != wanted["double"]).any()
    np.testing.assert_array_equal(got.ravel(), wanted[rounding])


@pytest.mark.parametrize("op", BINARY)
def test_every_pair_of_inputs(op, rounding, devices):
    builder, shape = ModelBuilder(), [len(PAIRS), 1, 1]
    a, b = (builder.input(n, shape, np.int8, scale=s) for n, s in (("a", 1), ("b", 0.25)))
    model = builder.build(builder.op(op, a, b, scale=4))
    (got,) = run(devices[rounding], model, *np.int8(PAIRS.T).reshape(2, *shape))

    assert_follows(lambda by: BINARY[op](*PAIRS.T, by), got, rounding)


UNARY = {
    "QUANTIZE": lambda x, by: by(x, 1 / 5),
    "RELU": lambda x, by: by(x, 1 / 5).clip(0),
    "ABS": lambda x, by: by(abs(x), 1 / 5),
    "LEAKY_RELU": lambda x, by: np.where(x >= 0, by(x, 1 / 5), by(x, 0.5 / 5)),
    "SUM": lambda x, by: by(x, 1 / 5),
    "MEAN": lambda x, by: by(x, 1 / 5),
}


@pytest.mark.parametrize("op", UNARY)
def test_every_input(op, rounding, devices):
    builder = ModelBuilder()
    x = builder.input("x", [256, 1], np.int8, scale=1)
    axes = [np.int32([1])] if op in ("SUM", "MEAN") else []
    options = {"alpha": 0.5} if op == "LEAKY_RELU" else {}
    model = builder.build(builder.op(op, x, *axes, scale=5, **options))
    (got,) = run(devices[rounding], model, np.int8(INT8).reshape(x.shape))

    assert_follows(lambda by: UNARY[op](INT8, by), got, rounding)


def test_weights_that_arrive_with_the_run_are_rounded_alike(rounding, devices):
    builder = ModelBuilder()
    x = builder.input("x", [256, 1], np.int8, scale=1)
    weights = builder.input("weights", [1, 1], np.int8, scale=1)
    model = builder.build(builder.op("FULLY_CONNECTED", x, weights, scale=5))
    (got,) = run(devices[rounding], model, np.int8(INT8).reshape(x.shape), np.int8([[1]]))

    assert_follows(lambda by: by(INT8, 1 / 5), got, rounding)


def test_a_sum_overflows_in_half_precision(half, devices):
    builder = ModelBuilder()
    x = builder.input("x", [1, 32, 32, 1])
    total = builder.op("SUM", x, np.int32([1, 2]))
    model = builder.build(builder.op("MUL", total, np.float32(1 / 1024)))
    values = np.full(x.shape, 128, np.float32)

    assert run(None, model, values)[0].item() == 128
    assert run(devices["reference"], model, values)[0].item() == 128
    assert_close(run(half, model, values)[0], np.float32([[np.inf]]))


def test_a_sum_is_rounded_once(half):
    """A float16 accumulator would stop at 2,048."""
    builder = ModelBuilder()
    model = builder.build(builder.op("SUM", builder.input("x", [4097]), np.int32([0])))

    assert run(half, model, np.ones(4097, np.float32))[0].item() == 4096


def test_inputs_constants_and_results_are_halves(half):
    values, factors = np.random.default_rng(0).normal(0, 300, (2, 500)).astype(np.float32)
    builder, given = ModelBuilder(), values.copy()
    x = builder.input("x", [500])
    view = builder.op("RESHAPE", x, np.int32([1, 500]))
    model = builder.build(builder.op("SUB", builder.op("MUL", x, factors), x), view)
    with np.errstate(over="ignore"):
        wanted = np.float16(values) * np.float16(factors) - np.float16(values)
    result, viewed = run(half, model, given)

    assert np.isinf(wanted).any()
    assert_close(result, np.float32(wanted), 0)
    assert_close(viewed, np.float32(np.float16([values])), 0)
    assert_close(given, values, 0)


def test_half_precision_leaves_quantized_values_alone(half):
    builder, values = ModelBuilder(), np.arange(-30001, 30001, 7, dtype=np.int16)
    x = builder.input("x", values.shape, np.int16, scale=1)
    model = builder.build(builder.op("ABS", x, scale=1))

    assert_close(run(half, model, values)[0], abs(values))


def test_half_precision_keeps_the_length_of_a_range(half):
    builder = ModelBuilder()
    limit = builder.input("limit", [])
    model = builder.build(builder.op("RANGE", np.float32(0), limit, np.float32(0.1)))
    (wanted,) = run(None, model, np.array(1, np.float32))

    assert_close(run(half, model, np.array(1, np.float32))[0], np.float32(np.float16(wanted)), 0)


@pytest.mark.parametrize("name", ["mlperf_ad_float", "mlperf_resnet_float", "mlperf_vww_float"])
def test_real_models_stay_close_in_half_precision(name, half):
    cpu = Session(tflite_path(name))
    inputs = random_inputs(cpu, np.random.default_rng(0))
    got, wanted = Session(tflite_path(name), half).run(inputs), cpu.run(inputs)

    for key in wanted:
        assert_close(got[key], wanted[key], 1e-2, key)
        assert (got[key] != wanted[key]).any()


@pytest.mark.parametrize("name", ["tflm_mnist_lstm_int8", "mlperf_ad_int8"])
def test_real_models_stay_close_under_either_rounding(name, rounding, devices):
    cpu = Session(tflite_path(name))
    inputs = random_inputs(cpu, np.random.default_rng(0))
    got, wanted = Session(tflite_path(name), devices[rounding]).run(inputs), cpu.run(inputs)

    for key in wanted:
        assert abs(got[key].astype(int) - wanted[key]).max() <= 4
