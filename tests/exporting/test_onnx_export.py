"""What `export` promises of an ONNX file, on small models."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from accelerator_server import SimulatedDevice
from delegate import ConfigError, Delegate, ModelError, Session, export, load
from delegate.formats.onnx.writing import writer
from delegate.graph.graph import ChannelsLast, Graph, PixelScaling, Step
from delegate.graph.linking import model_of
from delegate.graph.value import Value, constant
from delegate.ir.tensors import Operand, Quantization, TensorType
from delegate.ops.layers import FullyConnected
from delegate.session.loading import parse
from delegate.testing import ModelBuilder
from tests.exporting.test_export import X, block
from tests.support.exported import exported
from tests.support.litert import LiteRt, assert_close
from tests.support.onnx_graphs import OnnxGraph
from tests.support.onnx_models import floats, model_bytes
from tests.support.written_onnx import exported_onnx, node_types, run_in_order

Q, DQ = "QuantizeLinear", "DequantizeLinear"


def agrees(model, *inputs):
    content = exported_onnx(model)
    for got, wanted in zip(run_in_order(content, inputs), run_in_order(model, inputs), strict=True):
        assert_close(got, wanted)
    return content


def edges(content):
    graph = onnx.load_from_string(content).graph
    return [
        (x.name, [d.dim_param or d.dim_value for d in x.type.tensor_type.shape.dim])
        for x in (*graph.input, *graph.output)
    ]


def quantized_layer(activation="NONE", dtype="int8", zero_point=0):
    b = ModelBuilder()
    x = b.input("x", [1, 5, 4, 3], dtype, scale=0.05)
    weights = np.random.default_rng(0).integers(-127, 127, (2, 3, 3, 3), np.int8)
    filters = b.constant(weights, scale=0.01)
    bias = b.constant([100, -100], "int32" if dtype == "int8" else "int64", scale=0.0005)
    options = {"activation": activation, "padding": "SAME", "zero_point": zero_point}
    return b.build(b.op("CONV_2D", x, filters, bias, scale=0.02, **options))


def test_a_block_is_fused_and_keeps_its_names_and_open_dims():
    content = agrees(block(), X)
    assert node_types(content) == ["Conv", "Relu", "Conv"]
    assert edges(content) == [("x", ["n", 3, 6, 5]), ("t3_0", ["n", 2, 6, 5])]
    assert [node.name for node in onnx.load_from_string(content).graph.node] == [
        "stem",
        "act",
        "head",
    ]
    assert content == exported_onnx(block())


def test_outputs_keep_their_order_even_if_they_are_inputs_or_constants():
    text = "g (float[2] b, float[2] a) => (float[2] z, float[2] a, float[2] c, float[2] y)"
    model = model_bytes(text + "{ y = Neg(b) z = Identity(y) }", c=floats(2))
    content = agrees(model, floats(2), -2 * floats(2))
    assert [name for name, _ in edges(content)] == ["b", "a", "z", "a", "c", "y"]


def test_a_transformer_keeps_its_whole_ops_and_gains_no_transpose():
    g = OnnxGraph(opset=23)
    patches = g.op("Conv", g.input("x", ["n", 3, 6, 5]), floats(4, 3, 2, 2))
    y = g.op("Transpose", g.op("Reshape", patches, [-1, 4, 20]), perm=[0, 2, 1])
    for norm in ("LayerNormalization", "RMSNormalization", "LayerNormalization"):
        inner = g.op("MatMul", g.op(norm, y, floats(4)), floats(4, 4))
        y = g.op("Add", y, g.op("Erf", g.op("Gelu", inner)))
    model = g.build(y)
    assert sorted(node_types(agrees(model, X))) == sorted(node_types(model))


def test_a_channels_last_model_has_transposes_only_at_its_edges():
    source = exported(block(), channels_last=True)
    content, x = exported_onnx(source), X.transpose(0, 2, 3, 1)
    assert node_types(content) == ["Transpose", "Conv", "Relu", "Conv", "Transpose"]
    assert_close(*run_in_order(content, [x]), *LiteRt(source).run([x]))


@pytest.mark.parametrize(
    ("options", "after"),
    [
        ({"activation": "RELU6", "zero_point": -128}, []),
        ({"activation": "RELU"}, [DQ, "Relu", Q]),
        ({"dtype": "int16"}, []),
    ],
)
def test_a_quantized_layer_is_a_group_that_takes_in_its_activation_if_it_can(options, after):
    model = quantized_layer(**options)
    content, move = exported_onnx(model), [DQ, "Transpose", Q]
    assert node_types(content) == [*move, DQ, DQ, DQ, "Conv", Q, *after, *move]
    constants = map(onnx.numpy_helper.to_array, onnx.load_from_string(content).graph.initializer)
    assert [x.dtype for x in constants if x.tolist() == [100, -100]] == [np.int32]
    x = (20 * floats(1, 5, 4, 3)).astype(options.get("dtype", "int8"))
    np.testing.assert_allclose(*run_in_order(content, [x]), *LiteRt(model).run([x]), atol=1)


def test_onnx_runtime_fuses_a_group(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    options.add_session_config_entry("session.qdqisint8allowed", "1")
    content = exported_onnx(quantized_layer("RELU", zero_point=-128))
    onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    fused = node_types((tmp_path / "fused.onnx").read_bytes())
    assert fused == ["Transpose", "QLinearConv", "Transpose"]


def test_the_writer_takes_a_model_with_unsigned_16_bits():
    def tensor(name, size, scale):
        kind = TensorType(np.dtype(np.uint16), (1, size), Quantization((scale,), (30000,)))
        return Value(name, Operand(kind, name=name))

    x, y = tensor("x", 3, 0.001), tensor("y", 2, 0.002)
    stored = np.array([[1, -2, 3], [4, 5, -6]])
    weights = constant(stored, np.int8, Quantization((0.5, 0.25), (0, 0), 0))
    inputs = (x, weights, constant([400, -800], np.int32))
    graph = Graph.of([x], [Step(FullyConnected(), inputs, (y,), origins=frozenset([0]))], [y])
    content = writer.write(model_of(graph)).content
    onnx.checker.check_model(content, full_check=True)
    assert node_types(content) == [DQ, DQ, DQ, "Gemm", Q]
    steps = np.array([[-20000, 4000, 12000]])
    wanted = (steps @ stored.T + [400, -800]) * [0.5, 0.25] / 2 + 30000
    np.testing.assert_array_equal(*run_in_order(content, [np.uint16(steps + 30000)]), wanted)


def test_a_loop_with_a_branch_in_it():
    model = model_bytes(
        """g (int64 count, float[n] x) => (float[n] last, float[m, n] all) {
            last, all = Loop(count, , x) <body = b (int64 i, bool go, float[n] v)
                => (bool on, float[n] w, float[n] row) {
                on = Identity(go)
                early = Less(i, two)
                w = If(early) <then_branch = t () => (float[n] a) { a = Add(v, x) },
                               else_branch = e () => (float[n] s) { s = Sin(v) }>
                row = Neg(w)
            }>
        }""",
        two=np.int64(2),
    )
    assert "Loop" in node_types(agrees(model, np.array(4), floats(3)))


def test_a_spectrum_s_magnitude_needs_no_complex_numbers():
    b = ModelBuilder()
    spectrum = b.op("RFFT2D", b.input("x", [2, 3, 6]), np.int32([4, 8]), dtype="complex64")
    flat = b.op("RESHAPE", spectrum, np.int32([2, 20]))
    model = b.build(
        *(b.op(part, flat, dtype="float32") for part in ("COMPLEX_ABS", "REAL", "IMAG"))
    )
    inputs = [floats(2, 3, 6)]
    results = run_in_order(exported_onnx(model), inputs)
    for got, wanted in zip(results, LiteRt(model).run(inputs), strict=True):
        assert_close(got, wanted)


def test_one_error_names_each_node_and_nothing_is_written(cli, tmp_path):
    b = ModelBuilder()
    x = b.input("x", [3])
    y = b.op("MATRIX_DIAG", b.op("NEG", b.op("ATAN2", x, x, name="angle")), name="spread")
    (tmp_path / "m.tflite").write_bytes(b.build(y))
    status, _, err = cli("export -o", tmp_path / "m.onnx", tmp_path / "m.tflite")
    assert (status, [path.name for path in tmp_path.iterdir()]) == (2, ["m.tflite"])
    assert "ONNX cannot express 2 nodes" in err
    assert 'node 0 "angle" (ATAN2): ONNX has no ATAN2' in err
    assert 'node 2 "spread" (MATRIX_DIAG): ONNX has no MATRIX_DIAG' in err


def test_a_device_s_lowerings_in_the_whole_model_and_in_one_partition(profile):
    b = ModelBuilder()
    x = b.input("x", [1, 3])
    model, x = b.build(b.op("SIN", b.op("LEAKY_RELU", x, alpha=0.25))), floats(1, 3)
    npu = Delegate(SimulatedDevice(profile(without=["LEAKY_RELU", "SIN"])))
    whole, first = exported_onnx(model, npu), exported_onnx(model, npu, partition=0)
    assert (node_types(whole), node_types(first)) == (["PRelu", "Sin"], ["PRelu"])
    assert_close(*run_in_order(whole, [x]), *LiteRt(model).run([x]))
    assert_close(np.sin(*run_in_order(first, [x])), *LiteRt(model).run([x]))


def test_a_note_says_that_quantized_weights_now_meet_floats(tmp_path):
    b = ModelBuilder()
    weights = b.constant(np.int8([[1, -2, 3], [4, 5, -6]]), scale=0.5)
    model = b.build(b.op("FULLY_CONNECTED", b.input("x", [1, 3]), weights, None))
    result = export(model, tmp_path / "m.onnx")
    assert "now compute in float" in str(result)
    assert node_types(result.path.read_bytes()) == [DQ, "Gemm"]


def originals(content):
    return [[each.name for each in node.originals] for node in parse(content).model.graphs[0].nodes]


def test_reports_name_the_original_nodes_until_another_tool_edits_the_graph():
    content = exported_onnx(block())
    assert originals(content) == [["stem", "norm", "act"], ["stem", "norm", "act"], ["head"]]
    assert originals(exported_onnx(content)) == originals(content)
    edited = onnx.load_from_string(content)
    edited.graph.node[0].output[0] = edited.graph.node[1].input[0] = "renamed"
    assert originals(edited.SerializeToString()) == [[], [], []]


def with_a_pixel_scaling(version, scaling):
    model = onnx.load_from_string(block())
    entry = json.dumps({"format_version": version, **scaling._asdict()})
    onnx.helper.set_model_props(model, {"npu-delegate pixel scaling": entry})
    return model.SerializeToString()


def test_the_pixel_scaling_and_the_layout_record_carry_over_in_both_directions():
    scaling = PixelScaling((1.0, 2.0, 3.0), (4.0,))
    content = exported_onnx(with_a_pixel_scaling(1, scaling), channels_last=True)
    assert edges(content)[0] == ("x", ["n", 6, 5, 3])
    for file in (content, exported(content), exported_onnx(exported(content))):
        model = parse(file).model
        assert (model.pixel_scaling, model.channels_last) == (scaling, ChannelsLast((0,), (0,)))


def test_a_pixel_scaling_of_a_later_version_is_an_error():
    with pytest.raises(ModelError, match="pixel scaling' is damaged, or too new"):
        load(with_a_pixel_scaling(2, PixelScaling((0,), (1,))))


def wide_layer(factor=1):
    g = OnnxGraph()
    y = g.op("MatMul", g.input("x", [1, 30]), factor * floats(30, 40))
    return g.build(g.op("MatMul", g.op("Tanh", y), floats(40, 20)))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, where small weights already go in external data."""
    monkeypatch.setattr(writer, "MOST_INLINE_BYTES", 4000)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_large_weights_go_in_external_data(folder):
    for factor in (2, 1):
        assert "m.onnx.data" in str(export(wide_layer(factor), "m.onnx"))
    assert contents(folder).keys() == {"m.onnx", "m.onnx.data"}
    assert Path("m.onnx").stat().st_size < 2000
    onnx.checker.check_model("m.onnx", full_check=True)
    x = floats(1, 30)
    (wanted,) = run_in_order(wide_layer(), [x])
    assert_close(*onnxruntime.InferenceSession("m.onnx").run(None, {"x": x}), wanted)
    assert_close(*Session("m.onnx").run(x).values(), wanted)


