"""The suppression of a detector's overlapping boxes."""

import numpy as np

from delegate.errors import UnsupportedError
from delegate.formats.onnx.writing.emitter import DraftTensor, Emitter, Source
from delegate.formats.onnx.writing.forms.registry import writes
from delegate.graph.value import Value
from delegate.ops.detection import BatchedSuppression, DetectionPostprocess


@writes("BATCHED_SUPPRESSION")
def suppress(
    onnx: Emitter, op: BatchedSuppression, boxes: Value, scores: Value, most: Value, *limits: Value
) -> DraftTensor:
    inputs: list[Source] = [boxes, scores, onnx.ints(most), *limits]
    return onnx("NonMaxSuppression", *inputs, gives=np.int64, center_point_box=int(op.centred))


@writes("DETECTION_POSTPROCESS")
def detect(
    onnx: Emitter, op: DetectionPostprocess, encodings: Value, scores: Value, anchors: Value
) -> list[DraftTensor]:
    if op.regular or op.classes_per_detection != 1 or encodings.shape[0] != 1:
        raise UnsupportedError(
            "we write SSD's postprocessing in ONNX only for one image, with fast suppression and"
            " one class for each box"
        )
    boxes = _decoded(onnx, op, onnx.real(encodings), onnx.real(anchors))
    by_class = _columns(onnx, onnx.real(scores), -op.num_classes, 2**31)
    best = onnx("ReduceMax", by_class, onnx.ints([2]), keepdims=0)
    labels = onnx("ArgMax", by_class, gives=np.int64, axis=2, keepdims=0)
    labels = onnx.cast(onnx("Add", labels, onnx.ints(op.first_label)), np.float32)
    # ONNX keeps the scores above its threshold, and we also those that equal it.
    threshold = np.nextafter(np.float32(op.score_threshold), np.float32(-np.inf))
    picks = onnx(
        "NonMaxSuppression",
        boxes,
        onnx("Unsqueeze", best, onnx.ints([1])),
        onnx.ints([op.max_detections]),
        onnx.constant([op.iou_threshold], np.float32),
        onnx.constant([threshold], np.float32),
        gives=np.int64,
    )
    picked = onnx("Gather", picks, onnx.ints(2), axis=1)
    count = onnx("Shape", picked)
    unused = onnx("Sub", onnx.ints([op.max_detections]), count)
    pads = onnx("Concat", onnx.ints([0]), unused, axis=0)
    slots = [
        onnx("Pad", onnx("Gather", x, picked, axis=1), pads, None, onnx.ints([1]))
        for x in (boxes, labels, best)
    ]
    return [*slots, onnx.cast(count, np.float32)]


def _decoded(
    onnx: Emitter, op: DetectionPostprocess, encodings: DraftTensor, anchors: DraftTensor
) -> DraftTensor:
    """Each box's two corners."""
    scaled = onnx("Div", _columns(onnx, encodings, 0, 4), onnx.constant(op.scales, np.float32))
    sizes = _columns(onnx, anchors, 2, 4)
    shifts = onnx("Mul", _columns(onnx, scaled, 0, 2), sizes)
    centres = onnx("Add", shifts, _columns(onnx, anchors, 0, 2))
    extents = onnx("Mul", onnx("Exp", _columns(onnx, scaled, 2, 4)), sizes)
    halves = onnx("Mul", extents, onnx.constant(0.5, np.float32))
    return onnx("Concat", onnx("Sub", centres, halves), onnx("Add", centres, halves), axis=2)


def _columns(onnx: Emitter, x: DraftTensor, start: int, stop: int) -> DraftTensor:
    return onnx("Slice", x, onnx.ints([start]), onnx.ints([stop]), onnx.ints([-1]))
