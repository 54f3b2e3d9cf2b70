"""Public models after export, in LiteRT, against their own runtimes."""

import io
import zipfile

import numpy as np
import pytest
from PIL import Image

from delegate import Session
from delegate.formats.tflite.flatbuffer import unpack
from tests.models.test_onnx_minilm import model as minilm  # noqa: F401
from tests.support import models
from tests.support.data import model_file, tflite_path
from tests.support.exported import exported, operators
from tests.support.litert import REFERENCE, XNNPACK, LiteRt, assert_close
from tests.support.onnx_models import runtime

RNG = np.random.default_rng(0)
NOT_IN_THE_REFERENCE_KERNELS = {"tflm_person_detect_int8", "mediapipe_selfie_segmentation"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in models.RUNNABLE if name not in NOT_IN_THE_REFERENCE_KERNELS]
)
def test_a_tflite_model_gives_the_same_bits(name):
    before, after = LiteRt(tflite_path(name)), LiteRt(content := exported(tflite_path(name)))
    for _ in range(2):
        inputs = models.sample_inputs(before.interpreter.get_input_details(), RNG)
        for got, wanted in zip(after.run(inputs), before.run(inputs), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
    signatures = before.interpreter.get_signature_list()
    assert not signatures or after.interpreter.get_signature_list() == signatures
    assert all(
        b.data.ctypes.data % 16 == np.frombuffer(content, "u1").ctypes.data % 16
        for b in unpack(content).buffers[1:]
    )


@pytest.mark.parametrize("name", ["mobilenet_v2_224_int8", "mlperf_kws_int8", "mlperf_vww_float"])
def test_op_versions_are_the_converters(name):
    def versions(content):
        codes = unpack(content).operatorCodes
        return {(max(c.builtinCode, c.deprecatedBuiltinCode), c.version) for c in codes}

    assert versions(exported(tflite_path(name))) <= versions(tflite_path(name).read_bytes())


def test_metadata_and_attached_files_are_kept():
    source = tflite_path("yamnet_int8").read_bytes()
    content = exported(source)

    def attached(file):
        with zipfile.ZipFile(io.BytesIO(file)) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    def entries(file):
        model = unpack(file)
        return {entry.name: model.buffers[entry.buffer].data.tobytes() for entry in model.metadata}

    assert attached(content) == attached(source) != {}
    assert entries(content)[b"TFLITE_METADATA"] == entries(source)[b"TFLITE_METADATA"]
    assert content == exported(source)


def cat(shape):
    photo = Image.open(model_file("inputs/cat.bmp")).convert("RGB").resize(shape[:1:-1])
    return (np.asarray(photo, np.float32).transpose(2, 0, 1)[np.newaxis, : shape[1]] - 127) / 128


@pytest.mark.slow
@pytest.mark.parametrize("resolver", [REFERENCE, XNNPACK])
@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("onnx/mnist_cntk.onnx", 2e-4),
        ("onnx/ultraface_slim_320_simplified.onnx", 2e-4),
        ("onnx/derived_ultraface_slim_qdq_int8.onnx", 0.08),
        ("onnx/squeezenet_fp16.onnx", 1e-2),
        ("nnef/converted_ultraface_slim.nnef.tgz", 2e-4),
        ("onnx/basic_pitch.onnx", 2e-3),
    ],
)
def test_a_convolutional_model_has_transposes_only_at_its_edges(name, tolerance, resolver):
    path = model_file(name)
    content, session = exported(path), Session(path)
    shape = [dim if isinstance(dim, int) else 1 for dim in session.inputs[0].shape]
    x = (cat(shape) if len(shape) == 4 else RNG.uniform(-1, 1, shape)).astype(
        session.inputs[0].dtype
    )
    wanted = (
        runtime(path).run(None, {session.inputs[0].name: x})
        if "onnx" in name
        else session.run(x).values()
    )
    results = LiteRt(content, resolver).run([x])
    if "qdq" in name and resolver == REFERENCE:
        # These kernels round twice where ONNX rounds once, and 50 layers spread each flipped tie.
        # XNNPACK's run holds the file to ONNX Runtime, and this one holds our reading of it.
        for got, ours in zip(results, Session(content).run(x).values(), strict=True):
            np.testing.assert_array_equal(got, ours)
    else:
        for got, expected in zip(results, wanted, strict=True):
            assert_close(got, expected, tolerance)
    assert "TRANSPOSE" not in operators(content)[2:]
    assert "TRANSPOSE" not in operators(exported(path, channels_last=True))


@pytest.mark.slow
@pytest.mark.parametrize("resolver", [REFERENCE, XNNPACK])
@pytest.mark.parametrize(("rate", "length"), [(16000, 576), (8000, 288)])
def test_silero_streams_through_its_branches(rate, length, resolver):
    path = model_file("onnx/silero_vad.onnx")
    ours, theirs, state = (
        LiteRt(exported(path), resolver),
        runtime(path),
        np.zeros((2, 1, 128), "f"),
    )
    for _ in range(2):
        feed = {
            "input": RNG.uniform(-1, 1, (1, length)).astype("f"),
            "state": state,
            "sr": np.array(rate),
        }
        (speech, state), wanted = ours.run(feed), theirs.run(None, feed)
        assert_close(speech, wanted[0], 1e-3)
        assert_close(state, wanted[1])


@pytest.mark.slow
def test_minilm_at_two_shapes(minilm):  # noqa: F811
    ours, theirs = LiteRt(content := exported(minilm), XNNPACK), runtime(minilm)
    for shape in [(1, 7), (2, 33)]:
        feed = {
            "input_ids": RNG.integers(30522, size=shape),
            "attention_mask": (np.arange(shape[1]) < 6) * np.ones(shape, int),
            "token_type_ids": RNG.integers(2, size=shape),
        }
        assert_close(ours.run(feed)[0], theirs.run(None, feed)[0])
    assert operators(content).count("GELU") == 6
