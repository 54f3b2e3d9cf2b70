"""The planner has every rule that `export` has, and a rewritten graph is a graph like any other."""

import re

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, Session, export, fit
from delegate.formats import load_model
from delegate.formats.tflite import model as tflite_reader
from delegate.graph.linking import model_of
from delegate.planner.planning import Planning
from delegate.planner.writing.fittable import Fittable
from tests.support.litert import LiteRt
from tests.support.onnx_graphs import OnnxGraph, run_onnxruntime
from tests.support.onnx_models import floats

X = floats(2, 5, 8) / 4
ONLY_AFTER_A_REWRITE = {
    "Tan": lambda g, x: g.op("Tan", x),
    "Cosh": lambda g, x: g.op("Cosh", x),
    "Sinh": lambda g, x: g.op("Sinh", x),
    "Erf": lambda g, x: g.op("Erf", x),
    "GRU": lambda g, x: g.op("GRU", x, floats(1, 12, 8) / 3, floats(1, 12, 4) / 2, hidden_size=4),
}


@pytest.mark.parametrize("name", ONLY_AFTER_A_REWRITE)
def test_what_is_on_the_device_after_export_is_there_without_it(name, tmp_path):
    g = OnnxGraph()
    model = g.build(ONLY_AFTER_A_REWRITE[name](g, g.input("x", list(X.shape))))
    export(model, tmp_path / "m.tflite")
    (wanted,) = run_onnxruntime(model, {"x": X})
    for form in (tmp_path / "m.tflite", model):
        session = Session(form, Delegate(SimulatedDevice("xnnpack"), require_full=True))
        (got,) = session.run(X).values()
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)
    assert session.plan.nodes[0].lowering[0] == "legalize"
    assert session.plan.nodes[0].exact == (name != "Erf")


def test_a_loop_is_no_lowering():
    g, steps = OnnxGraph(), floats(40, 1, 8)
    x = g.input("x", list(steps.shape))
    model = g.build(g.op("GRU", x, floats(1, 12, 8), floats(1, 12, 4), hidden_size=4))
    assert Session(model, Delegate(SimulatedDevice("xnnpack"))).plan.partitions == ()


def conv_norm_relu():
    g, ones = OnnxGraph(), np.ones(4, "f")
    x = g.op("Conv", g.input("x", [1, 3, 6, 6]), floats(4, 3, 3, 3))
    return g.build(g.op("Relu", g.op("BatchNormalization", x, ones * 2, ones, ones, ones)))


def test_a_rewritten_graph_prints_plans_and_runs_with_its_origins():
    source = Fittable(Planning(load_model(conv_norm_relu()), None))
    before, conv, after = source.graph.steps
    assert (conv.op, conv.attributes["activation"], conv.origins) == ("CONV_2D", "RELU", {0, 1, 2})
    assert source.graph.writer(conv.reads[0]) is before
    assert source.graph.readers(conv.outputs[0]) == [after]
    assert re.search(r"\[1, 4, 4, 4] = CONV_2D\(.*\)  # from 0, 1, 2\n", str(source.graph))
    x = floats(1, 3, 6, 6)
    session = Session(model_of(source.graph), Delegate(SimulatedDevice("xnnpack")))
    assert [node.placement for node in session.plan.nodes] == ["device"] * 3
    (got,), (wanted,) = session.run(x).values(), run_onnxruntime(conv_norm_relu(), {"x": x})
    np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_a_step_keeps_its_id_through_a_rewrite_of_its_operands():
    graph = Fittable(Planning(load_model(conv_norm_relu()), None)).graph
    (x,), (y,) = graph.input_values, graph.steps[0].outputs
    changed = graph.with_steps(graph.steps[1:]).substituted({y.key: x})
    assert [step.id for step in changed.steps] == [step.id for step in graph.steps[1:]]
    assert len({step.id for step in graph.steps}) == 3


def test_a_fit_parses_only_its_source_and_its_result(mocker, tmp_path):
    export(conv_norm_relu(), tmp_path / "m.tflite")
    parse = mocker.spy(tflite_reader, "unpack")
    npu = Delegate(SimulatedDevice("ethos-u55"))
    fitted = fit(tmp_path / "m.tflite", npu, floats(20, 1, 3, 6, 6))
    parsed = [bytes(call.args[0]) for call in parse.call_args_list]
    assert parsed == [(tmp_path / "m.tflite").read_bytes(), fitted.content]


@pytest.mark.parametrize(("weight", "op", "number"), [(10, "Mul", -3.4e38), (1e-10, "Div", 1e-39)])
def test_a_fold_that_would_overflow_is_not_made(weight, op, number, tmp_path):
    g, x = OnnxGraph(), np.float32([[0, 1e-3]])
    product = g.op("MatMul", g.input("x", [1, 2]), np.eye(2, dtype="f") * weight)
    model = g.build(g.op(op, product, np.float32(number)))
    export(model, tmp_path / "m.tflite")
    (got,) = LiteRt(tmp_path / "m.tflite").run([x])
    np.testing.assert_allclose(got, run_onnxruntime(model, {"x": x})[0], rtol=1e-4)
