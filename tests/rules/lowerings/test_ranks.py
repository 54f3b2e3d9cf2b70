"""Devices that have a least rank, or want equal ranks."""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate
from delegate.testing import ModelBuilder
from tests.planner.devices import Picky, chain, codes, placements
from tests.rules.lowerings.checks import assert_exact, ops, run
from tests.support.litert import LiteRt


def floats(*shape):
    return np.asarray(np.random.default_rng(len(shape)).uniform(0.5, 2, shape), np.float32)


def test_a_scalar_constant_is_sent_as_a_list_of_one(profile, mocker):
    b = ModelBuilder()
    model = b.build(b.op("POW", b.input("x", [1, 4]), np.float32(3)))
    device = mocker.Mock(wraps=SimulatedDevice(profile(min_rank=1, max_rank=4)))
    assert ops(assert_exact(model, device, [floats(1, 4)], ("ranks",))) == ["POW"]
    built = device.prepare.call_args.args[0]
    assert [built.operands[i].shape for i in built.operations[0].inputs] == [(1, 4), (1,)]


@pytest.mark.parametrize("key", [{"equal_ranks": True}, {"broadcast": False}])
def test_the_reshape_for_equal_ranks_maps_to_its_node(profile, key):
    b = ModelBuilder()
    model = b.build(b.op("ADD", b.input("x", [1, 1, 5]), b.input("y", [5])))
    plan = assert_exact(
        model, SimulatedDevice(profile(**key)), [floats(1, 1, 5), floats(5)], ("ranks",)
    )
    assert plan.nodes[0].output_shapes == ((1, 1, 5),)
    assert [(o.op, o.nodes, o.inserted) for o in plan.partitions[0].operations] == [
        ("RESHAPE", (0,), "operands of equal rank"),
        ("ADD", (0,), None),
    ]


def test_equal_ranks_at_unknown_dims(profile):
    b = ModelBuilder()
    model = b.build(b.op("MUL", b.input("x", [None] * 3), b.input("y", [None] * 2)))
    device = SimulatedDevice(profile(equal_ranks=True))
    assert_exact(model, device, [floats(2, 3, 4), floats(3, 1)], ("ranks",))


def test_the_host_pads_for_a_device_that_has_no_reshape(profile):
    b = ModelBuilder()
    model = b.build(b.op("ADD", b.input("x", [2, 5]), b.input("y", [None])))
    device = SimulatedDevice(profile(equal_ranks=True, only=["ADD"]))
    plan = assert_exact(model, device, [floats(2, 5), floats(5)], ("ranks",))
    assert [(c.tensor, c.edge, c.nodes) for c in plan.partitions[0].conversions] == [
        ("y", "input", (0,))
    ]


@pytest.mark.parametrize(("least", "shape"), [(1, ()), (4, ()), (3, (2, 3))])
def test_padded_nodes_in_a_row_need_no_reshape(profile, least, shape):
    b = ModelBuilder()
    x = b.input("x", shape)
    model = b.build(b.op("SUB", b.op("MUL", b.op("TANH", x), np.float32(2)), x, name="y"))
    device = SimulatedDevice(profile(min_rank=least))
    plan = assert_exact(model, device, [floats(*shape)], ("ranks",))
    assert ops(plan) == ["TANH", "MUL", "SUB"]
    assert [c.tensor for c in plan.partitions[0].conversions] == ["x", "y"]


def test_a_reshape_joins_padded_nodes_to_others():
    def low_tanh(model, operation):
        return operation.op == "TANH" and model.operands[operation.inputs[0]].rank < 4

    b = ModelBuilder()
    middle = b.op("TANH", b.op("NEG", b.input("x", [None, 3])))
    model = b.build(middle, b.op("ABS", middle), b.op("EXP", middle))
    plan, results = run(model, Picky(low_tanh), [floats(2, 3)])
    assert [(o.op, *o.nodes) for o in plan.partitions[0].operations] == [
        *[("NEG", 0), ("RESHAPE", 1), ("TANH", 1)],
        *[("RESHAPE", 2, 3), ("ABS", 2), ("EXP", 3)],
    ]
    for got, wanted in zip(results, LiteRt(model).run([floats(2, 3)]), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, strict=True)


def test_a_condition_on_rows_is_not_padded_on_the_left(profile):
    b = ModelBuilder()
    x = b.input("x", [3, 3])
    model = b.build(b.op("SELECT", b.input("rows", [3], "bool"), x, b.op("NEG", x)))
    plan = Delegate(SimulatedDevice(profile(equal_ranks=True))).plan(model)
    assert placements(plan) == ["device", "cpu"]


def test_padding_is_no_way_around_a_ban_on_broadcasting(profile):
    b = ModelBuilder()
    model = b.build(b.op("ADD", b.input("x", [2, 5]), floats(5)))
    plan = Delegate(SimulatedDevice(profile(broadcast=False))).plan(model)
    assert (placements(plan), codes(plan)) == (["cpu"], [["broadcast"]])


def test_padding_that_cannot_be_undone_does_not_spread_to_neighbours():
    def refuses(model, operation):
        is_low = model.operands[operation.inputs[0]].rank < 4
        return operation.op == "RESHAPE" or (operation.op == "TANH" and is_low)

    counts = []
    for length in (2, 20):
        device = Picky(refuses)
        plan = Delegate(device).plan(chain("TANH", *["NEG"] * length))
        assert placements(plan) == ["cpu", *["device"] * length]
        counts.append(len(device.queries))
    assert counts[0] == counts[1]
