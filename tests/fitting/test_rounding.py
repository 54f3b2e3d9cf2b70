"""Compensated rounding, against each layer's own kernel."""

import numpy as np
import pytest

from delegate import Session, fit
from delegate.formats import load_model
from delegate.rules.quantization import layer_inputs, rounding
from delegate.rules.quantization.layer_inputs import Unfolding
from delegate.testing import ModelBuilder
from tests.fitting.networks import Network, normal
from tests.support.fitting import Scores
from tests.support.litert import LiteRt
from tests.toolchain.samples import on


def random_layer(rng):
    builder = ModelBuilder()
    channels, taps = 2 * int(rng.integers(1, 5)), rng.integers(1, 4, 2).tolist()
    x = builder.input("x", [2, 9, 8, channels])
    op = str(rng.choice(["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"]))
    if op == "FULLY_CONNECTED":
        return builder.build(builder.op(op, x, normal(1, 5, channels), None))
    window = {"padding": str(rng.choice(["SAME", "VALID"]))}
    for key in ("stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor"):
        window[key] = int(rng.integers(1, 4))
    shape = [1, *taps, 2 * channels] if op[0] == "D" else [6, *taps, channels // rng.integers(1, 3)]
    bias = np.zeros(shape[-1 if op[0] == "D" else 0], "f")
    return builder.build(builder.op(op, x, normal(1, *shape), bias, **window))


@pytest.mark.parametrize("seed", range(30))
def test_the_unfolded_rows_times_the_matrices_are_the_layers_results(seed, mocker):
    rng = np.random.default_rng(seed)
    mocker.patch.object(layer_inputs, "_MOST_COLUMNS", int(rng.choice([2, 20, 1280])))
    model = random_layer(rng)
    (step,) = load_model(model).graphs[0].steps
    x, weights = normal(seed, *Session(model).inputs[0].shape), step.reads[1].operand.value
    (wanted,) = LiteRt(model).run([x])
    unfolding = Unfolding.of(step)
    matrices = unfolding.matrices(weights)
    assert np.array_equal(unfolding.weights(matrices), weights)
    results = []
    for row in unfolding.rows(x, wanted.shape, wanted.size, 0).transpose(1, 0, 2):
        products = unfolding.weights(matrices * row[:, np.newaxis])
        axis = step.definition.channel_axis % weights.ndim
        results.append(np.moveaxis(products, axis, 0).reshape(weights.shape[axis], -1).sum(1))
    wanted = wanted.reshape(-1, wanted.shape[-1])
    np.testing.assert_allclose(np.sort(results, 0), np.sort(wanted, 0), atol=1e-4)


def test_it_gains_where_inputs_go_together_on_fresh_samples(mocker):
    def draw(seed):
        return normal(seed, 40, 1, 32, 4) @ normal(0, 4, 64) + normal(seed, 40, 1, 32, 64) / 20

    g = Network()
    model = g.build(g.dense(g.input("x", [1, 32, 64]), 64, 16))

    def fresh_sqnr():
        fitted = fit(model, on("ethos-u55"), draw(1), precision="int16")
        return Scores(model, fitted.content, {"x": draw(2)}).sqnr(), fitted.refinements

    compensated, refinements = fresh_sqnr()
    assert "compensated rounding" in refinements
    mocker.patch("delegate.fitting.layer_rounding.is_layer", return_value=False)
    assert compensated > fresh_sqnr()[0] + 6


def test_channels_of_few_weights_gain_from_the_choice_of_their_scales(mocker):
    g = Network()
    model = g.build(g.op("Conv", g.input("x", [1, 16, 8, 8]), normal(0, 16, 1, 3, 3), group=16))

    def fresh_sqnr():
        fitted = fit(model, on("ethos-u55"), normal(1, 20, 1, 16, 8, 8), precision="int16")
        return Scores(model, fitted.content, {"x": normal(2, 10, 1, 16, 8, 8)}).sqnr()

    chosen = fresh_sqnr()
    mocker.patch.object(rounding, "_TRIED_WEIGHTS", 0)
    assert chosen > fresh_sqnr() + 2
