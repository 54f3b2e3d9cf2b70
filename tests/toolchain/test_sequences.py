"""Recurrent models are fitted whole: Vela places them, and LiteRT runs them."""

import sys
from collections import Counter

import numpy as np
import pytest

from delegate import Session, fit
from delegate.formats import load_model
from tests.support import sequences
from tests.support.fitting import decibels, in_litert
from tests.support.litert import LiteRt
from tests.support.onnx_models import runtime
from tests.support.vela import compile_all
from tests.toolchain.judging import faults_of
from tests.toolchain.samples import on

U55, U85 = "ethos-u55-128", "ethos-u85-256"


def samples_for(model):
    """Some to calibrate on, and fresh ones."""
    return (
        np.random.default_rng(0).normal(size=(2, 15, *Session(model).inputs[0].shape)).astype("f")
    )


def compiled_soundly(fitted, chip, micro):
    assert fitted.failures == ()
    (compiled,) = compile_all(sys.executable, [fitted.content], chip)
    assert list(faults_of(fitted, compiled, micro)) == []
    return compiled


def fresh_sqnr(fitted, oracle, samples):
    run = in_litert(fitted.content)
    return decibels(np.array([run(x)[0] for x in samples]), [oracle(x)[0] for x in samples])


def in_onnxruntime(model):
    session = runtime(model)
    return lambda x: session.run(None, {"x": x})


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("chip", "op", "frames", "form"),
    [
        (U55, "LSTM", 4, {"last": False}),
        (U55, "GRU", 3, {"linear_before_reset": 1}),
        (U85, "RNN", 3, {"layers": 2, "ways": 2}),
        slow(U55, "LSTM", 49, {}),
        slow(U85, "GRU", 12, {"ways": 2, "last": False}),
        slow(U55, "LSTM", 6, {"layers": 2, "ways": 2, "batch": 3}),
    ],
)
def test_onnx_layers(micro, chip, op, frames, form):
    model = sequences.classifier(op, frames, **form)
    calibration, fresh = samples_for(model)
    fitted = fit(model, on(chip.rpartition("-")[0]), calibration)
    assert not compiled_soundly(fitted, chip, micro).cpu_ops
    assert fresh_sqnr(fitted, in_onnxruntime(model), fresh) > 20


@pytest.mark.slow
def test_the_file_and_the_flash_hold_the_weights_once(micro):
    size, frames = 96, 12
    model = sequences.classifier("LSTM", frames, size=size)
    fitted = fit(model, on("ethos-u55"), samples_for(model)[0])
    steps = load_model(fitted.content).graphs[0].steps
    layers = [step for step in steps if step.op == "FULLY_CONNECTED"]
    uses = Counter(tuple(x.key for x in step.reads[1:]) for step in layers)
    assert sorted(uses.values()) == [1, 1, frames - 1]
    assert compiled_soundly(fitted, U55, micro).flash_bytes < 2 * (4 * size * size)


def test_a_stream_feeds_its_integer_state_back(micro):
    model = sequences.streaming("LSTM")
    session, state = runtime(model), np.zeros((2, 1, 1, sequences.SIZE), "f")
    calibration, wanted = [], []
    for x in np.random.default_rng(0).normal(size=(60, 1, 1, sequences.DEPTH)).astype("f"):
        calibration.append(dict(zip("xhc", [x, *state], strict=True)))
        y, *state = session.run(None, calibration[-1])
        wanted.append(y)
    fitted = fit(model, on("ethos-u55"), calibration[:40])
    assert not compiled_soundly(fitted, U55, micro).cpu_ops

    litert = LiteRt(fitted.content)
    frame, *given = litert.interpreter.get_input_details()
    result, *returned = litert.interpreter.get_output_details()
    assert [x["quantization"] for x in given] == [x["quantization"] for x in returned]
    state, got = [np.full(x["shape"], x["quantization"][1], x["dtype"]) for x in given], []
    for sample in calibration:
        (scale, zero_point), limits = frame["quantization"], np.iinfo(frame["dtype"])
        x = (np.rint(sample["x"] / scale) + zero_point).clip(limits.min, limits.max)
        y, *state = litert.run([x.astype(frame["dtype"]), *state])
        got.append((y.astype(float) - result["quantization"][1]) * result["quantization"][0])
    assert decibels(np.array(got[40:]), wanted[40:]) > 20


def test_a_counted_while(micro):
    model = sequences.keras_loop(3)
    calibration, fresh = samples_for(model)
    fitted = fit(model, on("ethos-u55"), calibration)
    assert not compiled_soundly(fitted, U55, micro).cpu_ops
    assert fresh_sqnr(fitted, in_litert(model), fresh) > 20


@pytest.mark.slow
def test_a_tflite_lstm_leaves_only_its_state_to_the_host(micro):
    model = sequences.tflite_lstm(4)
    calibration, fresh = samples_for(model)
    fitted = fit(model, on("ethos-u55"), calibration)
    state = {"CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"}
    assert compiled_soundly(fitted, U55, micro).cpu_ops.keys() <= {*state, "QUANTIZE", "DEQUANTIZE"}
    assert fresh_sqnr(fitted, in_litert(model), fresh) > 20


@pytest.mark.slow
def test_a_loop_that_stays_fails_with_the_limit(monkeypatch):
    monkeypatch.setattr("delegate.rules.unrolling.loops.MOST_OPERATIONS", 50)
    model = sequences.classifier("RNN", 33)
    fitted = fit(model, on("ethos-u55"), samples_for(model)[0][:3])
    assert "fit unrolls only loops of a fixed length, with at most" in " ".join(fitted.failures)
