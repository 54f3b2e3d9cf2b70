"""Small files that ask for endless time or memory, and the memory that closing gives back."""

import gc
import tracemalloc
from contextlib import contextmanager

import numpy as np
import onnx
import pytest

from accelerator_server import SimulatedDevice, serve
from delegate import Delegate, DelegateError, Session
from delegate.formats.onnx import nodes
from delegate.testing import ModelBuilder
from tests.server.samples import eventually
from tests.support.onnx_graphs import OnnxGraph

HEADER = '<ir_version: 10, opset_import: ["": 21, "own": 1]>'


def parse(text):
    return onnx.parser.parse_model(HEADER + text).SerializeToString()


@contextmanager
def traced():
    """Gives a function for the bytes in use and their peak. No cycle is collected meanwhile."""
    gc.disable()
    tracemalloc.start()
    try:
        yield tracemalloc.get_traced_memory
    finally:
        tracemalloc.stop()
        gc.enable()


def test_constants_that_are_too_large_together_are_never_made():
    g = OnnxGraph()
    x = g.input("x", [1])
    fills = [g.op("ConstantOfShape", np.array([250_000_000])) for _ in range(12)]
    model = g.build(*(g.op("ReduceMax", g.op("Add", fill, x)) for fill in fills))
    with traced() as memory:
        with pytest.raises(DelegateError, match="for all together"):
            Session(model)
        assert memory()[1] < 2**26


def test_functions_are_counted_before_they_are_expanded(mocker):
    recipe = mocker.spy(nodes, "_inlined")
    functions = [
        f'<domain: "own", opset_import: ["": 21, "own": 1]> f{n} (x) => (y)'
        f"{{ t = own.f{n + 1}(x) u = own.f{n + 1}(t) v = own.f{n + 1}(u) y = own.f{n + 1}(v) }}"
        for n in range(12)
    ]
    last = '<domain: "own", opset_import: ["": 21]> f12 (x) => (y) { y = Relu(x) }'
    model = parse("g (float[1] x) => (float[1] y) { y = own.f0(x) }" + "".join(functions) + last)
    with pytest.raises(DelegateError, match="expand"):
        Session(model)
    assert not recipe.called


def loop(body):
    return parse(
        "g (float[n] x) => (float[m] y) { yes = Constant<value = bool {1}>()"
        ' y = Loop("", yes, x) <body = b (int64 i, bool go, float[k] v) => (bool on, float[j] w)'
        f" {{ on = Identity(go) w = {body} }}> }}"
    )


@pytest.mark.slow
def test_an_endless_loop_is_found_without_a_call_for_each_iteration(accelerator):
    with Delegate(accelerator.address) as npu:
        session = Session(loop("Neg(v)"), npu, max_loop_iterations=20_000)
        with pytest.raises(DelegateError, match="limit of 20,000 iterations"):
            session.run(np.ones(2, np.float32))
    assert 0 < len(accelerator.calls("execute")) < 2000


def test_a_loop_that_doubles_a_tensor_is_stopped_early():
    session = Session(loop("Concat<axis = 0>(v, v)"))
    with traced() as memory:
        with pytest.raises(DelegateError, match="grows 2 times in an iteration"):
            session.run(np.ones(2, np.float32))
        assert memory()[1] < 2**28


def tflite_layer(weights):
    b = ModelBuilder()
    return b.build(b.op("FULLY_CONNECTED", b.input("x", [1, 1000]), weights, None))


def onnx_layer(weights):
    g = OnnxGraph()
    return g.build(g.op("Relu", g.op("Gemm", g.input("x", [1, 1000]), weights, transB=1)))


@pytest.mark.parametrize("layer", [tflite_layer, onnx_layer])
@pytest.mark.parametrize("remote", [False, True])
def test_close_frees_the_weights_on_both_ends(layer, remote, tmp_path):
    weights, path = np.ones((2000, 1000), np.float32), tmp_path / "model"
    path.write_bytes(layer(weights))
    with serve(SimulatedDevice()) as server, Delegate(server.address) as npu:
        Session(path, npu).close()  # imports what it needs
        with traced() as memory:
            with Session(path, npu if remote else None) as session:
                session.run(weights[:1])
                assert memory()[0] > weights.nbytes
            assert eventually(lambda: memory()[0] < weights.nbytes / 2), memory()
    assert session.plan.nodes
