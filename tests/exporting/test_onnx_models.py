"""Public models after export to ONNX, in ONNX Runtime, against their own runtimes."""

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

from delegate import Session, UnsupportedError, load
from tests.support import models
from tests.support.data import model_file, random_inputs, tflite_path
from tests.support.litert import REFERENCE, LiteRt, assert_close
from tests.support.onnx_models import runtime
from tests.support.rewrites import with_a_product_for_each_column, with_float_weights
from tests.support.written_onnx import exported_onnx, node_types, run_in_order

pytestmark = pytest.mark.slow
REFUSED = {
    "microwakeword_okay_nabu_int8": "no state between runs",
    "tflm_dtln_int8": "no state between runs",
    "tflm_keyword_scrambled_svdf": "no state between runs",
    "tflm_mnist_lstm_float": "no state between runs",
    "tflm_mnist_lstm_int8": "no state between runs",
    "lyra_quantizer_multi_signature": "one entry point",
    "toy_transformer_kv_cache_multi_signature": "one entry point",
}


def held(names):
    return [name for name in names if name not in REFUSED]


def inputs_for(litert):
    return models.sample_inputs(litert.get_input_details(), np.random.default_rng(0))


@pytest.mark.parametrize("name", REFUSED)
def test_a_model_that_onnx_cannot_hold_is_refused(name):
    with pytest.raises(UnsupportedError, match=REFUSED[name]):
        exported_onnx(tflite_path(name))


@pytest.mark.parametrize("name", held(models.FLOAT + models.DYNAMIC_RANGE))
def test_a_float_tflite_model(name):
    is_hybrid = name in models.DYNAMIC_RANGE
    litert = LiteRt(with_float_weights(tflite_path(name))) if is_hybrid else models.oracle(name)
    inputs = inputs_for(litert.interpreter)
    results = run_in_order(exported_onnx(tflite_path(name)), inputs)
    for got, wanted in zip(results, litert.run(inputs), strict=True):
        assert_close(got, wanted, models.tolerance(name))


@pytest.mark.parametrize("name", [name for name in REFUSED if name.endswith("multi_signature")])
def test_each_signature_by_itself(name):
    litert = LiteRt(tflite_path(name)).interpreter
    for signature in litert.get_signature_list():
        runner = litert.get_signature_runner(signature)
        details = runner.get_input_details()
        feed = dict(
            zip(
                details,
                models.sample_inputs(details.values(), np.random.default_rng(0)),
                strict=True,
            )
        )
        wanted = runner(**feed)
        written = runtime(exported_onnx(load(tflite_path(name), signature=signature)))
        for got, expected in zip(written.run(list(wanted), feed), wanted.values(), strict=True):
            assert_close(got, expected, models.tolerance(name))


@pytest.mark.parametrize("name", held(models.INTEGER + models.FLOAT_THEN_INTEGER))
def test_each_op_of_a_quantized_tflite_model_is_within_a_step(name):
    """Each group in the file is given LiteRT's own inputs for it, so that no error adds up."""
    inputs, theirs = quantized_tensors_in_litert(name)
    model = onnx.load_from_string(exported_onnx(tflite_path(name)))
    groups = [node.output[0] for node in model.graph.node if node.op_type == "QuantizeLinear"]
    outputs = {info.name for info in model.graph.output}
    named = [tensor for tensor in groups if tensor in theirs]
    model.graph.output.extend(onnx.ValueInfoProto(name=t) for t in named if t not in outputs)
    feed = {info.name: x for info, x in zip(model.graph.input, inputs, strict=True)}
    wanted = {}
    for tensor, ours in zip(
        named, runtime(model.SerializeToString()).run(named, feed), strict=True
    ):
        wanted[tensor] = in_the_layout_of(ours, theirs[tensor])
    for node in model.graph.node:
        node.input[:] = [f"{t} in LiteRT" if t in wanted else t for t in node.input]
    for tensor, values in wanted.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, f"{tensor} in LiteRT"))
    results = runtime(model.SerializeToString()).run(named, feed)
    transposes = sum(node.op_type == "Transpose" for node in model.graph.node)
    assert len(named) >= (len(groups) - transposes) / 2 > 0
    for tensor, got in zip(named, results, strict=True):
        gap = np.abs(got.astype(int) - wanted[tensor]).max()
        assert gap <= most_steps(model, tensor, got), tensor


