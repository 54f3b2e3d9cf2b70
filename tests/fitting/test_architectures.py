"""With no options, each kind of model is accurate on fresh samples, and whole by Vela."""

import sys

import numpy as np
import pytest

from delegate import Session, fit
from tests.fitting import networks
from tests.fitting.networks import LOWEST, Network, normal, pictures, tokens
from tests.support.fitting import Scores
from tests.support.vela import compile_all
from tests.toolchain.samples import on

pytest.importorskip("ethosu.vela")

U55, U85 = "ethos-u55-128", "ethos-u85-256"


def as_feeds(samples):
    return [dict(zip(samples, own, strict=True)) for own in zip(*samples.values(), strict=True)]


def fitted_whole(model, chip, draw, on_cpu=(), **options):
    """The fit, and its scores on other samples."""
    fitted = fit(model, on(chip), as_feeds(draw(1)), **options)
    assert fitted.failures == ()
    (compiled,) = compile_all(sys.executable, [fitted.content], chip)
    assert set(compiled.cpu_ops) == set(on_cpu)
    return fitted, Scores(model, fitted.content, draw(2))


@pytest.mark.parametrize("activation", ["HardSwish", "SiLU"])
def test_uneven_channels_pass_a_gate(activation):
    fitted, scores = fitted_whole(networks.gated_block(activation), U55, pictures)
    assert "equalization" in fitted.refinements
    assert scores.sqnr() > 26


CURVES = {
    "HardSwish": lambda g, x: g.op("HardSwish", x),
    "HardSigmoid": lambda g, x: g.op("HardSigmoid", x),
    "SiLU": lambda g, x: g.op("Mul", x, g.op("Sigmoid", x)),
    "Gelu": lambda g, x: g.op("Gelu", x),
    "Gelu by tanh": lambda g, x: g.op("Gelu", x, approximate="tanh"),
    "Elu": lambda g, x: g.op("Elu", x),
    "PRelu": lambda g, x: g.op("PRelu", x, normal(3, 16) / 4),
    "Clip": lambda g, x: g.op("Clip", x, *np.float32([-1, 1])),
    "Softmax": lambda g, x: g.op("Softmax", x),
    "LogSoftmax": lambda g, x: g.op("LogSoftmax", x),
    "LayerNormalization": lambda g, x: g.norm(x, 16),
    "RMS norm": lambda g, x: g.op("Div", x, root_mean_square(g, x)),
    "LpNormalization": lambda g, x: g.op("LpNormalization", x),
    "Mish": lambda g, x: g.op("Mish", x),
    "Softplus": lambda g, x: g.op("Softplus", x),
    "Softplus by PyTorch": lambda g, x: softplus_with_a_threshold(g, x, np.float32(2)),
    "Softsign": lambda g, x: g.op("Softsign", x),
}


def softplus_with_a_threshold(g, x, beta):
    scaled = g.op("Mul", x, beta)
    curve = g.op("Div", g.op("Softplus", scaled), beta)
    return g.op("Where", g.op("Greater", scaled, np.float32(20)), x, curve)


def root_mean_square(g, x):
    mean = g.op("ReduceMean", g.op("Pow", x, np.float32(2)), np.int64([-1]))
    return g.op("Sqrt", g.op("Add", mean, np.float32(1e-6)))


@pytest.mark.parametrize("curve", CURVES)
def test_it_has_a_16_bit_form_on_the_device(curve):
    g = Network()
    model = g.build(CURVES[curve](g, g.op("Mul", g.input("x", [1, 8, 16]), np.float32(2))))
    fitted, scores = fitted_whole(model, U55, tokens, precision="int16")
    assert list(fitted.precisions) == ["int16"]
    assert scores.sqnr() > 50


def test_a_norm_of_tokens_that_differ_a_hundredfold():
    def draw(seed):
        return {"x": tokens(seed)["x"] * np.geomspace(1, 100, 8, dtype="f")[:, np.newaxis]}

    g = Network()
    _, scores = fitted_whole(g.build(g.norm(g.input("x", [1, 8, 16]), 16)), U85, draw)
    assert scores.sqnr(np.s_[:, :, 0]) > 25  # the quietest


def test_a_norms_outlier_channels_move_into_the_weights():
    g = Network()
    gains = np.float32([40, *[1] * 15])
    x = g.norm(g.input("x", [1, 8, 16]), 16, gains)
    model = g.build(g.op("MatMul", x, g.weights(16, 16) / gains[:, np.newaxis]))
    fitted, scores = fitted_whole(model, U85, tokens)
    assert "equalization" in fitted.refinements
    assert scores.sqnr() > 26


def masked_attention(kind):
    g = Network()
    x = g.input("x", [1, 8, 16])
    future = np.triu(np.ones((8, 8), bool), 1)
    if kind == "product":
        keeps = g.input("mask", [1, 1, 1, 8])
        bias = g.op("Mul", g.op("Sub", np.float32(1), keeps), LOWEST)
    elif kind == "input":
        bias = g.input("mask", [1, 1, 1, 8])
    elif kind == "where":
        return g.build(g.attention(x, lambda s: g.op("Where", future, np.float32(-np.inf), s)))
    else:
        bias = np.where(future, float(kind), 0).astype("f")
    return g.build(g.attention(x, lambda scores: g.op("Add", scores, bias)))


