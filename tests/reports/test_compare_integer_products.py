"""ONNX Runtime is an exact reference for integer products, also where its own sums saturate."""

import numpy as np
import onnx
import pytest

from delegate.reports import compare
from tests.support.onnx_graphs import OnnxGraph, run_onnxruntime
from tests.support.onnx_models import model_bytes, parse

F = np.float32
RNG = np.random.default_rng(0)
RUNTIME = {"domain": "com.microsoft"}


def large(dtype, *shape):
    """Values so near the top of their range that two products pass 16 bits."""
    top = np.iinfo(dtype).max
    return RNG.integers(top - 20, top, shape, dtype, endpoint=True)


A, B = large(np.uint8, 3, 8), large(np.int8, 8, 6)
IMAGE, FILTERS = large(np.uint8, 1, 8, 3, 3), large(np.int8, 6, 8, 2, 2)
SCALES, ZEROS = np.linspace(0.01, 0.02, 6, dtype=F), np.zeros(6, np.int8)
LEFT, OUT = (F(0.02), np.uint8(3)), (F(1.31), np.uint8(1))
PRODUCTS = [
    ("MatMulInteger", [A, B], {}),
    ("MatMulInteger", [A, B, np.uint8(3), np.int8([-128, 127, 0, 1, -1, 5])], {}),
    ("MatMulInteger", [B.T, A.T], {}),
    ("ConvInteger", [IMAGE, FILTERS], {}),
    ("ConvInteger", [FILTERS, large(np.uint8, 2, 8, 2, 2), np.int8(-3)], {"pads": [1] * 4}),
    ("QLinearMatMul", [A, *LEFT, B, SCALES, ZEROS, *OUT], {}),
    ("QLinearMatMul", [B.T, F(0.02), np.int8(1), B, SCALES, ZEROS, F(1.31), np.int8(0)], {}),
    ("QLinearConv", [IMAGE, *LEFT, FILTERS, SCALES, ZEROS, *OUT], {}),
    ("QGemm", [A, *LEFT, B, SCALES, ZEROS], RUNTIME),
    ("MatMulIntegerToFloat", [A, B, F(0.02), SCALES], RUNTIME),
    ("DynamicQuantizeMatMul", [A.astype(F), B, SCALES], RUNTIME),
    (
        "QAttention",
        [A[np.newaxis], B, SCALES, F(0.002), F(0.001)],
        {"num_heads": 1, **RUNTIME},
    ),
    (
        "MatMulNBits",
        [RNG.standard_normal((3, 32), F), RNG.integers(0, 256, (6, 1, 16), np.uint8), SCALES],
        {"K": 32, "N": 6, "block_size": 32, "accuracy_level": 4, **RUNTIME},
    ),
]


def assert_no_node_is_blamed(model, inputs):
    assert compare(model, None, inputs, against="onnxruntime").first_divergence is None


@pytest.mark.parametrize(("op", "operands", "attributes"), PRODUCTS, ids=[p[0] for p in PRODUCTS])
def test_compare_does_not_blame_a_right_product(op, operands, attributes):
    g, x = OnnxGraph(), operands[0]
    y = g.op(op, g.input("x", x.shape, x.dtype), *operands[1:], **attributes)
    assert_no_node_is_blamed(g.build(y), {"x": x})


SQUARE = "(uint8[3, 8] a, int8[8, 6] b, bool c) => (int32[3, 6] y)"
PLACES = {
    "weights that are an input": f"g {SQUARE} {{ y = MatMulInteger(a, b) }}",
    "computed weights": f"g {SQUARE} {{ t = Identity(b) y = MatMulInteger(a, t) }}",
    "a branch": f"""g {SQUARE} {{
        y = If(c) <
            then_branch = t () => (int32[3, 6] u) {{ w = Identity(b) u = MatMulInteger(a, w) }},
            else_branch = e () => (int32[3, 6] v) {{ v = MatMulInteger(a, b) }}>
    }}""",
    "a function": f"""g {SQUARE} {{ y = local.product(a, b) }}
        <domain: "local", opset_import: ["": 18]>
        product (p, q) => (r) {{ r = MatMulInteger(p, q) }}""",
}


@pytest.mark.parametrize("text", PLACES.values(), ids=PLACES)
def test_a_product_is_exact_wherever_it_is(text):
    model, inputs = model_bytes(text), {"a": A, "b": B, "c": np.array(True)}
    (found,) = run_onnxruntime(model, inputs)
    np.testing.assert_array_equal(found, A.astype(np.int32) @ B.astype(np.int32), strict=True)
    assert_no_node_is_blamed(model, inputs)


def test_weights_that_an_op_of_the_runtime_writes():
    g = OnnxGraph()
    same = F(1), np.int8(0)
    weights = g.op("QLinearLeakyRelu", g.input("b", B.shape, B.dtype), *same, *same, **RUNTIME)
    model = g.build(g.op("MatMulInteger", g.input("a", A.shape, A.dtype), weights))
    result = compare(model, None, {"a": A, "b": B}, against="onnxruntime")
    assert result.first_divergence is None
    assert result.nodes[-1].error.is_zero


def test_weights_in_external_data(tmp_path):
    model = parse("g (uint8[3, 8] a) => (int32[3, 6] y) { y = MatMulInteger(a, b) }", b=B)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert_no_node_is_blamed(tmp_path / "m.onnx", {"a": A})
