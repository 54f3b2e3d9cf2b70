"""Models with unsigned 16-bit activations, as ONNX Runtime's quantizer makes them for QNN."""

from contextlib import closing
from functools import cache

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType

from accelerator_server import SimulatedDevice, serve
from accelerator_server.devices import open_device
from delegate import Delegate, Session, UnsupportedError, export
from tests.planner.devices import placements
from tests.support.litert import LiteRt
from tests.support.onnx_graphs import OnnxGraph, operations, run_onnxruntime
from tests.support.qnn_recipe import quantized_for_qnn
from tests.support.written_onnx import exported_onnx

F = np.float32
IMAGE, ROWS = (1, 4, 6, 6), (2, 5, 8)
SIGNED_ONLY = ["float32", "int8", "int16", "int32", "int64"]


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(F)


def node(op, *constants, **attributes):
    return lambda g, x, y: g.op(op, x, *constants, **attributes)


def second(op, *constants, **attributes):
    """For an op that the quantizer leaves alone unless a quantized one feeds it."""
    return lambda g, x, y: g.op(op, g.op("Neg", x), *constants, **attributes)


def of_both(op, **attributes):
    return lambda g, x, y: g.op(op, x, y, **attributes)


def attention_scores(g, x, y):
    return g.op("MatMul", x, g.op("Transpose", y, perm=[0, 2, 1]))


def block(g, x, y):
    x = g.op("Conv", x, normal(4, 4, 3, 3), normal(4), pads=[1] * 4)
    x = g.op("Mul", g.op("Add", g.op("Relu", x), y), g.op("HardSigmoid", y))
    x = g.op("Flatten", g.op("GlobalAveragePool", x))
    return g.op("Gemm", x, normal(4, 3), normal(3))


GRAPHS = {
    "conv": (IMAGE, node("Conv", normal(3, 4, 3, 3), normal(3), pads=[1] * 4), "CONV_2D"),
    "depthwise": (IMAGE, node("Conv", normal(4, 1, 3, 3), normal(4), group=4), "DEPTHWISE_CONV_2D"),
    "transposed": (IMAGE, node("ConvTranspose", normal(4, 3, 2, 2), normal(3)), "TRANSPOSE_CONV"),
    "gemm": ((3, 8), node("Gemm", normal(8, 5), normal(5)), "FULLY_CONNECTED"),
    "weights": (ROWS, node("MatMul", normal(8, 5)), "FULLY_CONNECTED"),
    "16 x 16": (ROWS, attention_scores, "BATCH_MATMUL"),
    "16 x 8": ((2, 6, 6), of_both("MatMul"), "BATCH_MATMUL"),
    "max pool": (IMAGE, second("MaxPool", kernel_shape=[3, 3], pads=[1] * 4), "MAX_POOL_2D"),
    "average": (IMAGE, second("AveragePool", kernel_shape=[3, 3], pads=[1] * 4), "AVERAGE_POOL_2D"),
    "global average": (IMAGE, node("GlobalAveragePool"), "MEAN"),
    "mean": (ROWS, node("ReduceMean", [1]), "MEAN"),
    "sum": (ROWS, node("ReduceSum", [1]), "SUM"),
    "largest": (ROWS, node("ReduceMax", [1]), "REDUCE_MAX"),
    "add": (ROWS, of_both("Add"), "ADD"),
    "add a constant": (ROWS, node("Add", normal(8)), "ADD"),
    "sub": (ROWS, of_both("Sub"), "SUB"),
    "mul": (ROWS, of_both("Mul"), "MUL"),
    "div": (ROWS, node("Div", F(3)), "DIV"),
    "max": (ROWS, of_both("Max"), "MAXIMUM"),
    "concat": (ROWS, of_both("Concat", axis=1), "CONCATENATION"),
    "reshape": (ROWS, second("Reshape", [10, 8]), "RESHAPE"),
    "slice": (ROWS, second("Slice", [1], [4], [1]), "STRIDED_SLICE"),
    "gather": (ROWS, second("Gather", [3, 0], axis=1), "GATHER"),
    "pad": (ROWS, node("Pad", [0, 1, 0, 0, 2, 1]), "PAD"),
    "nearest": (IMAGE, second("Resize", None, F([1, 1, 2, 2])), "RESIZE_NEAREST_NEIGHBOR"),
    "linear": (IMAGE, second("Resize", None, F([1, 1, 2, 2]), mode="linear"), "RESIZE_BILINEAR"),
    "softmax": (ROWS, node("Softmax"), "SOFTMAX"),
    "layer norm": (ROWS, node("LayerNormalization", normal(8), normal(1, 8)[0]), "LAYER_NORM"),
    "relu": (ROWS, second("Relu"), "RELU"),
    "clip": (ROWS, second("Clip", F(-0.5), F(0.7)), "QUANTIZE"),
    "leaky": (ROWS, node("LeakyRelu"), "LEAKY_RELU"),
    "prelu": (ROWS, node("PRelu", normal(8)), "PRELU"),
    "sigmoid": (ROWS, node("Sigmoid"), "LOGISTIC"),
    "tanh": (ROWS, node("Tanh"), "TANH"),
    "gelu": (ROWS, node("Gelu"), "GELU"),
    "erf": (ROWS, node("Erf"), "TABLE"),
    "abs": (ROWS, node("Abs"), "ABS"),
    "hard swish": (ROWS, node("HardSwish"), "HARD_SWISH"),
    "hard sigmoid": (ROWS, node("HardSigmoid"), "TABLE"),
    "block": (IMAGE, block, "CONV_2D"),
}
ONE_OP = [name for name in GRAPHS if name != "block"]
WEIGHTED = ["conv", "depthwise", "transposed", "gemm", "weights", "layer norm"]


