"""How lowerings are ordered, composed and reported."""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, Device, Reason, Session, Verdict
from delegate.testing import ModelBuilder
from tests.planner.devices import chain, emitted, placements, without
from tests.rules.lowerings.checks import WithTraits, lacks_bias, ops, run, steps_apart
from tests.support.litert import LiteRt, assert_all_close, assert_close
from tests.support.rewrites import with_float_weights

X = np.array([[-4, -1, 0.5, 5]], np.float32)


def swish_then_add():
    b = ModelBuilder()
    x = b.input("x", [1, 4])
    return b.build(b.op("ADD", b.op("HARD_SWISH", x), x))


@pytest.mark.parametrize("keys", [{}, {"equal_ranks": True}, {"min_rank": 4}])
def test_all_the_pieces_map_to_their_node(profile, keys):
    model = swish_then_add()
    plan, (got,) = run(model, SimulatedDevice(profile(only=["MUL", "ADD"], **keys)), [X])
    assert emitted(plan) == [[("MUL", 0), ("MUL", 0), ("MUL", 0), ("ADD", 0), ("ADD", 1)]]
    assert plan.nodes[0].lowering == ("hard_swish", "ranks")[: 1 + len(keys)]
    assert_close(got, LiteRt(model).run([X])[0], 1e-6)


@pytest.mark.parametrize("piece", [None, 0, 1, 2, 3])
def test_one_refused_piece_returns_the_whole_node(mocker, piece):
    def answer(model, **options):
        names = [operation.op for operation in model.operations]
        return [
            Verdict([Reason("mock", f"not this {name}")])
            if name == "HARD_SWISH" or ("MUL" in names and position == piece)
            else Verdict()
            for position, name in enumerate(names)
        ]

    device = mocker.Mock(spec=Device, wraps=SimulatedDevice("reference"))
    device.supported_operations.side_effect = answer
    with Session(swish_then_add(), Delegate(device)) as session:
        assert_all_close(session.run(X), LiteRt(swish_then_add()).run([X]))
    prepared = [operation.op for operation in device.prepare.call_args.args[0].operations]
    if piece is None:
        assert prepared == ["MUL", "MUL", "MUL", "ADD", "ADD"]
    else:
        assert (prepared, placements(session.plan)) == (["ADD"], ["cpu", "device"])
        assert session.plan.nodes[0].reasons[0].message == "not this HARD_SWISH"


def test_a_refused_node_has_a_short_account_and_a_full_one(profile):
    plan = Delegate(SimulatedDevice(profile(only=["ADD"]))).plan(chain("HARD_SWISH"))
    (node,) = plan.to_dict()["nodes"]
    assert [reason["message"] for reason in node["reasons"]] == [
        "small has no HARD_SWISH",
        "lowered by hard_swish: small has no MUL",
    ]
    assert (node["lowering"], node["exact"], node["note"]) == (None, True, None)
    tried = [
        (attempt["lowering"], reason["code"], reason["message"], reason["found"])
        for attempt in node["tried"]
        for reason in attempt["reasons"]
    ]
    assert tried == [
        (None, "op", "small has no HARD_SWISH", "HARD_SWISH"),
        (["hard_swish"], "op", "small has no MUL", "MUL"),
    ]


def test_a_limit_that_every_lowering_breaks_is_given_once(profile):
    plan = Delegate(SimulatedDevice(profile(max_rank=1))).plan(chain("HARD_SWISH"))
    assert [reason.code for reason in plan.nodes[0].reasons] == ["rank"]


def test_exact_lowerings_come_first():
    b = ModelBuilder()
    model = b.build(b.op("HARD_SWISH", b.input("x", [4], "int8", scale=0.1)))
    (node,) = Delegate(without("HARD_SWISH")).plan(model).nodes
    assert (node.lowering, node.exact) == (("lookup_table",), True)
    assert node.tried[0].reasons == (Reason("picky", "no HARD_SWISH"),)
    assert all("hard_swish" not in (attempt.lowering or ()) for attempt in node.tried)


