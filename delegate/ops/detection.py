"""Ops that turn a detector's boxes and scores into a short list of detections."""

import math
from typing import Any

import numpy as np

from delegate.errors import OpError
from delegate.ir import dims
from delegate.ir.dims import Shape
from delegate.ir.shape_env import ShapeEnv, known_dims, need_rank
from delegate.ir.tensors import Array, Operand, TensorType
from delegate.kernels import boxes as kernels
from delegate.kernels.boxes import GONE
from delegate.kernels.context import BindContext, Kernel, PrepareContext
from delegate.ops.base import Op
from delegate.ops.copying import one_int
from delegate.ops.signatures import Signatures
from delegate.ops.sorting import descending

_INDICES = TensorType(np.dtype(np.int32), ())
_FLOATS = TensorType(np.dtype(np.float32), ())


class DetectionPostprocess(Op, name="DETECTION_POSTPROCESS"):
    """SSD's box decoding and suppression. The lowest index wins a tie, and unused slots are 0.

    The inputs are box encodings, scores and anchors; the outputs are boxes, classes, scores and
    their count. If there is one score more than `num_classes`, the first is the background's.
    """

    signatures = Signatures("float|q8 float|q8 float|q8 -> T T|int32 T T|int32", T="float")

    num_classes: int
    max_detections: int
    scales: tuple[float, float, float, float]
    """What the encoded y, x, height and width are divided by."""
    score_threshold: float
    iou_threshold: float
    regular: bool = False
    """Whether each class is suppressed apart, rather than all together by each box's best score."""
    detections_per_class: int = 100
    """For regular suppression."""
    classes_per_detection: int = 1
    """How many slots each detection has. Regular suppression fills one, and leaves no gaps."""
    first_label: int = 0
    """What the first class that is not the background is called."""

    def output_types(self, *inputs: Operand) -> list[TensorType]:
        return [_FLOATS] * 4

    def infer(
        self, env: ShapeEnv, encodings: Operand, scores: Operand, anchors: Operand
    ) -> list[Shape]:
        self._check_attributes()
        need_rank(encodings, "the box encodings", 3)
        need_rank(scores, "the scores", 3)
        batch, count = env.same_shape(
            encodings.shape[:2], scores.shape[:2], "the leading dims of boxes and scores"
        )
        env.same_shape(anchors.shape, (count, 4), "the anchors' shape and [boxes, 4]")
        fields, columns = encodings.shape[2], scores.shape[2]
        if isinstance(fields, int) and fields < 4:
            raise OpError(f"a box encoding needs at least 4 values, but has {fields}")
        if isinstance(columns, int) and columns - self.num_classes not in (0, 1):
            raise OpError(f"{columns} scores for each box do not fit {self.num_classes} classes")
        slots = self.max_detections * self.classes_per_detection
        return [(batch, slots, 4), (batch, slots), (batch, slots), (batch,)]

    def work(self, prep: PrepareContext) -> int:
        encodings, scores = (x.expected_size if x else 0 for x in prep.inputs[:2])
        return scores + encodings * self.max_detections

    def prepare(self, prep: PrepareContext, *inputs: Operand) -> Kernel:
        box_scale, score_scale, anchor_scale = (
            np.float32(x.quantization.scale if x.is_quantized else 1) for x in inputs
        )

        def run(encodings: Array, scores: Array, anchors: Array, outputs: list[Array]) -> None:
            anchors = anchors * anchor_scale
            if (anchors[:, 2:] < 0).any():
                raise OpError("an anchor has a negative size")
            for out in outputs:
                out.fill(0)
            for image, rows in enumerate(scores):
                boxes = kernels.decode(encodings[image] * box_scale, anchors, self.scales)
                slots, indices, labels, values = self._detect(boxes, rows, score_scale)
                found = (boxes[indices], labels + self.first_label, values)
                for out, result in zip(outputs[:3], found, strict=True):
                    out[image, slots] = result
                outputs[3][image] = len(indices)

        def bind(ctx: BindContext) -> None:
            encodings, scores = ctx.input(0)[..., :4], ctx.input(1)[..., -self.num_classes :]
            ctx.call(run, encodings, scores, ctx.input(2), [ctx.output(i) for i in range(4)])

        return bind

    def _detect(self, boxes: Array, scores: Array, scale: np.float32) -> tuple[Array, ...]:
        """The slots, boxes' indices, classes and scores of one image, with a row per detection."""

        def suppress(row: Array, overlaps: Array) -> None:
            row[overlaps > self.iou_threshold] = GONE

        ranked = scores.T if self.regular else np.fmax.reduce(scores, 1)[np.newaxis]
        live = np.multiply(ranked, scale, order="C")
        live[~(live >= self.score_threshold)] = GONE
        per_class = self.detections_per_class if self.regular else self.max_detections
        labels, indices, values = kernels.pick(
            boxes, live, suppress, self.max_detections, per_class
        )
        slots = np.arange(len(indices))
        if self.regular:
            return slots, indices, labels, values
        labels = descending(scores[indices])[:, : self.classes_per_detection]
        slots = slots[:, np.newaxis] * self.classes_per_detection + np.arange(labels.shape[1])
        indices = indices[:, np.newaxis]
        return slots, indices, labels, scores[indices, labels] * scale

    def _check_attributes(self) -> None:
        least = {"num_classes": 1, "max_detections": 0, "classes_per_detection": 1}
        least |= {"detections_per_class": 1} if self.regular else {}
        for name, limit in least.items():
            if (value := getattr(self, name)) < limit:
                raise OpError(f"{name} is {value}, but must be at least {limit}")
        if not 0 <= self.first_label <= 2**24:
            raise OpError(f"first_label is {self.first_label}, but must be from 0 to {2**24}")
        if not 0 <= self.iou_threshold <= 1:
            raise OpError(f"the IoU threshold is {self.iou_threshold}, but must be from 0 to 1")
        if not all(0 < scale < math.inf for scale in self.scales):
            raise OpError(f"the box scales {self.scales} must be positive")


