"""Operations on boxes."""

import numpy as np

from delegate.ir.tensors import TensorType
from tests.conformance.emitter import scalar

_FLOAT32 = TensorType(np.dtype(np.float32), ())


def detection_postprocessing(emit, scores, encodings, anchors, *parameters):
    *scales, regular, most, classes_per_detection, per_class, least_score, iou, background = (
        parameters
    )
    scores_type, boxes_type, classes_type, count_type = emit.declared
    boxes, classes, scores, count = emit(
        "DETECTION_POSTPROCESS",
        *(encodings, scores, anchors),
        to=[boxes_type, classes_type, scores_type, count_type],
        num_classes=scores.shape[2] - 1,
        max_detections=most,
        scales=tuple(scales),
        score_threshold=least_score,
        iou_threshold=iou,
        regular=regular,
        detections_per_class=per_class,
        classes_per_detection=1 if regular else classes_per_detection,
        first_label=int(background),
    )
    return [scores, boxes, classes, count]


def bbox_transform(emit, boxes, deltas, batches, image_sizes):
    """Moves and scales each box, once for each class, and clips it to its image."""
    boxes, deltas, image_sizes = (
        emit("DEQUANTIZE" if x.is_quantized else "CAST", x, to=[_FLOAT32])
        for x in (boxes, deltas, image_sizes)
    )
    half, shape = scalar(0.5, _FLOAT32), emit("SHAPE", deltas)

    def pairs(x):
        """The first and the last two of every four columns, each as [boxes, classes, 2]."""
        x = emit("RESHAPE", x, (x.shape[0], x.shape[1] // 4, 4))
        return emit("SPLIT", x, 2, count=2, to=[_FLOAT32] * 2)

    (low, high), (shift, growth) = pairs(boxes), pairs(deltas)
    size = emit("SUB", high, low)
    centre = emit("ADD", low, emit("MUL", size, emit("ADD", shift, half)))
    reach = emit("MUL", emit("MUL", size, emit("EXP", growth)), half)
    corners = emit("CONCATENATION", emit("SUB", centre, reach), emit("ADD", centre, reach), axis=2)
    limits = emit("GATHER", emit("GATHER", image_sizes, batches), [[1, 0, 1, 0]], axis=1)
    clipped = emit("RESHAPE", emit("MINIMUM", emit("RELU", corners), limits), shape)
    return emit.result("QUANTIZE" if emit.declared[0].quantization else "CAST", clipped)


RULES = {
    "AXIS_ALIGNED_BBOX_TRANSFORM": bbox_transform,
    "DETECTION_POSTPROCESSING": detection_postprocessing,
}
