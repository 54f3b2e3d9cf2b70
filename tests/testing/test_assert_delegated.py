"""assert_delegated passes on what is delegated, and otherwise says why not."""

import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, Session
from delegate.testing import ModelBuilder, assert_delegated
from tests.server.faults.samples import tflite


@pytest.fixture
def split(profile):
    with Delegate(SimulatedDevice(profile(without=["TANH"]))) as npu:
        return npu.plan(tflite("RELU", "TANH", "ABS"))


@pytest.mark.parametrize(
    ("nodes", "keys"),
    [
        (["relu", 2], {}),
        ([["abs_node", "RELU"]], {"partitions": 2}),
        ([], {"allow_cpu": "TANH"}),
        ([], {"allow_cpu": [1]}),
    ],
)
def test_it_passes(split, nodes, keys):
    assert assert_delegated(split, *nodes, **keys) is None


@pytest.mark.parametrize(
    ("nodes", "keys"),
    [([], {}), (["TANH"], {}), ([1], {}), ([], {"allow_cpu": 0}), ([0], {"partitions": 1})],
)
def test_it_fails_with_the_reasons(split, nodes, keys):
    with pytest.raises(AssertionError) as caught:
        assert_delegated(split, *nodes, **keys)
    assert str(caught.value).count('node 1 "tanh_node" (TANH)') == 1
    assert split.nodes[1].reasons[0].message in str(caught.value)


def test_a_name_that_matches_nothing_cannot_pass(split):
    with pytest.raises(AssertionError, match='no node "RELLU"; did you mean "RELU"'):
        assert_delegated(split, "RELLU")


def test_nor_can_a_plan_with_nothing_on_the_device():
    with pytest.raises(AssertionError, match="no node is on the device"):
        assert_delegated(Session(tflite("RELU")).plan, allow_cpu="RELU")


def test_folded_nodes_count_only_when_named(npu):
    builder = ModelBuilder()
    x = builder.input("x", [1])
    builder.op("ABS", x)
    plan = npu.plan(builder.build(builder.op("RELU", x)))
    assert_delegated(plan, partitions=1)
    with pytest.raises(AssertionError, match=r"\(ABS\)"):
        assert_delegated(plan, "ABS")
