"""Devices that fail, wrong models, closing, and what must never crash the process."""

import subprocess
import sys

import ai_edge_litert
import numpy as np
import onnx.parser
import pytest

from accelerator_server import SimulatedDevice
from delegate import (
    ConfigError,
    Delegate,
    DelegateError,
    Device,
    DeviceError,
    FallbackWarning,
    InputError,
    ModelError,
    UnsupportedError,
)
from delegate.litert import LiteRtDelegate
from delegate.testing import ModelBuilder
from tests.litert.interpreters import Plugged, assert_same, chain, floats, placements, recurrent
from tests.support.data import ROOT
from tests.support.litert import LiteRt

X = floats(2, 3)


@pytest.fixture
def stateful():
    builder = ModelBuilder()
    return builder.build(recurrent(builder, builder.input("x", [2, 3]))[0])


def test_a_server_killed_between_two_invokes_loses_nothing(stateful, accelerator):
    with Delegate(accelerator.address) as npu:
        plug_in = LiteRtDelegate(stateful, npu)
        plugged, plain = Plugged(stateful, plug_in), LiteRt(stateful)
        assert_same(plugged, plain, X)
        accelerator.crash()
        with pytest.warns(FallbackWarning):
            assert_same(plugged, plain, X)
    assert [(event.call, event.nodes) for event in plug_in.fallbacks] == [("execute", (0,))]
    assert plug_in.error is None


def test_under_raise_invoke_fails_and_the_error_is_kept(stateful, accelerator):
    accelerator.fail("execute", "OP_FAILED", message="100%s broken %n", call=2)
    with Delegate(accelerator.address, on_error="raise") as npu:
        plug_in = LiteRtDelegate(stateful, npu)
        plugged, plain = Plugged(stateful, plug_in), LiteRt(stateful)
        assert_same(plugged, plain, X)
        with pytest.raises(RuntimeError, match="100%s broken %n"):
            plugged.run([X])
        assert isinstance(plug_in.error, DeviceError)
        assert (plug_in.error.code, plug_in.error.nodes) == ("OP_FAILED", (0,))
        assert_same(plugged, plain, X)
    assert plug_in.fallbacks == []


def test_a_failure_to_prepare_moves_only_the_node_at_fault(accelerator):
    accelerator.fail("prepare", op="TANH")
    model = chain("RELU", "TANH")
    with Delegate(accelerator.address) as npu:
        plug_in = LiteRtDelegate(model, npu)
        with pytest.warns(FallbackWarning, match="TANH"):
            assert_same(Plugged(model, plug_in), LiteRt(model), X)
    assert placements(plug_in) == [("RELU", "device"), ("TANH", "cpu")]
    assert [list(call.ops) for call in accelerator.calls("execute")] == [["RELU"]]
    with Delegate(accelerator.address, on_error="raise") as npu:
        plug_in = LiteRtDelegate(model, npu)
        with pytest.raises(RuntimeError, match="TANH"):
            Plugged(model, plug_in).run([X])
    assert plug_in.error.nodes == (1,)


def test_a_failed_query_leaves_the_model_to_litert(accelerator):
    accelerator.fail("supported_operations")
    model = chain("RELU")
    with Delegate(accelerator.address) as npu:
        with pytest.warns(FallbackWarning):
            plug_in = LiteRtDelegate(model, npu)
        assert_same(Plugged(model, plug_in), LiteRt(model), X)
    assert plug_in.plan.nodes[0].reasons[0].code == "device_failed"
    with Delegate(accelerator.address, on_error="raise") as npu, pytest.raises(DeviceError):
        LiteRtDelegate(model, npu)


@pytest.mark.parametrize("failing", ["the constructor", "the interpreter"])
@pytest.mark.parametrize("code", ["DEAD_OBJECT", "RESOURCE_EXHAUSTED_TRANSIENT"])
@pytest.mark.filterwarnings("ignore::delegate.FallbackWarning")
def test_a_new_interpreter_gets_the_device_once_a_failure_has_passed(code, failing, accelerator):
    builder = ModelBuilder()
    x = builder.input("x", [2, 3])
    # LiteRT cuts it otherwise than a Session, so the interpreter makes a query of its own.
    model = builder.build(builder.op("ADD", builder.op("RELU", x), builder.op("TANH", x)))
    with Delegate(accelerator.address, exclude=["TANH"]) as npu:
        plug_in = LiteRtDelegate(model, npu) if failing == "the interpreter" else None
        accelerator.fail("supported_operations", code)
        plug_in = plug_in or LiteRtDelegate(model, npu)
        if failing == "the interpreter":
            assert_same(Plugged(model, plug_in), LiteRt(model), X)
        assert {where for _, where in placements(plug_in)} == {"cpu"}
        accelerator.heal()
        assert_same(Plugged(model, plug_in), LiteRt(model), X)
    assert placements(plug_in) == [("RELU", "device"), ("TANH", "cpu"), ("ADD", "device")]
    assert (len(plug_in.fallbacks), len(accelerator.calls("execute"))) == (1, 2)


@pytest.mark.parametrize("raised", [ZeroDivisionError("a bug"), KeyboardInterrupt("a bug")])
def test_no_exception_crosses_a_callback(raised, mocker):
    device = mocker.Mock(spec=Device, wraps=SimulatedDevice())
    device.execute.side_effect = raised
    plug_in = LiteRtDelegate(chain("RELU"), Delegate(device))
    with pytest.raises(RuntimeError, match="a bug"):
        Plugged(chain("RELU"), plug_in).run([X])
    assert plug_in.error is raised


