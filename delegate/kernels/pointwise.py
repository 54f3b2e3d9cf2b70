"""Kernels that compute each output element from the input elements in its place."""

import itertools
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np

from delegate.ir.tensors import Array, Operand
from delegate.kernels import tables
from delegate.kernels.clamp import Bounds, clamp
from delegate.kernels.context import BindContext, Kernel, PrepareContext
from delegate.kernels.fixed_point import round_half_away
from delegate.kernels.fused import pairs
from delegate.kernels.fused.rescaling import flat
from delegate.kernels.working import FLOAT, centre, centred_range

IntegerRule = Callable[..., Array]
"""Takes each input's centred values as int64, and gives the output's, not yet clamped."""

Steps = Callable[..., None]
"""Takes a BindContext, the output's buffer and the inputs', and records calls. The output may
share its memory with an input, so no input is read once the output has been written."""

# A table is used if it has at most this many entries for each element of the output. Filling it
# then pays back within some dozens of runs.
_TABLE_PAYS = 64
_NEAR_MISS = 64  # with more wrong entries than this, changing a factor's last bit will not help


def arithmetic(prep: PrepareContext, function: Callable[..., Any], bounds: Bounds) -> Kernel:
    """A NumPy function of the inputs' working values, clamped."""
    return recorded(prep, calling(function), bounds)


def calling(function: Callable[..., Any]) -> Steps:
    """One call of `function`. A ufunc writes straight into the output."""

    def run(out: Array, *inputs: Array) -> None:
        out[...] = function(*inputs)

    if isinstance(function, np.ufunc):
        return lambda ctx, out, *inputs: ctx.call(function, *inputs, out=out)
    return lambda ctx, out, *inputs: ctx.call(run, out, *inputs)


def recorded(prep: PrepareContext, steps: Steps, bounds: Bounds) -> Kernel:
    def bind(ctx: BindContext) -> None:
        out = ctx.output()
        steps(ctx, out, *(ctx.input(i) for i in range(len(prep.inputs))))
        clamp(ctx, out, bounds, out)

    return bind


def by_integer_rule(
    prep: PrepareContext, rule: IntegerRule, bounds: Bounds | None = None
) -> Kernel:
    """Any exact rule on quantized inputs. On a large tensor it becomes a table of all its results,
    if the inputs have at most 16 bits between them, or a weighted sum that equals that table."""
    ranges = [centred_range(operand.type) for operand in prep.inputs if operand]
    entries = 1 << sum((high - low).bit_length() for low, high in ranges)

    def exact(*inputs: Array) -> Array:
        result = rule(*(x.astype(np.int64) for x in inputs))
        return result if bounds is None else np.clip(result, *bounds)

    def run(out: Array, *inputs: Array) -> None:
        out[...] = exact(*inputs)

    @cache
    def table(dtype: np.dtype[Any]) -> Array:
        grid = np.ix_(*(np.arange(low, high + 1) for low, high in ranges))
        results = np.broadcast_to(exact(*grid), np.broadcast(*grid).shape)
        return results.astype(dtype).ravel()

    @cache
    def slopes() -> tuple[Array, Array] | None:
        if len(ranges) != 2 or bounds is None or centre(prep.out.type) is None:
            return None
        return _proved_slopes(prep, table(FLOAT), bounds)

    def bind_fused(loops: ModuleType, ctx: BindContext, inputs: list[Array], out: Array) -> None:
        inputs, out = pairs.at_full_size(ctx, inputs, out), flat(out)
        if len(inputs) == 1:
            ctx.call(loops.look_up, *inputs, table(FLOAT), ranges[0][0], out)
        elif bounds and (factors := slopes()):
            ctx.call(loops.add, *inputs, *np.array([*factors, *bounds], np.float32), out)
        else:
            lowest = ranges[0][0] * 256 + ranges[1][0]
            ctx.call(loops.look_up_pairs, *inputs, table(FLOAT), lowest, out)

    def bind(ctx: BindContext) -> None:
        inputs, out = [ctx.input(i) for i in range(len(ranges))], ctx.output()
        are_centred = all(x.dtype == FLOAT for x in (*inputs, out))
        if entries > 2**16 or out.size * _TABLE_PAYS < entries:
            if are_centred and bounds and pairs.has_a_loop(rule) and (loops := ctx.loops()):
                pairs.bind(loops, ctx, rule, bounds)
            else:
                ctx.call(run, out, *inputs)
            return
        if are_centred and (loops := ctx.loops()):
            bind_fused(loops, ctx, inputs, out)
            return
        key = ctx.scratch(out.shape)
        if bounds and (factors := slopes()):
            ctx.call(np.multiply, inputs[0], factors[0], key)
            ctx.call(np.multiply, inputs[1], factors[1], out)
            ctx.call(np.add, key, out, out)
            ctx.call(np.rint, out, out)
            clamp(ctx, out, bounds, out)
            return
        index = ctx.scratch(out.shape, np.intp)
        if len(inputs) == 2:
            ctx.call(np.multiply, inputs[0], np.float32(256), key)
            ctx.call(np.add, key, inputs[1], key)
            ctx.call(np.subtract, key, np.float32(ranges[0][0] * 256 + ranges[1][0]), key)
        else:
            ctx.call(np.subtract, inputs[0], np.float32(ranges[0][0]), key)
        ctx.call(index.__setitem__, ..., key)
        ctx.call(table(out.dtype).take, index, None, out, "clip")

    return bind


def _proved_slopes(
    prep: PrepareContext, table: Array, bounds: Bounds
) -> tuple[Array, Array] | None:
    """Float32 factors with which rint(a * j + b * k), clamped, gives every entry of the table."""
    operands = [operand for operand in prep.inputs if operand]
    if any(centre(operand.type) is None for operand in operands):
        return None
    ranges = [centred_range(operand.type) for operand in operands]
    a, b = np.ix_(*(np.arange(low, high + 1, dtype=np.float32) for low, high in ranges))
    first, second = (
        np.float32(o.quantization.scale / prep.out.quantization.scale) for o in operands
    )
    for sign in (1, -1):
        for nudges in itertools.product((0, 1, -1), repeat=2):
            j, k = (
                x + n * np.spacing(x) for x, n in zip((first, sign * second), nudges, strict=True)
            )
            wrong = np.count_nonzero(np.rint(a * j + b * k).clip(*bounds).ravel() != table)
            if not wrong:
                return np.asarray(j), np.asarray(k)
            if wrong > _NEAR_MISS:
                break
    return None


def through_float(function: tables.RealFunction, x: Operand, out: Operand) -> IntegerRule:
    """How LiteRT fills an 8-bit table: dequantize, apply and quantize, all in float32."""
    scale, inverse = np.float32(x.quantization.scale), 1 / np.float32(out.quantization.scale)
    return lambda centred: round_half_away(function(scale * centred.astype(np.float32)) * inverse)


def tabulated(function: tables.RealFunction, x: Operand, out: Operand) -> IntegerRule:
    """A real function by LiteRT's tables. That for int16 interpolates, and needs symmetry."""
    if not is_symmetric_int16(x, out):
        return through_float(function, x, out)
    samples = tables.fill_int16(function, x.quantization.scale, 0, out.quantization.scale, 0)
    return partial(tables.look_up_int16, samples)


def is_symmetric_int16(*operands: Operand) -> bool:
    return all(o.type.kind == "qint16" and o.quantization.zero_point == 0 for o in operands)
