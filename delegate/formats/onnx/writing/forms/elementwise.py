"""Arithmetic, functions, activations, logic and conversions."""

import math
from functools import reduce

import numpy as np

from delegate.errors import UnsupportedError
from delegate.formats.onnx.writing.emitter import DraftTensor, Emitter
from delegate.formats.onnx.writing.forms.registry import writes, writes_alike
from delegate.graph.value import Value
from delegate.ir.tensors import DType
from delegate.ops.activations import Gelu, Rectifier, Sloped
from delegate.ops.base import Op

writes_alike(ADD="Add", SUB="Sub", MUL="Mul", DIV="Div", POW="Pow")
writes_alike(ABS="Abs", NEG="Neg", SIGN="Sign", FLOOR="Floor", CEIL="Ceil", ROUND="Round")
writes_alike(SIN="Sin", COS="Cos", TAN="Tan", ASIN="Asin", ACOS="Acos", ATAN="Atan")
writes_alike(SINH="Sinh", COSH="Cosh", TANH="Tanh", ASINH="Asinh", ACOSH="Acosh", ATANH="Atanh")
writes_alike(EXP="Exp", ERF="Erf", SOFTPLUS="Softplus", LOGISTIC="Sigmoid", MISH="Mish")
writes_alike(HARD_SWISH="HardSwish", EQUAL="Equal", LESS="Less", GREATER="Greater")
writes_alike(LESS_EQUAL="LessOrEqual", GREATER_EQUAL="GreaterOrEqual")
writes_alike(LOGICAL_AND="And", LOGICAL_OR="Or", LOGICAL_NOT="Not")
writes_alike(BITWISE_AND="BitwiseAnd", BITWISE_OR="BitwiseOr", BITWISE_XOR="BitwiseXor")


def _in_a_common_type(x: DraftTensor) -> DType:
    """ONNX Runtime's Where, Clip, Max and Min lack most narrow integers."""
    return np.dtype(np.int32) if x.dtype.kind in "biu" and x.dtype.itemsize < 4 else x.dtype


def clamped(onnx: Emitter, x: DraftTensor, low: float, high: float) -> DraftTensor:
    if (low, high) == (0, math.inf) and x.dtype.kind == "f":
        return onnx("Relu", x)
    wide = _in_a_common_type(x)
    limits = [onnx.constant(limit, wide) for limit in (low, high) if math.isfinite(limit)]
    return onnx.cast(onnx("Clip", onnx.cast(x, wide), *limits), x.dtype)


@writes("MAXIMUM", "MINIMUM")
def extreme(onnx: Emitter, op: Op, a: Value, b: Value) -> DraftTensor:
    first = onnx.real(a)
    wide = _in_a_common_type(first)
    name = "Max" if op.name == "MAXIMUM" else "Min"
    return onnx.cast(onnx(name, onnx.cast(first, wide), onnx.cast(b, wide)), first.dtype)


def where(
    onnx: Emitter, condition: Value | DraftTensor, yes: Value | DraftTensor, no: Value | DraftTensor
) -> DraftTensor:
    yes = onnx.real(yes)
    wide = np.int64 if yes.dtype == np.uint64 else _in_a_common_type(yes)
    chosen = onnx("Where", condition, onnx.cast(yes, wide), onnx.cast(no, wide), gives=wide)
    return onnx.cast(chosen, yes.dtype)


@writes("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")
def rectifier(onnx: Emitter, op: Rectifier, x: Value) -> DraftTensor:
    return clamped(onnx, onnx.real(x), *op.limits)


@writes("LEAKY_RELU", "ELU")
def sloped(onnx: Emitter, op: Sloped, x: Value) -> DraftTensor:
    return onnx("Elu" if op.name == "ELU" else "LeakyRelu", x, alpha=float(op.alpha))


@writes("PRELU")
def prelu(onnx: Emitter, op: Op, x: Value, slope: Value) -> DraftTensor:
    if x.shape == onnx.out.shape:
        return onnx("PRelu", x, slope)
    # ONNX broadcasts only the slope.
    both = onnx("Shape", onnx("Mul", x, slope), gives=np.int64)
    return onnx("PRelu", onnx("Expand", x, both), slope)


@writes("GELU")
def gelu(onnx: Emitter, op: Gelu, x: Value) -> DraftTensor:
    return onnx("Gelu", x, approximate="tanh" if op.approximate else "none")


@writes("SQRT", "RSQRT", "LOG")
def root_or_logarithm(onnx: Emitter, op: Op, x: Value) -> DraftTensor:
    """A quantized value below zero counts as zero, where a float would give NaN."""
    real = onnx.real(x)
    if x.operand.is_quantized and x.operand.quantization.zero_point > np.iinfo(x.dtype).min:
        real = onnx.rounded(onnx("Relu", real), like=x)
    y = onnx("Log" if op.name == "LOG" else "Sqrt", real)
    return onnx("Reciprocal", y) if op.name == "RSQRT" else y