def test_shapes_that_the_model_cannot_take_name_the_node(npu):
    builder = ModelBuilder()
    model = builder.build(builder.op("ADD", builder.input("x", [2, 3]), floats(3)))
    plug_in = LiteRtDelegate(model, npu)
    plugged = Plugged(model, plug_in)
    with pytest.raises(RuntimeError, match=r"node 0 .*\(ADD\)"):
        plugged.run([floats(2, 4)])
    assert isinstance(plug_in.error, InputError)
    assert_same(plugged, LiteRt(model), X)


def test_closing_frees_the_models_and_later_calls_fail(accelerator):
    model = chain("RELU")
    with Delegate(accelerator.address) as npu:
        with LiteRtDelegate(model, npu) as closed:
            plugged = Plugged(model, closed)
            plugged.run([X])
        with pytest.raises(RuntimeError, match="LiteRtDelegate is closed"):
            plugged.run([X])
        with pytest.raises((RuntimeError, ValueError), match="LiteRtDelegate is closed"):
            Plugged(model, closed)
        plugged = Plugged(model, LiteRtDelegate(model, npu))
        plugged.run([X])
        assert len(accelerator.calls("release")) == 1
    with pytest.raises(RuntimeError, match="the Delegate is closed"):
        plugged.run([X])
    with pytest.raises(DelegateError, match="the Delegate is closed"):
        LiteRtDelegate(model, npu)


def adding(values=(1, 2, 3), dtype=np.float32, graphs=1, name="x", op="ADD", **options):
    builder = ModelBuilder()
    for graph in [builder, *(builder.subgraph() for _ in range(graphs - 1))]:
        x = graph.input(name, [2, 3], dtype)
        graph.output(
            graph.op(op, x, graph.constant(values, dtype, name=name), name=name, **options)
        )
    return builder.build()


@pytest.mark.parametrize(
    ("given", "other", "difference"),
    [
        (adding(), chain("RELU", "NEG"), "has 2 nodes, not 1"),
        (adding(), adding(op="MUL"), "node 0 is MUL"),
        (adding(), adding(dtype=np.int32), "tensor 0 is of type int32"),
        (adding(), adding([1]), r"tensor 1 has the shape \(1,\)"),
        (adding(), adding([1, 2, 4]), "weights, options or names differ"),
        (adding(name=""), adding([1, 2, 4], name=""), "weights, options or names differ"),
        (adding(activation="RELU6"), adding(activation="RELU"), "options"),
        (adding(name="x" * 100_000), adding(), "names differ"),
        (adding(graphs=2), adding(), "number of subgraphs"),
        (adding(), adding(graphs=2), "another model"),
    ],
    ids=range(10),
)
def test_another_model_is_a_clear_error(given, other, difference, npu):
    plug_in = LiteRtDelegate(given, npu)
    with pytest.raises((RuntimeError, ValueError), match=difference):
        Plugged(other, plug_in)
    assert isinstance(plug_in.error, ModelError)
    assert_same(Plugged(given, plug_in), LiteRt(given), X)


def test_bad_arguments(npu, tmp_path):
    with pytest.raises(ConfigError, match="must be a Delegate"):
        LiteRtDelegate(adding(), "reference")
    with pytest.raises(ConfigError, match=r"such as Delegate\('reference'\)"):
        LiteRtDelegate(adding(), None)
    with pytest.raises(ModelError, match=r"absent\.tflite: cannot read it"):
        LiteRtDelegate(tmp_path / "absent.tflite", npu)


def test_other_formats_are_sent_to_a_session(npu, tmp_path):
    graph = tmp_path / "graph.nnef"
    graph.write_text("version 1.0; graph g(x) -> (y) { x = external(shape = [2]); y = relu(x); }")
    text = '<ir_version: 8, opset_import: ["": 17]> g(float[2] x) => (float[2] y) { y = Relu(x) }'
    for model in (tmp_path, onnx.parser.parse_model(text).SerializeToString()):
        with pytest.raises(ModelError, match="only TFLite files; run this one in a Session"):
            LiteRtDelegate(model, npu)


@pytest.mark.parametrize("version", ["2.5.0", "2.4.10", "2.2.0"])
def test_an_unknown_version_is_refused(version, npu, monkeypatch):
    monkeypatch.setattr(ai_edge_litert, "__version__", version)
    with pytest.raises(UnsupportedError, match=f"2.3.0 and 2.4.1, but {version} is installed"):
        LiteRtDelegate(adding(), npu)


def in_a_child(*arguments):
    command = [sys.executable, "-m", "tests.litert.hazards", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "Exception ignored" not in done.stderr
    return done.stdout.splitlines()


@pytest.mark.slow
def test_other_layouts_are_an_error_and_no_crash():
    errors = in_a_child("layouts")
    assert len(errors) == 6
    assert all("other C layouts" in error or "another model" in error for error in errors), errors


@pytest.mark.slow
def test_500_rounds_in_every_order_neither_crash_nor_leak():
    (line,) = in_a_child("rounds")
    ran, kernels, models, objects, files = map(int, line.split())
    assert (ran, kernels, models, files) == (500, 0, 0, 0)
    assert objects < 250


@pytest.mark.slow
def test_everything_may_still_be_alive_at_exit(address):
    assert in_a_child("exit", address) == ["ran"]