@cache
def case(name, weights="int8", symmetric=False, activations=QuantType.QUInt16):
    """A model and its inputs. Those are off centre, so that the zero points are arbitrary."""
    shape, build, _ = GRAPHS[name]
    g, rng = OnnxGraph(), np.random.default_rng(0)
    out = build(g, "x", "y")
    read = {tensor for each in g.nodes for tensor in each.input}
    feeds = {
        g.input(tensor, shape): rng.normal(mean, 2, shape).astype(F)
        for tensor, mean in (("x", 1), ("y", -2))
        if tensor in read
    }
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(g.build(out)))
    model = quantized_for_qnn(
        model.SerializeToString(),
        feeds,
        weights,
        activations,
        activation_symmetric=symmetric,
        keep_removable_activations=True,
        init_overrides={"y": [{"quant_type": QuantType.QUInt8}]} if name == "16 x 8" else None,
        add_qtype_converts=False,
    )
    return model, feeds


def run(model, feeds, device=None):
    device = device or SimulatedDevice("reference")
    with Session(model, Delegate(device, on_error="raise")) as session:
        (result,) = session.run(feeds).values()
        return session.plan, result


def steps_from_onnxruntime(model, feeds, result):
    graph = onnx.load_from_string(model).graph
    (last,) = (each for each in graph.node if each.output[0] == graph.output[0].name)
    (scale,) = (c for c in graph.initializer if c.name == last.input[1])
    (wanted,) = run_onnxruntime(model, feeds)
    assert result.shape == wanted.shape
    return np.rint(abs(result - wanted) / onnx.numpy_helper.to_array(scale)).max()


def assert_whole_in_integers(plan):
    """With no DEQUANTIZE but the last, no op computes in float."""
    assert "cpu" not in placements(plan)
    assert len(plan.partitions) == 1
    assert operations(plan).count("DEQUANTIZE") == 1
    assert operations(plan)[-1] == "DEQUANTIZE"


@pytest.mark.parametrize(
    ("name", "weights"), [*((n, "int8") for n in ONE_OP), *((n, "uint8") for n in WEIGHTED)]
)
def test_a_group_runs_in_integers_within_a_step(name, weights):
    model, feeds = case(name, weights)
    plan, result = run(model, feeds)
    assert_whole_in_integers(plan)
    assert GRAPHS[name][2] in operations(plan)
    assert steps_from_onnxruntime(model, feeds, result) <= 1


