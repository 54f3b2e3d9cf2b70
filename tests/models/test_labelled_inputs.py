"""Public models give the labels that came with their sample inputs."""

import numpy as np
import pytest
from PIL import Image

from delegate import Session
from tests.support.data import model_file, tflite_path
from tests.support.models import oracle


@pytest.fixture(params=["cpu", "device"])
def run(request, npu):
    """Runs a model on one array, and gives its outputs in order."""

    def run(name, values):
        with Session(tflite_path(name), npu if request.param == "device" else None) as session:
            shape = [1 if isinstance(dim, str) else dim for dim in session.inputs[0].shape]
            return list(session.run(values.reshape(shape)).values())

    return run


@pytest.mark.parametrize("label", ["no_person", "person"])
def test_person_detection(run, label):
    with Image.open(model_file(f"inputs/{label}.bmp")) as image:
        (scores,) = run("tflm_person_detect_int8", np.asarray(image).view(np.int8))
    assert ["no_person", "person"][scores.argmax()] == label


@pytest.mark.parametrize("label", ["yes", "no"])
def test_spoken_words(run, label):
    (scores,) = run(
        "tflm_micro_speech_int8", np.load(model_file(f"inputs/{label}_features_int8.npy"))
    )
    assert ["silence", "unknown", "yes", "no"][scores.argmax()] == label


@pytest.mark.parametrize("name", ["tflm_mnist_lstm_float", "tflm_mnist_lstm_int8"])
def test_digits(run, name):
    for digit in range(10):
        with Image.open(model_file(f"inputs/digit_{digit}.png")) as image:
            pixels = np.asarray(image.convert("L"), np.float32)
        values = (pixels - 128).astype(np.int8) if name.endswith("int8") else pixels / 255
        assert run(name, values)[0].argmax() == digit


def test_noise_suppression_is_as_near_its_golden_output_as_litert(run):
    """The golden file is TFLite Micro's, and LiteRT is up to two steps from it in six values."""
    given, golden = (
        np.load(model_file(f"inputs/dtln_{part}_int8.npy")) for part in ("input", "golden")
    )
    (mask,) = run("tflm_dtln_int8", given)
    np.testing.assert_array_equal(
        mask, oracle("tflm_dtln_int8").run([given.reshape(mask.shape)])[0]
    )
    steps = abs(mask.ravel().astype(int) - golden.ravel())
    assert (steps.max(), np.count_nonzero(steps)) == (2, 6)


def test_the_detector_finds_the_cat(run):
    with Image.open(model_file("inputs/cat.bmp")) as image:
        pixels = np.asarray(image.convert("RGB").resize((300, 300)))
    _, classes, scores, _ = run("ssd_mobilenet_v1_coco_uint8", pixels)
    labels = (model_file("inputs/coco_labels.txt")).read_text().splitlines()
    assert labels[int(classes[0, 0])] == "cat"
    assert scores[0, 0] > 0.5
