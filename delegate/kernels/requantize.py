"""Rescales integer sums to an output's type in floating point, provably as the integer rules do."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from delegate.ir.numerics import Rounding
from delegate.ir.tensors import Array
from delegate.kernels import epilogue
from delegate.kernels.clamp import Bounds
from delegate.kernels.context import BindContext, Searches
from delegate.kernels.epilogue import Epilogue, Pass, RowWriter
from delegate.kernels.fixed_point import Multiplier, saturate
from delegate.kernels.fused import rescaling
from delegate.kernels.fused.rescaling import Float64Rule

# Float32 passes take less than half the time, but finding their constants costs some microseconds
# a channel. That is repaid within a few hundred runs only if a channel has this many outputs.
_ROWS_FOR_FLOAT32 = 32
_OUTPUTS_FOR_FLOAT32 = 4096
_CHANNELS_AT_ONCE = 128
_OUTPUTS_TO_REPAY_A_SEARCH = 6000  # from here on, float32 saves more than mending its misses costs
_CHANNELS_FOR_A_MISS = 4  # with more misses, a fused loop is quicker in float64
_NO_NUDGE = (4, 12)


def _nudge_distance(nudge: tuple[int, ...]) -> int:
    return 2 * abs(nudge[0] - _NO_NUDGE[0]) + abs(nudge[1] - _NO_NUDGE[1])


_NUDGES = np.array(sorted(np.ndindex(9, 25), key=_nudge_distance)) - _NO_NUDGE
"""How far to move the factor and the offset, in units of their last place, nearest first."""


def _in_float64(passes: Sequence[Pass], rule: Float64Rule, bounds: Bounds) -> Epilogue:
    """`rule` is the same arithmetic, for the fused loop."""

    def bind(ctx: BindContext) -> RowWriter:
        if loops := ctx.loops():
            return rescaling.in_float64(loops, ctx, rule, bounds)
        return epilogue.in_float64(passes, bounds)(ctx)

    return bind


def round_in_float(multipliers: Array, bias: Array, bounds: Bounds) -> Epilogue:
    """The float64 product of sum + bias and the multiplier, with halves rounded away from zero."""
    almost_half = np.nextafter(0.5, 0)

    def round_half_away(values: Array, out: Array) -> None:
        np.trunc(values + np.copysign(almost_half, values), out)

    passes: list[Pass] = [(np.add, bias.astype(np.float64)), (np.multiply, multipliers)]
    if bounds[0] >= 0:
        passes += [(np.add, np.array([almost_half])), (np.floor, None)]
        return _in_float64(passes, Float64Rule("FLOOR", multipliers, bias, almost_half), bounds)
    passes.append((round_half_away, None))
    return _in_float64(passes, Float64Rule("AWAY", multipliers, bias, almost_half), bounds)


def round_to_even(units: Array, scale: float, bias: Array, bounds: Bounds) -> Epilogue:
    """The real value of sum + bias, divided by the scale. A reciprocal would move ties."""
    passes: list[Pass] = [(np.add, bias.astype(np.float64))] if bias.any() else []
    passes += [(np.multiply, units), (np.divide, np.array([scale])), (np.rint, None)]
    return _in_float64(passes, Float64Rule("EVEN", units, bias, scale), bounds)


def round_wide(multipliers: Array, bias: Array, bounds: Bounds) -> Epilogue:
    """The rule for 64-bit sums: the multiplier is cut to 15 bits, and halves are rounded up."""
    significand, shift = Multiplier.of(multipliers).narrowed()
    factor = np.ldexp(significand, -shift)
    if shift.max(initial=0) <= 36:  # float64's 53 bits are then exact for any 16-bit result
        passes: list[Pass] = [(np.add, bias.astype(np.float64))] if bias.any() else []
        passes += [(np.multiply, factor), (np.add, np.array([0.5])), (np.floor, None)]
        return _in_float64(passes, Float64Rule("FLOOR", factor, bias, 0.5), bounds)
    shift, bias = np.maximum(shift, 1), bias.clip(-(2**62), 2**62)
    return epilogue.by_rule(
        lambda sums: (saturate(sums + bias, 48) * significand + (1 << (shift - 1))) >> shift, bounds
    )


class _Misses(NamedTuple):
    """The few sums that float32 rounds the wrong way, and for each a neighbour that it does not."""

    channels: Array
    sums: Array
    neighbours: Array

    def replace(self, rows: Array) -> None:
        found = rows.T[self.channels] == self.sums[:, np.newaxis]
        if np.count_nonzero(found):
            miss, row = found.nonzero()
            rows[row, self.channels[miss]] = self.neighbours[miss]

    def before(self, ctx: BindContext, emit: RowWriter) -> RowWriter:
        def replace_and_emit(sums: Array, out: Array) -> None:
            ctx.call(self.replace, sums.reshape(-1, sums.shape[-1], copy=False))
            emit(sums, out)

        return replace_and_emit if self.sums.size else emit


class FixedPoint:
    """The epilogue that equals `Multiplier.apply` on sum + bias, for sums within a channel's
    `reach`.

    With m = M / 2**(31 + s), the rule is t = floor(x*M / 2**31 + 1/2), then t / 2**s with halves
    away from zero. Where negative results are clamped away, the two floors merge into one. Single
    rounding is one floor to begin with: floor(x*m + 1/2).

    The rule and its floating-point forms are all monotone in the sum. So a form is proved for every
    sum by checking both sides of each of the at most 255 steps that an 8-bit output takes.
    """

    def __init__(
        self,
        multipliers: Array,
        bias: Array,
        bounds: Bounds,
        reach: Array,
        rounding: Rounding,
        searches: Searches | None = None,
    ) -> None:
        rule = Multiplier.of(multipliers)
        shift = np.maximum(-rule.exponent, 0)
        self._rule, self._shift = rule, shift
        self._rounding, self._searches = rounding, {} if searches is None else searches
        self._twice = rounding != "single"
        self._bias, self._bounds, self._reach = bias, bounds, reach
        self._has_few_steps = bounds[1] - bounds[0] <= 255
        # A factor of 0 would turn the infinities that stand for steps out of reach into NaN.
        factor = np.maximum(np.ldexp(rule.significand, rule.exponent - 31), 2.0**-100)
        self._passes: list[Pass]
        if bounds[0] >= 0 or not self._twice:
            half = 0.5 + np.ldexp(0.5, -shift) * (shift > 0) * self._twice
            self._passes = [(np.multiply, factor), (np.add, bias * factor + half), (np.floor, None)]
            self._fused = Float64Rule("FLOOR", factor, after=bias * factor + half)
        else:
            first = np.ldexp(factor, shift)
            away = np.ldexp(1 + 2.0**-48, -shift)  # moves a tie, and nothing else, off the half
            self._passes = [(np.multiply, first), (np.add, bias * first + 0.5), (np.floor, None)]
            self._passes += [(np.multiply, away), (np.rint, None)]
            self._fused = Float64Rule(
                "FLOOR_THEN_EVEN", first, after=bias * first + 0.5, shifts=away
            )

    def __call__(self, ctx: BindContext) -> RowWriter:
        out, channels = ctx.output(), len(self._bias)
        if not self._exact_in_float64:
            return epilogue.by_rule(self._in_integers, self._bounds)(ctx)
        large = out.size >= max(_ROWS_FOR_FLOAT32 * channels, _OUTPUTS_FOR_FLOAT32)
        if large and self._has_few_steps and self._reach.max() <= 2**24:
            passes, misses = self._in_float32
            if loops := ctx.loops():
                if misses and len(misses.sums) * _CHANNELS_FOR_A_MISS <= channels:
                    constants = [c for _, c in passes if c is not None]
                    return rescaling.in_float32(loops, ctx, constants, misses, self._bounds)
            elif misses and (not misses.sums.size or out.size >= _OUTPUTS_TO_REPAY_A_SEARCH):
                epilogue.wide_scratch(ctx)  # unused, but a smaller shape would need it
                emit = epilogue.in_float32(passes, self._bounds, integers=True)(ctx)
                return misses.before(ctx, emit)
        return _in_float64(self._passes, self._fused, self._bounds)(ctx)

    def _in_integers(self, sums: Array) -> Array:
        return np.asarray(self._rule.apply(sums + self._bias, self._rounding))

    @cached_property
    def _exact_in_float64(self) -> bool:
        """Whether float64 gives the rule's results. It surely does where every term, in units of
        the factor's last bit, is below 2**53. Other channels are checked step by step."""
        product = (self._reach + abs(self._bias)) * self._rule.significand
        doubtful = np.flatnonzero(product + np.ldexp(1.0, 31 + self._shift) >= 2.0**53)
        if not doubtful.size:
            return True
        if not self._has_few_steps:
            return False
        for group in _groups(doubtful):
            below, above = self._steps(group)
            if self._missed(_select(self._passes, group), below, above).any():
                return False
        return True

    @cached_property
    def _in_float32(self) -> tuple[list[Pass], _Misses | None]:
        """Float32 passes, and the sums that they round wrongly: None if those cannot be mended."""
        passes = [(f, c if c is None else c.astype(np.float32)) for f, c in self._passes]
        if len(passes) > 3:
            passes[3] = (np.multiply, np.ldexp(np.float32(1 + 2.0**-23), -self._shift))
        return passes, self._misses(passes, self._tuned(passes))

    def _tuned(self, passes: list[Pass]) -> Array:
        """As `_tune`, for all the channels, unless an earlier prepare has made that search."""
        factors, offsets = (np.asarray(c) for _, c in passes[:2])
        question = (*self._rule, self._bias, self._reach, np.array([*self._bounds, self._twice]))
        key = hashlib.sha256(b"".join(np.asarray(x, "<f8").tobytes() for x in question)).hexdigest()
        if len(known := self._searches.get(key, b"")) == 3 * factors.nbytes:
            factors[:], offsets[:], still_misses = np.frombuffer(known, "<f4").reshape(3, -1)
            return np.flatnonzero(still_misses)
        channels = np.arange(len(self._bias))
        stragglers = np.concatenate([self._tune(passes, group) for group in _groups(channels)])
        answer = np.array([factors, offsets, np.isin(channels, stragglers)], "<f4")
        self._searches[key] = answer.tobytes()
        return stragglers

    def _misses(self, passes: Sequence[Pass], channels: Array) -> _Misses | None:
        """A step that is one sum early or late is mended by moving that sum away from the step."""
        sides = np.stack(self._steps(channels)).astype(np.float32)
        reached = _apply(_by_row(_select(passes, channels)), sides) >= self._levels
        side, row, level = np.nonzero([reached[0], ~reached[1]])
        channels, sums = channels[row], sides[side, row, level]
        if 2 * len(sums) > len(self._bias) or not np.isfinite(sums).all():
            return None
        neighbours = (sums + (2 * side - 1)).astype(np.float32)
        rule = Multiplier(*(part[channels] for part in self._rule))
        both = np.stack([sums, neighbours]).astype(np.int64) + self._bias[channels]
        wanted = rule.apply(both, self._rounding).clip(*self._bounds)
        given = _apply(_select(passes, channels), neighbours).clip(*self._bounds)
        return _Misses(channels, sums, neighbours) if (given == wanted).all() else None

    def _tune(self, passes: list[Pass], channels: Array) -> Array:
        """Nudges two passes' constants to miss the least. Returns the channels that still miss."""
        factors, offsets, true_factors, true_offsets = (
            np.asarray(c) for _, c in (*passes[:2], *self._passes[:2])
        )
        below, above = (sums.astype(np.float32) for sums in self._steps(channels))
        level = np.ldexp(1.0, self._shift * (len(passes) > 3))  # one output step, after two passes
        middle = (sum(self._bounds) / 2 * level - true_offsets) / true_factors
        centre = (factors.copy(), offsets.copy())
        fewest = np.full(len(channels), np.inf)
        for count in 2 ** np.arange(8):
            start, first_offset = (values[channels] for values in centre)
            nudges = _NUDGES[count - 1 : 2 * count - 1, :, np.newaxis]
            factor = (start + nudges[:, 0] * np.spacing(start)).astype(np.float32)
            # The line is turned about the middle of the output's range, and then shifted.
            offset = true_offsets[channels] - (factor - true_factors[channels]) * middle[channels]
            unit = np.maximum(np.spacing(abs(first_offset)), level[channels] * 2.0**-19)
            offset = (offset + nudges[:, 1] * unit).astype(np.float32)
            tried: list[Pass] = [
                (np.multiply, factor),
                (np.add, offset),
                *_select(passes[2:], channels),
            ]
            missed = self._missed(tried, below, above)
            better = missed.min(0) < fewest
            best = missed.argmin(0)[better], np.flatnonzero(better)
            factors[channels[better]], offsets[channels[better]] = factor[best], offset[best]
            fewest[better] = missed[best]
            still_missing = fewest > 0
            channels, fewest = channels[still_missing], fewest[still_missing]
            below, above = below[still_missing], above[still_missing]
            if not channels.size:
                break
        return channels

    def _steps(self, channels: Array) -> tuple[Array, Array]:
        """For each channel and output level, the sums just below and at the step to that level."""
        shift = self._shift[channels, np.newaxis]
        exponent = self._rule.exponent[channels, np.newaxis]
        significand = self._rule.significand[channels, np.newaxis]
        bias = self._bias[channels, np.newaxis]
        reach = self._reach[channels, np.newaxis]
        levels = self._levels.astype(np.int64)
        # The rule is undone from its end: first the shift, and then the product.
        tie_goes_down = (levels <= 0) & (shift > 0) & self._twice
        least_t = (levels << shift) - ((1 << shift) >> 1) + tie_goes_down
        product_is_rounded = (shift == 0) | self._twice
        least_product = (least_t.clip(-(2**32) + 1, 2**32 - 1) << 31) - 2**30 * product_is_rounded
        divisor = significand << np.maximum(exponent, 0)
        least = -(-least_product // np.maximum(divisor, 1)) - bias
        least = np.where(divisor == 0, np.where(levels > 0, np.inf, -np.inf), least)
        below = np.where(least <= -reach, -np.inf, np.minimum(least - 1, reach))
        return below, np.where(least > reach, np.inf, np.maximum(least, -reach))

    @cached_property
    def _levels(self) -> Array:
        return np.arange(self._bounds[0] + 1, self._bounds[1] + 1, dtype=np.float32)

    def _missed(self, passes: Sequence[Pass], below: Array, above: Array) -> Array:
        """How many of each channel's steps the passes take at the wrong sum."""
        before, after = (_apply(_by_row(passes), sums) for sums in (below, above))
        return np.asarray((~((before < self._levels) & (after >= self._levels))).sum(-1, np.uint8))


def _apply(passes: Sequence[Pass], values: Array) -> Array:
    (first, factor), *rest = passes
    values = np.asarray(first(values, factor))
    for function, constant in rest:
        function(values, *([] if constant is None else [constant]), values)
    return values


def _by_row(passes: Sequence[Pass]) -> list[Pass]:
    return [(function, c if c is None else c[..., np.newaxis]) for function, c in passes]


def _select(passes: Sequence[Pass], channels: Array) -> list[Pass]:
    return [(function, c if c is None else c[channels]) for function, c in passes]


def _groups(channels: Array) -> list[Array]:
    return [channels[i : i + _CHANNELS_AT_ONCE] for i in range(0, len(channels), _CHANNELS_AT_ONCE)]
