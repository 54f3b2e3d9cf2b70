"""Activation functions in float32: as recorded steps for tensors, and exactly for tables."""

import math
from functools import cache
from types import ModuleType

import numpy as np

from delegate.ir.tensors import Array
from delegate.kernels import fdlibm
from delegate.kernels.clamp import clamp
from delegate.kernels.context import BindContext
from delegate.kernels.tables import rounded_once

_ONE, _HALF = np.float32(1), np.float32(0.5)
_NEGATIVE, _POSITIVE = (-math.inf, 0.0), (0.0, math.inf)
_GELU_SLOPE, _GELU_CUBIC = np.float32(math.sqrt(2 / math.pi)), np.float32(0.044715)
_BLOCK = 2**15
"""So many elements stay in cache through a long series of passes."""
_TAIL_ENDS = 16.0
"""Beyond this many deviations, the normal distribution's tail is 0 in float32."""
_ERF_ENDS = 4.5
"""From here on the error function is 1 in float32."""


def logistic(ctx: BindContext, out: Array, x: Array) -> None:
    ctx.call(np.negative, x, out)
    ctx.call(np.exp, out, out)
    ctx.call(np.add, out, _ONE, out)
    ctx.call(np.divide, _ONE, out, out)


def leaky(
    ctx: BindContext, out: Array, x: Array, slope: Array, curve: np.ufunc | None = None
) -> None:
    """x above zero, and slope * x or slope * curve(x) below it."""
    below = ctx.scratch(out.shape)
    clamp(ctx, x, _NEGATIVE, below)
    if curve:
        ctx.call(curve, below, below)
    ctx.call(np.multiply, below, slope, below)
    clamp(ctx, x, _POSITIVE, out)
    ctx.call(np.add, out, below, out)


def hard_swish(ctx: BindContext, out: Array, x: Array) -> None:
    gate = ctx.scratch(out.shape)
    ctx.call(np.add, x, np.float32(3), gate)
    clamp(ctx, gate, (0.0, 6.0), gate)
    ctx.call(np.multiply, x, gate, out)
    ctx.call(np.divide, out, np.float32(6), out)


def gelu_by_tanh(ctx: BindContext, out: Array, x: Array) -> None:
    """(1 + tanh(u)) / 2 is the logistic function of 2u, which does not cancel below zero."""
    gate = ctx.scratch(out.shape)
    ctx.call(np.square, x, gate)
    ctx.call(np.multiply, gate, 2 * _GELU_SLOPE * _GELU_CUBIC, gate)
    ctx.call(np.add, gate, 2 * _GELU_SLOPE, gate)
    ctx.call(np.multiply, gate, x, gate)
    logistic(ctx, gate, gate)
    ctx.call(np.multiply, x, gate, out)


def gelu(ctx: BindContext, out: Array, x: Array) -> None:
    """max(x, 0) - |x| * tail(|x|), where tail is that of the normal distribution."""
    scratch = [ctx.scratch(min(out.size, _BLOCK)) for _ in range(3)]
    loops = ctx.loops() if x.dtype == np.float32 else None
    for start in range(0, out.size, _BLOCK):
        y, part = (each.reshape(-1)[start : start + _BLOCK] for each in (out, x))
        if loops:
            _fused_gelu_block(loops, ctx, y, part, scratch[0][: y.size])
        else:
            _gelu_block(ctx, y, part, *(each[: y.size] for each in scratch))


def _fused_gelu_block(
    loops: ModuleType, ctx: BindContext, out: Array, x: Array, scratch: Array
) -> None:
    end = np.float32(_TAIL_ENDS)
    ctx.call(loops.gelu_exponents, x, end, scratch)
    ctx.call(np.exp, scratch, scratch)
    ctx.call(loops.gelu_from_exponentials, x, end, _tail_series(), scratch)
    ctx.call(np.copyto, out, scratch)


def _gelu_block(ctx: BindContext, out: Array, x: Array, size: Array, t: Array, tail: Array) -> None:
    ctx.call(np.absolute, x, size)
    clamp(ctx, size, (0.0, _TAIL_ENDS), size)
    ctx.call(np.add, size, np.float32(3), t)
    ctx.call(np.divide, np.float32(3), t, t)
    highest, *others = _tail_series()
    ctx.call(np.multiply, t, highest, tail)
    for coefficient in others:
        ctx.call(np.add, tail, coefficient, tail)
        ctx.call(np.multiply, tail, t, tail)
    ctx.call(np.multiply, tail, size, tail)
    ctx.call(np.square, size, size)
    ctx.call(np.multiply, size, -_HALF, size)
    ctx.call(np.exp, size, size)
    ctx.call(np.multiply, tail, size, tail)
    clamp(ctx, x, _POSITIVE, out)
    ctx.call(np.subtract, out, tail, out)


@cache
def _tail_series() -> Array:
    """The polynomial P, highest power first, with tail(x) = t * P(t) * exp(-x² / 2) for
    t = 3 / (3 + x). It is fitted at Chebyshev's nodes, and is as exact as float32."""
    least = 3 / (3 + _TAIL_ENDS)
    t = least + (1 - least) * (1 + np.cos(np.pi * (np.arange(10) + 0.5) / 10)) / 2
    x = 3 / t - 3
    return np.polyfit(t, _erfc(x / math.sqrt(2)) / 2 * np.exp(x * x / 2) / t, 9).astype(np.float32)


def erf(ctx: BindContext, out: Array, x: Array) -> None:
    """tanh(x * P(x²)), which keeps its relative precision near zero."""
    inside, square, total = (ctx.scratch(out.shape) for _ in range(3))
    clamp(ctx, x, (-_ERF_ENDS, _ERF_ENDS), inside)
    ctx.call(np.square, inside, square)
    highest, *others, lowest = _erf_series()
    ctx.call(np.multiply, square, highest, total)
    for coefficient in others:
        ctx.call(np.add, total, coefficient, total)
        ctx.call(np.multiply, total, square, total)
    ctx.call(np.add, total, lowest, total)
    ctx.call(np.multiply, total, inside, total)
    ctx.call(np.tanh, total, out)


@cache
def _erf_series() -> Array:
    """P, highest power first. Each point is weighted by its effect on the result."""
    x = np.linspace(0.01, _ERF_ENDS, 400)
    rest = _erfc(x)
    wanted, weights = np.log(2 / rest - 1) / (2 * x), x * rest * (2 - rest) / (1 - rest)
    return np.polyfit(x * x, wanted, 6, w=weights).astype(np.float32)


def _erfc(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erfc, 1, 1)(x), np.float64)


# A table's entries depend on where C rounds to float32, so these keep LiteRT's order of operations.


def exact_logistic(x: Array) -> Array:
    return _ONE / (_ONE + rounded_once(np.exp)(-x))


def exact_gelu(x: Array) -> Array:
    return _HALF * x * fdlibm.erfc(x * np.float32(-math.sqrt(0.5)))


def exact_gelu_by_tanh(x: Array) -> Array:
    return _HALF * x * (_ONE + fdlibm.tanh(_GELU_SLOPE * (x + _GELU_CUBIC * x * x * x)))
