"""Binds the loops that combine two quantized tensors, element by element."""

from collections.abc import Sequence
from types import ModuleType

import numpy as np

from delegate.ir.tensors import Array
from delegate.kernels.clamp import Bounds
from delegate.kernels.context import BindContext
from delegate.kernels.fixed_point import Multiplier
from delegate.kernels.fused.rescaling import flat
from delegate.kernels.pair_rules import FixedPointPair, RoundedToEven

_NAMES: dict[object, str] = {np.add: "ADD", np.subtract: "SUBTRACT", np.multiply: "MULTIPLY"}


def has_a_loop(rule: object) -> bool:
    return isinstance(rule, FixedPointPair | RoundedToEven) and rule.combine in _NAMES


def at_full_size(ctx: BindContext, inputs: Sequence[Array], out: Array) -> list[Array]:
    """Flat. One that broadcasts is copied, which costs less than a loop with strides would."""
    full = []
    for x in inputs:
        copy = x if x.size == out.size else ctx.scratch(out.shape)
        if copy is not x:
            ctx.call(np.copyto, copy, x)
        full.append(flat(copy))
    return full


def bind(loops: ModuleType, ctx: BindContext, rule: object, bounds: Bounds) -> None:
    assert isinstance(rule, FixedPointPair | RoundedToEven)
    out, how = ctx.output(), getattr(loops, _NAMES[rule.combine])
    a, b = at_full_size(ctx, [ctx.input(0), ctx.input(1)], out)
    low, high = np.array(bounds, np.float32)
    if isinstance(rule, RoundedToEven):
        scales = np.array([*rule.scales, rule.out_scale])
        ctx.call(loops.combine_to_even, a, b, how, scales, low, high, flat(out))
        return
    constants = [rule.rounding == "single", *_shifts(rule.back)]
    if aligned := rule.aligned:
        constants.append(aligned.headroom)
        for significand, _, right in map(_shifts, (aligned.left, aligned.right)):  # at most 1/2
            constants += [significand, right]
    numbers = np.array(constants, np.int64)
    ctx.call(loops.combine_in_fixed_point, a, b, how, numbers, low, high, flat(out))


def _shifts(multiplier: Multiplier) -> tuple[int, int, int]:
    """Its significand, and how far it shifts to the left and to the right."""
    exponent = int(multiplier.exponent)
    return int(multiplier.significand), max(exponent, 0), max(-exponent, 0)
