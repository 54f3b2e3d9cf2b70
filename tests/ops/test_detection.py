"""Detection where LiteRT is no oracle: unused slots, ties, batches and damaged options."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

from delegate import ModelError, Session
from delegate.formats.tflite.operators import CONVERTERS
from delegate.formats.tflite.source import Source
from delegate.ir.tensors import Operand
from delegate.ops import OPS
from delegate.runtime import evaluate
from delegate.testing import ModelBuilder

NAME = "TFLite_Detection_PostProcess"
OPTIONS = {f"{name}_scale": 1.0 for name in "yxhw"} | {
    "num_classes": 2,
    "max_detections": 3,
    "max_classes_per_detection": 2,
    "nms_score_threshold": 0.25,
    "nms_iou_threshold": 0.5,
}
ANCHORS = np.array([[1, 1, 2, 2], [1, 1, 2, 2], [5, 5, 2, 2]], np.float32)


def session(options):
    builder = ModelBuilder()
    inputs = [np.zeros((2, 3, 4), np.float32), builder.input("scores", [2, 3, 2]), ANCHORS]
    outputs = builder.custom(NAME, inputs, [builder.tensor([]) for _ in range(4)], bytes(options))
    return Session(builder.build(*outputs))


def test_ties_go_to_the_lowest_index_and_unused_slots_are_zero():
    detector = session(flexbuffers.Dumps(OPTIONS))
    detector.run(np.ones((2, 3, 2), np.float32))
    given = np.array([[[0.5, 0.5], [0, 0.5], [0, np.nan]], [[0, 0], [0, 0], [0.5, 1]]], np.float32)
    boxes, classes, scores, counts = (x.tolist() for x in detector.run(given).values())
    assert boxes == [[box] * 2 + [[0] * 4] * 4 for box in ([0, 0, 2, 2], [4, 4, 6, 6])]
    assert classes == [[0, 1, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0]]
    assert scores == [[0.5, 0.5, 0, 0, 0, 0], [1, 0.5, 0, 0, 0, 0]]
    assert counts == [1, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_classes": 7}, "2 scores for each box do not fit 7 classes"),
        ({"num_classes": "two"}, "lack a number for num_classes"),
        ({"max_detections": -1}, "max_detections is -1"),
        ({"max_detections": float("nan")}, "max_detections is nan"),
        ({"max_detections": 2**30}, "above the limit"),
        ({"nms_iou_threshold": 1.5}, "IoU threshold is 1.5"),
        ({"h_scale": 0.0}, "must be positive"),
    ],
)
def test_bad_options_are_named(change, message):
    with pytest.raises(ModelError, match=message):
        session(flexbuffers.Dumps(OPTIONS | change))


def test_damaged_options_raise_nothing_but_model_errors():
    whole, rng = bytes(flexbuffers.Dumps(OPTIONS)), np.random.default_rng(0)
    damaged = [whole[:length] for length in range(len(whole))]
    for position in rng.integers(len(whole), size=500):
        damaged.append(whole[:position] + rng.bytes(1) + whole[position + 1 :])
    refused = 0
    for options in damaged:
        try:
            CONVERTERS[NAME].convert(Source(options, [], [], []))
        except ModelError:
            refused += 1
    assert refused >= len(whole)


@pytest.mark.parametrize(
    ("boxes", "wanted"), [([[0, 0, 0, 0]] * 2, [0, 1, 0]), (np.zeros((0, 4)), [0, 0, 0])]
)
def test_a_box_with_no_area_is_picked_once(boxes, wanted):
    op = OPS["NON_MAX_SUPPRESSION_V4"]()
    floats = [np.array(x, np.float32) for x in (boxes, np.ones(len(boxes)), 0.5, 0)]
    inputs = [Operand.constant(x) for x in (*floats[:2], np.array(3, np.int32), *floats[2:])]
    indices, count = evaluate(op, inputs, [Operand(kind) for kind in op.output_types()])
    assert (indices.tolist(), count) == (wanted, len(boxes))
