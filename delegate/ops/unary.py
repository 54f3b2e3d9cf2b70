"""Mathematical functions of one tensor, and conversions between types."""

import math
import operator
from typing import Any

import numpy as np

from delegate.ir.numerics import Rounding
from delegate.ir.tensors import Array, DType, Operand, TensorType, widened
from delegate.kernels import curves, integer_rules, plain, pointwise
from delegate.kernels.context import BindContext, Kernel, PrepareContext
from delegate.kernels.pointwise import IntegerRule
from delegate.kernels.tables import rounded_once
from delegate.kernels.working import centred_range
from delegate.ops.elementwise import Elementwise, Pointwise
from delegate.ops.signatures import Signatures

_FLOAT = Signatures("T -> T", T="float")
_ANY_FLOAT = Signatures("T -> T", T="float|float64")
_SIGNED = Signatures("T -> T", T="float|float64|int8|int16|index")
_QUANTIZED = Signatures("T -> T", T="q8|qint16")
_EVEN = Signatures("quint16 -> quint16")


class Unary(Pointwise):
    """A real function of one tensor. On quantized values it is a table, filled in float."""

    signatures = _FLOAT + _QUANTIZED
    even_signatures = _EVEN

    def integer_rule(self, x: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
        return pointwise.tabulated(rounded_once(type(self).function), x, out)


class Precise(Unary):
    """A function whose kernel also takes float64, and keeps that type's precision."""

    signatures = _ANY_FLOAT + _QUANTIZED


class Abs(Pointwise, name="ABS"):
    signatures = _SIGNED + _QUANTIZED
    even_signatures = _EVEN
    function = np.absolute

    def integer_rule(self, x: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
        rescale = integer_rules.rescaled(x, out, rounding)
        return lambda values: rescale(np.abs(values))


class Neg(Pointwise, name="NEG"):
    signatures = _SIGNED + _QUANTIZED
    even_signatures = _EVEN
    function, symbolic = np.negative, operator.neg

    def integer_rule(self, x: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
        # LiteRT negates the stored value, which is right only for one scale and no zero point.
        rescale = integer_rules.nearest(x, out)
        return lambda values: rescale(-values)


class Sign(Pointwise, name="SIGN"):
    signatures, function = _SIGNED, np.sign


class Square(Pointwise, name="SQUARE"):
    signatures, function = _SIGNED, np.square


class Sqrt(Precise, name="SQRT"):
    """A quantized value below zero counts as zero."""

    function = np.sqrt

    def integer_rule(self, x: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
        return integer_rules.square_root(x, out)


class Rsqrt(Precise, name="RSQRT"):
    """A quantized value of zero or less gives the largest output."""

    def record(self, ctx: BindContext, out: Array, x: Array) -> None:
        ctx.call(np.sqrt, x, out)
        ctx.call(np.divide, np.float32(1), out, out)

    def integer_rule(self, x: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
        if x.dtype.itemsize == 1:
            return integer_rules.inverse_square_root(x, out, rounding)
        most = np.float32(out.quantization.scale) * centred_range(out.type)[1]
        return pointwise.tabulated(lambda v: np.where(v > 0, 1 / np.sqrt(v), most), x, out)


class Log(Precise, name="LOG"):
    """A quantized value of zero or less gives the smallest output."""

    function = np.log

    def integer_rule(self, x: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
        least = np.float32(out.quantization.scale) * centred_range(out.type)[0]
        log = rounded_once(np.log)
        return pointwise.tabulated(lambda v: np.where(v > 0, log(v), least), x, out)


class Exp(Precise, name="EXP"):
    function = np.exp


class Sin(Precise, name="SIN"):
    function = np.sin


class Cos(Precise, name="COS"):
    function = np.cos


class _FloatFunction(Pointwise):
    signatures = _ANY_FLOAT


class Tan(_FloatFunction, name="TAN"):
    function = np.tan


class Asin(_FloatFunction, name="ASIN"):
    function = np.arcsin


class Acos(_FloatFunction, name="ACOS"):
    function = np.arccos


class Atan(_FloatFunction, name="ATAN"):
    function = np.arctan


class Sinh(_FloatFunction, name="SINH"):
    function = np.sinh


class Cosh(_FloatFunction, name="COSH"):
    function = np.cosh


class Asinh(_FloatFunction, name="ASINH"):
    function = np.arcsinh


class Acosh(_FloatFunction, name="ACOSH"):
    function = np.arccosh


class Atanh(_FloatFunction, name="ATANH"):
    function = np.arctanh


class Log1p(_FloatFunction, name="LOG1P"):
    function = np.log1p


class Expm1(_FloatFunction, name="EXPM1"):
    function = np.expm1


class Softplus(_FloatFunction, name="SOFTPLUS"):
    """log(1 + exp(x)), which does not overflow."""

    def record(self, ctx: BindContext, out: Array, x: Array) -> None:
        ctx.call(np.logaddexp, x, np.zeros((), x.dtype), out)


class Erf(_FloatFunction, name="ERF"):
    function = staticmethod(np.vectorize(math.erf, [np.float64]))

    def record(self, ctx: BindContext, out: Array, x: Array) -> None:
        (super().record if x.dtype == np.float64 else curves.erf)(ctx, out, x)


class Floor(Pointwise, name="FLOOR"):
    signatures, function = _ANY_FLOAT, np.floor


class Ceil(Pointwise, name="CEIL"):
    signatures, function = _ANY_FLOAT, np.ceil


class Round(Pointwise, name="ROUND"):
    """Halves go to the even neighbour."""

    signatures, function = _ANY_FLOAT, np.rint


class ZerosLike(Pointwise, name="ZEROS_LIKE"):
    signatures = Signatures("T -> T", T="any")

    @staticmethod
    def symbolic(dim: object) -> int:
        return 0

    def prepare(self, prep: PrepareContext, x: Operand) -> Kernel:
        return lambda ctx: ctx.call(ctx.output().fill, 0)


class ComplexPart(Pointwise):
    signatures = Signatures("complex64 -> float32", "complex128 -> float64")

    def output_types(self, x: Operand) -> list[TensorType]:
        return [TensorType(np.empty(0, x.dtype).real.dtype, ())]


class ComplexAbs(ComplexPart, name="COMPLEX_ABS"):
    function = np.absolute


class Real(ComplexPart, name="REAL"):
    function = np.real


class Imag(ComplexPart, name="IMAG"):
    function = np.imag


class Cast(Elementwise, name="CAST"):
    """Converts stored values, ignoring scales. Floats are truncated and saturate; integers wrap."""

    reads_stored_values = True
    signatures = Signatures("any|small -> any|small")
    traces = True

    def compute(self, x: Array) -> Array:
        """Only tracing calls this, from one type of index to another."""
        return x

    def trace(self, *inputs: Operand | None) -> list[Array] | None:
        is_integer = all(x and x.dtype.kind in "iu" for x in inputs)
        return super().trace(*inputs) if is_integer else None

    def prepare(self, prep: PrepareContext, x: Operand) -> Kernel:
        return plain.on_declared(prep, lambda values: _converted(values, prep.out.dtype))


def _converted(values: Array, dtype: DType) -> Any:
    values = values.astype(widened(values.dtype), copy=False)
    if widened(dtype) != dtype:
        return values.real.astype(dtype)
    if dtype.kind != "c":
        values = values.real
    if values.dtype.kind != "f" or dtype.kind not in "iu":
        return values.astype(dtype)
    limits, wide = np.iinfo(dtype), values.astype(np.float64)
    fits = wide < float(limits.max + 1)  # NaN does not, and becomes the largest value, as in LiteRT
    inside = np.where(fits, np.maximum(wide, limits.min), 0).astype(dtype)
    return np.where(fits, inside, dtype.type(limits.max))
