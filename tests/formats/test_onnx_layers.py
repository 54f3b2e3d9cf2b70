"""ONNX's products, normalization and transforms, with dynamic dims and at old opsets."""

import numpy as np
import pytest

from delegate import ModelError, Session
from tests.support.onnx_graphs import OnnxGraph, run_onnxruntime
from tests.support.onnx_layers import Layer, floats

EACH_AXIS = {0: {0: "n", 1: "c", 2: "h", 3: "w"}}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    ("a", "b", "op"),
    [
        ((3, 4), (4, 5), "FULLY_CONNECTED"),
        ((2, 3, 4), (4, 5), "FULLY_CONNECTED"),
        ((4,), (4, 5), "FULLY_CONNECTED"),
        ((2, 3, 4), (4,), "BATCH_MATMUL"),
        ((4,), (2, 4, 5), "BATCH_MATMUL"),
        ((4,), (4,), "BATCH_MATMUL"),
        ((2, 1, 3, 4), (5, 4, 1), "BATCH_MATMUL"),
    ],
)
def test_mat_mul(npu, rng, a, b, op):
    named = {0: {axis: f"d{axis}" for axis in range(len(a) - 1)}}
    assert op in Layer("MatMul", [floats(rng, *a), floats(rng, *b)], named=named).check(npu)


@pytest.mark.parametrize("c", [(), (5,), (1, 5), (3, 1), (3, 5)])
@pytest.mark.parametrize(
    "attributes", [{}, {"transB": 1, "beta": 0.5}, {"transA": 1, "alpha": 2.0}]
)
def test_gemm_with_constant_weights(npu, rng, attributes, c):
    a, b = floats(rng, 3, 4), floats(rng, 4, 5)
    inputs = [a.T if "transA" in attributes else a, b.T if "transB" in attributes else b]
    ops = Layer("Gemm", [*inputs, floats(rng, *c)], attributes, 7).check(npu)
    assert "FULLY_CONNECTED" in ops
    assert ("ADD" not in ops) == (c[-1:] == (5,) and c != (3, 5) and "alpha" not in attributes)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("iji->j", [(3, 2, 3)]),
        ("i,j", [(2,), (3,)]),
        ("bA", [(2, 3)]),
        ("ij,ij->", [(2, 1), (2, 3)]),
        ("abc, cd -> d", [(2, 3, 4), (4, 5)]),
    ],
)
@pytest.mark.parametrize("named", [{}, {0: {0: "n"}}])
def test_einsum(npu, rng, equation, shapes, named):
    inputs = [floats(rng, *shape) for shape in shapes]
    layer = Layer("Einsum", inputs, {"equation": equation}, named=named)
    layer.check(npu, [np.einsum(equation, *inputs)])


@pytest.mark.parametrize("equation", ["ij,jk", "i", "ij->k", "ij->ii", "i.j", "...ijk"])
def test_a_bad_equation_is_explained(npu, rng, equation):
    with pytest.raises(ModelError, match="equation"):
        Session(Layer("Einsum", [floats(rng, 2, 3)], {"equation": equation}).model(), npu)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("attributes", [{}, {"axis": 0}, {"axis": -2}])
def test_softmax_and_its_relatives(npu, rng, op, opset, attributes):
    Layer(op, [floats(rng, 2, 3, 4, 5)], attributes, opset, named=EACH_AXIS).check(npu)


@pytest.mark.parametrize(
    ("op", "opset", "parameters", "attributes"),
    [
        ("BatchNormalization", 7, [(6,)] * 4, {}),
        ("BatchNormalization", 7, [(6, 4, 5)] * 4, {"spatial": 0}),
        ("BatchNormalization", 15, [(6,)] * 4, {"epsilon": 0.1}),
        ("InstanceNormalization", 7, [(6,)] * 2, {}),
        ("LayerNormalization", 17, [(5,)] * 2, {}),
        ("LayerNormalization", 17, [(4, 5)], {"axis": 2}),
        ("GroupNormalization", 21, [(6,)] * 2, {"num_groups": 3}),
        ("RMSNormalization", 23, [(5,)], {}),
        ("MeanVarianceNormalization", 9, [], {}),
        ("LpNormalization", 7, [], {"axis": 1, "p": 1}),
        ("LpNormalization", 7, [], {}),
        ("LRN", 7, [], {"size": 3, "alpha": 0.5}),
    ],
)
def test_normalization(npu, rng, op, opset, parameters, attributes):
    inputs = [floats(rng, 2, 6, 4, 5), *(abs(floats(rng, *shape)) + 0.1 for shape in parameters)]
    Layer(op, inputs, attributes, opset, named={0: {0: "n", 2: "h"}}).check(npu)


def test_lrn_of_an_even_size_reaches_further_up(npu, rng):
    """ONNX Runtime takes only odd sizes."""
    x = floats(rng, 2, 5, 3)
    energy = np.stack([(x[:, max(c - 1, 0) : c + 3] ** 2).sum(1) for c in range(5)], 1)
    Layer("LRN", [x], {"size": 4, "alpha": 2.0}).check(npu, [x / (1 + energy / 2) ** 0.75])


def test_float16_is_normalized_without_overflow(npu, rng):
    inputs = [(floats(rng, 1, 2, 9) * 900).astype("e"), np.ones(2, "e"), np.zeros(2, "e")]
    Layer("InstanceNormalization", inputs).check(npu, tolerance=2e-3)


@pytest.mark.parametrize("length", [None, np.array(5), np.array(12)])
@pytest.mark.parametrize(("parts", "attributes"), [(1, {"onesided": 1}), (2, {"inverse": 1})])
def test_dft(npu, rng, parts, attributes, length):
    layer = Layer("DFT", [floats(rng, 2, 8, 3, parts), length], attributes, 17)
    layer.named = {0: {0: "n", 1: "t"}}
    assert "DFT" in layer.check(npu)


def test_stft_of_any_length(npu, rng):
    inputs = [floats(rng, 2, 50, 1), np.array(6), floats(rng, 16), np.array(16)]
    Layer("STFT", inputs, opset=17, named={0: {0: "n", 1: "t"}}).check(npu)


def test_mel_weight_matrix(npu):
    inputs = [*map(np.array, (20, 256, 16000)), np.array(60, "f"), np.array(7600, "f")]
    assert "MEL_WEIGHTS" in Layer("MelWeightMatrix", inputs, opset=17, fed=range(5)).check(npu)


def test_det(npu, rng):
    assert "DETERMINANT" in Layer("Det", [floats(rng, 2, 3, 3)], named={0: {0: "n"}}).check(npu)


@pytest.mark.parametrize("opset", [10, 13])
@pytest.mark.parametrize("bounds", [{}, {"min": 0.0}, {"max": 2.0}])
def test_a_bound_that_clip_leaves_out_is_the_largest_float(npu, opset, bounds):
    g, x = OnnxGraph(opset), np.float32([-np.inf, -3, 1, 5, np.inf])
    inputs = [np.float32(bounds[name]) if name in bounds else "" for name in ("min", "max")]
    source = g.input("x", [5])
    model = g.build(g.op("Clip", source, *inputs) if opset > 10 else g.op("Clip", source, **bounds))
    with Session(model, npu) as session:
        np.testing.assert_array_equal(*session.run(x).values(), *run_onnxruntime(model, {"x": x}))