def test_neither_file_replaces_an_input_or_a_file_of_another_kind(folder):
    export(wide_layer(), "m.onnx")
    Path("m.onnx").rename("source.onnx")
    Path("notes.onnx.data").write_text("mine")
    Path("text.onnx").write_text("mine")
    before = contents(folder)
    for output, problem in [
        ("source.onnx", "it is an input"),
        ("m.onnx", "m.onnx.data: cannot write it: it is an input"),
        ("notes.onnx", "is not external data that `export` wrote"),
        ("text.onnx", "is not an ONNX file"),
    ]:
        with pytest.raises(ConfigError, match=problem):
            export("source.onnx", output)
    assert contents(folder) == before


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("failing", ["m.onnx", "m.onnx.data"])
def test_if_either_file_fails_both_stay_as_they_were(folder, monkeypatch, exists, failing):
    if exists:
        export(wide_layer(2), "m.onnx")
    before, rename = contents(folder), Path.replace

    def fail_for_one(draft, target):
        if (draft.name, target.name) == ("draft", failing):
            raise OSError(28, "No space left on device")
        return rename(draft, target)

    monkeypatch.setattr(Path, "replace", fail_for_one)
    with pytest.raises(ConfigError, match="No space left"):
        export(wide_layer(), "m.onnx")
    assert contents(folder) == before


@pytest.mark.slow
def test_without_onnx_the_extra_is_named(tmp_path):
    (tmp_path / "m.tflite").write_bytes(quantized_layer())
    script = "import sys; sys.modules['onnx'] = None; from delegate.cli import main; main()"
    command = [
        sys.executable,
        "-c",
        script,
        "export",
        tmp_path / "m.tflite",
        "-o",
        tmp_path / "m.onnx",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert "writing ONNX needs the onnx package: pip install 'npu-delegate[onnx]'" in done.stderr
