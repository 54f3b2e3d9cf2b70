"""The commonest blocks of PyTorch's ONNX exports land whole on devices that lack some ops."""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, InputError, Session, reports
from tests.support.exported import exported
from tests.support.litert import LiteRt
from tests.support.onnx_graphs import OnnxGraph, operations, run_onnxruntime
from tests.support.onnx_models import floats


def on(device, model, feeds, atol=1e-5, **options):
    with Delegate(SimulatedDevice(device), require_full=True, **options) as npu:
        session = Session(model, npu)
        for got, wanted in zip(
            session.run(feeds).values(), run_onnxruntime(model, feeds), strict=True
        ):
            np.testing.assert_allclose(got, wanted, 0, atol, strict=True)
    return session.plan


def q(g, x, scale=0.05, point=0):
    return g.op("QuantizeLinear", x, np.float32(scale), np.int8(point))


def dq(g, x, scale=0.05, point=0):
    return g.op("DequantizeLinear", x, np.float32(scale), np.int8(point))


def conv(g, x):
    weights = np.random.default_rng(0).integers(-127, 128, (8, 8, 1, 1), np.int8)
    return dq(g, q(g, g.op("Conv", x, dq(g, weights, 0.003))))


def bytes_of(*shape):
    return np.random.default_rng(1).integers(-128, 128, shape, np.int8)


@pytest.mark.parametrize(("axis", "index"), [(0, 3), (2, -1)])
def test_a_gather_by_a_number_is_a_slice(axis, index):
    g = OnnxGraph()
    model = g.build(g.op("Gather", g.input("x", [5, 1, 4]), np.int64(index), axis=axis))
    assert "GATHER" not in operations(on("nnapi-1.3", model, {"x": floats(5, 1, 4)}))


def test_the_last_step_of_a_sequence_is_a_slice_on_a_chip_with_no_gather():
    g = OnnxGraph()
    last = g.op("Gather", dq(g, g.input("x", [1, 6, 4], "int8")), np.int64(-1), axis=1)
    assert "SLICE" in operations(on("ethos-u55", g.build(q(g, last)), {"x": bytes_of(1, 6, 4)}))


@pytest.mark.parametrize("keep", [0, 1])
def test_indices_stay_int32_from_an_arg_max_to_a_gather(keep):
    g = OnnxGraph()
    best = g.op("ArgMax", g.input("x", [3, 5]), axis=1, keepdims=keep)
    plan = on("nnapi-1.3", g.build(g.op("Gather", floats(5, 4), best), best), {"x": floats(3, 5)})
    (partition,) = plan.partitions
    assert [(c.edge, c.nodes) for c in partition.conversions] == [("output", (0,))]


def test_an_int64_input_is_checked_and_narrowed_at_the_edge():
    g = OnnxGraph()
    model = g.build(g.op("Gather", floats(9, 4), g.input("ids", [1, 3], "int64")))
    (conversion,) = (
        on("nnapi-1.3", model, {"ids": np.array([[8, 0, -2]])}).partitions[0].conversions
    )
    assert (conversion.target, conversion.nodes) == ("int32[1, 3]", (0,))
    with pytest.raises(InputError, match=r"node 0 .*4294967297"):
        Session(model, Delegate(SimulatedDevice("nnapi-1.3"))).run(np.array([[2**32 + 1, 0, 0]]))


def test_narrowed_indices_are_widened_for_a_reader_on_the_cpu_and_in_a_file():
    g, x = OnnxGraph(), floats(3, 5)
    model = g.build(g.op("Mul", g.op("ArgMax", g.input("x", [3, 5]), axis=1), np.int64(2**40)))
    npu, (wanted,) = Delegate(SimulatedDevice("nnapi-1.3")), run_onnxruntime(model, {"x": x})
    session = Session(model, npu)
    assert [node.placement for node in session.plan.nodes] == ["device", "cpu"]
    for got in (*session.run(x).values(), *LiteRt(exported(model, npu)).run([x])):
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("after_swish", [False, True])
def test_a_global_pool_is_placed_whatever_comes_before(after_swish):
    g = OnnxGraph()
    x = dq(g, g.input("x", [1, 8, 4, 4], "int8"))
    if after_swish:
        x = conv(g, x)
        gate = dq(g, q(g, g.op("Sigmoid", x), 1 / 256, -128), 1 / 256, -128)
        x = dq(g, q(g, g.op("Mul", x, gate)))
    plan = on(
        "ethos-u55", g.build(q(g, g.op("GlobalAveragePool", x))), {"x": bytes_of(1, 8, 4, 4)}, 1
    )
    assert len(plan.partitions) == 1


@pytest.mark.parametrize("op", ["HardSigmoid", "Softsign", "Softplus", "Sin", "Selu"])
def test_any_function_of_eight_bits_is_a_table(op):
    g, feeds = OnnxGraph(), {"x": np.arange(-128, 128, dtype=np.int8).reshape(1, 4, 8, 8)}
    model = g.build(q(g, g.op(op, dq(g, g.input("x", [1, 4, 8, 8], "int8"))), 1 / 255, -128))
    assert operations(on("ethos-u55", model, feeds, 1)) == ["TABLE"]
    file = exported(model)
    np.testing.assert_allclose(
        LiteRt(file).run([feeds["x"]])[0], run_onnxruntime(model, feeds)[0], 0, 1
    )
    if op == "HardSigmoid":
        assert Session(
            file, Delegate(SimulatedDevice("ethos-u55"), require_full=True)
        ).plan.partitions


def test_a_float_hard_sigmoid_is_a_line_and_a_clamp():
    g = OnnxGraph()
    plan = on(
        "nnapi-1.3", g.build(g.op("HardSigmoid", g.input("x", [2, 9]))), {"x": floats(2, 9) * 4}
    )
    assert operations(plan) == ["MUL", "ADD", "MAXIMUM", "MINIMUM"]


def test_dynamically_quantized_products_are_qd8_layers():
    g, feeds = OnnxGraph(), {"x": floats(1, 5, 16)}
    values, scale, point = g.op("DynamicQuantizeLinear", g.input("x", [1, 5, 16]), outputs=3)
    sums = (g.op("MatMulInteger", values, bytes_of(16, n), point, np.int8(0)) for n in (4, 6))
    model = g.build(
        *(g.op("Mul", g.op("Cast", y, to=1), g.op("Mul", scale, np.float32(0.002))) for y in sums)
    )
    plan = on("xnnpack", model, feeds, 0.03)
    assert operations(plan) == ["DYNAMIC_QUANTIZE", "FULLY_CONNECTED", "FULLY_CONNECTED"]
    assert all(node.exact for node in on("reference", model, feeds).nodes)


def test_the_edges_of_a_qdq_model_are_conversions_on_the_host():
    g = OnnxGraph()
    model = g.build(conv(g, dq(g, q(g, g.input("x", [1, 8, 4, 4])))))
    plan = on("ethos-u55", model, {"x": floats(1, 8, 4, 4)}, 0.051)
    assert [node.id for node in plan.nodes if node.placement == "host"] == [0, 5]
    npu = Delegate(SimulatedDevice("ethos-u55"))
    assert not reports.explain(model, npu).blockers
    (row,) = reports.estimate(model, npu).nodes
    assert (row.op, row.fused) == ("Conv", (1, 2, 4))
