"""Lowerings of elementwise ops into simpler ones."""

import math
from functools import partial

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.value import Value, constant
from delegate.ir.tensors import Quantization, TensorType
from delegate.kernels.working import centred_range
from delegate.ops.activations import HardSwish, LeakyRelu, Prelu, Relu0To1
from delegate.ops.elementwise import Add, Maximum, Minimum, Mul, SquaredDifference, Sub
from delegate.ops.logic import NotEqual
from delegate.ops.quantization import Dequantize, Quantize
from delegate.ops.unary import Cast, Cos, Sin
from delegate.rules.lowerings.accuracy import quantized, within_one_step
from delegate.rules.registry import When, lowers


@lowers(HardSwish, name="hard_swish", exact=False, storable=True)
def hard_swish_in_its_own_type(emit: Builder, x: Value) -> Value | None:
    chain = partial(_gate_by_a_clamped_third, emit, out=emit.outputs[0].type)
    if x.operand.is_quantized:
        return within_one_step(emit, x, chain)
    emit.inexact(f"each of its four operations rounds to {x.type.dtype}")
    return chain(x)


@lowers(HardSwish, name="hard_swish", exact=False, storable=True)
def hard_swish_in_float(emit: Builder, x: Value) -> Value | None:
    def chain(stored: Value) -> Value:
        real = emit(Dequantize(), stored)
        result = _gate_by_a_clamped_third(emit, real, real.type)
        return emit(Quantize(), result, like=emit.outputs[0].type)

    return within_one_step(emit, x, chain) if x.operand.is_quantized else None


def _gate_by_a_clamped_third(emit: Builder, x: Value, out: TensorType) -> Value:
    """h * clamp(x / 3, -1, 1) + h, where h = x / 2."""
    half = emit(Mul(), x, _number(1 / 2, x, 64), like=_scaled(x, 1 / 2))
    gate = emit(Mul(activation="RELU_N1_TO_1"), x, _number(1 / 3, x, 64), like=_span(x, -1, 1))
    gated = emit(Mul(), half, gate, like=_span(x, 0, _reach(x) / 2))
    return emit(Add(), gated, half, like=out)


@lowers(SquaredDifference, name="squared_difference", storable=True)
def subtract_then_square(emit: Builder, a: Value, b: Value) -> Value:
    if a.operand.is_quantized:  # the square of an 8-bit difference can be 3 steps off
        emit.inexact("it is computed in float: up to 1 step off")
        gap = emit(Sub(), emit(Dequantize(), a), emit(Dequantize(), b))
        return quantized(emit, emit(Mul(), gap, gap))
    if a.type.dtype == np.float16:
        emit.inexact("the difference is rounded to float16 before it is squared")
    gap = emit(Sub(), a, b)
    return emit(Mul(), gap, gap)


@lowers(Cos, name="cos", exact=False, storable=True)
def sine_of_the_complement(emit: Builder, x: Value) -> Value | None:
    if x.operand.is_quantized:
        return None
    emit.inexact(f"pi/2 - x is rounded to {x.type.dtype}, so the error grows with x")
    return emit(Sin(), emit(Sub(), _number(math.pi / 2, x), x))


@lowers(LeakyRelu, name="leaky_relu", storable=True)
def one_slope_for_all(emit: Builder[LeakyRelu], x: Value) -> Value:
    alpha = emit.source.alpha
    if x.operand.is_quantized and alpha < 0:
        emit.inexact("with a negative slope, a tie can round the other way by 1 step")
    if x.type.dtype == np.float16 and float(np.float16(alpha)) != alpha:
        emit.inexact("the slope is rounded to float16")
    return emit(
        Prelu(round_even=emit.source.round_even),
        x,
        _number(alpha, x),
        like=emit.outputs[0].type,
    )


def _number(value: float, beside: Value, steps: int = 1) -> Value:
    """A constant that goes with a tensor. A quantized one is so many steps, and loses nothing.

    A factor of many steps keeps MUL's rescaling below 1, as NNAPI demands.
    """
    dtype = beside.type.dtype
    shape = [1] * min(beside.operand.rank, 1)
    if not beside.operand.is_quantized:
        return constant(np.full(shape, value), dtype)
    zero_point = 128 if dtype == np.uint8 else 0
    quantization = Quantization((_stored((abs(value) or 1) / steps),), (zero_point,))
    return constant(np.full(shape, zero_point + steps * np.sign(value)), dtype, quantization)


def _reach(x: Value) -> float:
    """The largest size of a quantized value, and at least one step. Others count as 1."""
    if not x.operand.is_quantized:
        return 1
    low, high = centred_range(x.type)
    return max(high, -low, 1) * x.operand.quantization.scale


def _scaled(x: Value, factor: float) -> TensorType:
    """The type in which `x` times `factor` has the same stored values."""
    if not x.operand.is_quantized:
        return x.type
    old = x.operand.quantization
    return TensorType(x.type.dtype, (), Quantization((old.scale * factor,), old.zero_points))


def _span(x: Value, low: float, high: float) -> TensorType:
    """A type of the same kind as `x` for values in a range. int16 keeps a zero point of 0."""
    if not x.operand.is_quantized:
        return x.type
    limits = np.iinfo(x.type.dtype)
    zero_point = limits.min if low == 0 and limits.bits == 8 else (limits.min + limits.max + 1) // 2
    scale = _stored(high / (limits.max - zero_point))
    return TensorType(x.type.dtype, (), Quantization((scale,), (zero_point,)))


def _stored(scale: float) -> float:
    """A scale as a model's file would hold it."""
    return max(float(np.float32(scale)), float(np.finfo(np.float32).smallest_subnormal))


@lowers(Relu0To1, name="clamp", storable=True, when=When.CONVERTED)
def maximum_then_minimum(emit: Builder, x: Value) -> Value | None:
    if x.operand.is_quantized:
        return None
    return emit(Minimum(), emit(Maximum(), x, x.like(0)), x.like(1))


@lowers(Cast, name="truth", storable=True, when=When.CONVERTED)
def compare_with_zero(emit: Builder, x: Value) -> Value | None:
    if emit.outputs[0].dtype != np.bool_ or x.type.kind not in ("int32", "int64"):
        return None
    return emit(NotEqual(), x, x.like(0))
