"""`fit` writes ONNX in the types that a device takes. Plain ONNX Runtime judges each file."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

from accelerator_server import SimulatedDevice
from delegate import ConfigError, Delegate, Session, export, fit
from delegate.device.protocol import DeviceTolerance
from delegate.ops.activations import Logistic
from tests.fitting import networks
from tests.fitting.networks import Network, chain, normal, pictures, tokens
from tests.fitting.test_architectures import CURVES, as_feeds, masked_attention
from tests.support.fitting import decibels
from tests.support.hexagon import V75, htp_session, requantized, served
from tests.support.qdq import activation_types
from tests.toolchain.samples import on

FRAGILE = chain(8, fragile=4)
LAYERS = 'ops = ["CONV_2D", "FULLY_CONNECTED"]'


def maps(seed):
    return {"x": normal(seed, 20, 1, 16, 8, 8)}


@pytest.fixture
def chip(tmp_path):
    """Makes a device of the reference profile and some more lines."""

    def of(*lines):
        path = tmp_path / "chip.toml"
        path.write_text("\n".join(['name = "chip"', 'extends = "reference"', *lines]))
        return on(path)

    return of


def plain_instance_norm():
    g = Network()
    x = g.conv(g.input("x", [1, 16, 8, 8]), 16, 16)
    x = g.op("InstanceNormalization", x, np.ones(16, "f"), np.zeros(16, "f"))
    return g.build(g.conv(g.op("Relu", x), 16, 16))


def results(session, samples):
    return np.array([session.run(None, feed)[0] for feed in as_feeds(samples)], float)


def in_onnx_runtime(content, samples):
    """With its default options, under which it fuses the groups into integer kernels."""
    return results(onnxruntime.InferenceSession(content), samples)


def fitted_whole(model, npu, draw, **options):
    """The fit, and its SQNR on other samples."""
    fitted = fit(model, npu, as_feeds(draw(1)), file_format="onnx", **options)
    assert (fitted.failures, fitted.on_cpu) == ((), ())
    onnx.checker.check_model(fitted.content, full_check=True)
    got, wanted = (in_onnx_runtime(each, draw(2)) for each in (fitted.content, model))
    return fitted, decibels(got, wanted)


def weight_types(content):
    graph = onnx.load_from_string(content).graph
    weights = (each for each in graph.initializer if len(each.dims) > 1)
    return {onnx.TensorProto.DataType.Name(each.data_type) for each in weights}


def ops_of(content):
    return Counter(node.op_type for node in onnx.load_from_string(content).graph.node)


@pytest.mark.parametrize(
    ("lines", "types"),
    [
        (['[rules.a]\nrequire.tensors.type.not = "int16"'], {"uint8", "uint16"}),
        (['[rules.a]\nrequire.tensors.type.not = "uint16"'], {"int8", "int16"}),
        (
            [f'[rules.a]\n{LAYERS}\nrequire.input.type = ["uint8", "int16"]'],
            {"uint8", "int16"},
        ),
    ],
)
def test_it_learns_the_types_of_the_activations_by_asking(chip, lines, types):
    fitted, sqnr = fitted_whole(FRAGILE, chip(*lines), maps)
    assert set(activation_types(fitted.content)) == set(fitted.precisions) == types
    assert sqnr > 27


@pytest.mark.parametrize(
    ("rule", "stored", "least"),
    [
        ('require.weights.type = "int8"', "INT8", 30),
        ('require.weights.type = "uint8"', "UINT8", 30),
        ('require.weights.source_type = "int4"', "INT4", 14),
    ],
)
def test_it_learns_the_type_of_the_weights_by_asking(chip, rule, stored, least):
    fitted, sqnr = fitted_whole(chain(2), chip("[rules.a]", LAYERS, rule), maps)
    assert weight_types(fitted.content) == {stored}
    assert sqnr > least


def test_4_bit_weights_go_to_the_layers_that_the_device_takes_so(chip):
    g = Network()
    x = g.conv(g.conv(g.input("x", [1, 16, 8, 8]), 16, 16), 16, 16, 3)
    rule = '[rules.a]\nwhen.weights.source_type = "int4"\nrequire.kernel = 1'
    fitted, sqnr = fitted_whole(g.build(x), chip(rule), maps, weights="int4")
    assert weight_types(fitted.content) == {"INT4", "INT8"}
    assert "with int4 weights" in str(fitted)
    assert "with int8 weights: node 1" in str(fitted)
    assert sqnr > 17


def test_int16_stands_for_the_16_bit_type_that_the_device_has(chip):
    npu = chip('[rules.a]\nrequire.tensors.type.not = "int16"')
    fitted, sqnr = fitted_whole(chain(2), npu, maps, precision="int16")
    assert set(activation_types(fitted.content)) == {"uint16"}
    assert "uint16, which stands for int16" in str(fitted)
    assert sqnr > 40


@pytest.mark.parametrize("curve", CURVES)
def test_each_curve_is_a_group_in_16_bits(curve):
    g = Network()
    model = g.build(CURVES[curve](g, g.op("Mul", g.input("x", [1, 8, 16]), np.float32(2))))
    fitted, sqnr = fitted_whole(model, on("reference"), tokens, precision="uint16")
    assert list(fitted.precisions) == ["uint16"]
    assert sqnr > 50


def test_a_norm_stays_whole_only_if_the_device_takes_it(chip):
    g = Network()
    model = g.build(g.encoder_layer(g.input("x", [1, 8, 16])))
    lacking = chip('[rules.a]\nrequire.op.not = "LAYER_NORM"')
    for npu, norms in ((on("reference"), 2), (lacking, 0)):
        fitted, sqnr = fitted_whole(model, npu, tokens)
        assert ops_of(fitted.content)["LayerNormalization"] == norms
        assert sqnr > 26


def test_a_norms_outlier_channels_move_into_the_weights():
    g = Network()
    gains = np.float32([40, *[1] * 15])
    x = g.norm(g.input("x", [1, 8, 16]), 16, gains)
    model = g.build(g.op("MatMul", x, g.weights(16, 16) / gains[:, np.newaxis]))
    fitted, sqnr = fitted_whole(model, on("reference"), tokens)
    assert "equalization" in fitted.refinements
    assert sqnr > 26


def test_the_file_has_its_sources_inputs_and_outputs():
    model = networks.sentence_encoder()
    fitted, sqnr = fitted_whole(model, on("reference"), networks.sentences)
    before, after = (onnx.load_from_string(each).graph for each in (model, fitted.content))
    assert (after.input, after.output[0].name) == (before.input, before.output[0].name)
    assert sqnr > 25
    assert len(fitted.content) < len(model) / 2
    with Session(fitted, on("reference")) as session:
        gathered = [x for part in session.plan.partitions for x in part.operations]
    assert "GATHER" in {x.op for x in gathered}


def test_a_padded_layer_and_its_activation_are_one_group():
    g = Network()
    x = g.conv(g.input("x", [1, 3, 8, 8]), 3, 8, 3, gains=4, strides=[2, 2])
    model = g.build(g.op("Clip", x, *np.float32([0, 6])))
    for precision in ("uint8", "uint16"):
        fitted, sqnr = fitted_whole(model, on("reference"), pictures, precision=precision)
        assert set(ops_of(fitted.content)) == {"Conv", "QuantizeLinear", "DequantizeLinear"}
        assert sqnr > 30


def test_no_pair_of_8_bit_products_passes_16_bits():
    """ONNX Runtime adds them so on x86 without VNNI. The test must also fail on other chips."""
    g = Network()
    model = g.build(g.op("Conv", g.input("x", [1, 16, 8, 8]), 1 + g.weights(16, 16, 1, 1) / 4))

    def bright(seed):
        return {"x": np.random.default_rng(seed).random((20, 1, 16, 8, 8), "f")}

    fitted, sqnr = fitted_whole(model, on("reference"), bright, precision="uint8")
    stored = onnx.load_from_string(fitted.content).graph.initializer
    (weights,) = (onnx.numpy_helper.to_array(each) for each in stored if len(each.dims) == 4)
    assert np.abs(weights.astype(int).reshape(-1, 2).sum(1)).max() <= 129
    assert sqnr > 40


def test_a_chip_that_takes_tflite_gets_a_forecast_for_onnx():
    npu = on("ethos-u55")
    fitted = fit(FRAGILE, npu, maps(1)["x"], file_format="onnx", io="device", channels_last=True)
    assert (fitted.passed, fitted.compiler, fitted.on_cpu) == (True, None, ())
    assert set(fitted.precisions) == {"int8", "int16"}


def test_the_name_that_a_file_is_saved_under_chooses_its_format(tmp_path):
    fitted = fit(chain(2), on("ethos-u55"), maps(1)["x"], io="float")
    fitted.save(tmp_path / "a.onnx")
    got, wanted = (in_onnx_runtime(each, maps(2)) for each in (tmp_path / "a.onnx", chain(2)))
    assert decibels(got, wanted) > 15
    assert set(activation_types((tmp_path / "a.onnx").read_bytes())) == {"int8"}


@pytest.mark.parametrize(
    ("device", "options", "words"),
    [
        ("reference", {"precision": "uint16"}, "TFLite has no uint16"),
        ("reference", {"weights": "uint8"}, "only with --precision uint8"),
        ("reference", {"weights": "int3"}, 'weights: "int3" is not auto'),
        ("reference", {"weights": "int4", "precision": "float16"}, "has no integer layers"),
        ("reference", {"file_format": "nnef"}, 'is "tflite" or "onnx"'),
        ("onnxruntime", {"file_format": "tflite"}, "takes ONNX"),
        ("onnxruntime", {"sram": 1000}, "sram cannot be checked"),
    ],
)
def test_what_a_format_lacks_is_named(device, options, words):
    with Delegate(device) as npu, pytest.raises(ConfigError, match=words):
        fit(FRAGILE, npu, maps(1)["x"], **options)


class BadAtTanh(SimulatedDevice):
    """It takes a quantized TANH, and computes a LOGISTIC instead."""

    def info(self):
        tolerance = DeviceTolerance(steps=1, relative=1e-3)
        return replace(super().info(), tolerance=tolerance, float_precision="float16")

    def prepare(self, model, **options):
        def as_computed(operation):
            is_bad = operation.op == "TANH" and model.operands[operation.inputs[0]].is_quantized
            return replace(operation, definition=Logistic(round_even=True)) if is_bad else operation

        operations = tuple(map(as_computed, model.operations))
        return super().prepare(replace(model, operations=operations), **options)


def test_what_the_device_computes_wrongly_goes_back_into_the_search():
    g = Network()
    model = g.build(g.conv(g.op("Tanh", g.conv(g.input("x", [1, 3, 8, 8]), 3, 8)), 8, 8))
    npu = Delegate(BadAtTanh("reference"))
    fitted, _ = fitted_whole(model, npu, pictures)
    assert fitted.precisions == {"uint8": 2, "float32": 1}
    assert fitted.on_device.sqnr == pytest.approx(fitted.on_device.simulated_sqnr, abs=1)

    forced = fit(model, npu, pictures(1)["x"], file_format="onnx", set=["Tanh=uint8"])
    assert not forced.passed
    assert "The device computes the file badly" in forced.failures[0]


def test_without_samples_the_device_runs_the_file_on_noise():
    g = Network()
    model = g.build(g.conv(g.op("Tanh", g.conv(g.input("x", [1, 3, 8, 8]), 3, 8)), 8, 8))
    quantized, _ = fitted_whole(model, on("reference"), pictures, precision="uint8")
    fitted = fit(quantized, Delegate(BadAtTanh("reference")), file_format="onnx")
    assert "badly: its SQNR on random inputs" in fitted.failures[0]
    assert fitted.on_device.sqnr < 10 < fitted.on_device.simulated_sqnr


def test_a_sum_with_0_and_a_product_with_1_are_dropped():
    fitted, sqnr = fitted_whole(plain_instance_norm(), on("reference"), maps)
    ops = ops_of(fitted.content)
    assert (ops["Mul"], ops["Add"]) == (2, 1)  # the square, the scaling and epsilon
    assert sqnr > 26


def test_onnx_runtime_loads_a_file_that_reshapes_dequantized_int8(tmp_path):
    g = Network()
    x = requantized(g, g.op("Tanh", g.input("x", [1, 16, 8, 8])), 1 / 128, np.int8)
    model = g.build(g.op("Exp", g.op("DepthToSpace", x, blocksize=2, mode="CRD")))
    export(model, tmp_path / "a.onnx")
    got, wanted = (in_onnx_runtime(each, maps(2)) for each in (tmp_path / "a.onnx", model))
    np.testing.assert_allclose(got, wanted, rtol=1e-6)


@pytest.mark.parametrize("file_format", ["onnx", "tflite"])
def test_float_edges_are_added_to_a_model_that_has_integer_ones(file_format):
    npu = on("reference")
    integer = fit(chain(2), npu, maps(1)["x"], precision="int8")
    kept = fit(integer, npu, file_format=file_format)
    fitted = fit(integer, npu, file_format=file_format, io="float")
    assert '"x": int8' in kept.inputs[0]
    assert all(": float32" in edge for edge in (*fitted.inputs, *fitted.outputs))
    with Session(fitted, npu) as session:
        got = [x for feed in as_feeds(maps(2)) for x in session.run(feed).values()]
    assert (fitted.on_cpu, session.inputs[0].name) == ((), "x")
    assert decibels(np.array(got), in_onnx_runtime(chain(2), maps(2))) > 25
    assert ("x64quantprecision" in str(fitted)) == (file_format == "onnx")


def test_the_report_says_that_an_open_dim_was_fixed():
    g = Network()
    model = g.build(g.conv(g.input("x", ["N", 16, 8, 8]), 16, 16))
    for device, is_fixed in (("hexagon", True), ("reference", False)):
        fitted, _ = fitted_whole(model, on(device), maps)
        assert ('The file has one shape for "x"' in str(fitted)) == is_fixed


def test_an_int64_bias_becomes_int32_beside_uint16():
    source = fit(chain(2), on("ethos-u55"), maps(1)["x"], precision="int16", io="float")
    fitted = fit(source, on("hexagon"))
    assert (fitted.passed, fitted.on_cpu, fitted.precision) == (True, (), "uint16")
    got, wanted = (in_onnx_runtime(each, maps(2)) for each in (fitted.content, chain(2)))
    assert decibels(got, wanted) > 35


def test_the_command_writes_onnx_and_its_page(tmp_path, cli):
    source, output, page = (tmp_path / name for name in ("a.onnx", "b.onnx", "b.html"))
    source.write_bytes(FRAGILE)
    np.save(tmp_path / "x.npy", maps(1)["x"])
    arguments = "--device", "reference", "--calibration", tmp_path / "x.npy", "--html", page
    _, printed, _ = cli("fit --json", source, *arguments, "-o", output)
    report = json.loads(printed)
    assert (report["file_format"], report["passed"]) == ("onnx", True)
    assert decibels(*(in_onnx_runtime(each, maps(2)) for each in (output, source))) > 27
    assert ">u16<" in page.read_text()
    assert ">u8<" in page.read_text()


@pytest.fixture(scope="module")
def hexagon():
    with served("hexagon-v75") as (_, npu):
        yield npu


def sqnr_on_htp(model, content, samples):
    """In Qualcomm's own package, which fails unless every node is on HTP."""
    few = {name: x[:8] for name, x in samples.items()}
    return decibels(results(htp_session(content, V75), few), in_onnx_runtime(model, few))


