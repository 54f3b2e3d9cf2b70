"""Lowers a function of one quantized tensor to a lookup table, filled by the op's own kernel.

An elementwise op with one varying quantized input becomes one TABLE, filled by running the op's own
kernel on every possible input. That includes a requantizing QUANTIZE, `x * x`, and a binary op
whose other input is a constant of one value. Equal tables in a partition are stored once. An op for
which some input is an error gets no table, nor does an int16 op whose table would be more than 128
steps off, which is half a step of 8 bits.

An 8-bit input gets 256 entries of any quantized type, which is exact. An int16 input gets 512
uint32 words, each a slope (high half) and a base (low half) for 128 inputs. That is exact for EXP,
GELU, LOG and RSQRT with zero points of 0.
"""

import numpy as np

from delegate.errors import OpError
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir.tensors import Array, Operand
from delegate.ops.elementwise import Elementwise
from delegate.ops.primitives import Table
from delegate.rules.registry import lowers
from delegate.runtime import evaluate

_BYTES = ("qint8", "quint8")
_SEGMENT = 128
"""How many int16 inputs share a word."""
_MOST_STEPS_OFF = 128
"""A table that is further off than this is less accurate than an 8-bit result."""


@lowers(Elementwise, name="lookup_table")
def look_up(emit: Builder, *inputs: Value | None) -> Value | None:
    """Any other input must be a constant that holds one value throughout."""
    varying = {value.key: value for value in inputs if value and value.operand.data is None}
    if len(varying) != 1:
        return None
    (x,) = varying.values()
    (out,) = emit.outputs
    is_direct = x.type.kind in _BYTES and out.type.kind in (*_BYTES, "qint16", "quint16")
    if not (is_direct or x.type.kind == out.type.kind == "qint16"):
        return None
    if x.type.shape != out.type.shape or (results := _on_every_input(emit, x)) is None:
        return None
    if is_direct:
        table = emit.constant(results, out.type.dtype, out.type.quantization)
    else:
        words, error = _fitted(results)
        if error > _MOST_STEPS_OFF:
            emit.needs(f"a smoother function: its table would be {error:,} steps off")
            return None
        table = emit.constant(words, np.uint32)
        if error:
            steps = "1 step" if error == 1 else f"{error:,} steps"
            emit.inexact(f"up to {steps} off, measured on all 65,536 inputs")
    return emit(Table(), x, table, like=out.type)


def packed(bases: Array, slopes: Array) -> Array:
    """The words of an int16 table. Unmasked, a negative base would borrow from its slope."""
    return np.asarray((slopes & 0xFFFF) << 16 | bases & 0xFFFF, np.uint32)


def _on_every_input(emit: Builder, x: Value) -> Array | None:
    """The source op's result for each value of x, in ascending order, if it is a function of x."""
    limits = np.iinfo(x.type.dtype)
    (out,) = emit.outputs
    every = np.arange(limits.min, limits.max + 1).astype(x.type.dtype)
    operands: list[Operand | None] = []
    for value in emit.inputs:
        if value is None:
            operands.append(None)
        elif value.key == x.key:
            operands.append(Operand.constant(every, x.type.quantization))
        elif scalar := _as_scalar(value.operand):
            operands.append(scalar)
        else:
            return None
    declared = [Operand(out.type.with_shape(every.shape))]
    if emit.source.refusal(operands, declared):
        return None
    try:
        (results,) = evaluate(emit.source, operands, declared)
    except OpError:  # some input is an error, such as a divisor of zero, and no entry can say so
        return None
    return results


def _as_scalar(constant: Operand) -> Operand | None:
    values = constant.value.reshape(-1)
    if constant.type.kind.endswith("/channel") or not values.size or (values != values[0]).any():
        return None
    return Operand.constant(values[:1], constant.type.quantization)


def _fitted(results: Array) -> tuple[Array, int]:
    """The words that come nearest to the results for all int16 inputs, and their largest error.

    Each segment gets the best of a few lines near its chord. If the kernel interpolates a table
    itself, as LiteRT's EXP does, one of them is that table's own line, and the error is 0.
    """
    wanted = results.astype(np.int64).reshape(-1, _SEGMENT)
    first = wanted[:, :1]
    offsets = np.arange(_SEGMENT)
    rise = wanted[:, -1:] - first
    # A slope has 16 bits. LiteRT lets a steeper one wrap; otherwise the steepest that fits is best.
    chord, wrapped = (
        np.rint(r * (_SEGMENT / (_SEGMENT - 1))).astype(np.int64)
        for r in (rise, rise.astype(np.int16))
    )
    words = []
    errors = []
    for guess in (wrapped, wrapped - 1, wrapped + 1, chord):
        slope = np.clip(guess, -32768, 32767)
        misses = wanted - Table.interpolate(first, slope, offsets)
        centre = (misses.min(1, keepdims=True) + misses.max(1, keepdims=True)) // 2
        for base in (first, np.clip(first + centre, -32768, 32767)):
            words.append(packed(base, slope)[:, 0])
            errors.append(np.abs(wanted - Table.interpolate(base, slope, offsets)).max(1))
    return np.choose(np.argmin(errors, 0), words), int(np.min(errors, 0).max())