@writes("SQUARE")
def square(onnx: Emitter, op: Op, x: Value) -> DraftTensor:
    return onnx("Mul", x, x)


@writes("SQUARED_DIFFERENCE")
def squared_difference(onnx: Emitter, op: Op, a: Value, b: Value) -> DraftTensor:
    gap = onnx("Sub", a, b)
    return onnx("Mul", gap, gap)


@writes("ADD_N")
def add_all(onnx: Emitter, op: Op, *inputs: Value) -> DraftTensor:
    return reduce(lambda total, x: onnx("Add", total, x), map(onnx.real, inputs))


@writes("TRUNCATE_MOD")
def truncated_remainder(onnx: Emitter, op: Op, a: Value, b: Value) -> DraftTensor:
    return onnx("Mod", a, b, fmod=1)


@writes("FLOOR_MOD")
def floored_remainder(onnx: Emitter, op: Op, a: Value, b: Value) -> DraftTensor:
    if onnx.real(b).dtype.kind in "iu":
        return onnx("Mod", a, b)
    rest = onnx("Mod", a, b, fmod=1)
    signs = onnx("Mul", onnx("Sign", rest), onnx("Sign", b))
    is_opposed = onnx("Less", signs, onnx.constant(0, signs.dtype), gives=bool)
    return where(onnx, is_opposed, onnx("Add", rest, b), rest)


@writes("FLOOR_DIV")
def floored_quotient(onnx: Emitter, op: Op, a: Value, b: Value) -> DraftTensor:
    divisor = onnx.real(b)
    quotient = onnx("Div", a, divisor)
    if divisor.dtype.kind == "f":
        return onnx("Floor", quotient)
    truncated_rest = onnx("Sub", a, onnx("Mul", quotient, divisor))
    is_floor = onnx("Equal", truncated_rest, onnx("Mod", a, divisor), gives=bool)
    return onnx("Sub", quotient, onnx.cast(onnx("Not", is_floor), quotient.dtype))


@writes("RIGHT_SHIFT")
def right_shift(onnx: Emitter, op: Op, x: Value, count: Value) -> DraftTensor:
    if x.dtype.kind != "u":
        raise UnsupportedError("ONNX has no BitShift of signed integers")
    wide = np.promote_types(x.dtype, np.uint32)
    places = onnx("Min", onnx.cast(count, wide), onnx.constant(8 * x.dtype.itemsize - 1, wide))
    return onnx.cast(onnx("BitShift", onnx.cast(x, wide), places, direction="RIGHT"), x.dtype)


@writes("NOT_EQUAL")
def not_equal(onnx: Emitter, op: Op, a: Value, b: Value) -> DraftTensor:
    return onnx("Not", onnx("Equal", a, b, gives=bool))


@writes("SELECT", "SELECT_V2")
def select(onnx: Emitter, op: Op, condition: Value, yes: Value, no: Value) -> DraftTensor:
    if op.name == "SELECT" and condition.rank == 1 and yes.rank > 1:
        return where(onnx, onnx.unsqueezed(condition, *range(1, yes.rank)), yes, no)
    return where(onnx, condition, yes, no)


@writes("ZEROS_LIKE")
def zeros_like(onnx: Emitter, op: Op, x: Value) -> DraftTensor:
    return onnx("Expand", onnx.constant(0, x.dtype), onnx.shape(x))


@writes("CAST")
def cast(onnx: Emitter, op: Op, x: Value) -> DraftTensor:
    return onnx.cast(x, onnx.out.dtype)


@writes("BITCAST")
def bitcast(onnx: Emitter, op: Op, x: Value) -> DraftTensor:
    """A cast between integers of one width keeps their bits."""
    old, new = x.dtype, onnx.out.dtype
    if old != new and not (old.itemsize == new.itemsize and {old.kind, new.kind} == {"i", "u"}):
        raise UnsupportedError(f"ONNX cannot read the bytes of {old} as {new}")
    return onnx.cast(x, new)


@writes("QUANTIZE", "DEQUANTIZE")
def conversion(onnx: Emitter, op: Op, x: Value) -> DraftTensor:
    """A quantized output is rounded as that of any op is."""
    if onnx.out.dtype == np.int32:
        raise UnsupportedError("ONNX has no QuantizeLinear to int32")
    quantization = x.type.quantization
    real = onnx.dequantized(onnx.stored(x), quantization) if quantization else onnx.stored(x)
    return real if onnx.out.operand.is_quantized else onnx.cast(real, onnx.out.dtype)
