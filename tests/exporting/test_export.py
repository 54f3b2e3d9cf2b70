"""What `export` promises of its file, on small models."""

import json

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import ConfigError, Delegate, Session, UnsupportedError, export, reports
from delegate.formats.tflite.flatbuffer import pack, unpack
from delegate.testing import ModelBuilder
from tests.rules.test_fusion import FUSED, SHAPE, Qdq
from tests.support.exported import exported, operators
from tests.support.litert import LiteRt, assert_all_close, assert_close
from tests.support.onnx_graphs import OnnxGraph, run_onnxruntime
from tests.support.onnx_models import floats, model_bytes

X = floats(2, 3, 6, 5)


def block():
    g = OnnxGraph()
    y = g.op("Conv", g.input("x", ["n", 3, 6, 5]), floats(4, 3, 3, 3), pads=[1] * 4, name="stem")
    y = g.op("BatchNormalization", y, *floats(3, 4), floats(4) ** 2, name="norm")
    return g.build(g.op("Conv", g.op("Relu", y, name="act"), floats(2, 4, 1, 1), name="head"))


def agrees(model, *inputs, **options):
    content = exported(model, **options)
    names = [info.name for info in Session(model).inputs]
    wanted = run_onnxruntime(model, dict(zip(names, inputs, strict=True)))
    for got, expected in zip(LiteRt(content).run(inputs), wanted, strict=True):
        assert_close(got, expected)
    assert_all_close(Session(content).run(list(inputs)), wanted)
    return content


def test_a_block_is_fused_and_keeps_its_names_and_open_dims():
    content = agrees(block(), X)
    assert operators(content) == ["TRANSPOSE", "CONV_2D", "CONV_2D", "TRANSPOSE"]
    interpreter = LiteRt(content).interpreter
    assert interpreter.get_signature_list() == {
        "serving_default": {"inputs": ["x"], "outputs": ["t3_0"]}
    }
    assert interpreter.get_input_details()[0]["shape_signature"].tolist() == [-1, 3, 6, 5]
    assert Session(exported(block(), input_shapes={"x": X.shape})).inputs[0].shape == X.shape


def test_channels_last_changes_the_edges_and_says_so(cli, tmp_path):
    (tmp_path / "m.onnx").write_bytes(block())
    status, out, _ = cli("export --channels-last -o", tmp_path / "m.tflite", tmp_path / "m.onnx")
    assert (status, 'now last in "x" and "t3_0"' in out) == (0, True)
    assert operators((tmp_path / "m.tflite").read_bytes()) == ["CONV_2D"] * 2
    (got,) = LiteRt(tmp_path / "m.tflite").run([X.transpose(0, 2, 3, 1).copy()])
    assert_close(got.transpose(0, 3, 1, 2), *run_onnxruntime(block(), {"x": X}))


def test_reports_name_the_original_nodes_even_after_a_second_export(npu, tmp_path):
    content = exported(exported(block()))
    found = reports.explain(content, npu)
    assert [node.name for node in found.plan.nodes[1].originals] == ["stem", "norm", "act"]
    assert 'node 1 "norm" (BatchNormalization)' in str(found.follow(1))
    assert "BatchNormalization" in json.dumps(reports.compare(content, npu).to_dict())
    reports.write_html(found, tmp_path / "page.html")
    assert "BatchNormalization" in (tmp_path / "page.html").read_text()


def test_a_map_that_no_longer_fits_its_file_is_ignored():
    model = unpack(exported(block()))
    model.subgraphs[0].outputs = model.subgraphs[0].operators.pop().inputs[:1]
    assert not any(node.originals for node in Session(pack(model)).plan.nodes)


def test_one_error_lists_what_tflite_lacks_and_no_file_is_left(tmp_path):
    g = OnnxGraph()
    x = g.input("x", [2, 2])
    model = g.build(g.op("Det", x, name="a"), g.op("Exp", g.op("Cast", x, to=11), name="b"))
    with pytest.raises(UnsupportedError, match=r'(?s)2 nodes.*"a".*DETERMINANT.*"b".*float64'):
        export(model, tmp_path / "m.tflite")
    assert list(tmp_path.iterdir()) == []