class NonMaxSuppressionV4(Op, name="NON_MAX_SUPPRESSION_V4"):
    """The lowest index wins a tie, and unused slots are 0."""

    signatures = Signatures("T T int32 T T -> int32 int32", T="float")
    shape_inputs = (2,)

    def output_types(self, *inputs: Operand) -> list[TensorType]:
        return [_INDICES] * 2

    def infer(self, env: ShapeEnv, *inputs: Operand) -> list[Shape]:
        return [_selection_shape(env, *inputs), ()]

    def compute(self, *inputs: Array) -> list[Any]:
        indices, _, count = _select(*inputs)
        return [indices, count]


class NonMaxSuppressionV5(Op, name="NON_MAX_SUPPRESSION_V5"):
    """Soft suppression if sigma is above 0. The lowest index wins a tie, and unused slots are 0."""

    signatures = Signatures("T T int32 T T T -> int32 T int32", T="float")
    shape_inputs = (2,)

    def output_types(self, *inputs: Operand) -> list[TensorType]:
        return [_INDICES, inputs[0].type, _INDICES]

    def infer(self, env: ShapeEnv, *inputs: Operand) -> list[Shape]:
        return [*[_selection_shape(env, *inputs)] * 2, ()]

    def compute(self, *inputs: Array) -> list[Any]:
        return _select(*inputs)


class BatchedSuppression(Op, name="BATCHED_SUPPRESSION"):
    """ONNX's NonMaxSuppression, for each image and class. Gives rows of (image, class, box)."""

    signatures = Signatures("T T index T T -> int64", T="float")

    centred: bool = False
    """Whether a box is a centre and a size, not two corners."""

    def output_types(self, *inputs: Operand) -> list[TensorType]:
        return [TensorType(np.dtype(np.int64), ())]

    def infer(self, env: ShapeEnv, boxes: Operand, scores: Operand, *limits: Operand) -> Shape:
        need_rank(scores, "the scores", 3)
        wanted = (scores.shape[0], scores.shape[2], 4)
        env.same_shape(boxes.shape, wanted, "the boxes' shape and the one for the scores")
        for limit in limits:
            env.same(dims.product(limit.shape), 1, "the number of values in a limit and 1")
        return env.unknown(), 3

    def compute(self, boxes: Array, scores: Array, most: Array, iou: Array, least: Array) -> Array:
        iou_limit = iou.item()
        if not 0 <= iou_limit <= 1:
            raise OpError(f"the IoU threshold is {iou_limit:g}, but must be from 0 to 1")
        if self.centred:
            centres, halves = boxes[..., :2], boxes[..., 2:] / 2
            boxes = np.concatenate([centres - halves, centres + halves], -1)

        def suppress(row: Array, overlaps: Array) -> None:
            row[overlaps > iou_limit] = GONE

        live = np.where(scores > least.item(), scores, GONE)
        size = most.item()
        rows = [np.zeros((0, 3), np.int64)]
        if not live.size:
            return rows[0]
        has_candidates = (live > GONE).any((1, 2))
        for image in np.flatnonzero(has_candidates):
            labels, indices, _ = kernels.pick(
                boxes[image], live[image], suppress, size * live.shape[1], size
            )
            picks = np.stack([np.full_like(labels, image), labels, indices], -1)
            rows.append(picks[labels.argsort(kind="stable")])
        return np.concatenate(rows)


def _selection_shape(
    env: ShapeEnv, boxes: Operand, scores: Operand, most: Operand, *thresholds: Operand
) -> Shape:
    need_rank(scores, "the scores", 1)
    env.same_shape(boxes.shape, (*scores.shape, 4), "the boxes' shape and [scores, 4]")
    for threshold in thresholds:
        env.same(dims.product(threshold.shape), 1, "the number of values in a threshold and 1")
    if (count := one_int(env, most, "the output size")) is not None and count < 0:
        raise OpError(f"the output size is {count}, but cannot be negative")
    return tuple(known_dims(most) or [env.unknown()])


def _select(boxes: Array, scores: Array, most: Array, *thresholds: Array) -> list[Any]:
    """The indices and scores of the picks, padded with zeros, and their count.

    LiteRT picks a box with no area again and again, as it does not overlap itself. We do not.
    """
    iou_limit, score_limit, *optional = (value.item() for value in thresholds)
    sigma = optional[0] if optional else 0
    if sigma < 0:
        raise OpError(f"sigma is {sigma}, but cannot be negative")

    def suppress(row: Array, overlaps: Array) -> None:
        if sigma > 0:
            row *= np.exp(np.float32(-0.5 / sigma) * overlaps * overlaps)
        row[(overlaps >= iou_limit) | ~(row > score_limit)] = GONE

    live = np.where(scores > score_limit, scores, GONE)
    size = most.item()
    _, indices, values = kernels.pick(boxes, live[np.newaxis], suppress, size, size)
    padding = (0, size - len(indices))
    return [np.pad(indices.astype(np.int32), padding), np.pad(values, padding), len(indices)]
