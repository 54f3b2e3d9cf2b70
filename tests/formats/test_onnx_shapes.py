"""Shapes that ONNX graphs compute stay proven, and composites fold, split and fall back whole."""

import tracemalloc

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, Device, Session
from delegate.formats import load_model
from delegate.graph.shape_inference import ShapeInference
from tests.support.onnx_models import agrees, floats, model_bytes, placements

EXTENTS = """
    s = Shape(x)
    zero = Constant <value = int64 {0}> ()
    one = Constant <value = int64 {1}> ()
    first = Constant <value = int64[1] {0}> ()
    n0 = Gather(s, zero)
    m0 = Gather(s, one)
    n = Unsqueeze(n0, first)
    m = Unsqueeze(m0, first)
"""
LISTS = {"two": [2], "three": [3], "unit": [1], "rest": [-1], "far": [2**63 - 1]}
COMPUTED = {
    "t = Concat <axis = 0> (m, n, two, three) y = Reshape(x, t)": ("m", "n", 2, 3),
    "t = Concat <axis = 0> (first, rest, two) y = Reshape(x, t)": ("n", "3*m", 2),
    "t = Concat <axis = 0> (first, first, two, three) y = Reshape(x, t)": ("n", "m", 2, 3),
    "k = Mul(n, m) t = Concat <axis = 0> (k, rest) y = Reshape(x, t)": ("m*n", 6),
    "t = Concat <axis = 0> (m, n) y = ConstantOfShape(t)": ("m", "n"),
    "t = Concat <axis = 0> (n, unit, m, unit) y = Expand(x, t)": ("n", "n", "m", 6),
    """t = Concat <axis = 0> (two, n, rest, rest) e = Equal(t, rest) w = Where(e, unit, t)
       y = Expand(x, w)""": (2, "n", "m", 6),
    "r = Range(zero, m0, one) y = Cast <to = 1> (r)": ("m",),
    "t = Concat <axis = 0> (unit, n, two) y = Tile(x, t)": ("n", "m*n", 12),
    "y = Flatten <axis = 1> (x)": ("n", "6*m"),
    "y = Unsqueeze(x, unit)": ("n", 1, "m", 6),
    "t = Concat <axis = 0> (first, n, first, m, first, two) y = Pad(x, t)": ("m+n", "m+n", 8),
    """p = Slice(table, first, m, first) y = Add(x, p)""": ("n", "m", 6),
}


def computing(body, shape="n, m, 6"):
    text = f"g (float[{shape}] x) => (y) {{ {EXTENTS} {body} }}"
    return model_bytes(text.replace("(y)", "(float[] y)"), table=floats(9, 6), **LISTS)


@pytest.mark.parametrize(("body", "shape"), COMPUTED.items(), ids=range(len(COMPUTED)))
def test_a_computed_shape_is_proven(body, shape, npu):
    session = agrees(computing(body), npu, *({"x": floats(n, m, 6)} for n, m in [(2, 5), (4, 1)]))
    assert session.outputs[0].shape == shape


@pytest.mark.slow
@pytest.mark.parametrize("body", COMPUTED, ids=range(len(COMPUTED)))
def test_at_static_shapes_its_arithmetic_is_folded(body, profile):
    with Delegate(profile(dynamic_shapes=False), require_full=True) as static:
        session = agrees(computing(body), static, {"x": floats(2, 5, 6)}, {"x": floats(3, 2, 6)})
    assert {node.placement for node in session.plan.nodes[:-1]} == {"folded"}


def test_a_reshape_by_minus_one_keeps_the_inputs_own_dim(npu):
    model = model_bytes(
        "g (float[8, n, 16, 4] x) => (float[] y) { r = Reshape(x, shape) y = MatMul(x, r) }",
        shape=[-1, 4, 128],
    )
    session = agrees(model, npu, *({"x": floats(8, n, 16, 4)} for n in (3, 1, 8)))
    assert [node.output_shapes for node in session.plan.nodes] == [
        (("n", 4, 128),),
        ((8, "n", 16, 128),),
    ]


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pads_may_crop(mode, npu):
    text = f'g (float[n, m] x) => (float[] y) {{ y = Pad <mode = "{mode}"> (x, pads) }}'
    session = agrees(model_bytes(text, 19, pads=[-1, 2, 1, -2]), npu, {"x": floats(4, 6)})
    assert session.outputs[0].shape == ("n", "m")