def test_hexagon_gets_unsigned_types_and_runs_the_file_whole(hexagon):
    fitted = fit(FRAGILE, hexagon, maps(1)["x"])
    assert (fitted.passed, fitted.file_format, fitted.on_cpu) == (True, "onnx", ())
    assert fitted.compiler.startswith("onnxruntime-qnn")
    assert set(activation_types(fitted.content)) == {"uint8", "uint16"}
    assert fitted.on_device.sqnr > 26
    assert sqnr_on_htp(FRAGILE, fitted.content, maps(2)) > 26
    assert "SRAM" not in str(fitted)


@pytest.mark.slow
def test_int16_stands_for_uint16_on_hexagon(hexagon):
    fitted, _ = fitted_whole(pad_then_convolve(), hexagon, maps, precision="int16")
    assert fitted.precision == "uint16"


KINDS = {
    "gates": (lambda: networks.gated_block("HardSwish"), pictures),
    "sentences": (networks.sentence_encoder, networks.sentences),
    "detector": (networks.detector, pictures),
    "causal attention": (lambda: masked_attention("where"), tokens),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_model_runs_whole_on_htp(hexagon, kind):
    build, draw = KINDS[kind]
    fitted, sqnr = fitted_whole(build(), hexagon, draw)
    assert min(sqnr, sqnr_on_htp(build(), fitted.content, draw(2))) > 25


@pytest.mark.slow
def test_a_product_on_htp_has_16_bits_in_both_factors(hexagon):
    g = Network()
    x = g.input("x", [1, 8, 16])
    model = g.build(g.op("MatMul", x, g.op("Transpose", g.op("Tanh", x), perm=[0, 2, 1])))
    fitted, _ = fitted_whole(model, hexagon, tokens, precision="uint16")
    assert sqnr_on_htp(model, fitted.content, tokens(2)) > 55


@pytest.mark.slow
def test_a_signed_model_becomes_unsigned_where_that_keeps_it_whole(hexagon):
    g = Network()
    padded = g.op("Pad", g.input("x", [1, 16, 8, 8]), np.int64([0, 0, 2, 0, 0, 0, 0, 1]))
    model = g.build(g.conv(padded, 16, 16))
    source = fit(model, on("ethos-u55"), maps(1)["x"], io="float")
    assert any(node.placement == "cpu" for node in hexagon.plan(source).nodes)
    fitted = fit(source, hexagon)
    assert (fitted.passed, fitted.on_cpu) == (True, ())
    assert sqnr_on_htp(model, fitted.content, maps(2)) > 30


@pytest.mark.slow
def test_4_bit_weights_meet_a_budget_of_flash_where_they_cost_least(hexagon):
    g = Network()
    x = g.input("x", [1, 512])
    loud, quiet = (g.dense(x, 512, 512) for _ in "ab")
    model = g.build(g.op("Add", loud, g.op("Mul", g.op("Tanh", quiet), np.float32(0.01))))

    def rows(seed):
        return {"x": normal(seed, 40, 1, 512)}

    whole, _ = fitted_whole(model, hexagon, rows)
    flash = int(0.85 * whole.flash_bytes)
    fitted, sqnr = fitted_whole(model, hexagon, rows, flash=flash)
    assert fitted.flash_bytes <= flash
    assert weight_types(fitted.content) == {"INT4", "INT8"}
    assert min(sqnr, sqnr_on_htp(model, fitted.content, rows(2))) > 27


def pad_then_convolve():
    g = Network()
    padded = g.op("Pad", g.input("x", [1, 16, 8, 8]), np.int64([0, 0, 0, 0, 0, 0, 1, 1]))
    return g.build(g.op("Conv", padded, g.weights(16, 16, 3, 3), strides=[2, 2]))


def pad_then_average():
    g = Network()
    padded = g.op("Pad", g.input("x", [1, 16, 8, 8]), np.int64([0, 0, 0, 0, 0, 0, 1, 1]))
    return g.build(g.op("AveragePool", padded, kernel_shape=[3, 3], strides=[2, 2]))


def clamped_layer(low, high):
    g = Network()
    x = g.conv(g.input("x", [1, 16, 8, 8]), 16, 16, gains=2)
    return g.build(g.conv(g.op("Clip", x, *np.float32([low, high])), 16, 16))


def dead_channels():
    g = Network()
    return g.build(g.conv(g.input("x", [1, 16, 8, 8]), 16, 16, gains=np.tile([1, 1e-9], 8)))


TRAPS = {
    "pad, convolution": pad_then_convolve,
    "pad, average": pad_then_average,
    "clip to 1": lambda: clamped_layer(0, 1),
    "clip to 3": lambda: clamped_layer(0, 3),
    "clip both ways": lambda: clamped_layer(-2, 1),
    "clip above 0": lambda: clamped_layer(0.5, 2),
    "dead channels": dead_channels,
    "a norm without weights": plain_instance_norm,
}


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["uint8", "uint16"])
@pytest.mark.parametrize("trap", TRAPS)
def test_the_file_avoids_what_htp_fuses_or_rescales_wrongly(hexagon, trap, precision):
    model = TRAPS[trap]()
    fitted, sqnr = fitted_whole(model, hexagon, maps, precision=precision)
    assert min(sqnr, sqnr_on_htp(model, fitted.content, maps(2))) > 27


def test_constants_with_equal_integers_keep_their_own_scales(hexagon):
    g = Network()
    x = g.input("x", [1, 8, 16])
    model = g.build(g.op("Mul", g.op("Tanh", g.op("Mul", x, np.float32(0.2))), np.float32(1.5)))
    fitted, sqnr = fitted_whole(model, hexagon, tokens, precision="uint8")
    assert min(sqnr, sqnr_on_htp(model, fitted.content, tokens(2))) > 27
