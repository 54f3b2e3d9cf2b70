"""`fit` ends at the toolchain: Vela compiles the file, and TFLite Micro runs what it leaves."""

import os
import sys

import numpy as np
import pytest

from delegate import Session, fit
from tests.support.fitting import decibels, in_litert
from tests.support.onnx_graphs import OnnxGraph, run_onnxruntime
from tests.support.vela import compile_all
from tests.toolchain.judging import faults_of, sweep
from tests.toolchain.samples import between_convolutions, on

SEEDS = int(os.environ.get("DELEGATE_SEEDS", "2"))
RNG = np.random.default_rng(0)
PICTURES, FRESH = RNG.normal(size=(2, 40, 1, 4, 8, 8)).astype("f")
WEIGHTS = (RNG.normal(size=(2, 4, 4, 1, 1)) / 2).astype("f")


def around(middle):
    g = OnnxGraph()
    x = g.op("Conv", g.input("x", [1, 4, 8, 8]), WEIGHTS[0])
    return g.build(g.op("Conv", middle(g, x), WEIGHTS[1]))


def assert_sound(fitted, chip, micro):
    assert fitted.failures == ()
    assert fitted.compiler.startswith("Vela")
    (compiled,) = compile_all(sys.executable, [fitted.content], chip)
    assert list(faults_of(fitted, compiled, micro)) == []


def fresh_sqnr(fitted, model):
    run = in_litert(fitted.content)
    wanted = [run_onnxruntime(model, {"x": x})[0] for x in FRESH]
    return decibels(np.array([run(x)[0] for x in FRESH]), wanted)


def test_a_budget_never_gives_a_float_hard_swish(u55, micro):
    model = around(lambda g, x: g.op("HardSwish", x))
    fitted = fit(model, u55, PICTURES, min_sqnr=45)
    assert_sound(fitted, "ethos-u55-128", micro)
    assert fresh_sqnr(fitted, model) > 44
    assert "has compiled the file, and the placement is its own" in str(fitted)


def test_an_embedding_of_int64_ids_compiles_for_the_u85(micro):
    g = OnnxGraph()
    rows = g.op("Gather", RNG.normal(size=(1000, 32)).astype("f"), g.input("ids", [1, 16], "int64"))
    model = g.build(g.op("MatMul", rows, RNG.normal(size=(32, 8)).astype("f")))
    ids = RNG.integers(1000, size=(40, 1, 16))
    fitted = fit(model, on("ethos-u85"), ids)
    assert_sound(fitted, "ethos-u85-256", micro)
    assert fitted.on_cpu == ()
    assert len(fitted.content) < 40_000  # the table has a byte for each value
    fresh = np.arange(-8, 8)[np.newaxis]
    (got,) = in_litert(fitted.content)(fresh.astype(np.int32))
    assert decibels(got, run_onnxruntime(model, {"ids": fresh})[0]) > 30
    assert Session(fitted).inputs[0].dtype == np.int32


def positive(g, x):
    return g.op("Add", g.op("Abs", x), np.float32(1))


MIDDLES = {
    "sqrt": lambda g, x: g.op("Sqrt", positive(g, x)),
    "cube": lambda g, x: g.op("Pow", g.op("Tanh", x), np.float32(3)),
    "inverse square": lambda g, x: g.op("Pow", positive(g, x), np.float32(-2)),
    "any power": lambda g, x: g.op("Pow", positive(g, x), np.float32(1.7)),
    "exponential": lambda g, x: g.op("Pow", np.float32(1.5), x),
    "sign": lambda g, x: g.op("Add", g.op("Sign", x), g.op("Mul", x, np.float32(4))),
    "gather": lambda g, x: g.op("Gather", x, np.int64([2, 0, 3, 1]), axis=1),
}


@pytest.mark.parametrize("middle", MIDDLES)
def test_what_stays_on_the_host_is_written_as_tflite_micro_runs_it(middle, micro):
    model = around(MIDDLES[middle])
    fitted = fit(model, on("ethos-u55"), PICTURES)
    assert_sound(fitted, "ethos-u55-128", micro)
    assert fresh_sqnr(fitted, model) > 18


