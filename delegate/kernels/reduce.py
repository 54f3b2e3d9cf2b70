"""Reductions over some axes: plain ones, and LiteRT's rules for quantized sums and products."""

import math

import numpy as np

from delegate.errors import TooLargeError
from delegate.ir.numerics import Rounding
from delegate.ir.tensors import Array, Operand
from delegate.kernels.context import BindContext, Kernel
from delegate.kernels.fixed_point import Multiplier, saturate
from delegate.kernels.working import FLOAT, centred_range

Axes = tuple[int, ...]
"""Axes in order, each once."""

_LONGEST_DOT = 4096  # longer sums are left to NumPy, whose pairwise order loses less
_MOST_FACTORS = 2**16  # each is rounded in turn, so each costs a few NumPy calls


def count(x: Array, axes: Axes) -> int:
    """How many elements go into each result."""
    return math.prod(x.shape[axis] for axis in axes)


def rows(x: Array, axes: Axes) -> Array:
    """A matrix with a row for each result, which holds its elements in their stored order."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    return x.transpose(*kept, *axes).reshape(count(x, tuple(kept)), count(x, axes))


def fold(ctx: BindContext, function: np.ufunc, x: Array, axes: Axes, out: Array) -> None:
    """Records `function` over the axes, computed in the type of `out`."""
    first, end = (axes[0], axes[-1] + 1) if axes else (0, 0)
    length = count(x, axes)
    is_float_sum = function is np.add and x.dtype == out.dtype == FLOAT
    if is_float_sum and 0 < length == math.prod(x.shape[first:end]) <= _LONGEST_DOT:
        # BLAS is several times as fast as NumPy's reduction, most of all on short rows.
        ones = np.ones(length, FLOAT)
        inner = math.prod(x.shape[end:])
        if inner == 1:
            ctx.call(np.dot, x.reshape(-1, length), ones, out.reshape(-1))
        else:
            ctx.call(np.matmul, ones, x.reshape(-1, length, inner), out.reshape(-1, inner))
    else:
        kept = [dim for axis, dim in enumerate(x.shape) if axis not in axes]
        ctx.call(function.reduce, x, axes, out.dtype, out.reshape(kept))


def mean(axes: Axes) -> Kernel:
    """Of floats, or of plain integers, whose mean is rounded toward zero."""

    def divide(sums: Array, length: int, out: Array) -> None:
        out[...] = (sums - np.fmod(sums, length)) // length

    def bind(ctx: BindContext) -> None:
        x, out = ctx.input(), ctx.output()
        if x.dtype.kind == "f":
            fold(ctx, np.add, x, axes, out)
            ctx.call(np.divide, out, np.array(count(x, axes), x.dtype), out)
        else:
            sums = ctx.scratch(out.shape, np.int64)
            fold(ctx, np.add, x, axes, sums)
            ctx.call(divide, sums, max(count(x, axes), 1), out)

    return bind


def quantized_sum(
    axes: Axes, x: Operand, out: Operand, rounding: Rounding, *, averaged: bool
) -> Kernel:
    rescale = Multiplier.of(x.quantization.scale / out.quantization.scale)
    low, high = centred_range(out.type)

    def finish(sums: Array, multiplier: Multiplier, result: Array) -> None:
        scaled = multiplier.apply(saturate(sums.astype(np.int64)), rounding)
        result[...] = np.minimum(np.maximum(scaled, low), high)

    def bind(ctx: BindContext) -> None:
        values, result = ctx.input(), ctx.output()
        length = count(values, axes)
        is_exact = length << (8 * x.dtype.itemsize) <= 2**24
        sums = result if is_exact else ctx.scratch(result.shape, np.float64)
        fold(ctx, np.add, values, axes, sums)
        ctx.call(finish, sums, _divided(rescale, length) if averaged else rescale, result)

    return bind


def quantized_product(axes: Axes, x: Operand, out: Operand) -> Kernel:
    """Each step is rescaled by the same share of the whole factor, and rounded."""
    scale = out.quantization.scale
    low, high = centred_range(out.type)

    def run(values: Array, step: Multiplier, result: Array) -> None:
        product, *others = rows(values, axes).T.astype(np.int64)
        for factor in others:
            product = _rescaled(product * factor, step)
        result[...] = np.clip(_rescaled(product, step), low, high)

    def bind(ctx: BindContext) -> None:
        values, result = ctx.input(), ctx.output().reshape(-1)
        if (length := count(values, axes)) > _MOST_FACTORS:
            raise TooLargeError(
                f"a quantized product of {length:,} factors is above the limit of {_MOST_FACTORS:,}"
            )
        if length:
            step = Multiplier.of(x.quantization.scale / scale ** (1 / length))
            ctx.call(run, values, step, result)
        else:
            ctx.call(result.fill, min(round(1 / scale), high))

    return bind


def _rescaled(x: Array, step: Multiplier) -> Array:
    """LiteRT's rule for 64-bit values, but saturating where LiteRT would wrap around."""
    significand, shift = map(int, step.narrowed())
    if shift <= 0:
        return np.asarray(saturate(saturate(x * significand) << -shift))
    return np.asarray(saturate((x * significand + (1 << (shift - 1))) >> shift))


def _divided(multiplier: Multiplier, length: int) -> Multiplier:
    """The multiplier over `length`, truncated as LiteRT truncates it."""
    length = max(length, 1)
    shift = min(length.bit_length() - 1, 32, 31 + int(multiplier.exponent))
    return Multiplier((int(multiplier.significand) << shift) // length, multiplier.exponent - shift)
