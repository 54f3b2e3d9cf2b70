"""ONNX's quantization ops and integer products, against ONNX Runtime."""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, ModelError, Session
from tests.planner.devices import placements
from tests.rules.test_fusion import integers
from tests.support.onnx_graphs import OnnxGraph, operations, run_onnxruntime

F = np.float32


def compared(op, operands, fed, device="reference", outputs=1, **attributes):
    """The plan of one node whose operands at the positions `fed` are inputs. Results are equal."""
    g = OnnxGraph()
    inputs = {f"x{i}": np.asarray(operands[i]) for i in fed}
    names = {name: g.input(name, x.shape, x.dtype) for name, x in inputs.items()}
    given = (names.get(f"x{i}", x) for i, x in enumerate(operands))
    results = g.op(op, *given, outputs=outputs, **attributes)
    model = g.build(*([results] if outputs == 1 else results))
    session = Session(model, Delegate(SimulatedDevice(device), on_error="raise"))
    found = session.run(inputs).values()
    for array, wanted in zip(found, run_onnxruntime(model, inputs), strict=True):
        np.testing.assert_array_equal(array, wanted, strict=True)
    assert placements(session.plan) == ["device"]
    return session.plan


@pytest.mark.parametrize("fed", [[0], [0, 1, 2]], ids=["constant", "at run time"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [((), {}), ((6,), {"axis": -2}), ((2, 6, 3), {"axis": 2, "block_size": 4})],
    ids=["tensor", "axis", "blocked"],
)
def test_quantize_and_dequantize(shape, attributes, dtype, fed):
    scales = np.random.default_rng(0).choice(F([0.5, 3, 0.1, 0.001]), shape)
    zero_points = np.asarray(integers(shape, dtype) // 2, dtype)
    real = (np.arange(120, dtype=F).reshape(2, 6, 10) - 60) * F(0.75)
    compared("QuantizeLinear", [real, scales, zero_points], fed, **attributes)
    stored = integers(real.shape, dtype)
    compared("DequantizeLinear", [stored, scales, zero_points], fed, **attributes)


def test_dequantize_int32():
    compared("DequantizeLinear", [integers((3, 5), "int32"), F(0.3)], [0])


@pytest.mark.parametrize(
    "x", [F([[-1.5, 0.3], [2, 7]]), F([1, 2]), F([-3, -1]), F([0, 0])], ids=str
)
def test_dynamic_quantize(x):
    compared("DynamicQuantizeLinear", [x], [0], outputs=3)


def test_sums_past_what_float32_holds_are_exact():
    a, b = integers((2, 3001), "uint8") | 224, integers((3001, 3), "uint8") | 224
    compared("MatMulInteger", [a, b, np.uint8(1), np.uint8([2, 0, 5])], [0, 2])
    x, w = integers((1, 301, 4, 4), "uint8") | 224, integers((2, 301, 3, 3), "uint8") | 224
    compared("ConvInteger", [x, w, np.uint8(3), np.uint8(1)], [0, 2], pads=[1, 1, 0, 0])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(
    "scales", [F(0.0041), F([0.0041, 0.0063, 0.0029])], ids=["one", "channels"]
)
def test_qlinear_ops_are_integer_operations(scales, dtype):
    def operands(x, w):
        zeros = np.zeros(scales.shape, np.int8)
        x, w = integers(x, dtype), integers(w)
        return [x, F(0.021), dtype(7), w, scales, zeros, F(0.053), dtype(90)]

    convolution = [*operands((1, 2, 5, 5), (3, 2, 3, 3)), np.int32([100, -2000, 7])]
    plan = compared("QLinearConv", convolution, [0], "ethos-u55", pads=[1, 1, 1, 1])
    assert operations(plan) == ["CONV_2D"]
    product = operands((4, 8), (8, 3))
    assert operations(compared("QLinearMatMul", product, [0], "ethos-u55")) == ["FULLY_CONNECTED"]
    compared("QLinearConv", convolution, range(9))
    compared("QLinearMatMul", product, range(8))


@pytest.mark.parametrize(
    ("scales", "attributes"),
    [(F([1, 2]), {}), (F([1, 2, 3]), {"axis": 5}), (F([[1, 2, 3]] * 2), {"block_size": 2})],
)
def test_scales_that_do_not_fit_name_the_node(scales, attributes):
    g = OnnxGraph()
    with pytest.raises(ModelError, match=r"node 0 .*\(QuantizeLinear\)"):
        Session(g.build(g.op("QuantizeLinear", g.input("x", [2, 3]), scales, **attributes)))
