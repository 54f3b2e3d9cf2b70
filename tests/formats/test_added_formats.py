"""A format that an extension adds, and how a file's format is chosen."""

import gzip
import json

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import ConfigError, Delegate, ModelError, Session, UnsupportedError, extend
from delegate.formats import load_model, registry
from delegate.testing import ModelBuilder
from tests.support.exported import exported
from tests.support.onnx_graphs import OnnxGraph

CONVERTERS = {
    "scale": lambda emit, x, factor: x * factor,
    "wave": lambda emit, x: emit(extend.ops.Sin(), x) + x,
}
TOY = {
    "inputs": {"x": ["batch", 3]},
    "constants": {"w": [1, 2, 3]},
    "nodes": [["scale", ["x", "w"], ["scaled"]], ["wave", ["scaled"], ["y"]]],
    "outputs": ["y"],
}
X = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)
Y = np.sin(X * [1, 2, 3]) + X * [1, 2, 3]


def read_toy(content, graph):
    document = json.loads(content[content.index(b"{") :])
    for name, shape in document["inputs"].items():
        graph.input(name, shape)
    for name, values in document["constants"].items():
        graph.constant(name, np.float32(values))
    for op, inputs, outputs in document["nodes"]:
        graph.node(op, CONVERTERS.get(op), inputs, outputs)
    for name in document["outputs"]:
        graph.output(name)


def toy(mark=b"TOY", **changes):
    return mark + json.dumps(TOY | changes).encode()


@pytest.fixture(autouse=True)
def toy_format(monkeypatch):
    monkeypatch.setattr(registry, "FORMATS", dict(registry.FORMATS))
    marks = (b"TOY", b"\x08")  # the second is how ONNX starts too
    extend.reads_format("Toy", recognizes=lambda start: start.startswith(marks), suffixes=[".toy"])(
        read_toy
    )


def test_its_nodes_are_placed_and_run(profile):
    npu = Delegate(SimulatedDevice(profile(without=["SIN"])))
    placed = [(node.op, node.placement) for node in npu.plan(toy()).nodes]
    assert placed == [("scale", "device"), ("wave", "cpu")]
    with Session(toy(), npu) as session:
        np.testing.assert_allclose(session.run(X)["y"], Y, atol=1e-6)


def test_it_can_be_exported():
    with Session(exported(toy(inputs={"x": [2, 3]}))) as session:
        np.testing.assert_allclose(session.run(X)["y"], Y, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "mark"), [("m.nnef", b"TOY"), ("m.TOY", b"unmarked"), ("m.toy", b"\x08")]
)
def test_a_file_is_known_by_its_content_and_then_by_its_suffix(tmp_path, name, mark):
    (path := tmp_path / name).write_bytes(toy(mark))
    assert load_model(path).op_names == {"scale", "wave"}


def test_built_in_formats_keep_their_files(tmp_path):
    b, g = ModelBuilder(), OnnxGraph()
    (path := tmp_path / "m.toy").write_bytes(b.build(b.op("SIN", b.input("x", [2]))))
    assert load_model(path).graphs[0].nodes[0].op == "SIN"
    assert load_model(g.build(g.op("Sin", g.input("x", [2])))).graphs[0].nodes[0].op == "Sin"


def test_an_archive_with_pytorchs_suffix_is_not_taken_for_nnef(tmp_path):
    (path := tmp_path / "m.pt").write_bytes(gzip.compress(b"weights"))
    with pytest.raises(ModelError, match="pickle"):
        load_model(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"TOY{", "cannot read it as Toy: JSONDecodeError"),
        (toy(outputs=[]), "it has no outputs"),
        (toy(outputs=["z"]), '"z" is read before it is defined'),
        (toy(constants={"x": [1]}), '"x" is defined twice'),
        (toy(inputs={"x": [-2]}), 'the tensor "x"'),
        (toy(nodes=[["wave", ["x"], []]]), "a wave has no output"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (path := tmp_path / "m.toy").write_bytes(content)
    with pytest.raises(ModelError, match=rf"m\.toy: .*{message}"):
        load_model(path)


def test_a_node_without_a_converter_is_unsupported():
    with pytest.raises(UnsupportedError, match="twist is not supported"):
        Session(toy(nodes=[["twist", ["x"], ["y"]]]))


def test_custom_ops_are_not_ignored():
    with pytest.raises(ConfigError, match="cannot replace wave"):
        load_model(toy(), {"wave": np.sin})


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("onnx", {"suffixes": [".x"]}, "called onnx already"),
        ("New", {}, "needs recognizes or suffixes"),
        ("New", {"suffixes": ".new"}, "must be a list"),
    ],
)
def test_a_bad_registration_is_refused(name, options, message):
    with pytest.raises(ConfigError, match=message):
        extend.reads_format(name, **options)(read_toy)