@pytest.mark.parametrize("kind", ["product", "input", "where", "-inf", "-10000", "-20"])
def test_a_mask_is_clamped_to_what_the_softmax_sees(kind):
    def draw(seed):
        keeps = networks.padding_masks(seed)[:, np.newaxis, np.newaxis]
        masks = {"product": keeps.astype("f"), "input": np.where(keeps, 0, LOWEST).astype("f")}
        return tokens(seed) | ({"mask": masks[kind]} if kind in masks else {})

    _, scores = fitted_whole(masked_attention(kind), U85, draw)
    assert scores.sqnr() > 25


def test_a_large_factor_before_a_softmax_is_no_mask():
    def draw(seed):
        return {"x": tokens(seed)["x"] / 2000}

    g = Network()
    model = g.build(g.op("Softmax", g.op("Mul", g.input("x", [1, 8, 16]), np.float32(2000))))
    assert fitted_whole(model, U85, draw)[1].sqnr() > 25


def test_a_sentence_encoder():
    model = networks.sentence_encoder()
    fitted, scores = fitted_whole(model, U85, networks.sentences)
    assert scores.least_cosine() > 0.99
    assert [info.dtype for info in Session(fitted).inputs] == [np.int32] * 2
    assert len(fitted.content) < len(model) / 2


def test_a_fused_layer_of_queries_keys_and_values_is_split():
    g = Network()
    fitted, _ = fitted_whole(g.build(g.attention(g.input("x", [1, 8, 16]))), U85, tokens)
    assert [node.op for node in fitted.plan.nodes].count("FULLY_CONNECTED") == 4


def test_a_detector_keeps_its_output_and_each_parts_accuracy():
    edge = ("DEQUANTIZE", "CONCATENATION")
    fitted, scores = fitted_whole(networks.detector(), U55, pictures, edge)
    assert [(info.dtype, info.shape) for info in Session(fitted).outputs] == [("f", (1, 7, 64))]
    assert min(scores.sqnr(np.s_[:, :, :4]), scores.sqnr(np.s_[:, :, 4:])) > 25


@pytest.mark.parametrize("chip", [U55, "edgetpu"])
def test_a_vector_over_its_length(chip):
    g = Network()
    x = g.dense(g.input("x", [1, 32]), 32, 32)
    length = g.op("Max", g.op("ReduceL2", x, np.int64([1])), np.float32(1e-12))
    model = g.build(g.op("Div", x, length))
    fitted = fit(model, on(chip), normal(1, 60, 1, 32))
    assert (fitted.failures, fitted.on_cpu) == ((), ())
    assert Scores(model, fitted.content, {"x": normal(2, 40, 1, 32)}).sqnr() > 30


def test_a_dense_layer_that_is_chunked_is_split():
    g = Network()
    gains = np.repeat(np.float32([100, 1]), 16)
    both = g.op("MatMul", g.input("x", [1, 8, 16]), g.weights(32, 16).T * gains)
    values, gates = g.op("Split", both, axis=-1, num_outputs=2, outputs=2)
    model = g.build(g.op("Mul", values, g.op("Tanh", gates)))
    _, scores = fitted_whole(model, U85, tokens, precision="int8")
    assert scores.sqnr() > 25


def test_a_quiet_part_of_an_inner_concatenation_is_raised():
    g = Network()
    x = g.input("x", [1, 3, 8, 8])
    parts = (g.op("Relu", g.conv(x, 3, 8, 3, gains=gain)) for gain in (50, 1))
    joined = g.op("MaxPool", g.op("Concat", *parts, axis=1), kernel_shape=[2, 2])
    undoing = np.repeat(np.float32([0.02, 1]), 8).reshape(16, 1, 1)
    model = g.build(g.op("Conv", joined, g.weights(8, 16, 1, 1) * undoing))
    fitted, scores = fitted_whole(model, U55, pictures, precision="int8")
    assert "equalization" in fitted.refinements
    assert scores.sqnr() > 26


def test_a_budget_past_8_bit_weights_is_met_on_the_device():
    g = Network()
    x = g.op("HardSwish", g.conv(g.input("x", [1, 3, 8, 8]), 3, 16, 3))
    model = g.build(g.op("Relu", g.conv(x, 16, 16, 3)))
    assert fit(model, on(U55), as_feeds(pictures(1)), precision="int16").sqnr < 55
    fitted, scores = fitted_whole(model, U55, pictures, min_sqnr=60)
    assert list(fitted.precisions) == ["int16"]
    assert "with a second layer" in str(fitted)
    assert scores.sqnr() > 60


def test_a_comparison_of_large_values_runs_in_litert():
    def draw(seed):
        return {"x": tokens(seed)["x"] * 500}

    g = Network()
    x = g.input("x", [1, 8, 16])
    model = g.build(g.op("Where", g.op("Greater", x, np.float32(100)), x, np.float32(-50)))
    fitted = fit(model, on(U55), draw(1)["x"])
    assert Scores(model, fitted.content, draw(2)).sqnr() > 20


def test_the_logarithm_of_a_power():
    g = Network()
    x = g.input("x", [1, 8, 16])
    model = g.build(g.op("Log", g.op("Add", g.op("Mul", x, x), np.float32(0.005))))
    assert fitted_whole(model, U55, tokens)[1].sqnr() > 27
