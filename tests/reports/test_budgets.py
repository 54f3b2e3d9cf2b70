"""A budget passes only where the figure covers the whole run."""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate
from delegate.reports import check, estimate
from delegate.testing import ModelBuilder
from tests.ops.cases.control import counting_loop
from tests.planner.devices import chain
from tests.support.onnx_graphs import OnnxGraph

AMPLE = 10**12


@pytest.fixture
def priced(profile):
    def delegate(**keys):
        path = profile(**keys)
        path.write_text(path.read_text() + "[cost]\nclock_hz = 1e6\nmacs_per_cycle = 8\n")
        return Delegate(SimulatedDevice(path))

    return delegate


def test_work_that_moves_to_the_cpu_fails_the_cycle_budget(priced, tmp_path):
    model, plan = chain("RELU", "TANH", "ABS"), tmp_path / "plan.json"
    assert check(model, priced(), max_cycles=AMPLE, expect=plan, update=True).passed
    for options in ({}, {"expect": plan, "update": True}):
        (failure,) = check(model, priced(without=["TANH"]), max_cycles=AMPLE, **options).failures
        assert (failure.code, "it runs 1 TANH (node 1)" in failure.message) == ("max_cycles", True)
    assert check(model, priced(without=["TANH"]), max_cycles=AMPLE, expect=plan).passed


def test_a_loop_fails_the_cycle_budget(priced):
    b = ModelBuilder()
    x, count = b.input("x", [2, 3]), b.input("count", [], np.int32)
    model = b.build(counting_loop(b, x, count, lambda body, x: body.op("TANH", x)))
    (failure,) = check(model, priced(), max_cycles=AMPLE, max_memory=AMPLE).failures
    assert "(WHILE) is a loop" in failure.message


@pytest.mark.parametrize("budget", ["max_cycles", "max_memory"])
def test_an_unknown_size_fails_a_budget_but_an_open_batch_does_not(priced, budget):
    def passed(shape, op="Relu", **options):
        graph = OnnxGraph()
        model = graph.build(graph.op(op, graph.input("x", shape)))
        return check(model, priced(), **{budget: AMPLE}, **options).passed

    assert passed(["batch", 8])
    assert not passed([1, "length"])
    assert not passed(["length"])
    assert passed([1, "length"], input_shapes={"x": [1, 99]})
    assert not passed([1, 8], "NonZero")


@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [("LSTM", 4, {}), ("LSTM", 4, {"clip": 3.0}), ("GRU", 3, {}), ("RNN", 1, {"clip": 3.0})],
)
def test_every_recurrent_layer_counts_its_products(priced, op, gates, attributes):
    steps, batch, depth, size, graph = 10, 2, 32, 16, OnnxGraph()
    matrices = (np.ones((1, gates * size, n), np.float32) for n in (depth, size))
    x = graph.input("x", [steps, batch, depth])
    model = graph.build(graph.op(op, x, *matrices, hidden_size=size, **attributes))
    assert estimate(model, priced()).macs == steps * batch * gates * size * (depth + size)


def test_work_that_is_not_counted_is_named(priced, mocker):
    graph = OnnxGraph()
    y = graph.op("MatMul", graph.input("x", [1, 4]), np.ones((4, 4), np.float32))
    model = graph.build(graph.op("Tanh", y))
    mocker.patch("delegate.ops.layers.FullyConnected.work", return_value=0)
    assert estimate(model, priced(without=["TANH"])).notes == (
        "it leaves out 1 node on the CPU: 1 Tanh (node 1)",
        "the device counts no MACs for 1 MatMul (node 0)",
    )
