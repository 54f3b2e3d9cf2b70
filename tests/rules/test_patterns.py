"""Ops that are offered whole, whether a file has them whole or spelled out."""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice, serve
from delegate import Delegate, Session
from delegate.testing import ModelBuilder
from tests.support.litert import LiteRt, assert_all_close
from tests.support.onnx_graphs import OnnxGraph, operations, run_onnxruntime

F = np.float32
RNG = np.random.default_rng(0)
X = RNG.normal(1, 2, (2, 5, 8)).astype(F)
SCALE, BIAS = RNG.normal(size=(2, 8)).astype(F)


def root(g, x, axis=-1):
    energy = g.op("ReduceMean", g.op("Pow", x, F(2)), [axis])
    return g.op("Sqrt", g.op("Add", energy, F(0.1)))


def layer_norm(g, x, axis=-1):
    gap = g.op("Sub", x, g.op("ReduceMean", x, [axis]))
    return g.op("Add", g.op("Mul", g.op("Div", gap, root(g, gap, axis)), SCALE), BIAS)


def gate(g, x, divisor=2**0.5):
    return g.op("Add", g.op("Erf", g.op("Div", x, F(divisor))), F(1))


def attention(g, x):
    scores = g.op("Div", g.op("MatMul", x, g.op("Transpose", x, perm=[0, 2, 1])), F(3))
    return g.op("MatMul", g.op("Softmax", g.op("Add", scores, BIAS[:5])), x)


CASES = [
    ("LAYER_NORM", layer_norm),
    ("LAYER_NORM", lambda g, x: g.op("LayerNormalization", x, SCALE, BIAS, epsilon=0.1)),
    ("LAYER_NORM", lambda g, x: g.op("LayerNormalization", x, X[0], axis=1)),
    ("RMS_NORM", lambda g, x: g.op("Mul", SCALE, g.op("Mul", x, g.op("Reciprocal", root(g, x))))),
    ("GELU", lambda g, x: g.op("Mul", g.op("Mul", x, gate(g, x)), F(0.5))),
    ("GELU", lambda g, x: g.op("Mul", g.op("Mul", x, F(0.5)), gate(g, x))),
    ("GELU", lambda g, x: g.op("Gelu", x)),
    ("GELU", lambda g, x: g.op("Gelu", x, approximate="tanh")),
    ("HARD_SWISH", lambda g, x: g.op("Mul", x, g.op("HardSigmoid", x, alpha=1 / 6))),
    ("ATTENTION", attention),
    ("MISH", lambda g, x: g.op("Mish", x)),
]


def placed(model, device):
    session = Session(model, device)
    assert_all_close(session.run(X), run_onnxruntime(model, {"x": X}), 1e-5)
    assert {node.placement for node in session.plan.nodes} == {"device"}
    return session.plan


def built(function):
    g = OnnxGraph()
    outputs = function(g, g.input("x", ["n", 5, 8]))
    return g.build(*([outputs] if isinstance(outputs, str) else outputs))


@pytest.mark.parametrize(("op", "function"), CASES)
def test_a_device_gets_the_op_whole_or_else_its_parts(op, function, npu, profile):
    model = built(function)
    whole = placed(model, npu)
    assert [name for name in operations(whole) if name != "TRANSPOSE"] == [op]
    with serve(SimulatedDevice(profile(without=[op]))) as server, Delegate(server.address) as small:
        parts = placed(model, small)
    assert op not in operations(parts)
    assert parts.partitions[0].nodes == whole.partitions[0].nodes


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("LAYER_NORM", lambda g, x: layer_norm(g, x, axis=1)),
        ("GELU", lambda g, x: g.op("Mul", g.op("Mul", x, gate(g, x, 1.5)), F(0.5))),
        ("GELU", lambda g, x: [y := g.op("Mul", x, gate(g, x)), g.op("Mul", y, F(0.5))]),
    ],
)
def test_what_only_looks_like_it_is_left_alone(op, function, npu):
    assert op not in operations(placed(built(function), npu))


def test_a_layer_norm_as_keras_writes_it(npu):
    b = ModelBuilder()
    x = b.input("x", X.shape)
    mean = b.op("MEAN", x, [2], keep_dims=True)
    variance = b.op("MEAN", b.op("SQUARED_DIFFERENCE", x, mean), [2], keep_dims=True)
    factor = b.op("MUL", b.op("RSQRT", b.op("ADD", variance, 0.1)), SCALE)
    model = b.build(
        b.op("ADD", b.op("MUL", x, factor), b.op("SUB", BIAS, b.op("MUL", mean, factor)))
    )
    session = Session(model, npu)
    assert_all_close(session.run(X), LiteRt(model).run([X]), 1e-5)
    assert operations(session.plan) == ["LAYER_NORM"]


@pytest.mark.parametrize(("also", "placement"), [([], "cpu"), (["ATTENTION"], "device")])
def test_a_profile_without_a_part_lacks_the_whole_unless_it_names_it(profile, also, placement):
    device = SimulatedDevice(profile(without=["BATCH_MATMUL"], also=also))
    assert Delegate(device).plan(built(attention)).nodes[-1].placement == placement
