"""`compile` for a chip that takes ONNX."""

import hashlib
import json
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import delegate
from delegate import ConfigError, UnsupportedError, reports
from delegate.testing import ModelBuilder
from tests.support.hexagon import chain_of, qdq_convolutions, run_on_htp, served
from tests.support.litert import LiteRt
from tests.support.onnx_graphs import OnnxGraph, run_onnxruntime

IMAGE = {"x": np.random.default_rng(1).normal(size=(1, 4, 8, 8)).astype(np.float32)}


@pytest.fixture(scope="module")
def cpu():
    with served("onnxruntime") as (_, npu):
        yield npu


@pytest.fixture(scope="module")
def htp():
    with served("hexagon-v75") as (_, npu):
        yield npu


@pytest.fixture(scope="module")
def whole(htp):
    return delegate.compile(qdq_convolutions(), htp)


def test_a_tflite_model_becomes_an_onnx_file_with_its_scales_in_the_manifest(cpu, tmp_path):
    b = ModelBuilder()
    x = b.input("x", [1, 4], np.int8, scale=0.5, zero_point=-3)
    model = b.build(b.op("ADD", x, x, scale=2, zero_point=7))
    firmware = delegate.compile(model, cpu, name="sum")
    firmware.save(tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "manifest.json",
        "sum.onnx",
    ]
    values = np.int8([[-99, -3, 5, 77]])
    got = run_onnxruntime(firmware.files["sum.onnx"], {"x": values})
    np.testing.assert_array_equal(got, LiteRt(model).run([values]))
    facts = firmware.to_dict()
    edges = [*facts["inputs"], *facts["outputs"]]
    assert [(x["scales"], x["zero_points"]) for x in edges] == [([0.5], [-3]), ([2], [7])]
    assert {node["op"] for entry in facts["op_map"] for node in entry["nodes"]} == {"ADD"}
    assert (facts["memory"], facts["cycles"]) == (None, None)
    assert "no binary of its own" in str(firmware)
    assert "Memory" not in str(firmware)


def test_only_an_untouched_folder_of_ours_is_replaced(cpu, tmp_path):
    delegate.compile(chain_of("Neg"), cpu, name="old").save(tmp_path / "out")
    firmware = delegate.compile(SimpleNamespace(content=chain_of("Abs")), cpu)
    firmware.save(tmp_path / "out")
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == firmware.files
    (tmp_path / "out/net.onnx").write_bytes(chain_of("Exp"))
    with pytest.raises(ConfigError, match="has been edited"):
        firmware.save(tmp_path / "out")


@pytest.mark.parametrize("option", [{"sram": 2**20}, {"inputs": np.ones((2, 4))}, {"mean": 1}])
def test_options_for_a_board_are_refused(cpu, option):
    with pytest.raises(ConfigError, match=f"{next(iter(option))}: a file for onnxruntime has no"):
        delegate.compile(chain_of("Neg"), cpu, **option)


@pytest.mark.slow
def test_the_compiled_file_runs_on_htp_alone_as_its_source_does(whole):
    facts, content, source = whole.to_dict(), whole.files["net.onnx"], qdq_convolutions()
    assert [node.op_type for node in onnx.load_from_string(content).graph.node] == ["EPContext"]
    assert (facts["left_to_cpu"], facts["model_bytes"]) == ([], len(content))
    assert facts["source"]["sha256"] == hashlib.sha256(source).hexdigest()
    assert "/" not in json.dumps(facts["options"])
    (got,) = run_on_htp(content, facts["options"], IMAGE)
    np.testing.assert_array_equal(got, run_on_htp(source, facts["options"], IMAGE)[0])
    assert np.ptp(got) > 1
    np.testing.assert_allclose(got, run_onnxruntime(source, IMAGE)[0], atol=0.1)


@pytest.mark.slow
def test_the_same_bytes_come_again_from_this_server_and_from_another(whole, htp, cli, tmp_path):
    assert delegate.compile(qdq_convolutions(), htp).files == whole.files
    (tmp_path / "model.onnx").write_bytes(qdq_convolutions())
    status, out, _ = cli(
        "compile --device hexagon-v75 -o", tmp_path / "out", tmp_path / "model.onnx"
    )
    assert (status, "htp_arch=75" in out) == (0, True)
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == whole.files