@pytest.mark.slow
def test_slices_clamp_as_onnx_runtimes_do(npu):
    rng = np.random.default_rng(0)
    for _ in range(40):
        start, end, step = *rng.integers(-8, 8, (2, 1)), rng.choice([-3, -1, 1, 2], 1)
        text = "g (float[n, 2] x) => (float[] y) { y = Slice(x, start, end, axis, step) }"
        model = model_bytes(text, start=start, end=end, axis=[0], step=step)
        agrees(model, npu, {"x": floats(5, 2)}, {"x": floats(1, 2)})


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 13, 18, 21])
def test_ops_keep_their_meaning_at_every_opset(opset, npu):
    text = """g (float[n, 4] x) => (float[] y) {
        a = Softsign(x) b = Selu(a) c = HardSigmoid(b) d = Dropout(c) e, f = Split <axis = 1 %s> (d)
        h = ReduceLogSumExp(e) i = Clip(f) j = ReduceL2 <keepdims = 0> (i) y = Mean(e, h, j)
    }""" % (", num_outputs = 2" if opset >= 18 else "")
    agrees(
        model_bytes(text if opset > 7 else text.replace("e, h, j", "e, f"), opset),
        npu,
        {"x": floats(3, 4)},
    )


def test_one_refused_piece_returns_the_whole_node_to_the_cpu(profile):
    model = model_bytes("g (float[n] x) => (float[] y) { t = Softsign(x) y = Abs(t) }")
    with Delegate(profile(without=["DIV"])) as delegate:
        session = agrees(model, delegate, {"x": floats(7)})
    assert placements(session) == {"Softsign": {"cpu"}, "Abs": {"device"}}
    assert "DIV" in session.plan.nodes[0].reasons[0].message


def test_a_traced_shape_may_cross_a_partitions_edge(address):
    model = computing("t = Concat <axis = 0> (m, n, two, three) y = Reshape(x, t)")
    for excluded in ("Shape", "Concat", "Reshape"):
        with Delegate(address, exclude=[excluded]) as delegate:
            session = agrees(model, delegate, {"x": floats(2, 5, 6)}, {"x": floats(3, 1, 6)})
        assert placements(session)[excluded] == {"cpu"}


def test_derived_weights_are_computed_once_and_transposed_ones_are_not_copied():
    weights = floats(512, 512)
    text = """g (float[n, 512] x) => (y) { y = local.Dense(x, w) }
        <domain: "local", opset_import: ["": 18]>
        Dense (x, w) => (y) {
            t = Transpose(w) a = Abs(w) b = Neg(a) c = Exp(b) h = MatMul(x, t) y = MatMul(h, c)
        }"""
    (graph,) = load_model(model_bytes(text, w=weights)).graphs
    tracemalloc.start()
    try:
        first = ShapeInference.solved(graph, {})
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        second = ShapeInference.of(graph, {graph.inputs[0]: (3, 512)})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert first.decomposed.keys() == second.decomposed.keys() == {0}
    assert weights.nbytes <= held <= peak < 1.5 * weights.nbytes


def test_queries_do_not_grow_with_the_node_count(mocker):
    def queries(count):
        body = " ".join(f"t{i + 1} = Softsign(t{i})" for i in range(count))
        device = mocker.Mock(spec=Device, wraps=SimulatedDevice("reference"))
        session = Session(
            model_bytes(f"g (float[n] t0) => (t{count}) {{ {body} }}"), Delegate(device)
        )
        assert placements(session) == {"Softsign": {"device"}}
        return device.supported_operations.call_count

    assert queries(100) == queries(2)