def test_the_model_is_not_written_over(tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(content := exported(block()))
    with pytest.raises(ConfigError, match="it is an input"):
        export(path, path)
    assert path.read_bytes() == content


def test_a_device_s_lowerings_in_the_whole_model_and_in_one_partition(profile):
    b = ModelBuilder()
    weights = b.constant(np.int8([[1, -2, 3], [4, 5, -6]]), scale=0.5)
    y = b.op(
        "SQUARED_DIFFERENCE", b.op("FULLY_CONNECTED", b.input("x", [1, 3]), weights, None), 1.0
    )
    model, x = b.build(b.op("NEG", b.op("SIN", y))), floats(1, 3)
    npu = Delegate(SimulatedDevice(profile(without=["SQUARED_DIFFERENCE", "SIN"])))
    lowered = ["DEQUANTIZE", "FULLY_CONNECTED", "SUB", "MUL"]
    whole, first = exported(model, npu), exported(model, npu, partition=0)
    assert (operators(whole), operators(first)) == ([*lowered, "SIN", "NEG"], lowered)
    assert_all_close(Session(model, npu).run(x), LiteRt(whole).run([x]))
    assert_close(-np.sin(*LiteRt(first).run([x])), *LiteRt(whole).run([x]))
    with pytest.raises(ConfigError, match="no partition 2: the plan has 2"):
        exported(model, npu, partition=2)


@pytest.mark.parametrize("steps", [3, "t"])
@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_a_recurrent_layer_keeps_no_state_between_runs(op, gates, steps):
    g = OnnxGraph()
    x, weights = g.input("x", [steps, 2, 4]), (floats(2, 5 * gates, 4), floats(2, 5 * gates, 5))
    model = g.build(*g.op(op, x, *weights, hidden_size=5, direction="bidirectional", outputs=2))
    content = agrees(model, floats(3, 2, 4))
    assert ("WHILE" in operators(content)) == (steps == "t")
    runtime = LiteRt(content)
    assert_close(runtime.run([floats(3, 2, 4)])[0], runtime.run([floats(3, 2, 4)])[0], 0)


@pytest.mark.parametrize("count", [1, 4])
def test_a_loop_that_stacks_its_results(count):
    text = """g (int64 n, float[2] x) => (float[2] y, float[k, 2] all) {
        yes = Constant<value = bool {1}>()
        y, all = Loop(n, yes, x) <body = b (int64 i, bool go, float[2] v)
            => (bool on, float[2] w, float[2] r) { on = Identity(go) w = Add(v, x)
            r = Neg(w) }> }"""
    assert "WHILE" in operators(agrees(model_bytes(text), np.array(count), floats(2)))


def test_an_nnef_variable_keeps_its_value_between_runs(tmp_path):
    nnef = pytest.importorskip("nnef")
    (tmp_path / "graph.nnef").write_text(
        "version 1.0; graph g(x) -> (y) { x = external(shape = [2]);"
        " v = variable(shape = [2], label = 'v'); s = add(v, x); y = update(v, s); }"
    )
    with (tmp_path / "v.dat").open("wb") as file:
        nnef.write_tensor(file, np.float32([1, 2]))
    runtime = LiteRt(exported(tmp_path))
    assert [runtime.run([np.float32([1, 1])])[0].tolist() for _ in range(2)] == [[2, 3], [3, 4]]


@pytest.mark.parametrize("op", ["Erf", "Softplus", "Asinh", "Sinh", "Atanh", "Tan", "Asin"])
def test_a_formula_is_precise_near_zero_and_far_from_it(op):
    sizes = np.logspace(-6, -0.01 if op in ("Atanh", "Asin", "Tan") else 1.5, 200)
    g, x = OnnxGraph(), np.concatenate([sizes, -sizes]).astype(np.float32)
    model = g.build(g.op(op, g.input("x", x.shape)))
    (got,), (wanted,) = LiteRt(exported(model)).run([x]), run_onnxruntime(model, {"x": x})
    np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=1e-12)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("name", FUSED)
def test_a_quantized_group_is_within_a_step(name, dtype):
    g = Qdq(dtype)
    model = g.build(g.q(FUSED[name][0](g)))
    x = np.random.default_rng(0).integers(0, 256, SHAPE).astype(dtype)
    (got,), (wanted,) = LiteRt(exported(model)).run([x]), run_onnxruntime(model, {"x": x})
    assert np.abs(got.astype(int) - wanted).max() <= 1
