"""Tells which outputs hold a score for each class."""

from collections.abc import Sequence

import numpy as np

from delegate.errors import InputError
from delegate.ir.tensors import Array, DType, format_shape
from delegate.session.interface import TensorInfo


def class_scores(output: Array) -> Array | None:
    """The output as [examples, classes], if all its other dims are 1."""
    sizes = output.shape[1:] or output.shape
    classes = [dim for dim in sizes if dim != 1]
    if not _holds_scores(output.dtype) or len(classes) != 1 or not output.size:
        return None
    return output.reshape(-1, classes[0])


def scored_output(outputs: Sequence[TensorInfo]) -> tuple[int, int] | None:
    """The position of the first output that has a score for each class, and how many those are."""
    for position, info in enumerate(outputs):
        sizes = [
            dim
            for axis, dim in enumerate(info.shape)
            if dim != 1 and (axis or isinstance(dim, int))
        ]
        if len(sizes) == 1 and isinstance(sizes[0], int) and _holds_scores(info.dtype):
            return position, sizes[0]
    return None


def best_classes(scores: Array, count: int) -> list[int]:
    """The five highest of one sample's `count` classes, the highest first."""
    if scores.size != count:
        raise InputError(
            f"a sample's scores are {format_shape(scores.shape)}, and top-1 needs a batch of 1"
        )
    return [int(i) for i in np.argsort(-scores.ravel().astype(np.float64), kind="stable")[:5]]


def _holds_scores(dtype: DType) -> bool:
    """Wider integers are indices or counts."""
    return dtype.kind == "f" or (dtype.kind in "iu" and dtype.itemsize <= 2)
