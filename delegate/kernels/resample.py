"""Resamples one axis at a time, by ONNX's rules. Positions are float32, as in ONNX Runtime."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from delegate.ir.tensors import Array, check_shape

Mode = Literal["nearest", "linear", "cubic"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "towards_input"]
"""`towards_input` is floor when enlarging and ceil when shrinking."""
Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]


@dataclass(frozen=True)
class Stretch:
    """What happens to one axis. The scale need not be new / old, since `new` is rounded."""

    old: int
    new: int
    scale: float
    start: float = 0.0
    end: float = 1.0

    def places(self, coordinates: Coordinates) -> Array:
        """Where each output lies in the input."""
        steps = np.arange(self.new, dtype=np.float32)
        last = self.old - 1
        if coordinates == "asymmetric":
            return steps / self.scale
        if coordinates == "align_corners":
            return steps * last / max(self.new - 1, 1)
        if coordinates == "tf_crop_and_resize":
            start, end = np.float32(self.start), np.float32(self.end)
            if self.new == 1:
                return np.asarray(steps + (start + end) * last / 2)
            return np.asarray(start * last + steps * (end - start) * last / (self.new - 1))
        if coordinates == "pytorch_half_pixel" and self.new == 1:
            return steps
        centres = (steps + 0.5) / self.scale
        if coordinates == "half_pixel_symmetric":
            centres += self.old / 2 * (1 - self.new / (self.scale * self.old))
        return centres if coordinates == "tf_half_pixel_for_nn" else centres - 0.5

    def nearest(self, places: Array, rounding: Rounding) -> Array:
        if rounding == "round_prefer_floor":
            whole = np.ceil(places - 0.5)
        elif rounding == "round_prefer_ceil":
            whole = np.floor(places + 0.5)
        elif rounding == "ceil" or (rounding == "towards_input" and self.scale < 1):
            whole = np.ceil(places)
        else:
            whole = np.floor(places)
        return np.asarray(whole.astype(np.intp).clip(0, self.old - 1))


def weights_at(distances: Array, mode: Mode, a: float) -> Array:
    """The triangle, or Keys's cubic with the coefficient `a`."""
    d = np.abs(distances)
    if mode == "linear":
        return np.asarray(np.maximum(1 - d, 0))
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = ((d - 5) * d + 8) * d * a - 4 * a
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


def taps(places: Array, mode: Mode, a: float, narrowing: float = 1.0) -> tuple[Array, Array]:
    """Positions and weights, with a new first axis for the taps. Positions may be outside."""
    reach = math.ceil((1 if mode == "linear" else 2) / narrowing)
    check_shape((2 * reach, places.size), np.dtype(np.float64))
    positions = np.add.outer(np.arange(1 - reach, reach + 1), np.floor(places).astype(np.intp))
    return positions, weights_at((positions - places) * narrowing, mode, a)


def blend(x: Array, axis: int, positions: Array, weights: Array) -> Array:
    """The weighted sum of the taps along an axis, whose edges are repeated."""
    weights = (weights / weights.sum(0)).astype(x.dtype)
    total = np.zeros((*x.shape[:axis], positions.shape[1], *x.shape[axis + 1 :]), x.dtype)
    for position, weight in zip(positions, weights, strict=True):
        total += x.take(position, axis, mode="clip") * along(weight, axis, x.ndim)
    return total


def along(values: Array, axis: int, rank: int) -> Array:
    return values.reshape(-1, *[1] * (rank - axis - 1))
