"""Resizing, sampling and box suppression."""

from collections.abc import Sequence
from typing import Any, get_args, get_type_hints

import numpy as np

from delegate.errors import UnsupportedError
from delegate.formats.onnx.registry import converts
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.dims import Dim
from delegate.kernels.resample import Stretch
from delegate.ops import Op, detection, resize, sampling
from delegate.text import quoted

_OLD_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_NEAREST = [
    resize.ResizeNearestNeighbor(),
    resize.ResizeNearestNeighbor(half_pixel_centers=True),
    resize.ResizeNearestNeighbor(align_corners=True),
]
_LONGEST_COMPARED = 2**16
_TRIAL_EXTENT = 512


def _choice(op: type[Op], attribute: str, value: str) -> Any:
    """The value, if the op's attribute can have it."""
    if value not in get_args(get_type_hints(op)[attribute]):
        raise UnsupportedError(f"the {attribute} {quoted(value)} is not supported")
    return value


@converts("Upsample")
def upsample_7(
    emit: Builder, x: Value, *, scales: tuple[float, ...], mode: str = "nearest"
) -> Value:
    return resize_10(emit, x, emit.constant(scales, np.float32), mode=mode)


@converts("Upsample", since=9)
@converts("Resize")
def resize_10(emit: Builder, x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    """The standard does not say how these round, so they follow ONNX Runtime."""
    op = sampling.Resample(
        axes=tuple(range(x.rank)),
        mode=_choice(sampling.Resample, "mode", _OLD_MODES.get(mode, mode)),
        coordinates="asymmetric",
        rounding="towards_input",
    )
    return _resized(emit, op, x, scales, None, None)


@converts("Resize", since=11)
def resize_11(
    emit: Builder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: tuple[int, ...] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    roi, scales, sizes = (None if t is None or 0 in t.shape else t for t in (roi, scales, sizes))
    op = sampling.Resample(
        axes=axes or tuple(range(x.rank)),
        mode=_choice(sampling.Resample, "mode", mode),
        coordinates=_choice(sampling.Resample, "coordinates", coordinate_transformation_mode),
        rounding=_choice(sampling.Resample, "rounding", nearest_mode),
        aspect=_choice(sampling.Resample, "aspect", keep_aspect_ratio_policy),
        antialias=bool(antialias),
        exclude_outside=bool(exclude_outside),
        cubic_coefficient=cubic_coeff_a,
        outside_value=extrapolation_value,
    )
    return _resized(
        emit, op, x, scales, sizes, roi if op.coordinates == "tf_crop_and_resize" else None
    )


def _resized(
    emit: Builder,
    op: sampling.Resample,
    x: Value,
    scales: Value | None,
    sizes: Value | None,
    region: Value | None,
) -> Value:
    """By one of TFLite's two ops if it reads the same pixels, and by the general one otherwise."""
    y = emit(op, x, scales, sizes, region)
    given = scales or sizes
    if x.rank != 4 or region or 0 in y.shape or op.aspect != "stretch":
        return y
    if given is None or (values := given.values) is None:
        return y
    factors: list[float | None] = [1.0 if scales else None] * 4
    if scales:
        for axis, scale in zip(op.axes, values, strict=True):
            factors[axis] = scale
    kept = [a == b and f in (None, 1) for a, b, f in zip(x.shape, y.shape, factors, strict=True)]
    for channels, image in ((1, slice(2, 4)), (3, slice(1, 3))):
        if kept[0] and kept[channels]:
            sides = list(zip(x.shape[image], y.shape[image], factors[image], strict=True))
            simple = _nearest(op, sides) if op.mode == "nearest" else _bilinear(op, x, sides)
            if simple:
                emit.discard(y)
                resized = emit(simple, emit.move_axis(x, channels, -1), y.shape[image])
                return emit.move_axis(resized, -1, channels)
    return y


Side = tuple[Dim, Dim, float | None]
"""The old dim, the new one, and the scale if that is what the node gives."""


def _bilinear(op: sampling.Resample, x: Value, sides: Sequence[Side]) -> resize.Resize | None:
    if op.mode != "linear" or op.antialias or x.dtype not in (np.float32, np.float16):
        return None
    if not all(_is_exact(*side) for side in sides):
        return None
    if op.coordinates == "align_corners":
        return resize.ResizeBilinear(align_corners=True)
    if op.coordinates == "asymmetric":
        return resize.ResizeBilinear()
    # PyTorch's rule differs only where several pixels become one.
    longer = all(
        dims.never_negative(new - 2) or dims.never_negative(new - old) for old, new, _ in sides
    )
    if op.coordinates in ("half_pixel", "half_pixel_symmetric") or (
        op.coordinates == "pytorch_half_pixel" and longer
    ):
        return resize.ResizeBilinear(half_pixel_centers=True)
    return None


def _is_exact(old: Dim, new: Dim, scale: float | None) -> bool:
    """Whether the scale is the ratio of the dims, which is all that TFLite's ops know."""
    if scale is None:
        return True
    if isinstance(old, int) and isinstance(new, int):
        return bool(np.float32(new / old) == scale)
    top, bottom = scale.as_integer_ratio()
    return new * bottom == old * top


def _nearest(op: sampling.Resample, sides: Sequence[Side]) -> resize.Resize | None:
    """Rules that differ often pick the same pixels, so the picks themselves are compared."""
    stretches = []
    for old, new, scale in sides:
        if not (isinstance(old, int) and isinstance(new, int)):
            factor = 0 if old == 0 else new // old
            if not isinstance(factor, int) or new != old * factor or not _is_exact(old, new, scale):
                return None
            if op.coordinates in ("align_corners", "tf_crop_and_resize"):
                return None
            old, new = _TRIAL_EXTENT, _TRIAL_EXTENT * factor  # the picks repeat with each pixel
        if new > _LONGEST_COMPARED:
            return None
        stretches.append(Stretch(old, new, scale or float(np.float32(new / old))))
    picks = [
        np.arange(s.new) if s.scale == 1 else s.nearest(s.places(op.coordinates), op.rounding)
        for s in stretches
    ]
    is_static = dims.is_static([side[0] for side in sides])
    candidates = _NEAREST if is_static else [each for each in _NEAREST if not each.align_corners]
    for simple in candidates:
        theirs = (simple.grid.nearest(s.old, s.new) for s in stretches)
        if all(map(np.array_equal, picks, theirs)):
            return simple
    return None


@converts("GridSample")
def grid_sample(
    emit: Builder,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    op = sampling.GridSample(
        mode=_choice(sampling.GridSample, "mode", _OLD_MODES.get(mode, mode)),
        padding=_choice(sampling.GridSample, "padding", padding_mode),
        align_corners=bool(align_corners),
    )
    return emit(op, x, grid)


@converts("RoiAlign")
def roi_align(
    emit: Builder,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    opset: int,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    if coordinate_transformation_mode not in ("half_pixel", "output_half_pixel"):
        raise UnsupportedError(
            f"the mode {quoted(coordinate_transformation_mode)} is not supported"
        )
    op = sampling.RoiAlign(
        size=(output_height, output_width),
        mode=_choice(sampling.RoiAlign, "mode", mode),
        samples=sampling_ratio,
        scale=spatial_scale,
        half_pixel=opset >= 16 and coordinate_transformation_mode == "half_pixel",
    )
    return emit(op, x, rois, batch_indices)


@converts("NonMaxSuppression")
def non_max_suppression(
    emit: Builder,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    return emit(
        detection.BatchedSuppression(centred=bool(center_point_box)),
        boxes,
        scores,
        most or 0,
        iou_threshold or scores.like(0),
        score_threshold or scores.like(-np.inf),
    )
