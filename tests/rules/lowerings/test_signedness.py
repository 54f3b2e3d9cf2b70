"""Devices that have only one of int8 and uint8."""

import os
import zlib

import numpy as np
import pytest

import tests.ops.cases  # noqa: F401 (fills CASES)
from accelerator_server import SimulatedDevice, serve
from delegate import Delegate, Session
from delegate.testing import ModelBuilder
from tests.ops.draw import CASES, Q8, Draw
from tests.planner.devices import codes, placements
from tests.rules.lowerings.checks import (
    WithTraits,
    assert_exact,
    has_signed,
    ops,
    run,
    steps_apart,
)
from tests.support.litert import LiteRt

SEEDS = int(os.environ.get("DELEGATE_SEEDS", "3"))
EVERY_INT8 = np.arange(-128, 128, dtype=np.int8)
ON_STORED_VALUES = {"BITCAST", "CAST", "WHERE"}
IN_ONE_TYPE = {"BATCH_MATMUL", "SVDF", "LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"}
ROUND_DIFFERENTLY = {"AVERAGE_POOL_2D", "CONCATENATION", "L2_NORMALIZATION", "RESIZE_BILINEAR"}


@pytest.mark.slow
@pytest.mark.parametrize("case", [c for c in CASES if c.kind in Q8], ids=str)
def test_every_op_is_exact_in_the_other_type_or_says_that_it_is_not(case):
    """tests/ops holds the CPU path to LiteRT on these cases."""
    device = WithTraits(signedness="unsigned" if case.kind == "qint8" else "signed")
    may_stay = ON_STORED_VALUES | IN_ONE_TYPE
    if case.build.__name__ in ("shuffled_weights", "look_up_and_dequantize") or (
        case.op == "RESIZE_BILINEAR"
    ):
        may_stay = {case.op}
    for seed in range(SEEDS):
        draw = Draw(case.op, case.kind, np.random.default_rng([seed, zlib.crc32(case.op.encode())]))
        outputs = case.build(draw)
        model = draw.builder.build(*(outputs if isinstance(outputs, list) else [outputs]))
        with Session(model, Delegate(device)) as session:
            nodes, results = session.plan.nodes, session.run(draw.inputs)
            sent = {o.type.kind for built in device.held.values() for o in built.operands}
        assert case.kind not in sent
        assert {n.op for n in nodes if n.placement == "cpu"} <= may_stay
        assert {n.op for n in nodes if not n.exact} <= ROUND_DIFFERENTLY
        for name, wanted in Session(model).run(draw.inputs).items():
            if all(node.exact for node in nodes):
                np.testing.assert_array_equal(results[name], wanted, strict=True)
            else:
                assert steps_apart(results[name], wanted) <= 1


@pytest.mark.parametrize(("own", "other"), [("int8", "uint8"), ("uint8", "int8")])
def test_the_host_converts_at_the_edge_and_the_plan_says_so(profile, own, other):
    b = ModelBuilder()
    x = b.input("x", [None], own, scale=0.1, zero_point=3)
    offset = b.constant([100], own, scale=0.01, zero_point=7)
    model = b.build(b.op("ADD", b.op("RELU", x), offset, name="y", scale=0.2, zero_point=9))
    values = EVERY_INT8.astype(own)
    with serve(SimulatedDevice(profile(dtypes=[other, "int32"]))) as server:
        plan = assert_exact(model, server.address, [values], ("signedness",))
    np.testing.assert_array_equal(values, EVERY_INT8.astype(own))
    assert ops(plan) == ["RELU", "ADD"]
    assert [
        (c["tensor"], c["edge"], c["source"].split("[")[0], c["target"].split("[")[0], c["nodes"])
        for c in plan.to_dict()["partitions"][0]["conversions"]
    ] == [("x", "input", own, other, [0]), ("y", "output", other, own, [1])]
    assert f'The host converts input "x" of node 0 from {own}' in str(plan)


