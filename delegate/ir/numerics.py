"""The ways in which a device's arithmetic may differ from the CPU path's."""

from dataclasses import dataclass
from typing import Final, Literal

Rounding = Literal["reference", "single", "double", "ethos-u"]
ETHOS_U: Final = "ethos-u"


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

    "ethos-u" is what Vela programs an Ethos-U with. It is "double", but for these:

    - SUM and a CONCATENATION that rescales round once.
    - Scales are multiplied in float32 for BATCH_MATMUL, for a FULLY_CONNECTED with one scale, and
      for any layer on uint8. The whole factor is float32 for MUL, PRELU and the RELUs.
    - Tables, comparisons, and 16-bit ADD and SUB follow `delegate.kernels.ethos_u`.
    - An LSTM's gates are the 16-bit LOGISTIC and TANH. Its products round twice, and saturate
      before they are added.
    """
    half: bool = False
    """Whether float32 inputs, constants and results are rounded to float16, and so can overflow.

    Within an operation all is float32: a sum has a wide accumulator, and is rounded once.
    """


REFERENCE = Numerics()
