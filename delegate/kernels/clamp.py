"""Fused activations, as the range that a result is clamped to."""

import math
from typing import Literal

import numpy as np

from delegate.ir.tensors import Array, Operand
from delegate.kernels.context import BindContext
from delegate.kernels.fixed_point import round_half_away
from delegate.kernels.working import centred_range

Activation = Literal["NONE", "RELU", "RELU6", "RELU_N1_TO_1"]
Bounds = tuple[float, float]

UNBOUNDED: Bounds = (-math.inf, math.inf)
ACTIVATIONS: dict[str, Bounds] = {
    "NONE": UNBOUNDED,
    "RELU": (0.0, math.inf),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
}


def working_bounds(real: Bounds, out: Operand) -> Bounds:
    """A range of real values, as working values of `out` that its type can hold."""
    if out.dtype.kind not in "iu" or (real == UNBOUNDED and not out.is_quantized):
        return real
    # The scale is kept within float32, or a bound could become 0 / 0.
    scale = min(max(out.quantization.scale, 1e-45), 3.4e38) if out.is_quantized else 1
    low, high = round_half_away(np.array(real, np.float32) / np.float32(scale)).tolist()
    least, most = centred_range(out.type)
    return int(max(low, least)), int(min(high, most))


def clamp(ctx: BindContext, source: Array, bounds: Bounds, target: Array) -> None:
    if bounds != UNBOUNDED:
        low, high = (np.array(bound, source.dtype) for bound in bounds)
        ctx.call(source.clip, low, high, target)
    elif source is not target:
        ctx.call(np.copyto, target, source)


def clamp_numbers(ctx: BindContext, source: Array, bounds: Bounds, target: Array) -> None:
    """`clamp`, for float32 with no NaN. From 0 up, floats are ordered as their bits are, and the
    negative ones have negative bits. Integers are clamped a quarter faster."""
    if bounds[0] < 0:
        clamp(ctx, source, bounds, target)
        return
    low, high = (np.array(abs(bound), np.float32).view(np.int32) for bound in bounds)
    bits = source.view(np.int32)
    ctx.call(bits.clip, low, high, bits if source is target else target.view(np.int32))