@pytest.mark.parametrize(("op", "scale"), [("Sigmoid", 0.0029), ("Tanh", 0.002)])
def test_a_curve_whose_steps_are_finer_than_tflites_stays_on_the_device(op, scale, micro):
    def stored(x, step):
        kind = np.float32(step), np.int8(-128 if op == "Sigmoid" and step == scale else 0)
        return g.op("DequantizeLinear", g.op("QuantizeLinear", x, *kind), *kind)

    g = OnnxGraph()
    model = g.build(stored(g.op(op, stored(g.input("x", [1, 256]), 0.002)), scale))
    fitted = fit(model, on("ethos-u55"))
    assert_sound(fitted, "ethos-u55-128", micro)
    assert fitted.on_cpu == ()
    x = np.linspace(-0.25, 0.25, 256, dtype="f")[np.newaxis]
    (got,), (wanted,) = in_litert(fitted.content)(x), run_onnxruntime(model, {"x": x})
    assert np.abs(got - wanted).max() < 1.01 * scale


def test_an_arg_max_over_a_map_is_written_for_the_host(micro):
    g = OnnxGraph()
    model = g.build(g.op("ArgMax", g.op("Conv", g.input("x", [1, 4, 8, 8]), WEIGHTS[0]), axis=1))
    assert_sound(fit(model, on("ethos-u55"), PICTURES), "ethos-u55-128", micro)


def test_a_model_that_is_quantized_already_is_mended_too(micro):
    fitted = fit(between_convolutions("SQRT"), on("ethos-u55"))
    assert_sound(fitted, "ethos-u55-128", micro)
    assert [node.op for node in fitted.plan.nodes if node.placement == "cpu"] == [
        *("DEQUANTIZE", "SQRT", "QUANTIZE")
    ]
    assert "rewritten for the host" in str(fitted)


@pytest.mark.parametrize("has_vela", [True, False])
def test_what_the_host_cannot_run_fails_the_fit_and_is_named(has_vela, profile):
    model = around(lambda g, x: g.op("TopK", x, np.int64([2]), outputs=2)[0])
    chip = "ethos-u55" if has_vela else profile(extends="ethos-u55", vela=False)
    fitted = fit(model, on(chip), PICTURES)
    (failure,) = fitted.failures
    assert failure.startswith('TFLite Micro cannot run node 1 "t1_0" (TopK)')
    assert ("the placement is a forecast" in str(fitted)) == (not has_vela)


def test_the_compilers_refusal_goes_back_into_the_search(profile, micro):
    """The profile takes SQRT, so only Vela can show that it must be written for the host."""
    hopeful = on(profile(extends="ethos-u55", also=["SQRT"]))
    fitted = fit(around(MIDDLES["sqrt"]), hopeful, PICTURES)
    assert_sound(fitted, "ethos-u55-128", micro)
    assert "SQRT" in {node.op for node in fitted.plan.nodes if node.placement == "cpu"}


def test_the_compilers_failure_goes_back_into_the_search(micro):
    """Vela merges the PAD into the convolution, and then finds its stride too long."""
    g = OnnxGraph()
    weights = RNG.normal(size=(4, 4, 5, 5)).astype("f")
    model = g.build(g.op("Conv", g.input("x", [1, 4, 8, 8]), weights, strides=[4, 4], pads=[2] * 4))
    fitted = fit(model, on("ethos-u55"), PICTURES)
    assert_sound(fitted, "ethos-u55-128", micro)
    assert fresh_sqnr(fitted, model) > 25


@pytest.mark.slow
def test_a_failure_that_no_rewrite_mends_fails_the_fit():
    g = OnnxGraph()
    x = g.op("Conv", g.input("x", [1, 4, 8, 8]), WEIGHTS[0])
    fitted = fit(g.build(x, g.op("Greater", x, np.float32(0))), on("ethos-u55"), PICTURES)
    assert fitted.compiler is None
    assert any("does not compile" in each and "(Greater)" in each for each in fitted.failures)


STARTS = [0, *(pytest.param(10 * n, marks=pytest.mark.slow) for n in range(1, 2 * SEEDS))]


@pytest.mark.parametrize("chip", ["ethos-u55-128", "ethos-u85-256"])
@pytest.mark.parametrize("start", STARTS)
def test_no_random_graph_passes_that_the_toolchain_would_not_run(chip, start, micro):
    seeds = range(start, start + (10 if start else 4))
    outcomes, faults = sweep(chip, on(chip), micro, seeds)
    assert faults == {}
    assert sum(count for text, count in outcomes.items() if "passed" in text) >= len(seeds) / 2
