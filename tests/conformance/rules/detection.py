"""Operations on boxes."""

from functools import partial

import numpy as np

from delegate.ir.tensors import Operand, TensorType
from tests.conformance.emitter import scalar
from tests.conformance.vectors import CaseError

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
    boxes, deltas, image_sizes = (_real(emit, x) for x in (boxes, deltas, image_sizes))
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


def _real(emit, x):
    return emit("DEQUANTIZE" if x.is_quantized else "CAST", x, to=[_FLOAT32])


def _as(emit, x, kind):
    return emit(
        "QUANTIZE" if kind.quantization and kind.dtype.itemsize < 4 else "CAST", x, to=[kind]
    )


def roi_align(emit, x, regions, images, height, width, down, across, rows, columns, nchw):
    if rows != columns:
        raise CaseError("ROI_ALIGN with unequal sampling has no mapping")
    x = _real(emit, x) if nchw else emit("TRANSPOSE", _real(emit, x), [0, 3, 1, 2])
    steps = Operand.constant(np.array([across, down] * 2, np.float32))
    regions = emit("DIV", _real(emit, regions), steps)
    y = emit("ROI_ALIGN", x, regions, images, size=(height, width), samples=rows, half_pixel=False)
    return _as(emit, y if nchw else emit("TRANSPOSE", y, [0, 2, 3, 1]), emit.declared[0])


def box_with_nms_limit(emit, scores, boxes, images, least, most, kernel, iou, sigma, least_kept):
    """Hard suppression within one image. Each class but the background is a batch of its own."""
    if kernel or most >= 0 or images.data is None or images.data.any():
        raise CaseError("BOX_WITH_NMS_LIMIT of this kind has no mapping")
    count, classes = scores.shape
    others = list(range(1, classes))
    scores = emit("GATHER", emit("TRANSPOSE", _real(emit, scores), [1, 0]), others)
    boxes = emit("TRANSPOSE", emit("RESHAPE", _real(emit, boxes), (count, classes, 4)), [1, 0, 2])
    boxes, limits = emit("GATHER", boxes, others), (iou, max(least, least_kept))
    rows = emit("RESHAPE", scores, (classes - 1, 1, count))
    found = emit("BATCHED_SUPPRESSION", boxes, rows, count, *(scalar(x, _FLOAT32) for x in limits))
    found = emit("CAST", found, to=[images.type])
    places = emit("GATHER", found, [0, 2], axis=1)
    kept = (emit("GATHER_ND", x, places) for x in (scores, boxes))
    labels = emit("ADD", emit("GATHER", found, 0, axis=1), 1)
    return [*map(partial(_as, emit), kept, emit.declared), labels, emit("GATHER", found, 1, axis=1)]


RULES = {
    "BOX_WITH_NMS_LIMIT": box_with_nms_limit,
    "ROI_ALIGN": roi_align,
    "AXIS_ALIGNED_BBOX_TRANSFORM": bbox_transform,
    "DETECTION_POSTPROCESSING": detection_postprocessing,
}
