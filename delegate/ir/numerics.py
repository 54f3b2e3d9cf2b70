"""The ways in which a device's arithmetic may differ from the CPU path's."""

from dataclasses import dataclass
from typing import Literal

Rounding = Literal["reference", "single", "double"]


@dataclass(frozen=True)
class Numerics:
    rounding: Rounding = "reference"
    """How a 32-bit integer is rescaled by a fixed-point multiplier.

    "double" rounds after the product and again after the shift. "single" rounds once, with halves
    up, as LiteRT's TFLITE_SINGLE_ROUNDING build does. "reference" is LiteRT's default: "double",
    but for FULLY_CONNECTED, which rounds a float64 product.

    What has no such multiplier is the same under all three: tables, pooling, resizing, HARD_SWISH,
    and rescaling in float. So are 64-bit sums and products, whose only rule rounds once, and the
    softmaxes, whose multiplier only feeds an approximation of exp that lowerings must reproduce.
    """
    half: bool = False
    """Whether float32 inputs, constants and results are rounded to float16, and so can overflow.

    Within an operation all is float32: a sum has a wide accumulator, and is rounded once.
    """


REFERENCE = Numerics()
