"""The profile of TFLite Micro, against the runtime itself."""

from collections import Counter

import pytest

from tests.support import tflite_micro

pytest.importorskip("tflite_micro")


@pytest.fixture(scope="module")
def judge():
    with tflite_micro.Judge() as opened:
        yield opened


def check(judge, samples, least_accepted):
    outcomes = list(map(judge.outcome, samples))
    assert [str(outcome) for outcome in outcomes if outcome.kind == "false yes"] == []
    tally = Counter(outcome.kind for outcome in outcomes)
    assert tally["both accept"] >= least_accepted
    assert tally["false no"] <= 0.05 * tally["both accept"]


def test_a_few_ops(judge):
    ops = ["DEQUANTIZE", "EXP", "GATHER", "POW", "RELU6", "SPACE_TO_BATCH_ND", "SQRT"]
    check(judge, tflite_micro.single_op_models("as tested", [100], ops), least_accepted=8)


@pytest.mark.slow
@pytest.mark.parametrize("variation", ["as tested", "more axes", "other types"])
def test_every_op(judge, variation):
    check(judge, tflite_micro.single_op_models(variation, [100]), least_accepted=100)