def test_per_channel_weights_stay_signed(mocker):
    b, rng = ModelBuilder(), np.random.default_rng(0)
    x = b.input("x", [1, 8, 8, 4], "int8", scale=0.1, zero_point=-5)
    weights = b.constant(rng.integers(-127, 127, [2, 1, 1, 4]), "int8", scale=[0.01, 0.02])
    bias = b.constant([5, -5], "int32", scale=[0.001, 0.002])
    model = b.build(b.op("CONV_2D", x, weights, bias, scale=0.3, zero_point=4))
    device = mocker.Mock(wraps=WithTraits(has_signed, signedness="unsigned"))
    assert_exact(model, device, [EVERY_INT8.reshape(x.shape)], ("signedness",))
    kinds = [operand.type.kind for operand in device.prepare.call_args.args[0].operands]
    assert kinds == ["quint8", "qint8/channel", "int32", "quint8"]


def test_a_table_is_converted_with_its_node(profile):
    b = ModelBuilder()
    x = b.input("x", [256], "int8", scale=0.03, zero_point=-9)
    model = b.build(b.op("TANH", x, scale=1 / 128))
    device = SimulatedDevice(profile(dtypes=["uint8", "int32"], without=["TANH"]))
    assert_exact(model, device, [EVERY_INT8], ("lookup_table", "signedness"))


@pytest.mark.parametrize(("size", "steps"), [(2, 1), (3, 0)])
def test_average_pooling_is_marked_where_it_has_ties(size, steps):
    b = ModelBuilder()
    x = b.input("x", [1, 16, 16, 1], "int8", scale=0.1)
    model = b.build(b.op("AVERAGE_POOL_2D", x, size=size, padding="VALID"))
    values = np.random.default_rng(0).permutation(EVERY_INT8).reshape(x.shape)
    plan, (got,) = run(model, WithTraits(has_signed, signedness="unsigned"), [values])
    assert steps_apart(got, LiteRt(model).run([values])[0]) == steps
    assert plan.nodes[0].exact == (steps == 0)


def test_an_op_on_stored_values_stays_on_the_cpu():
    b = ModelBuilder()
    x = b.op("RELU", b.input("x", [256], "int8", scale=0.1, zero_point=-50))
    model = b.build(b.op("CAST", x, dtype="float32"))
    with Session(model, Delegate(WithTraits(signedness="unsigned"))) as session:
        assert (placements(session.plan), codes(session.plan)[1]) == (
            ["device", "cpu"],
            ["signedness"],
        )
        (got,) = session.run(EVERY_INT8).values()
    np.testing.assert_array_equal(got, LiteRt(model).run([EVERY_INT8])[0])


def test_nothing_is_converted_for_a_toolchain_that_would_not(profile):
    b = ModelBuilder()
    model = b.build(b.op("RELU", b.input("x", [4], "int8", scale=0.1)))
    plan = Delegate(SimulatedDevice(profile(dtypes=["uint8"], lowerings=[]))).plan(model)
    assert (placements(plan), codes(plan)) == (["cpu"], [["dtype"]])


@pytest.mark.parametrize(
    ("old", "new", "grid", "placement"),
    [
        (40, 160, {}, "device"),
        (40, 80, {"half_pixel_centers": True}, "device"),
        (33, 257, {"align_corners": True}, "device"),
        (40, 299, {}, "cpu"),
        (40, 120, {"half_pixel_centers": True}, "cpu"),
    ],
)
def test_a_resize_is_converted_only_if_its_samples_stay_in_place(old, new, grid, placement):
    b = ModelBuilder()
    x = b.input("x", [1, old, old, 1], "int8", scale=0.1)
    model = b.build(b.op("RESIZE_BILINEAR", x, [new, new], **grid))
    image = np.random.default_rng(0).integers(-128, 128, [1, old, old, 1], np.int8)
    with Session(model, Delegate(WithTraits(signedness="unsigned"))) as session:
        (got,) = session.run([image]).values()
        assert session.plan.nodes[0].placement == placement
    assert steps_apart(got, LiteRt(model).run([image])[0]) <= 1
