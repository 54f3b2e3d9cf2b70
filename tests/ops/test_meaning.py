"""Quantized ops where LiteRT contradicts the model. The oracle is the arithmetic on real values."""

from functools import partial

import numpy as np
import pytest

from delegate import Session
from delegate.reports import compare
from delegate.testing import ModelBuilder
from tests.support.litert import LiteRt


@pytest.fixture
def run(npu):
    """The first output, which the CPU path and the device must agree on."""

    def run(model, **inputs):
        with Session(model, npu) as session:
            on_device = next(iter(session.run(inputs).values()))
        np.testing.assert_array_equal(next(iter(Session(model).run(inputs).values())), on_device)
        return on_device

    return run


@pytest.mark.parametrize(("dtype", "zero"), [("int8", -7), ("uint8", 100)])
def test_matrix_diag_fills_with_the_zero_point(run, dtype, zero):
    b = ModelBuilder()
    model = b.build(b.op("MATRIX_DIAG", b.input("x", [3], dtype, scale=0.5, zero_point=zero)))
    x = np.array([1, 2, 120], dtype)
    np.testing.assert_array_equal(run(model, x=x), np.diag(x.astype(int) - zero) + zero)


@pytest.mark.parametrize(("dtype", "zero"), [("int8", -7), ("uint8", 100)])
def test_scatter_nd_adds_real_values_to_zeros(run, dtype, zero):
    b = ModelBuilder()
    updates = b.input("x", [5], dtype, scale=0.5, zero_point=zero)
    model = b.build(b.op("SCATTER_ND", [[0], [2], [2], [3], [3]], updates, [5]))
    x = (np.array([5, 10, -3, 120, 120]) + zero).astype(dtype)
    wanted = [zero + 5, zero, zero + 7, np.iinfo(dtype).max, zero]
    np.testing.assert_array_equal(run(model, x=x), wanted)


def quantized(real, scale, zero, dtype=np.int8):
    limits = np.iinfo(dtype)
    return np.clip(np.rint(real / scale) + zero, limits.min, limits.max)


def product_with_column_scales(dtype):
    rng, b = np.random.default_rng(0), ModelBuilder()
    x, w = rng.integers(-100, 100, (3, 6), dtype), rng.integers(-127, 127, (6, 4), np.int8)
    scales = np.array([0.01, 0.02, 0.005, 0.03])
    left, right = b.input("x", x.shape, dtype, scale=0.1), b.constant(w, scale=scales, axis=1)
    model = b.build(b.op("BATCH_MATMUL", left, right, scale=0.5))
    return model, x, quantized(x * 0.1 @ (w * scales), 0.5, 0, dtype)


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_a_product_heeds_the_scale_of_each_column(run, dtype):
    model, x, wanted = product_with_column_scales(dtype)
    np.testing.assert_allclose(run(model, x=x), wanted, atol=1)


def test_compare_shows_where_litert_contradicts_the_model(npu):
    model, x, _ = product_with_column_scales(np.int8)
    for against, wanted in (("cpu", []), ("litert", ["BATCH_MATMUL"])):
        nodes = compare(model, npu, {"x": x}, against=against).nodes
        assert [node.op for node in nodes if node.diverges] == wanted


@pytest.mark.parametrize(
    ("op", "others", "options"),
    [
        ("RESHAPE", [[4, 12]], {}),
        ("TRANSPOSE", [[0, 2, 1, 3]], {}),
        ("PAD", [[[0, 0], [1, 1], [2, 0], [0, 0]]], {}),
        ("GATHER", [[2, 0]], {"axis": 1}),
        ("SLICE", [[0, 1, 1, 0], [1, 2, 2, 3]], {}),
        ("SPACE_TO_DEPTH", [], {"block_size": 2}),
        ("MAX_POOL_2D", [], {"size": 2, "activation": "RELU"}),
        ("AVERAGE_POOL_2D", [], {"size": 3, "activation": "RELU6"}),
        ("RESIZE_BILINEAR", [[7, 5]], {}),
        ("RESIZE_NEAREST_NEIGHBOR", [[7, 5]], {}),
    ],
)
@pytest.mark.parametrize(("scale", "zero"), [(0.17, -5), (0.1, 20)])
def test_an_op_that_moves_values_heeds_its_outputs_scale(run, op, others, options, scale, zero):
    x = np.random.default_rng(0).integers(-128, 128, (1, 4, 4, 3), np.int8)
    b = ModelBuilder()
    real = b.build(b.op(op, b.input("x", x.shape), *others, **options))
    (wanted,) = LiteRt(real).run([(x.astype(np.float32) + 5) * 0.1])
    b = ModelBuilder()
    source = b.input("x", x.shape, np.int8, scale=0.1, zero_point=-5)
    moved = b.op(op, source, *others, **options, scale=scale, zero_point=zero)
    model = b.build(moved, b.op("REVERSE_V2", source, [0]))
    np.testing.assert_allclose(run(model, x=x), quantized(wanted, scale, zero), atol=1)
    np.testing.assert_array_equal(list(Session(model).run(x).values())[1], x)


def test_each_part_of_a_split_has_its_own_scale():
    b = ModelBuilder()
    parts = [b.tensor([2], np.int8, scale=scale) for scale in (1.0, 0.5)]
    model = b.build(*b.node("SPLIT", [0, b.input("x", [4], np.int8, scale=1.0)], parts))
    got = Session(model).run(np.array([1, 2, 3, 100], np.int8))
    assert [x.tolist() for x in got.values()] == [[1, 2], [6, 127]]