def most_steps(model, tensor, values):
    """LiteRT's 16-bit softmax interpolates in two tables, and ONNX's is exact."""
    writers = {node.output[0]: node for node in model.graph.node}
    op = writers.get(writers[tensor].input[0], onnx.NodeProto()).op_type
    return 16 if (op, values.dtype) == ("Softmax", np.int16) else 1


def quantized_tensors_in_litert(name):
    name = name.replace("tflm_person_detect_int8", "derived_person_detect_int8_bias_axis_fixed")
    content = tflite_path(name).read_bytes()
    if name == "einsum_attention_int16x8":
        content = with_a_product_for_each_column(content)
    litert = Interpreter(
        model_content=content,
        experimental_op_resolver_type=REFERENCE,
        experimental_preserve_all_tensors=True,
    )
    litert.allocate_tensors()
    inputs = inputs_for(litert)
    for details, x in zip(litert.get_input_details(), inputs, strict=True):
        litert.set_tensor(details["index"], x)
    litert.invoke()
    first_come_last = reversed(litert.get_tensor_details())  # a rewrite repeats some names
    quantized = (d for d in first_come_last if d["quantization"][0] and d["name"])
    return inputs, {d["name"]: litert.get_tensor(d["index"]) for d in quantized}


def in_the_layout_of(ours, theirs):
    """Their values, with the channels last or second: whichever is nearer to ours."""
    forms = [theirs, np.moveaxis(theirs, -1, 1)] if theirs.ndim > 2 else [theirs]
    forms = [x.reshape(ours.shape) for x in forms]
    return min(forms, key=lambda x: np.abs(x.astype(int) - ours).sum())


@pytest.mark.parametrize("name", ["mobilenet_v2_224_int8", "mlperf_kws_int8"])
def test_onnx_runtime_s_fused_kernels_agree(name):
    """The steps add up over the layers. Sums that saturated would be 50 steps away."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")
    fused = onnxruntime.InferenceSession(exported_onnx(tflite_path(name)), options)
    litert = models.oracle(name)
    inputs = inputs_for(litert.interpreter)
    (got,) = fused.run(None, {fused.get_inputs()[0].name: inputs[0]})
    np.testing.assert_allclose(got.astype(int), *litert.run(inputs), atol=10)


def test_ssd_finds_the_same_objects():
    name = "ssd_mobilenet_v1_coco_uint8"
    photo = Image.open(model_file("inputs/cat.bmp")).convert("RGB").resize((300, 300))
    inputs = [np.asarray(photo)[np.newaxis]]
    ours = run_in_order(exported_onnx(tflite_path(name)), inputs)
    theirs = models.oracle(name).run(inputs)
    for got, wanted in zip(ours[:3], theirs, strict=False):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got[0, 0], wanted[0, 0], atol=0.03)
    np.testing.assert_array_equal(ours[3], theirs[3])


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("onnx/basic_pitch.onnx", 2e-3),
        ("onnx/derived_ultraface_slim_qdq_int8.onnx", 0),
        ("onnx/dtln_stage1.onnx", 2e-4),
        ("onnx/mnist_cntk.onnx", 2e-4),
        ("onnx/squeezenet_fp16.onnx", 1e-2),
        ("onnx/ultraface_slim_320_simplified.onnx", 2e-4),
        ("nnef/converted_mnist_cntk", 2e-4),
        ("nnef/converted_mobilenet_v1_025_128_uint8", 0.05),
        ("nnef/converted_ultraface_slim.nnef.tgz", 2e-4),
        ("nnef/converted_vww_float", 2e-4),
    ],
)
def test_a_channels_first_model_gains_no_transpose(name, tolerance):
    path = model_file(name)
    content, session = exported_onnx(path), Session(path)
    feed = random_inputs(session, np.random.default_rng(0))
    wanted = runtime(path).run(None, feed) if "onnx" in name else session.run(feed).values()
    names = [info.name for info in session.outputs]
    for got, expected in zip(runtime(content).run(names, feed), wanted, strict=True):
        assert_close(got, expected, tolerance)
    before = sum(node.op.lower() == "transpose" for node in session.plan.nodes)
    assert node_types(content).count("Transpose") <= before


def test_silero_streams_through_its_branches():
    path = model_file("onnx/silero_vad.onnx")
    ours, theirs = runtime(exported_onnx(path)), runtime(path)
    for rate, length in [(16000, 576), (8000, 288)]:
        sound = np.random.default_rng(0).uniform(-1, 1, (1, length)).astype("f")
        feed = {"input": sound, "state": np.zeros((2, 1, 128), "f"), "sr": np.array(rate)}
        for got, wanted in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            assert_close(got, wanted, 1e-3)