@pytest.mark.parametrize("name", ["conv", "16 x 16", "mul"])
def test_a_fixed_point_rounding_is_not_applied(profile, name):
    model, feeds = case(name)
    plan, result = run(model, feeds, SimulatedDevice(profile(rounding="single")))
    assert_whole_in_integers(plan)
    np.testing.assert_array_equal(result, run(model, feeds)[1])


def test_ties_go_to_even():
    g = OnnxGraph()
    zero_point = np.uint16(1001)
    x = g.op("DequantizeLinear", g.input("x", [2**16], "uint16"), F(1), zero_point)
    half = g.op("DequantizeLinear", np.uint16(1), F(0.5))
    model = g.build(g.op("QuantizeLinear", g.op("Mul", x, half), F(1), zero_point))
    feeds = {"x": np.arange(2**16, dtype=np.uint16)}
    plan, result = run(model, feeds)
    assert operations(plan) == ["MUL"]
    np.testing.assert_array_equal(result, run_onnxruntime(model, feeds)[0], strict=True)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (node("Gemm", np.ones((600, 2), F) * F([1, -1]), F([3, 4])), (2, 600)),
        (node("Conv", np.ones((2, 600, 1, 1), F), F([3, 4])), (2, 600, 1, 1)),
        (attention_scores, (1, 2, 600)),
    ],
    ids=["gemm", "conv", "16 x 16"],
)
def test_sums_past_int32_do_not_overflow(build, shape):
    """Each of the 600 products is near 65,535 x 127, or more."""
    g = OnnxGraph()
    x = g.input("x", shape)
    feeds = {"x": np.random.default_rng(0).uniform(0.9, 1, shape).astype(F)}
    model = quantized_for_qnn(g.build(build(g, x, x)), feeds)
    plan, result = run(model, feeds)
    assert_whole_in_integers(plan)
    assert steps_from_onnxruntime(model, feeds, result) <= 1


def test_a_bias_at_the_limit_of_int32_is_fused():
    g = OnnxGraph()
    x = g.op("DequantizeLinear", g.input("x", [1, 1], "uint16"), F(2**-16))
    weights = g.op("DequantizeLinear", np.int8([[100, -100]]), F(2**-8))
    bias = g.op("DequantizeLinear", np.int32([2**31 - 1, -(2**31)]), F(2**-24))
    y = g.op("QuantizeLinear", g.op("Gemm", x, weights, bias), F(0.01), np.uint16(30000))
    model, feeds = g.build(y), {"x": np.uint16([[65535]])}
    plan, result = run(model, feeds)
    assert operations(plan) == ["FULLY_CONNECTED"]
    np.testing.assert_array_equal(result, run_onnxruntime(model, feeds)[0], strict=True)


@pytest.mark.parametrize("dtypes", [SIGNED_ONLY, ["float32", "int8", "uint16", "int32"]], ids=str)
def test_a_profile_and_the_wire_carry_the_type(profile, dtypes):
    model, feeds = case("block")
    with serve(SimulatedDevice(profile(dtypes=dtypes))) as server:
        plan, result = run(model, feeds, server.address)
    assert_whole_in_integers(plan)
    np.testing.assert_array_equal(result, run(model, feeds)[1])
    (wanted,) = run_onnxruntime(model, feeds)
    np.testing.assert_allclose(result, wanted, atol=1e-3 * abs(wanted).max())


@pytest.mark.parametrize("name", ["conv", "layer norm", "16 x 8", "max pool", "pad", "concat"])
def test_a_signed_device_gives_the_same_results(profile, name):
    model, feeds = case(name, "uint8" if name in WEIGHTED else "int8")
    plan, result = run(model, feeds, SimulatedDevice(profile(dtypes=SIGNED_ONLY)))
    assert_whole_in_integers(plan)
    assert all(each.exact for each in plan.nodes)
    np.testing.assert_array_equal(result, run(model, feeds)[1])


