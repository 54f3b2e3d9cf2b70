"""A device's wording and codes change what a report quotes, and never what it advises."""

from dataclasses import replace

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, DeviceError, Reason, Session, Verdict, reports
from delegate.device.wire import answers
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.testing import ModelBuilder
from tests.planner.devices import chain

INTEGERS_ONLY = {"dtypes": ["int8", "int32"]}
BARE_REASONS = [
    Reason("E_PRECISION", "FP32 is not supported"),
    Reason("unsupported", "nicht unterstützt"),
    Reason("op", "not on this chip"),
    Reason("dtype", "only int8"),
    Reason("", ""),
]
any_bare_reason = pytest.mark.parametrize("bare", BARE_REASONS, ids=lambda reason: reason.code)


class Reworded(SimulatedDevice):
    """Refuses what its profile does, with each reason passed through `reword`."""

    def __init__(self, profile, reword):
        super().__init__(profile)
        self.reword = reword

    def supported_operations(self, model, **options):
        verdicts = super().supported_operations(model, **options)
        return [Verdict([*map(self.reword, each.reasons)], permanent=True) for each in verdicts]


def explained(model, profile, reword=lambda reason: reason):
    return reports.explain(model, Delegate(Reworded(profile, reword)))


def advice(found):
    return [(each.nodes, each.action) for blocker in found.blockers for each in blocker.advice]


def dense_then(op):
    b = ModelBuilder()
    weights, bias = np.ones((16, 32), np.float32), np.zeros(16, np.float32)
    return b.build(b.op(op, b.op("FULLY_CONNECTED", b.input("x", [1, 32]), weights, bias)))


def pools(*strides):
    b = ModelBuilder()
    x = b.input("x", [1, 8, 8, 1])
    return b.build(*(b.op("MAX_POOL_2D", x, size=2, stride=s, padding="VALID") for s in strides))


@pytest.fixture
def short_strides(tmp_path):
    (path := tmp_path / "chip.toml").write_text("lowerings = []\n[rules.r]\nrequire.stride.max = 2")
    return path


@any_bare_reason
def test_a_float_model_is_sent_to_fit(profile, bare):
    model, chip = dense_then("RELU"), profile(**INTEGERS_ONLY)
    found = explained(model, chip, lambda _: bare)
    assert found.quantizing == explained(model, chip).quantizing
    assert (found.quantizing.precision, found.quantizing.share > 0.9) == ("int8", True)


@any_bare_reason
def test_one_small_node_that_needs_integers_is_sent_to_fit(tmp_path, bare):
    (chip := tmp_path / "chip.toml").write_text(
        '[rules.r]\nops = ["LOGISTIC"]\nrequire.input.type = "int8"'
    )
    found = explained(dense_then("LOGISTIC"), chip, lambda _: bare)
    assert advice(found) == advice(explained(dense_then("LOGISTIC"), chip))
    assert (found.quantizing, "run `delegate fit`" in str(found)) == (None, True)


@any_bare_reason
def test_a_float_node_in_a_quantized_model_is_sent_to_fit(profile, bare):
    b = ModelBuilder()
    integers = b.op("RELU", b.input("x", [1, 4], "int8", scale=0.5))
    model = b.build(integers, b.op("ABS", b.input("y", [1, 4])))
    chip = profile(**INTEGERS_ONLY)
    ((nodes, action),) = advice(explained(model, chip, lambda _: bare))
    assert (nodes, "run `delegate fit`" in action) == ((1,), True)


def test_weights_that_the_device_takes_only_with_integer_inputs_are_sent_to_fit():
    b = ModelBuilder()
    weights = b.constant(np.ones((16, 32), np.int8), scale=[0.5] * 16, axis=0)
    model = b.build(b.op("FULLY_CONNECTED", b.input("x", [1, 32]), weights, np.zeros(16, "f")))
    found = explained(model, "nnapi-1.2", lambda _: BARE_REASONS[0])
    assert found.quantizing.precision == "uint8"


@pytest.mark.parametrize("op", ["TANH", "SQUARED_DIFFERENCE"])
def test_words_about_floats_do_not_send_a_missing_op_to_fit(profile, op):
    b = ModelBuilder()
    x = b.input("x", [1, 4])
    model = b.build(b.op(op, *[x] * (1 if op == "TANH" else 2)))
    misleading = Reason("dtype", "small has no float32 tensors, only int8")
    found = explained(
        model, profile(without=[op], lowerings=["lookup_table"]), lambda _: misleading
    )
    assert (len(found.blockers), "delegate fit" in str(found)) == (1, False)


@any_bare_reason
def test_bare_reasons_are_ranked_by_op(profile, bare):
    model, chip = chain("EXP", "RELU", "TANH", "TANH", "RELU"), profile(without=["EXP", "TANH"])
    found = explained(model, chip, lambda _: bare)
    assert [(b.nodes, b.replanned) for b in found.blockers] == [((2, 3), True), ((0,), True)]
    assert all(group.message for group in found.reason_groups)


def test_fields_give_the_same_advice_under_any_message(short_strides):
    found = explained(pools(3, 4, 1), short_strides, lambda r: replace(r, message="lowered by 7"))
    assert advice(found) == [((0, 1), "bring its stride down to 2 or less")]


def test_fields_reach_the_plan_over_grpc_and_from_the_cache(short_strides, tmp_path):
    for _ in range(2):
        with Delegate(str(short_strides), cache_dir=tmp_path / "cache") as npu:
            (reason,) = Session(pools(3, 1), npu).plan.to_dict()["nodes"][0]["reasons"]
        assert (reason["quantity"], reason["found"], reason["maximum"]) == ("stride", 3, 2)
    assert any((tmp_path / "cache").iterdir())


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"quantity": "stride", "found": np.int64(0), "minimum": 1, "maximum": 2.5},
        {"quantity": "keep dims", "found": True, "allowed": [False]},
        {"quantity": "type", "found": "", "allowed": "int8", "same_as": "output type"},
        {"found": 2.0**70, "multiple_of": 4},
    ],
)
def test_fields_cross_the_wire_with_their_types(fields):
    sent, message = Reason("c", "m", **fields), pb.Verdicts()
    answers.encode_verdicts([Verdict([sent])], message)
    (verdict,) = answers.decode_verdicts(pb.Verdicts.FromString(message.SerializeToString()))
    assert repr(verdict.reasons) == repr((sent,))


@pytest.mark.parametrize("fields", [{"maximum": "3"}, {"found": [1]}, {"allowed": [[1]]}])
def test_a_field_of_the_wrong_type_is_named(short_strides, fields):
    with pytest.raises(DeviceError, match=f"a Reason's {next(iter(fields))}"):
        explained(pools(3), short_strides, lambda _: Reason("c", "m", **fields))
