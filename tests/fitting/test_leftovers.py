"""Forms that `fit` keeps on a chip only by rewriting several nodes, against ONNX Runtime."""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, fit
from tests.support.litert import LiteRt
from tests.support.onnx_graphs import OnnxGraph, run_onnxruntime

SHAPE = (1, 8, 6, 6)
ZERO, ONE = np.float32(0), np.float32(1)


def conv(g, x):
    return g.op("Conv", x, np.random.default_rng(0).normal(size=(8, 8, 1, 1)).astype("f") / 3)


def max_pool(g, x):
    return g.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)


def shuffle(g, x):
    groups = g.op("Reshape", conv(g, x), np.int64([1, 2, 4, 6, 6]))
    return conv(
        g, g.op("Reshape", g.op("Transpose", groups, perm=[0, 2, 1, 3, 4]), np.int64(SHAPE))
    )


def where(g, test, a, b, if_true, if_false):
    return g.op("Where", g.op(test, a, b), if_true, if_false)


def smaller(g, x):
    y = conv(g, x)
    return where(g, "Less", x, y, x, y)


FORMS = {
    "max pool after a ReLU": lambda g, x: max_pool(g, g.op("Relu", conv(g, x))),
    "max pool of negatives": lambda g, x: max_pool(g, g.op("Sub", conv(g, x), ONE)),
    "channel shuffle": shuffle,
    "negation": lambda g, x: g.op("Neg", x),
    "smaller of two": smaller,
    "two pieces": lambda g, x: where(g, "Greater", x, ZERO, x, g.op("Tanh", x)),
    "a knee at 1": lambda g, x: where(g, "Less", x, ONE, g.op("Mul", x, x), x),
    "a flat piece": lambda g, x: where(g, "Greater", x, ZERO, g.op("Tanh", x), ZERO),
    "edge padding": lambda g, x: g.op("Pad", x, np.int64([0, 0, 1, 2] * 2), mode="edge"),
    "every other channel": lambda g, x: g.op("Slice", conv(g, x), *np.int64([[1], [8], [1], [2]])),
}
SUMS = [{}, {"exclusive": 1}, {"reverse": 1}, {"exclusive": 1, "reverse": 1}]


def fitted_and_sqnr(form, device):
    g = OnnxGraph()
    model = g.build(form(g, g.input("x", list(SHAPE))))
    samples = np.random.default_rng(1).normal(size=(12, *SHAPE)).astype("f")
    fitted = fit(model, Delegate(device), samples, io="float")
    (wanted,) = run_onnxruntime(model, {"x": samples[0]})
    (got,) = LiteRt(fitted.content).run([samples[0]])
    return fitted, 10 * np.log10(np.sum(wanted**2) / np.sum((got - wanted) ** 2))


def left_over(fitted):
    on_cpu = {node.op for node in fitted.plan.nodes if node.placement == "cpu"}
    return on_cpu - {"QUANTIZE", "DEQUANTIZE"}


@pytest.fixture
def edgetpu(tmp_path):
    """Its one cut would come at the first conversion from float."""
    path = tmp_path / "chip.toml"
    path.write_text('extends = "edgetpu"\nprefix_only = false\nrules.one_row = false')
    return SimulatedDevice(path)


@pytest.mark.parametrize("name", FORMS)
def test_it_is_whole_and_accurate(name, edgetpu):
    fitted, sqnr = fitted_and_sqnr(FORMS[name], edgetpu)
    assert left_over(fitted) == set()
    assert sqnr > 28


@pytest.mark.parametrize("options", SUMS)
def test_a_cumulative_sum(options, edgetpu):
    fitted, sqnr = fitted_and_sqnr(lambda g, x: g.op("CumSum", x, np.int64(2), **options), edgetpu)
    assert left_over(fitted) == set()
    assert sqnr > 28


def test_pieces_that_do_not_meet_keep_their_comparison():
    fitted, sqnr = fitted_and_sqnr(
        lambda g, x: where(g, "Greater", x, ONE, x, g.op("Tanh", x)), SimulatedDevice("xnnpack")
    )
    assert "GREATER" in [node.op for node in fitted.plan.nodes]
    assert sqnr > 25


def test_a_profile_that_lists_no_lowerings_is_fitted_with_those_that_must_be_named(tmp_path):
    path = tmp_path / "chip.toml"
    path.write_text('extends = "reference"\nwithout = ["GATHER"]')
    fitted, sqnr = fitted_and_sqnr(FORMS["edge padding"], SimulatedDevice(path))
    assert left_over(fitted) == set()
    assert sqnr > 28
