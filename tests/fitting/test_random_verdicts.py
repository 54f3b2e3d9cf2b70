"""No fit passes while LiteRT, on fresh samples, shows a part below the budget."""

import os
from itertools import islice

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, fit
from tests.support.fitting import decibels, in_litert
from tests.support.onnx_graphs import OnnxGraph
from tests.support.onnx_models import runtime

SEEDS = int(os.environ.get("DELEGATE_SEEDS", "2"))

WIDTH = 6


def draw_model(rng):
    """Gives the model, and for each element of its output the number of its part."""

    def weights(outputs, inputs):
        return (rng.normal(size=(outputs, inputs, 1, 1)) / np.sqrt(inputs)).astype("f")

    g = OnnxGraph()
    x = g.op("Conv", g.input("x", [1, 4, WIDTH, WIDTH]), weights(8, 4))
    if activation := rng.choice(["", "Relu", "LeakyRelu", "HardSwish"]):
        x = g.op(activation, x)
    counts = rng.integers(1, 4, rng.integers(2, 4))
    sizes = rng.permutation([1, *10 ** rng.uniform(0.7, 2.2, len(counts) - 1)]).astype("f")
    numbers = np.repeat(np.arange(len(counts)), counts).reshape(1, -1, 1, 1)
    join = rng.choice(["concatenation", "weights", "factors", "rows"])
    if join == "concatenation":
        heads = [g.op("Conv", x, weights(n, 8) * s) for n, s in zip(counts, sizes, strict=True)]
        y = g.op("Concat", *heads, axis=1)
    elif join == "weights":
        y = g.op("Conv", x, weights(counts.sum(), 8) * sizes[numbers].reshape(-1, 1, 1, 1))
    else:
        if join == "rows":
            numbers = (np.arange(WIDTH) % len(counts)).reshape(1, 1, -1, 1)
        y = g.op("Mul", g.op("Conv", x, weights(counts.sum(), 8)), sizes[numbers])
    numbers = np.broadcast_to(numbers, (1, counts.sum(), WIDTH, WIDTH))
    if rng.random() < 0.5:
        y, numbers = g.op("Transpose", y, perm=[0, 2, 3, 1]), numbers.transpose(0, 2, 3, 1)
    if rng.random() < 0.5:
        y, numbers = g.op("Reshape", y, np.int64([1, 2, -1])), numbers.reshape(1, 2, -1)
    return g.build(y), numbers


def draw_samples(rng, count, loudness, loud_share):
    is_loud = rng.permutation(count) < loud_share * count
    samples = rng.normal(size=(count, 1, 4, WIDTH, WIDTH)).astype("f")
    samples[is_loud] *= loudness
    return samples, is_loud


def check(seed):
    """Whether the fit passed."""
    rng = np.random.default_rng(seed)
    model, numbers = draw_model(rng)
    mix = rng.choice([1, 12, 30]), rng.choice([0.05, 0.2, 0.6])
    least = rng.choice([None, 15, 20, 30])
    npu = Delegate(
        SimulatedDevice(str(rng.choice(["ethos-u55", "ethos-u85", "edgetpu", "xnnpack"])))
    )
    fitted = fit(model, npu, draw_samples(rng, 80, *mix)[0], min_sqnr=least)
    if fitted.passed:
        fresh, is_loud = draw_samples(rng, 100, *mix)
        run, session = in_litert(fitted.content), runtime(model)
        got = np.array([run(x)[0] for x in fresh])
        wanted = np.array([session.run(None, {"x": x})[0] for x in fresh])
        for chosen in (slice(None), ~is_loud):
            for part in (numbers == number for number in np.unique(numbers)):
                sqnr = decibels(got[chosen][:, part], wanted[chosen][:, part])
                assert sqnr >= (least or 10), f"seed {seed}"
    return fitted.passed


MORE = [pytest.param(100 * number, marks=pytest.mark.slow) for number in range(1, 5 * SEEDS)]


@pytest.mark.parametrize("start", [0, *MORE])
def test_a_fit_that_passes_holds_for_every_part_on_fresh_samples(start):
    """Draws until three fits have passed, so that failing every fit cannot satisfy it."""
    passing = filter(check, range(start, start + 100))
    assert len(list(islice(passing, 3))) == 3