def test_only_the_lowerings_that_a_device_lists_are_tried():
    device = WithTraits(lambda model, op: op.op in ("HARD_SWISH", "COS"), lowerings=("cos",))
    plan = Delegate(device).plan(chain("HARD_SWISH", "COS"))
    assert (placements(plan), ops(plan)) == (["cpu", "device"], ["SUB", "SIN"])


def hybrid_layers(count):
    b, rng = ModelBuilder(), np.random.default_rng(0)
    x = b.input("x", [None, None, 4])
    for _ in range(count):
        weights = b.constant(rng.integers(-127, 127, [4, 4]), "int8", scale=0.01)
        x = b.op("HARD_SWISH", b.op("FULLY_CONNECTED", x, weights, None, keep_num_dims=True))
    return b.build(x)


def like_nnapi(model, operation):
    missing = operation.op in ("HARD_SWISH", "DYNAMIC_QUANTIZE")
    return missing or operation.attributes.get("keep_dims") or lacks_bias(operation)


def test_lowerings_compose_in_as_many_queries_for_many_nodes_as_for_one():
    x, counts = np.linspace(-2, 3, 24, dtype=np.float32).reshape(2, 3, 4), []
    for count in (1, 12):
        model, device = hybrid_layers(count), WithTraits(like_nnapi, signedness="unsigned")
        plan, (got,) = run(model, device, [x])
        assert plan.nodes[0].lowering == ("dequantize", "keep_dims", "zero_bias", "signedness")
        assert_close(got, LiteRt(with_float_weights(model)).run([x])[0])
        counts.append(len(device.queries))
    assert counts[0] == counts[1]


def test_a_hybrid_needs_a_lowering_that_the_device_lists():
    plan = Delegate(WithTraits(lowerings=())).plan(hybrid_layers(1))
    assert placements(plan) == ["cpu", "device"]
    assert "needs the lowering dequantize" in plan.nodes[0].reasons[0].message


@pytest.mark.parametrize("may_requantize", [True, False])
def test_a_mean_that_changes_its_scale(may_requantize):
    class SameScales(WithTraits):
        def _judge(self, model):
            verdicts = super()._judge(model)
            for position, op in enumerate(model.operations):
                a, b = (model.operands[i].quantization for i in (op.inputs[0], op.outputs[0]))
                if op.op == "MEAN" and a != b:
                    verdicts[position] = Verdict([Reason("quantization", f"{a} is not {b}")])
            return verdicts

    b, rng = ModelBuilder(), np.random.default_rng(0)
    x = b.input("x", [1, 4, 4, 3], "int8", scale=0.1)
    weights = b.constant(np.eye(3).reshape(3, 1, 1, 3), "int8", scale=1.0)
    x = b.op("CONV_2D", x, weights, b.constant([0] * 3, scale=0.1), scale=0.1)
    x = b.op("MEAN", x, [1, 2], scale=0.15)
    model = b.build(b.op("FULLY_CONNECTED", x, b.constant(np.eye(3), "int8", scale=1.0), None))
    values = rng.integers(-128, 128, [1, 4, 4, 3], np.int8)
    with Session(model, Delegate(SameScales(lowerings=None if may_requantize else ()))) as session:
        plan, (got,) = session.plan, session.run(values).values()
    assert steps_apart(got, LiteRt(model).run([values])[0]) <= may_requantize
    if may_requantize:
        assert emitted(plan) == [[("CONV_2D", 0), ("MEAN", 1), ("ADD", 1), ("FULLY_CONNECTED", 2)]]
        why = plan.partitions[0].operations[2].inserted
    else:
        assert emitted(plan) == [[("CONV_2D", 0)], [("FULLY_CONNECTED", 2)]]
        why = plan.nodes[1].reasons[0].message
    assert "scale 0.1," in why
    assert "scale 0.15," in why