@pytest.fixture
def symmetric_chip(tmp_path):
    path = tmp_path / "chip.toml"
    path.write_text(
        """
        name = "chip"
        extends = "reference"
        dtypes = ["int8", "int16", "int32"]

        [rules.symmetric]
        when.input.type = "int16"
        require.activations.zero_point = 0
        """
    )
    return SimulatedDevice(path)


def test_the_host_converts_for_a_chip_whose_zero_point_is_0(symmetric_chip):
    model, feeds = case("conv", symmetric=True)
    plan, result = run(model, feeds, symmetric_chip)
    assert operations(plan) == ["CONV_2D"]
    assert "from uint16" in str(plan)
    np.testing.assert_array_equal(result, run(model, feeds)[1])


def test_other_zero_points_are_refused_by_name(symmetric_chip):
    model, feeds = case("conv")
    plan, result = run(model, feeds, symmetric_chip)
    assert operations(plan) == []
    (conv,) = (each for each in plan.nodes if each.op == "Conv")
    assert "zero point" in conv.reasons[0].message
    assert steps_from_onnxruntime(model, feeds, result) <= 1


@pytest.mark.parametrize(
    "name", ["ethos-u55", "ethos-u85", "edgetpu", "nnapi-1.2", "nnapi-1.3", "xnnpack", "gpu-fp16"]
)
def test_no_built_in_profile_takes_the_16_bit_tensors(mocker, name):
    """With zero points that int16 could hold. A chip that has floats computes in those."""
    device = SimulatedDevice(name)
    prepare = mocker.spy(device, "prepare")
    plan, _ = run(*case("block", symmetric=True), device)
    assert bool(operations(plan)) == (not name.startswith(("ethos", "edgetpu")))
    sent = {x.dtype.name for call in prepare.call_args_list for x in call.args[0].operands}
    assert sent.isdisjoint({"int16", "uint16"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "package"), [("litert", "ai_edge_litert"), ("tflite-micro", "tflite_micro")]
)
def test_a_tflite_runtime_computes_in_float(mocker, name, package):
    pytest.importorskip(package)
    model, feeds = case("block")
    with closing(open_device(name)) as device:
        prepare = mocker.spy(device, "prepare")
        _, result = run(model, feeds, device)
    sent = {x.dtype.name for call in prepare.call_args_list for x in call.args[0].operands}
    assert sent.isdisjoint({"int16", "uint16"})
    (wanted,) = run_onnxruntime(model, feeds)
    np.testing.assert_allclose(result, wanted, atol=1e-3 * abs(wanted).max())


@pytest.mark.parametrize("weights", ["int8", "uint8"])
@pytest.mark.parametrize("name", ["conv", "gemm", "layer norm"])
def test_export_to_onnx_keeps_the_weights_in_integers(name, weights):
    model, feeds = case(name, weights)
    written = exported_onnx(model)
    graph = onnx.load_from_string(written).graph
    constants = {c.name: onnx.numpy_helper.to_array(c) for c in graph.initializer}
    dequantized = (each.input[0] for each in graph.node if each.op_type == "DequantizeLinear")
    assert {constants[x].dtype.name for x in dequantized if x in constants} == {weights, "int32"}
    assert steps_from_onnxruntime(model, feeds, run_onnxruntime(written, feeds)[0]) <= 1


def test_export_to_tflite_says_what_it_lacks(tmp_path):
    with pytest.raises(UnsupportedError) as caught:
        export(case("conv")[0], tmp_path / "m.tflite")
    _, *problems = str(caught.value).splitlines()
    assert {line.rpartition(": ")[2] for line in problems} == {"LiteRT has no unsigned 16 bits"}
    assert not list(tmp_path.iterdir())


def test_a_layer_norm_in_signed_16_bits_is_fused_and_written_as_tflite(tmp_path):
    model, feeds = case("layer norm", symmetric=True, activations=QuantType.QInt16)
    assert_whole_in_integers(run(model, feeds)[0])
    written = export(model, tmp_path / "m.tflite").path.read_bytes()
    (result,) = LiteRt(written).run(list(feeds.values()))
    assert steps_from_onnxruntime(model, feeds, result) <= 1
