"""`evaluate` and `compare` judge each part of an output, and raise no false alarm over one."""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, evaluate
from delegate.reports import compare
from delegate.testing import ModelBuilder
from tests.reports.planted import Planted
from tests.support.fitting import decibels
from tests.support.onnx_graphs import OnnxGraph
from tests.support.onnx_models import runtime


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


def rounded_beside_exact(head, samples, step, shape=None):
    """Evaluates a model whose output is rounded to `step` against one whose output is not.

    Gives our figures, and both outputs as ONNX Runtime has them.
    """
    models = []
    for rounds in (True, False):
        g = OnnxGraph()
        y = head(g, g.input("x", shape or list(samples[0].shape)))
        if rounds:
            y = g.op("Mul", g.op("Round", g.op("Div", y, np.float32(step))), np.float32(step))
        models.append(g.build(y))
    sessions = map(runtime, models)
    got, wanted = ([session.run(None, {"x": x})[0] for x in samples] for session in sessions)
    return evaluate(models[0], data=samples, against=models[1]).against, got, wanted


def decoder(g, x):
    """As YOLO's: two scales are joined, split into boxes and scores, and joined again."""
    scales = [g.op("Reshape", y, np.int64([1, 6, -1])) for y in (x, g.op("Neg", x))]
    boxes, scores = g.op(
        "Split", g.op("Concat", *scales, axis=2), np.int64([4, 2]), axis=1, outputs=2
    )
    joined = g.op("Concat", g.op("Mul", boxes, np.float32(3)), g.op("Sigmoid", scores), axis=1)
    return g.op("Reshape", g.op("Transpose", joined, perm=[0, 2, 1]), np.int64([1, -1]))


@pytest.mark.parametrize("widths", [[5], [5, 9, 7]])
def test_a_part_is_followed_through_moves_at_any_input_shape(widths):
    samples = [normal(width, 1, 6, 4, width) for width in widths]
    shape = [1, 6, 4, "width" if widths[1:] else 5]
    found, got, wanted = rounded_beside_exact(decoder, samples, 0.25, shape)
    scores = (np.concatenate(each, 1).reshape(-1, 6)[:, 4:] for each in (got, wanted))
    assert found.sqnr == pytest.approx(decibels(*scores), abs=0.01)
    assert "(Sigmoid)" in found.worst_part


@pytest.mark.parametrize("axis", [1, 2, 3])
def test_quiet_channels_are_found_along_any_axis(axis):
    sizes = np.moveaxis(np.float32([50, 60, 1, 55, 9]).reshape(-1, 1, 1, 1), 0, axis)
    samples = list(normal(0, 10, 1, 5, 5, 5))
    found, got, wanted = rounded_beside_exact(lambda g, x: g.op("Mul", x, sizes), samples, 1)
    quiet = (np.take(each, 2, axis + 1) for each in (got, wanted))
    assert found.sqnr == pytest.approx(decibels(*quiet), abs=0.01)
    assert found.worst_part.endswith(f"channel 2 of axis {axis}")


def test_a_quiet_channel_is_found_beside_a_loud_constant_one():
    offsets = np.float32([300, 0, 0, 0])
    samples = list(normal(0, 50, 1, 4))
    found, got, wanted = rounded_beside_exact(lambda g, x: g.op("Add", x, offsets), samples, 1)
    assert decibels(np.array(got), wanted) > 50
    assert found.sqnr == pytest.approx(10.8, abs=1.5)


def test_one_broken_channel_among_many_is_found():
    models = []
    for factors in (np.arange(500) != 7, np.ones(500)):
        g = OnnxGraph()
        models.append(g.build(g.op("Mul", g.input("x", [1, 500]), factors.astype("f"))))
    found = evaluate(models[0], data=normal(0, 40, 1, 500), against=models[1]).against
    assert found.sqnr < 2
    assert found.worst_part.endswith("channel 7 of axis 1")


RARE = np.float32([0] * 8 + [-12] * 8)
SOUND = {
    "classes that never win": lambda g, x: g.op("Softmax", g.op("Add", x, RARE)),
    "classes that are never seen": lambda g, x: g.op("Sigmoid", g.op("Add", x, RARE)),
    "a head that sees nothing": lambda g, x: g.op(
        "Concat", g.op("Sigmoid", x), g.op("Sigmoid", g.op("Sub", x, np.float32(12))), axis=1
    ),
    "a feature that seldom fires": lambda g, x: g.op("Relu", g.op("Add", x, RARE / 6)),
    "a dead channel": lambda g, x: g.op("Mul", x, np.float32([1] * 15 + [1e-12])),
    "a logit that happens to lie near 0": lambda g, x: g.op(
        "Add", g.op("Mul", x, np.float32(0.003)), np.linspace(-1, 2, 16, dtype="f")
    ),
}


@pytest.mark.parametrize("kind", SOUND)
def test_what_is_small_in_a_shared_range_is_no_part_of_its_own(kind):
    found, got, wanted = rounded_beside_exact(SOUND[kind], list(normal(0, 60, 1, 16)), 1 / 256)
    assert found.sqnr == pytest.approx(decibels(np.array(got), wanted), abs=3)


def test_a_wrong_index_is_wrong_however_near():
    models = []
    for lead in (0, 10):
        g = OnnxGraph()
        scores = g.op("Add", g.input("x", [1, 100]), np.float32([0] * 98 + [100 + lead, 105]))
        models.append(g.build(g.op("ArgMax", scores, axis=1)))
    assert evaluate(models[0], data=normal(0, 20, 1, 100) / 9, against=models[1]).against.sqnr == 0


def head(joined):
    builder = ModelBuilder()
    x = builder.input("x", [1, 50, 6])
    if joined:
        boxes, scores = builder.op("MUL", x, np.float32(640)), builder.op("LOGISTIC", x)
        return builder.build(builder.op("CONCATENATION", boxes, scores, axis=2)), 3
    return builder.build(builder.op("MUL", x, np.float32([640] * 4 + [1] * 2))), 1


def with_wrong_scores(values):
    wrong = values.copy()
    wrong[..., -1] += 0.1
    return wrong


@pytest.mark.parametrize("profile", ["reference", "gpu-fp16"])
@pytest.mark.parametrize("joined", [True, False])
def test_compare_blames_a_node_for_an_error_in_a_quiet_part(joined, profile):
    (model, length), inputs = head(joined), list(normal(0, 2, 1, 50, 6))
    assert compare(model, Delegate(SimulatedDevice(profile)), inputs).passed
    faulty = Planted(profile, length - 1, length, with_wrong_scores)
    found = compare(model, Delegate(faulty), inputs)
    assert found.first_divergence == length - 1
    (output,) = found.outputs
    assert output.error.sqnr_db < 25
    assert output.worst_part in str(found)
    assert ("(LOGISTIC)" if joined else "of axis 2") in found.summary()
    assert found.worst_samples.name in ("input 0", "input 1")
