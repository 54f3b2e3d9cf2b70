"""Lowers quantized SOFTMAX to integer primitives and tables, in the passes that Vela uses.

They have no division, no int64 and no change of rank. The device needs REDUCE_MAX, ADD, SUB, TABLE,
RESCALE, LEFT_SHIFT, COUNT_LEADING_ZEROS and SATURATING_SUM, with int32 tensors and broadcasting;
for an int16 input, MUL too. An 8-bit result is exact at any depth. An int16 result is exact for
rows of up to 65,538 scores, or 4,095 if the input has 8 bits; longer rows, and rows of unknown
length, are marked.

A fused ONNX Softmax is lowered only between 8-bit tensors, and only if its output has the scale
1/256 and its type's lowest value for a zero point. Otherwise a `no_lowering` reason says so.
"""

from dataclasses import replace

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir.tensors import Array, Quantization, TensorType
from delegate.kernels import softmax
from delegate.kernels.fixed_point import INT32_MAX
from delegate.kernels.working import centred_range
from delegate.ops.elementwise import Add, Mul, Sub
from delegate.ops.normalization import Softmax
from delegate.ops.primitives import CountLeadingZeros, LeftShift, Rescale, SaturatingSum, Table
from delegate.ops.reduction import ReduceMax
from delegate.rules.lowerings.tables import packed
from delegate.rules.registry import lowers

_Q15 = TensorType(np.dtype(np.int16), (), Quantization((2.0**-15,), (0,)))


@lowers(Softmax, name="softmax")
def by_primitives(emit: Builder[Softmax], x: Value) -> Value | None:
    op = emit.source
    (out,) = emit.outputs
    if not x.operand.is_quantized or op.refusal([x.operand], [out.operand]):
        return None
    if op.round_even:
        # The passes count in steps of 2**-bits from the type's lowest value, whatever is declared.
        scale = out.operand.quantization.scale
        (lowest, _) = centred_range(out.type)
        if x.type.dtype.itemsize > 1 or out.type.dtype.itemsize > 1 or lowest or scale != 2.0**-8:
            is_wide = x.dtype.itemsize > 1 or out.dtype.itemsize > 1
            wrong = (
                f"an output scale of 1/256 from the lowest value, not {out.operand.quantization}"
            )
            emit.needs("8-bit tensors" if is_wide else f"{wrong}; `delegate fit` mends that")
            return None
        emit.inexact("it computes in fixed point, and the CPU in float: up to 1 step off")
    top = emit(ReduceMax(keep_dims=True), x, emit.constant([op.axis % x.operand.rank], np.int32))
    return (_of_int16 if x.type.dtype == np.int16 else _of_bytes)(emit, op, x, top, out.type)


def _of_bytes(emit: Builder, op: Softmax, x: Value, top: Value, out: TensorType) -> Value:
    scale = x.operand.quantization.scale
    bits = 8 * out.dtype.itemsize
    # With the type's highest value for a zero point, every gap from -255 to 0 is exact.
    below_top = Quantization((scale,), (int(np.iinfo(x.type.dtype).max),))
    gaps = emit(Sub(), x, top, like=replace(x.type, quantization=below_top))
    exps = emit(Table(), gaps, emit.constant(softmax.exp_table(op.beta, scale)[::-1], np.int32))
    addends = emit(Rescale(), exps, None, _int(emit, 12))  # in Q12.19
    if bits > 8:  # in 8 bits, a row whose total saturates gives nothing but zeros either way
        _mark_deep_rows(emit, op, x, 2**19)
    zeros, mantissa = _normalized_total(emit, op, addends)
    shares = emit(Rescale(), exps, _reciprocal(emit, mantissa))
    shift = emit(Sub(), _int(emit, 43 - bits), zeros)
    # The result counts up from the type's lowest value, whatever zero point the output declares.
    if lowest := centred_range(out)[0]:
        steps = emit(Rescale(), shares, None, shift)
        return emit(Rescale(), emit(Add(), steps, _int(emit, lowest)), like=out)
    return emit(Rescale(), shares, None, shift, like=out)


def _of_int16(emit: Builder, op: Softmax, x: Value, top: Value, out: TensorType) -> Value:
    significand, exponent = softmax.int16_input_multiplier(op.beta, x.operand.quantization.scale)
    gaps = emit(Sub(), emit(Rescale(), x), emit(Rescale(), top))
    if exponent > 0:
        gaps = emit(LeftShift(), gaps, _int(emit, exponent))
    gaps = emit(Rescale(), gaps, _int(emit, significand), _int(emit, max(-exponent, 0)))
    exps = _interpolated(emit, softmax.int16_exp_table(), gaps, 32767)
    _mark_deep_rows(emit, op, x, 32767)
    zeros, mantissa = _normalized_total(emit, op, exps)
    mantissa = emit(Rescale(), mantissa, None, _int(emit, 14))  # from 2**16 to 2**17
    reciprocal = _interpolated(emit, softmax.int16_reciprocal_table(), mantissa, -3 * 2**15)
    shift = emit(Sub(), _int(emit, 31), zeros)
    return emit(Rescale(), emit(Mul(), exps, reciprocal), None, shift, like=out)


def _normalized_total(emit: Builder, op: Softmax, addends: Value) -> tuple[Value, Value]:
    """The leading zeros of each row's total, and the total shifted into [2**30, 2**31)."""
    total = emit(SaturatingSum(axis=op.axis), addends)
    zeros = emit(CountLeadingZeros(), total)
    return zeros, emit(LeftShift(), total, emit(Sub(), zeros, _int(emit, 1)))


def _reciprocal(emit: Builder, half: Value) -> Value:
    """1 / (2 * half) in Q0.31, by the steps of `fixed_point.reciprocal_of_one_plus`."""
    slope = emit(Rescale(), half, _int(emit, round(-32 / 17 * 2**29)))
    guess = emit(Add(), slope, _int(emit, round(48 / 17 * 2**29)))
    for _ in range(3):
        miss = emit(Sub(), _int(emit, 1 << 29), emit(Rescale(), half, guess))
        step = emit(LeftShift(), emit(Rescale(), guess, miss), _int(emit, 2))
        guess = emit(Add(), guess, step)
    return emit(LeftShift(), guess, _int(emit, 1))


def _interpolated(emit: Builder, samples: Array, x: Value, offset: int) -> Value:
    """Looks x + offset up in a table of 513 samples. Both x and the result are int32."""
    position = emit(Rescale(), emit(Add(), x, _int(emit, offset)), like=_Q15)
    words = emit.constant(packed(samples[:-1], np.diff(samples)), np.uint32)
    return emit(Rescale(), emit(Table(), position, words))


def _mark_deep_rows(emit: Builder, op: Softmax, x: Value, largest_addend: int) -> None:
    """The CPU path sums in 64 bits, so it differs once a total passes int32. LiteRT's overflows."""
    depth = x.type.shape[op.axis]
    most = INT32_MAX // largest_addend
    if not isinstance(depth, int) or depth > most:
        emit.inexact(f"the total of a row of more than {most:,} scores can saturate")


def _int(emit: Builder, number: int) -> Value:
    """An int32 constant of the node's rank, for devices that broadcast only between equal ranks."""
    return emit.constant(np.full((1,) * emit.outputs[0].operand.rank, number), np.int32)
