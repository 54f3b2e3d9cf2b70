"""Whatever takes an op's name takes the file's or ours."""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, Session
from delegate.ops import OPS
from delegate.ops.names import all_op_names, ops_named
from delegate.testing import assert_delegated
from tests.planner.devices import chain, placements
from tests.support.onnx_graphs import OnnxGraph

ONES = np.ones((2, 2, 1, 1), np.float32)
CASES = [
    ("Conv", "CONV_2D", lambda g, x: g.op("Conv", x, ONES, pads=[0, 1, 2, 0])),
    ("Concat", "CONCATENATION", lambda g, x: g.op("Concat", x, x, axis=1)),
    ("GlobalAveragePool", "MEAN", lambda g, x: g.op("GlobalAveragePool", x)),
    ("Flatten", "RESHAPE", lambda g, x: g.op("Flatten", x)),
    ("MaxPool", "MAX_POOL_2D", lambda g, x: g.op("MaxPool", x, kernel_shape=[2, 2])),
    ("LeakyRelu", "LEAKY_RELU", lambda g, x: g.op("LeakyRelu", x)),
]


@pytest.mark.parametrize(("theirs", "ours", "add"), CASES)
def test_both_names_select_an_onnx_node(accelerator, profile, theirs, ours, add):
    graph = OnnxGraph()
    model = graph.build(add(graph, graph.op("Abs", graph.input("x", [1, 2, 4, 4]))))
    for name in (theirs, ours, theirs.lower()):
        accelerator.heal()
        with Delegate(accelerator.address) as npu:
            assert_delegated(Session(model, npu).plan, name)
        lacking = SimulatedDevice(profile(without=[name], lowerings=[]))
        for npu in (Delegate(SimulatedDevice(), exclude=name), Delegate(lacking)):
            assert placements(npu.plan(model)) == ["device", "cpu"]
        accelerator.refuse(name, *["PRELU"] * (ours == "LEAKY_RELU"))
        with Delegate(accelerator.address) as npu:
            plan = npu.plan(model)
        assert placements(plan) == ["device", "cpu"]
        assert_delegated(plan, allow_cpu=name)


def test_a_tflite_node_answers_to_onnx_s_name():
    plan = Delegate(SimulatedDevice(), exclude="Sigmoid").plan(chain("ABS", "LOGISTIC"))
    assert placements(plan) == ["device", "cpu"]


def test_an_exclusion_that_matches_no_node_says_so():
    graph = OnnxGraph()
    x = graph.op("HardSigmoid", graph.op("Conv", graph.input("x", [1, 2, 4, 4]), ONES))
    with pytest.warns(UserWarning, match='"CONV_3D" matches no node .* ops are "CONV_2D", "Conv"'):
        Delegate(SimulatedDevice(), exclude="CONV_3D").plan(graph.build(x))
    with pytest.warns(UserWarning, match='"Add" matches no node'):
        plan = Delegate(SimulatedDevice(), exclude="ADD").plan(graph.build(x))
    assert placements(plan) == ["device", "device"]


def test_every_name_stands_for_ops_that_exist():
    for name in all_op_names():
        assert set() < set(ops_named(name)) <= OPS.keys(), name
