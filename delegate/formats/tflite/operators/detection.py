"""Converters for operators that pick among a detector's boxes."""

import struct
from typing import Any

from flatbuffers import flexbuffers

from delegate.errors import ModelError
from delegate.formats.tflite.registry import builtin, converts
from delegate.formats.tflite.source import Source
from delegate.ops import detection

# What the flexbuffer reader raises when an offset, a width or a type is wrong.
_DAMAGE = (ArithmeticError, AssertionError, LookupError, TypeError, ValueError, struct.error)


def _number(options: bytes, key: str, default: float | None = None) -> Any:
    """Reads one entry. Decoding the whole map could follow shared offsets without end."""
    try:
        entries = flexbuffers.GetRoot(options).AsMap
        try:
            entry = entries[key]
        except KeyError:
            value = default
        else:
            value = entry.Value if entry.IsNumeric or entry.IsBool else None
    except _DAMAGE:
        raise ModelError("its options are not a flexbuffer map") from None
    if value is None:
        raise ModelError(f"its options lack a number for {key}")
    return value


def _count(options: bytes, key: str, default: int | None = None) -> int:
    if not 0 <= (value := _number(options, key, default)) < 2**31:
        raise ModelError(f"its option {key} is {value}, which is not a count")
    return int(value)


@converts("TFLite_Detection_PostProcess")
def _postprocess(source: Source) -> detection.DetectionPostprocess:
    options = source.options
    y, x, height, width = (float(_number(options, f"{name}_scale")) for name in "yxhw")
    return detection.DetectionPostprocess(
        num_classes=_count(options, "num_classes"),
        max_detections=_count(options, "max_detections"),
        scales=(y, x, height, width),
        score_threshold=float(_number(options, "nms_score_threshold", 0)),
        iou_threshold=float(_number(options, "nms_iou_threshold")),
        regular=bool(_number(options, "use_regular_nms", False)),
        detections_per_class=_count(options, "detections_per_class", 100),
        classes_per_detection=_count(options, "max_classes_per_detection"),
    )


builtin(detection.NonMaxSuppressionV4)
builtin(detection.NonMaxSuppressionV5)
