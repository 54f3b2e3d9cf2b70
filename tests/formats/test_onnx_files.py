"""Reading ONNX files: what they may leave out, what they may point to, and what is refused."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from delegate import Delegate, DelegateError, InputError, ModelError, Session, UnsupportedError
from tests.support.onnx_graphs import OnnxGraph
from tests.support.onnx_models import agrees, floats, model_bytes, parse, placements

SCALE = "g (float[n, 4] x) => (float[n, 4] y) { y = Mul(x, w) }"
MODEL = model_bytes(SCALE, w=floats(4))


def test_the_format_is_found_from_the_content(tmp_path, npu):
    (path := tmp_path / "misnamed.tflite").write_bytes(MODEL)
    (node,) = agrees(path, npu, {"x": floats(3, 4)}).plan.nodes
    assert (node.op, node.name, node.placement) == ("Mul", "y", "device")


def test_a_file_that_is_cut_short_is_a_model_error():
    for length in range(len(MODEL) - 12):  # the opset of "local" comes last, and is not needed
        with pytest.raises(ModelError):
            Session(MODEL[:length])


@pytest.mark.slow
def test_damage_anywhere_gives_one_of_our_errors_or_a_model_that_runs():
    original = model_bytes(
        """g (float[2, 4] x, bool c) => (y) {
            s = Shape(x)
            t = Transpose <perm = [1, 0]> (x)
            r = Reshape(t, s)
            y = If (c) <then_branch = a () => (p) { p = Mul(r, w) },
                        else_branch = b () => (q) { q = Softsign(r) }>
        }""",
        w=floats(4),
    )
    refused = 0
    for position in range(len(original)):
        for bits in (0x01, 0x08, 0x80):
            damaged = bytearray(original)
            damaged[position] ^= bits
            try:
                Session(damaged).run([floats(2, 4), np.array(True)])
            except DelegateError:
                refused += 1
    assert len(original) < refused < 3 * len(original)


def test_initializers_listed_as_inputs_are_constants(npu):
    model = model_bytes(SCALE.replace("x)", "x, float[4] w)", 1), 7, w=floats(4))
    assert [info.name for info in agrees(model, npu, {"x": floats(2, 4)}).inputs] == ["x"]


def test_named_dimensions_are_shown_and_enforced():
    session = Session(
        model_bytes(
            "g (float[batch, ?] a, float[batch, ?] b) => (y) { y = Concat <axis=1> (a, b) }"
        )
    )
    assert [info.shape for info in session.inputs] == [("batch", "d0"), ("batch", "d1")]
    assert session.outputs[0].shape == ("batch", "d0+d1")
    with pytest.raises(InputError, match='axis 0 to equal axis 0 of "a"'):
        session.run([floats(2, 3), floats(3, 3)])


@pytest.mark.parametrize("name", ["?", "None", "-1"])
def test_a_name_that_means_unknown_ties_nothing(name):
    model = parse("g (float[a, b] x) => (y) { y = Neg(x) }")
    for dim in model.graph.input[0].type.tensor_type.shape.dim:
        dim.dim_param = name
    assert Session(model.SerializeToString()).run(floats(2, 3))["y"].shape == (2, 3)


def test_declared_inner_shapes_are_not_trusted(npu):
    text = "g (float[n, 4] x) => (float[1, 4] y) <float[1, 9] t> { t = Neg(x) y = Abs(t) }"
    with Session(model_bytes(text), npu) as session:
        assert session.outputs[0].shape == ("n", 4)
        np.testing.assert_array_equal(session.run(floats(3, 4))["y"], abs(floats(3, 4)))


def test_outputs_may_be_inputs_constants_or_one_another(npu):
    text = "g (float[n, m] x) => (x, w, a, b) { a = Identity(x) b = Dropout(a) }"
    with Session(model_bytes(text, w=floats(2)), npu) as session:
        outputs = session.run(floats(2, 3))
    for name in "xab":
        np.testing.assert_array_equal(outputs[name], floats(2, 3))
    np.testing.assert_array_equal(outputs["w"], floats(2))


def test_nodes_out_of_order_are_sorted_and_a_cycle_is_refused(npu):
    text = "g (float[2] x) => (float[2] y) { y = Abs(t) t = Neg(%s) }"
    agrees(model_bytes(text % "x"), npu, {"x": floats(2)})
    with pytest.raises(ModelError, match="cycle"):
        Session(model_bytes(text % "y"))


@pytest.mark.slow
def test_every_unsupported_node_is_listed_even_after_the_first():
    model = model_bytes(
        """g (float[2, 3] x, bool c) => (y) {
            a = local.First(x)
            b = Transpose <perm = [1, 0]> (a)
            d = If (c) <then_branch = t () => (p) { k = Flatten <axis = 2> (b) p = local.Inner(k) },
                        else_branch = e () => (q) { q = Neg(b) }>
            y = StringNormalizer(d)
        }"""
    )
    with pytest.raises(UnsupportedError, match="3 unsupported nodes") as caught:
        Session(model)
    for op in ("First", "Inner", "StringNormalizer"):
        assert f"({op}): there is no converter for {op}" in str(caught.value)
    with Delegate("reference") as delegate:
        assert delegate.plan(model).nodes[1].reasons[0].code == "unknown_shape"


@pytest.mark.parametrize(
    ("text", "opset", "error", "message"),
    [
        ("(string[2] x) => (y) { y = Identity(x) }", 18, UnsupportedError, "type string"),
        ("(seq(float[2]) x) => (x) { }", 18, UnsupportedError, "type sequence"),
        ("(optional(float[2]) x) => (y) { y = Identity(x) }", 18, UnsupportedError, "optional"),
        ("(float[2] x) => (y) { y = Neg <fast = 1> (x) }", 18, UnsupportedError, '"fast"'),
        ("(float[2] x) => (y) { y = Add(x, x) }", 6, UnsupportedError, "from opset 7"),
        ("(float[2] x) => (y) { y = Neg(x) }", 999, UnsupportedError, "opset 999"),
        ("(float[n, 1] x) => (y) { y = Squeeze(x) }", 18, UnsupportedError, "input_shapes"),
        ("(float[2] x) => (y) { y = Neg(x, x) }", 18, ModelError, "2 inputs"),
        ("(float[2] x) => (y) { y = Neg(z) }", 18, ModelError, '"z" is read'),
        ("(float[2] x) => (y) { y = Neg(x) y = Abs(x) }", 18, ModelError, "defined twice"),
        ("(float[2] x) => (y) { y = Concat(x, x) }", 18, ModelError, "axis is missing"),
        ("(float[2] x) => (y) { y = Flatten <axis = 1.0> (x) }", 18, ModelError, "type INT"),
        ("(float[2] x, float[3] z) => (y) { y = Add(x, z) }", 18, ModelError, "broadcast"),
        pytest.param(  # the onnx package refuses to write this op's function
            *("(uint8[2] x) => (y) { y = Pack <bits = 9> (x) }", 29, ModelError, "Pack.: .*bits"),
            marks=pytest.mark.skipif(not onnx.defs.has("Pack"), reason="this onnx has no Pack"),
        ),
    ],
)
def test_refusals_say_why(text, opset, error, message):
    with pytest.raises(error, match=message):
        Session(model_bytes(f"g {text}", opset))


def test_a_function_is_one_node(npu):
    model = model_bytes(
        """g (float[n, 3] x) => (float[n, 3] y) { y = local.Twice <slope = 0.5> (x) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Twice <slope> (a) => (c) { b = local.Once <k: float = @slope> (a) c = local.Once(b) }
        <domain: "local", opset_import: ["": 18]>
        Once <k: float = 0.25> (a) => (c) { b = LeakyRelu <alpha: float = @k> (a) c = Neg(b) }"""
    )
    with Session(model, npu) as session:
        x = floats(5, 3)
        np.testing.assert_array_equal(session.run(x)["y"], np.where(x > 0, x / 4, x / 2))
        (node,), (partition,) = session.plan.nodes, session.plan.partitions
    assert node.op == "Twice"
    assert [(o.op, o.nodes) for o in partition.operations] == [
        ("LEAKY_RELU", (0,)),
        ("NEG", (0,)),
    ] * 2


@pytest.mark.parametrize(("last", "message"), [("F0", "nested more than"), ("", "expand to more")])
def test_functions_that_never_end_are_refused(last, message, monkeypatch):
    monkeypatch.setattr("delegate.formats.onnx.nodes.MAX_EXPANDED_NODES", 1000)
    callees = [*(f"local.F{n}" for n in range(1, 12)), f"local.{last}" if last else "Neg"]
    functions = "".join(
        f'<domain: "local", opset_import: ["": 18]> F{n} (a) => (c) {{ b = {f}(a) c = {f}(b) }}'
        for n, f in enumerate(callees)
    )
    with pytest.raises(ModelError, match=message):
        Session(model_bytes("g (float[2] x) => (y) { y = local.F0(x) }" + functions))


def test_a_custom_op_gets_its_attributes(address):
    text = "g (float[n] x) => (y) <float[n] t> { t = local.Shift <by = 2> (x) y = Neg(t) }"
    functions = {"Shift": lambda x, options: x + options["by"]}
    with Delegate(address) as delegate:
        session = Session(model_bytes(text), delegate, custom_ops=functions)
        np.testing.assert_array_equal(session.run(floats(3))["y"], -(floats(3) + 2))
    assert placements(session) == {"Shift": {"cpu"}, "Neg": {"device"}}


@pytest.fixture
def external(tmp_path):
    """Writes a model whose weights are in another file, and returns its path."""
    (folder := tmp_path / "model").mkdir()
    (folder / "inner").mkdir()
    for place in (tmp_path / "outside.bin", folder / "inner" / "w.bin"):
        place.write_bytes(bytes(8) + floats(4).tobytes())
    (folder / "link_out").symlink_to(tmp_path / "outside.bin")
    (folder / "link_in").symlink_to(folder / "inner" / "w.bin")
    (folder / "up").symlink_to(tmp_path)
    (folder / "loop").symlink_to(folder / "loop")
    os.mkfifo(folder / "pipe")

    def write(**entries):
        model = parse(SCALE, w=floats(4))
        (tensor,) = model.graph.initializer
        tensor.ClearField("raw_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in ({"location": "inner/w.bin", "offset": "8"} | entries).items():
            tensor.external_data.add(key=key, value=value.format(folder=folder))
        (folder / "m.onnx").write_bytes(model.SerializeToString())
        return folder / "m.onnx"

    return write


@pytest.mark.parametrize("entries", [{}, {"length": "16"}, {"location": "link_in"}])
def test_external_data_is_read_from_the_models_folder(external, entries):
    y = Session(external(**entries)).run(floats(2, 4))["y"]
    np.testing.assert_array_equal(y, floats(2, 4) * floats(4))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "../outside.bin", "not inside the model's folder"),
        ("location", "{folder}/inner/w.bin", "not inside the model's folder"),
        ("location", "link_out", "not inside the model's folder"),
        ("location", "up/outside.bin", "not inside the model's folder"),
        ("location", "pipe", "not a regular file"),
        ("location", "", "not a regular file"),
        ("location", "loop", "cannot be read"),
        ("location", "missing", "cannot be read"),
        ("location", "a\0b", "cannot be read"),
        ("offset", "9", "ends before byte 25"),
        ("offset", "-8", "not a count of bytes"),
        ("length", "24", "its type needs 16"),
    ],
)
def test_external_data_from_anywhere_else_is_refused(external, key, value, message):
    with pytest.raises(ModelError, match=f'm.onnx: tensor "w": .*{message}'):
        Session(external(**{key: value}))


@pytest.fixture
def snapshot(external, tmp_path):
    """The model as a Hugging Face cache keeps it: each file is a link to a blob."""
    path, repository = external(location="w.bin"), tmp_path / "hub" / "models--us--m"
    folder = repository / "snapshots" / "0123" / "onnx"
    folder.mkdir(parents=True)
    (repository / "blobs").mkdir()
    for name, source in [("m.onnx", path), ("w.bin", path.parent / "inner" / "w.bin")]:
        (repository / "blobs" / name[0]).write_bytes(source.read_bytes())
        (folder / name).symlink_to(f"../../../blobs/{name[0]}")
    return folder


def test_external_data_is_read_from_a_hugging_face_cache(snapshot):
    y = Session(snapshot / "m.onnx").run(floats(2, 4))["y"]
    np.testing.assert_array_equal(y, floats(2, 4) * floats(4))


@pytest.mark.parametrize("link", ["w.bin", "../../../blobs/w"])
def test_a_link_out_of_the_cache_is_refused(snapshot, tmp_path, link):
    (snapshot / link).unlink()
    (snapshot / link).symlink_to(tmp_path / "outside.bin")
    with pytest.raises(ModelError, match="not inside the model's folder"):
        Session(snapshot / "m.onnx")


def test_external_data_needs_a_path(external):
    with pytest.raises(ModelError, match="give the model's path, not its bytes"):
        Session(external().read_bytes())


@pytest.mark.slow
def test_only_an_onnx_file_needs_the_extra(tmp_path):
    (tmp_path / "m.onnx").write_bytes(MODEL)
    script = """
import sys, delegate, delegate.cli
from delegate.testing import ModelBuilder
builder = ModelBuilder()
delegate.Session(builder.build(builder.op("RELU", builder.input("x", [2])))).run([[1.0, 2.0]])
assert "onnx" not in sys.modules
sys.modules["onnx"] = None
try:
    delegate.Session("m.onnx")
except delegate.UnsupportedError as error:
    print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert (
        printed == "m.onnx: reading ONNX needs the onnx package: pip install 'npu-delegate[onnx]'\n"
    )


@pytest.mark.parametrize(
    ("op", "names", "attributes"), [("Mean", [""], {}), ("Concat", ["x", "", "x"], {"axis": 0})]
)
def test_a_repeated_input_cannot_be_omitted(op, names, attributes):
    graph = OnnxGraph()
    graph.input("x", [2])
    with pytest.raises(ModelError, match=f"{op}.*is missing"):
        Session(graph.build(graph.op(op, *names, **attributes)))
