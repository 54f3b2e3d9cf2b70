"""Qualcomm's own compiler and simulator behind the Device protocol."""

import numpy as np
import pytest

from delegate import Session, reports
from delegate.testing import ModelBuilder, assert_delegated
from tests.planner.devices import placements
from tests.support.hexagon import served
from tests.support.litert import LiteRt
from tests.support.onnx_graphs import OnnxGraph, run_onnxruntime

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def connection():
    with served("hexagon-v75") as pair:
        yield pair


@pytest.fixture
def device(connection):
    return connection[0]


@pytest.fixture
def npu(connection):
    return connection[1]


def convolution(builder, x, op="CONV_2D", bias_type=np.int32, **options):
    rng = np.random.default_rng(0)
    shape = (4, 3, 3, 4) if op == "CONV_2D" else (1, 3, 3, 4)
    weights = builder.constant(rng.integers(-127, 128, shape, np.int8), scale=0.01)
    bias = builder.constant(np.zeros(4, bias_type), scale=0.001)
    return builder.op(op, x, weights, bias, scale=2, **options)


def test_an_int8_model_runs_whole_and_within_the_tolerance(npu, device):
    b = ModelBuilder()
    x = b.input("x", [1, 8, 8, 4], np.int8, scale=0.1, zero_point=-3)
    model = b.build(b.op("RELU", convolution(b, x), scale=2))
    session = Session(model, npu)
    assert_delegated(session.plan)
    image = np.random.default_rng(1).integers(-128, 128, (1, 8, 8, 4), np.int8)
    (got,), (wanted,) = session.run(image).values(), LiteRt(model).run([image])
    assert np.ptp(wanted) > 4 * device.info().tolerance.steps
    np.testing.assert_allclose(got.astype(int), wanted, atol=device.info().tolerance.steps)
    assert reports.compare(model, npu).first_divergence is None


def test_one_question_finds_the_refused_nodes_and_the_provider_s_reasons(npu, device, mocker):
    graph = OnnxGraph()
    x = graph.input("x", [2, 4])
    for op in ("Sigmoid", "Acos", "Sigmoid", "Acos", "Sigmoid"):
        x = graph.op(op, x)
    model = graph.build(x)
    objection = mocker.spy(device, "_objection")
    session = Session(model, npu)
    assert placements(session.plan) == ["device", "cpu", "device", "cpu", "device"]
    assert sorted(objection.spy_return_list[0].by_operation) == [1, 3]
    assert "not supported by QNN EP" in session.plan.nodes[1].reasons[0].message
    values = np.linspace(-2, 2, 8, dtype=np.float32).reshape(2, 4)
    (got,), (wanted,) = session.run(values).values(), run_onnxruntime(model, {"x": values})
    np.testing.assert_allclose(got, wanted, atol=5e-3)


def test_signed_16_bit_convolutions_are_refused_without_a_question(npu, device, mocker):
    b = ModelBuilder()
    x = b.input("x", [1, 8, 8, 4], np.int16, scale=0.1)
    claimed = convolution(b, x, bias_type=np.int64)
    fatal = convolution(b, x, "DEPTHWISE_CONV_2D", np.int64)
    objection = mocker.spy(device, "_objection")
    plan = npu.plan(b.build(b.op("ADD", claimed, fatal, scale=4)))
    assert_delegated(plan, "ADD", allow_cpu=["CONV_2D", "DEPTHWISE_CONV_2D"])
    assert "signed 16-bit activations wrongly" in plan.nodes[0].reasons[0].message
    assert "signed 16-bit activations wrongly" in plan.nodes[1].reasons[0].message
    assert not any(objection.spy_return_list)


def int8_pad(b):
    x = b.input("x", [1, 3, 2, 4], np.int8, scale=0.1, zero_point=-69)
    return b.op("PAD", x, np.int32([[0, 0], [1, 1], [0, 3], [0, 0]]))


def int8_of_rank_5(b):
    return b.op("RESHAPE", b.input("x", [2, 1, 1, 1, 1], np.int8, scale=0.1), np.int32([2, 1]))


def strided_floats(b):
    weights = np.linspace(-1, 1, 9, dtype=np.float32).reshape(1, 3, 3, 1)
    options = {"padding": "VALID", "stride_h": 3, "stride_w": 3}
    return b.op("CONV_2D", b.input("x", [1, 11, 14, 1]), weights, np.float32([1]), **options)


def uint8_cast(b):
    return b.op("CAST", b.input("x", [8], np.uint8), dtype=np.float32)


@pytest.mark.parametrize("build", [int8_pad, int8_of_rank_5, strided_floats, uint8_cast])
def test_a_form_that_the_back_end_gets_wrong_is_lowered_or_left(npu, build):
    b = ModelBuilder()
    model = b.build(build(b))
    (node,) = npu.plan(model).nodes
    assert node.lowering or "wrongly" in node.reasons[0].message
    assert reports.compare(model, npu).first_divergence is None
