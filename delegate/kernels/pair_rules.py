"""Sums, differences and products of two quantized tensors, as rules whose constants can be read.

Calling one gives the definition. A fused loop takes the constants, and must agree with that.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from delegate.ir.numerics import Rounding
from delegate.ir.tensors import Array
from delegate.kernels.fixed_point import Multiplier


@dataclass(frozen=True)
class Aligned:
    """Brings two inputs to one finer scale."""

    headroom: int
    left: Multiplier
    right: Multiplier

    def apply(self, x: Array, y: Array, rounding: Rounding) -> tuple[Array, Array]:
        x, y = x << self.headroom, y << self.headroom
        return self.left.apply(x, rounding), self.right.apply(y, rounding)


@dataclass(frozen=True)
class FixedPointPair:
    """Aligns the inputs if it must, combines them, and rescales the result."""

    combine: Callable[[Array, Array], Array]
    aligned: Aligned | None
    back: Multiplier
    rounding: Rounding

    def __call__(self, x: Array, y: Array) -> Array:
        if self.aligned:
            x, y = self.aligned.apply(x, y, self.rounding)
        return np.asarray(self.back.apply(self.combine(x, y), self.rounding))


@dataclass(frozen=True)
class RoundedToEven:
    """A function of the real values, which float64 holds, rounded with ties to even."""

    combine: Callable[..., Array]
    scales: tuple[float, ...]
    out_scale: float

    def __call__(self, *centred: Array) -> Array:
        real = self.combine(*(x * scale for x, scale in zip(centred, self.scales, strict=True)))
        return np.asarray(np.rint(real / self.out_scale).clip(-(2**31), 2**31), np.int64)
