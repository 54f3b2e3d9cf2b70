"""Public float models fit an Ethos-U55 whole, and TFLite Micro gives our bits on each file."""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, Session, fit
from delegate.data.feeds import adapted
from tests.support.data import data_file, model_file
from tests.support.fitting import MODELS, decibels, in_litert, samples_for
from tests.support.micro import Micro

LEAST_SQNR = {
    "tflite/mlperf_resnet_float.tflite": 18,
    "tflite/mlperf_vww_float.tflite": 30,
    "tflite/mlperf_ad_float.tflite": 39,
    "tflite/mobilenet_v1_025_224_float.tflite": 10,
    "onnx/mnist_cntk.onnx": 30,
    "onnx/squeezenet_fp16.onnx": 22,
    "onnx/ultraface_slim_320_simplified.onnx": 23,
    "nnef/converted_vww_float": 30,
}
"""In decibels, for each output in LiteRT on fresh samples: about 3 below the manual's figures."""
FRAGILE = "tflite/mobilenet_v1_025_224_float.tflite"
"""In int8 it changes about a fifth of its answers, which is where a fit fails."""


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_float_model_lands_whole_and_keeps_its_accuracy(name):
    fitted = fit(model_file(name), Delegate(SimulatedDevice("ethos-u55")), samples_for(name, 100))
    if name != FRAGILE:
        assert fitted.failures == ()
    fresh, source, run = (
        samples_for(name, 40, 1),
        Session(model_file(name)),
        in_litert(fitted.content),
    )
    got = zip(*map(run, fresh), strict=True)
    results = (source.run(x.astype(source.inputs[0].dtype)).values() for x in fresh)
    for ours, wanted in zip(got, zip(*results, strict=True), strict=True):
        assert decibels(np.array(ours), wanted) > LEAST_SQNR[name]
    session = Session(fitted.content, Delegate(SimulatedDevice("ethos-u55"), require_full=True))
    inputs = list(adapted({"": samples_for(name, 1, 1)[0]}, session.inputs).values())
    on_micro = Micro(fitted.content).run(inputs, len(session.outputs))
    for got, wanted in zip(session.run(inputs).values(), on_micro, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.slow
def test_the_verdict_on_a_fragile_model_follows_its_answers_in_litert():
    path, samples = model_file(FRAGILE), samples_for(FRAGILE, 100)
    fitted = fit(path, Delegate(SimulatedDevice("ethos-u55")), samples)
    source, run = in_litert(path.read_bytes()), in_litert(fitted.content)
    changed = np.mean([run(x)[0].argmax() != source(x)[0].argmax() for x in samples])
    assert 1 - fitted.agreement == pytest.approx(changed)
    assert changed < 0.3
    expected = (
        [f"The outputs are ruined: {changed:.0%} of the answers change"] if changed > 0.2 else []
    )
    assert [failure.split(". ")[0] for failure in fitted.failures] == expected


def test_the_digits_keep_their_accuracy():
    calibration, test = (data_file(f"data/digits_{part}.npz") for part in ("calibration", "test"))
    fitted = fit(
        model_file("onnx/mnist_cntk.onnx"),
        Delegate(SimulatedDevice("ethos-u55")),
        calibration,
        data=test,
    )
    assert fitted.before.top1 == pytest.approx(0.9936)
    assert fitted.after.top1 >= fitted.before.top1 - 0.003


def test_a_quantized_model_is_mended_without_data():
    path = model_file("onnx/derived_ultraface_slim_qdq_int8.onnx")
    assert fit(path, Delegate(SimulatedDevice("ethos-u55"))).after.cpu_nodes == 0