def test_where_passes_over_the_zero_point(run):
    b = ModelBuilder()
    model = b.build(b.op("WHERE", b.input("x", [3], np.int8, scale=0.5, zero_point=7)))
    assert run(model, x=np.array([0, 7, 9], np.int8)).tolist() == [[0], [2]]


def test_a_comparison_tells_fine_steps_apart(run):
    b = ModelBuilder()
    model = b.build(b.op("GREATER", *(b.input(n, [3], np.int8, scale=1e-4) for n in "xy")))
    got = run(model, x=np.array([9, 1, 0], np.int8), y=np.array([0, 0, 0], np.int8))
    assert got.tolist() == [True, True, False]


class Twins:
    """Builds an integer model, or the float model that it stands for."""

    def __init__(self, in_integers):
        self.builder, self.in_integers = ModelBuilder(), in_integers
        self._rng = np.random.default_rng(0)

    def kind(self, dtype, scale, zero=0):
        return {"dtype": dtype, "scale": scale, "zero_point": zero} if self.in_integers else {}

    def weights(self, shape, dtype, scale, most, least=None):
        stored = self._rng.integers(-most if least is None else least, most, shape, dtype)
        if self.in_integers:
            return self.builder.constant(stored, scale=scale)
        return self.builder.constant(stored * scale, np.float32)


def svdf(twins, activation, least=None):
    b = twins.builder
    inputs = [
        b.input("x", [2, 8], **twins.kind(np.int8, 0.02)),
        twins.weights([6, 8], np.int8, 0.003, 127, least),
        twins.weights([6, 5], np.int16, 2e-5, 32767, least and 30000),
        twins.weights([3], np.int32, 2e-4 * 2e-5, 10**8),
        b.variable([2, 30], **twins.kind(np.int16, 2e-4)),
    ]
    out = b.tensor([2, 3], **twins.kind(np.int8, 0.4 if least else 0.05, 10))
    return b.build(*b.node("SVDF", inputs, [out], rank=2, activation=activation))


def assert_follows_float(npu, build, inputs, scale, zero, steps):
    """LiteRT runs the float twin. The input's scale is 0.02."""
    real, model = LiteRt(build(Twins(False))), build(Twins(True))
    with Session(model) as on_cpu, Session(model, npu) as on_device:
        for x in inputs:
            wanted = quantized(real.run([x * np.float32(0.02)])[0], scale, zero)
            for session in (on_cpu, on_device):
                np.testing.assert_allclose(*session.run(x).values(), wanted, atol=steps)


@pytest.mark.parametrize("activation", ["NONE", "RELU", "RELU_N1_TO_1", "TANH"])
def test_an_integer_svdf_applies_its_activation(npu, activation):
    inputs = np.random.default_rng(1).integers(-128, 128, (6, 2, 8), np.int8)
    assert_follows_float(npu, lambda twins: svdf(twins, activation), inputs, 0.05, 10, 1)


def test_an_integer_svdf_does_not_wrap(npu):
    inputs = np.full((6, 2, 8), 100, np.int8)  # the sums reach 8e9
    assert_follows_float(npu, lambda twins: svdf(twins, "RELU", 100), inputs, 0.4, 10, 1)


def lstm(twins, activation, projection, normalized):
    """The hidden value, the state and the output are each quantized in a way of their own."""
    b, norm_scale = twins.builder, 2**-14
    bias_scale = norm_scale / 2**10 if normalized else 0.02 * 0.004
    inputs = [b.input("x", [2, 3, 5], **twins.kind(np.int8, 0.02))]
    inputs += [twins.weights([8, n], np.int8, 0.004, 127) for n in [5] * 4 + [8] * 4]
    inputs += [twins.weights([8], np.int16, 1e-5, 30000) for _ in range(3)]
    inputs += [twins.weights([8], np.int32, bias_scale, int(0.3 / bias_scale)) for _ in range(4)]
    inputs += [
        twins.weights([8, 8], np.int8, 0.006, 127) if projection else None,
        twins.weights([8], np.int32, 0.006 * 0.007, 5000) if projection else None,
        b.variable([2, 8], **twins.kind(np.int8, 0.02, -40)),
        b.variable([2, 8], **twins.kind(np.int16, 2**-11)),
    ]
    inputs += [twins.weights([8], np.int16, norm_scale, 9000, 4000) for _ in range(4 * normalized)]
    out = b.tensor([2, 3, 8], **twins.kind(np.int8, 0.025, -20))
    options = {"activation": activation, "proj_clip": 0.4, "time_major": False}
    b.node("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [out], **options)
    if twins.in_integers:
        steps = [b.tensor([0], np.int16, scale=2**-12) for _ in range(4)]
        steps.append(b.tensor([0], np.int8, scale=0.007, zero_point=9))
        b._graph.operators[-1].intermediates = [step._index for step in steps]
    return b.build(out)


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("projection", [False, True])
@pytest.mark.parametrize("activation", ["TANH", "RELU", "RELU_N1_TO_1"])
def test_an_integer_lstm_means_what_the_float_one_does(npu, activation, projection, normalized):
    inputs = np.random.default_rng(1).integers(-128, 128, (2, 2, 3, 5), np.int8)
    build = partial(lstm, activation=activation, projection=projection, normalized=normalized)
    assert_follows_float(npu, build, inputs, 0.025, -20, 2)
