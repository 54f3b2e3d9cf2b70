"""Sums over samples: how near one model's outputs are to another's, and how often it is right."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from delegate.ir.tensors import Array

MOST_DECIBELS = 150.0
"""The SQNR that is given where there is no noise. float32 itself holds a little less."""


@dataclass
class Noise:
    """The energy of each output, and of its error."""

    signal: list[float] = field(default_factory=list)
    error: list[float] = field(default_factory=list)

    def add(self, got: Sequence[Array], wanted: Sequence[Array]) -> None:
        self.merge(
            Noise(
                [float(np.square(y).sum()) for y in wanted],
                [_distance(x, y) for x, y in zip(got, wanted, strict=True)],
            )
        )

    def merge(self, other: "Noise") -> None:
        if not self.signal:
            self.signal, self.error = list(other.signal), list(other.error)
        elif other.signal:
            self.signal = list(map(sum, zip(self.signal, other.signal, strict=True)))
            self.error = list(map(sum, zip(self.error, other.error, strict=True)))

    @property
    def share(self) -> float:
        """Error over signal, summed over the outputs."""
        return sum(
            e / s if s else float(e > 0) for s, e in zip(self.signal, self.error, strict=True)
        )

    @property
    def sqnr(self) -> float:
        """That of the worst output, in decibels."""
        return min(map(_decibels, self.signal, self.error), default=MOST_DECIBELS)


def _distance(x: Array, y: Array) -> float:
    if x.shape != y.shape and x.ndim == y.ndim > 2:  # one of the two has its channels last
        x = next(
            (m for m in (np.moveaxis(x, -1, 1), np.moveaxis(x, 1, -1)) if m.shape == y.shape), x
        )
    return float(np.square(x - y).sum()) if x.shape == y.shape else math.inf


def _decibels(signal: float, error: float) -> float:
    if error == 0:
        return MOST_DECIBELS
    ratio = signal / error if math.isfinite(error + signal) else 0
    return (
        max(min(10 * math.log10(ratio), MOST_DECIBELS), -MOST_DECIBELS) if ratio else -MOST_DECIBELS
    )


def wilson_interval(right: int, count: int) -> tuple[float, float]:
    """The 95% confidence interval of a share."""
    z, share = 1.959964, right / count
    middle, weight = share + z * z / (2 * count), 1 + z * z / count
    half = z * math.sqrt(share * (1 - share) / count + z * z / (4 * count * count))
    return max((middle - half) / weight, 0), min((middle + half) / weight, 1)