@pytest.mark.slow
def test_a_compiled_file_is_said_to_be_one(whole, htp):
    for function in (delegate.compile, reports.explain, reports.check, delegate.Session):
        with pytest.raises(UnsupportedError, match="already compiled by an execution provider"):
            function(whole.files["net.onnx"], htp)


@pytest.mark.slow
def test_nodes_that_are_left_to_the_cpu_are_listed_and_still_run(htp):
    model, x = chain_of("Sigmoid", "Acos", "Sigmoid"), {"x": np.ones((2, 4), np.float32)}
    firmware = delegate.compile(model, htp)
    facts = firmware.to_dict()
    assert [(each["operator"], each["op"]) for each in facts["left_to_cpu"]] == [(1, "Acos")]
    assert [each["placement"] for each in facts["op_map"]] == ["device", "host", "device"]
    got = run_on_htp(firmware.files["net.onnx"], facts["options"], x, fallback=True)
    np.testing.assert_allclose(got, run_onnxruntime(model, x), atol=5e-3)


def strided_convolutions(opset=21):
    """They share their input and their weights, and one has a constant from a node."""
    graph = OnnxGraph(opset)
    x = graph.op("Identity", graph.op("Tanh", graph.input("x", [1, 1, 11, 14])))
    weights = graph.op("Neg", np.linspace(-1, 1, 9, dtype=np.float32).reshape(1, 1, 3, 3))
    first, second = (graph.op("Conv", x, weights, np.float32([b]), strides=[3, 3]) for b in (0, 1))
    return graph.build(graph.op("Identity", first), graph.op("Tanh", second))


def int8_pad():
    b = ModelBuilder()
    x = b.input("x", [1, 3, 2, 4], np.int8, scale=0.1, zero_point=-69)
    padded = b.op("PAD", b.op("RELU", x), np.int32([[0, 0], [1, 1], [0, 3], [0, 0]]))
    return b.build(b.op("ADD", padded, padded, scale=0.2, zero_point=-69))


@pytest.mark.slow
def test_what_the_back_end_gets_wrong_stays_on_the_cpu_in_the_compiled_file(htp):
    rng = np.random.default_rng(0)
    floats = rng.normal(size=(1, 1, 11, 14)).astype(np.float32)
    integers = rng.integers(-128, 128, (1, 3, 2, 4), np.int8)
    for model, x, op, wanted in [
        (
            strided_convolutions(),
            floats,
            "Conv",
            run_onnxruntime(strided_convolutions(), {"x": floats}),
        ),
        (int8_pad(), integers, "Pad", LiteRt(int8_pad()).run([integers])),
    ]:
        firmware = delegate.compile(model, htp)
        facts, content = firmware.to_dict(), firmware.files["net.onnx"]
        assert {each["op"] for each in facts["left_to_cpu"] if "Linear" not in each["op"]} == {op}
        assert {op, "EPContext"} <= {n.op_type for n in onnx.load_from_string(content).graph.node}
        with pytest.raises(Exception, match="fallback to CPU EP has been explicitly disabled"):
            run_on_htp(content, facts["options"], {"x": x})
        got = run_on_htp(content, facts["options"], {"x": x}, fallback=True)
        np.testing.assert_allclose(got, wanted, atol=0.02)


@pytest.mark.slow
def test_no_file_is_written_that_could_be_wrong_or_is_all_on_the_cpu(htp):
    strided = strided_convolutions(opset=10)
    with pytest.raises(UnsupportedError, match=r"node 3 .*strided convolution of floats wrongly"):
        delegate.compile(strided, htp)
    with pytest.raises(UnsupportedError, match="takes none of its nodes"):
        delegate.compile(chain_of("Acos"), htp)


@pytest.mark.slow
def test_require_full_holds_the_compiler_to_it(htp, cli, tmp_path):
    (tmp_path / "model.onnx").write_bytes(chain_of("Sigmoid", "Acos"))
    command = "compile --device hexagon-v75 --require-full -o"
    status, _, err = cli(command, tmp_path / "out", tmp_path / "model.onnx")
    assert (status, "(Acos)" in err, (tmp_path / "out").exists()) == (1, True, False)
