"""ONNX models on the built-in devices, which are described in TFLite's terms."""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, Session, UnsupportedError
from delegate.reports import check, compare, estimate
from tests.support.onnx_graphs import OnnxGraph, run_onnxruntime

FILTER = np.linspace(-1, 1, 81, dtype="float32").reshape(3, 3, 3, 3)


@pytest.mark.parametrize(("op", "device"), [("Conv", "xnnpack"), ("ConvTranspose", "nnapi-1.3")])
def test_a_convolution_with_no_bias_is_given_one(op, device):
    g = OnnxGraph()
    model = g.build(g.op(op, g.input("x", [1, 3, 3, 9]), FILTER))
    session = Session(model, Delegate(SimulatedDevice(device), require_full=True))
    assert session.plan.nodes[0].lowering == ("zero_bias",)
    inputs = {"x": FILTER.reshape(1, 3, 3, 9)}
    (got,) = session.run(inputs).values()
    np.testing.assert_allclose(got, run_onnxruntime(model, inputs)[0], atol=1e-4)


def test_named_dims_are_sized_so_that_windows_leave_something():
    g = OnnxGraph()
    model = g.build(g.op("Conv", g.input("x", ["n", 3, "h", "w"]), FILTER))
    npu = Delegate(SimulatedDevice("gpu-fp16"))
    assert compare(model, npu).to_dict()["outputs"][0]["error"]["max_abs"] > 0
    assert npu.plan(model).partitions[0].working_bytes == (
        npu.plan(model, input_shapes={"x": [1, 3, 4, 4]}).partitions[0].working_bytes
    )


def test_a_memory_budget_says_that_dims_are_dynamic():
    npu = Delegate(SimulatedDevice("reference"))
    for batch in (1, "n"):
        g = OnnxGraph()
        model = g.build(g.op("Relu", g.input("x", [batch, 3])))
        (note,) = check(model, npu, max_memory=1000).notes
        assert ("larger inputs need more" in note.message) == (batch == "n")


@pytest.mark.parametrize(
    ("name", "excluded"), [("Conv", [0]), ("CONV_2D", [0]), ("LOGISTIC", [1]), ("TRANSPOSE", [])]
)
@pytest.mark.filterwarnings('ignore:exclude. "Transpose" matches no node')
def test_exclude_takes_either_name_of_a_layer(name, excluded):
    g = OnnxGraph()
    model = g.build(g.op("Sigmoid", g.op("Conv", g.input("x", [1, 3, 4, 4]), FILTER)))
    plan = Delegate(SimulatedDevice("reference"), exclude=[name]).plan(model)
    assert [node.id for node in plan.nodes if node.placement == "cpu"] == excluded


def test_a_fused_convolution_bears_its_whole_cost():
    g, scale = OnnxGraph(), (np.float32(0.1), np.int8(0))
    x = g.op("DequantizeLinear", g.input("x", [1, 3, 4, 4], "int8"), *scale)
    w = g.op("DequantizeLinear", (FILTER * 9).astype("int8"), *scale)
    model = g.build(g.op("QuantizeLinear", g.op("Conv", x, w), *scale))
    cost = estimate(model, Delegate(SimulatedDevice("ethos-u55")))
    assert [node.macs for node in cost.nodes] == [4 * FILTER.size]


def test_an_estimate_of_nothing_names_the_unsupported_nodes():
    g = OnnxGraph()
    model = g.build(g.op("StringNormalizer", g.input("x", [2])))
    with pytest.raises(UnsupportedError, match="StringNormalizer"):
        estimate(model, Delegate(SimulatedDevice("ethos-u55")))
