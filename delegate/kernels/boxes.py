"""Decodes bounding boxes, and picks the best of those that overlap."""

from collections.abc import Callable

import numpy as np

from delegate.ir.tensors import Array

GONE = np.float32(-np.inf)
"""The score of a box that can no longer be picked."""

Suppress = Callable[[Array, Array], None]
"""Lowers scores in place, given each box's intersection over union with the one just picked."""


def decode(encodings: Array, anchors: Array, scales: tuple[float, ...]) -> Array:
    """Rows of (y, x, height, width) relative to anchors become rows of (top, left, bottom, right).

    As in LiteRT, centres and half sizes are found in float64 and rounded before they are added.
    """
    offsets, anchors = encodings.T / np.array(scales)[:, np.newaxis], anchors.T
    centres = (offsets[:2] * anchors[2:] + anchors[:2]).astype(np.float32)
    halves = (0.5 * np.exp(offsets[2:]) * anchors[2:]).astype(np.float32)
    return np.concatenate([centres - halves, centres + halves]).T


def pick(
    boxes: Array, scores: Array, suppress: Suppress, most: int, most_per_class: int
) -> tuple[Array, Array, Array]:
    """Greedy non-maximum suppression. Returns the picks' classes, boxes' indices and scores.

    `scores` has a row for each class, and is used up. A pick suppresses only within its class, so
    one pass over all classes gives the best of what a pass for each would. Ties go to the lowest
    class, and then to the lowest index.
    """
    corners = np.ascontiguousarray(boxes.T)
    low, high = np.minimum(corners[:2], corners[2:]), np.maximum(corners[:2], corners[2:])
    areas = (high - low).prod(0)
    best = scores.max(1, initial=GONE)
    room = [most_per_class] * len(scores)
    labels: list[int] = []
    indices: list[int] = []
    values: list[float] = []
    while len(indices) < most:
        label = int(best.argmax())
        if not best[label] > GONE:
            break
        row = scores[label]
        index = int(row.argmax())
        labels.append(label)
        indices.append(index)
        values.append(row[index])
        sides = np.minimum(high, high[:, index, None]) - np.maximum(low, low[:, index, None])
        np.maximum(sides, 0, out=sides)
        shared = sides[0] * sides[1]
        row[index] = GONE
        suppress(row, np.fmax(shared / (areas + areas[index] - shared), 0))  # 0 / 0 is no overlap
        room[label] -= 1
        best[label] = row.max() if room[label] else GONE
    return np.array(labels, np.intp), np.array(indices, np.intp), np.array(values, np.float32)
