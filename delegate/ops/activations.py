"""Activation functions that are ops of their own."""

import math
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import numpy as np

from delegate.ir.numerics import ETHOS_U, Rounding
from delegate.ir.tensors import Array, Operand
from delegate.kernels import curves, ethos_u, integer_rules, pointwise, tables
from delegate.kernels.clamp import ACTIVATIONS, Bounds, clamp, working_bounds
from delegate.kernels.context import BindContext, Kernel, PrepareContext
from delegate.kernels.pointwise import IntegerRule
from delegate.ops.elementwise import Elementwise, Pointwise
from delegate.ops.signatures import Signatures
from delegate.ops.unary import Precise, Unary


class Rectifier(Elementwise):
    """Clamps to a range of real values."""

    signatures = Signatures("T -> T", T="float|index|q8|qint16")
    even_signatures = Signatures("quint16 -> quint16")
    limits: ClassVar[Bounds]

    def prepare(self, prep: PrepareContext, x: Operand) -> Kernel:
        bounds = working_bounds(self.limits, prep.out)
        if x.is_quantized and x.quantization.scale != prep.out.quantization.scale:
            if prep.rounding == ETHOS_U:
                rule = ethos_u.rescaled(x, prep.out)
            else:
                rule = integer_rules.rescaled(x, prep.out, prep.rounding)
            return pointwise.by_integer_rule(prep, rule, bounds)
        return lambda ctx: clamp(ctx, ctx.input(), bounds, ctx.output())


class Relu(Rectifier, name="RELU"):
    limits = ACTIVATIONS["RELU"]


class Relu6(Rectifier, name="RELU6"):
    limits = ACTIVATIONS["RELU6"]


class ReluN1To1(Rectifier, name="RELU_N1_TO_1"):
    limits = ACTIVATIONS["RELU_N1_TO_1"]


class Relu0To1(Rectifier, name="RELU_0_TO_1"):
    limits = (0.0, 1.0)


class Sloped(Unary):
    """An activation whose part below zero is multiplied by `alpha`."""

    alpha: float = 1.0

    def limitation(self, prep: PrepareContext) -> str | None:
        return None if math.isfinite(self.alpha) else f"alpha must be finite, but is {self.alpha}"


class LeakyRelu(Sloped, name="LEAKY_RELU"):
    alpha: float = 0.2

    def record(self, ctx: BindContext, out: Array, x: Array) -> None:
        curves.leaky(ctx, out, x, np.array(self.alpha, np.float32))

    def integer_rule(self, x: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
        return integer_rules.leaky_relu(self.alpha, x, out, rounding)


class Elu(Sloped, name="ELU"):
    def record(self, ctx: BindContext, out: Array, x: Array) -> None:
        curves.leaky(ctx, out, x, np.array(self.alpha, np.float32), np.expm1)

    def integer_rule(self, x: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
        alpha, expm1 = np.float32(self.alpha), tables.rounded_once(np.expm1)
        return pointwise.tabulated(lambda v: np.where(v < 0, alpha * expm1(v), v), x, out)


class Prelu(Pointwise, name="PRELU"):
    signatures = Signatures("T T -> T", T="float|q8") + Signatures("qint16 qint8|qint16 -> qint16")
    even_signatures = Signatures("quint16 q8|quint16 -> quint16")

    def record(self, ctx: BindContext, out: Array, x: Array, alpha: Array) -> None:
        curves.leaky(ctx, out, x, alpha)

    def integer_rule(
        self, x: Operand, alpha: Operand, out: Operand, rounding: Rounding
    ) -> IntegerRule:
        return integer_rules.prelu(x, alpha, out, rounding)


class Gelu(Unary, name="GELU"):
    """By the error function, or by tanh if `approximate`."""

    approximate: bool = False

    def record(self, ctx: BindContext, out: Array, x: Array) -> None:
        (curves.gelu_by_tanh if self.approximate else curves.gelu)(ctx, out, x)

    def integer_rule(self, x: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
        function = curves.exact_gelu_by_tanh if self.approximate else curves.exact_gelu
        return pointwise.tabulated(function, x, out)


class HardSwish(Unary, name="HARD_SWISH"):
    def record(self, ctx: BindContext, out: Array, x: Array) -> None:
        curves.hard_swish(ctx, out, x)

    def integer_rule(self, x: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
        return integer_rules.hard_swish(x, out) or pointwise.through_float(
            lambda v: v * np.clip(v + 3, 0, 6) / 6, x, out
        )


class Mish(Unary, name="MISH"):
    """x * tanh(softplus(x))"""

    parts = ("SOFTPLUS", "TANH", "MUL")

    def record(self, ctx: BindContext, out: Array, x: Array) -> None:
        gate = ctx.scratch(x.shape)
        ctx.call(np.logaddexp, x, np.float32(0), gate)
        ctx.call(np.tanh, gate, gate)
        ctx.call(np.multiply, x, gate, out)

    def integer_rule(self, x: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
        return pointwise.tabulated(lambda v: v * np.tanh(np.logaddexp(v, 0)), x, out)


class Logistic(Precise, name="LOGISTIC"):
    def record(self, ctx: BindContext, out: Array, x: Array) -> None:
        curves.logistic(ctx, out, x)

    def integer_rule(self, x: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
        return _squashing(curves.exact_logistic, tables.sigmoid_int16, x, out)


class Tanh(Precise, name="TANH"):
    function = np.tanh

    def integer_rule(self, x: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
        return _squashing(tables.rounded_once(np.tanh), tables.tanh_int16, x, out)


def _squashing(
    real: tables.RealFunction, to_q15: Callable[..., Array], x: Operand, out: Operand
) -> IntegerRule:
    if pointwise.is_symmetric_int16(x, out) and tables.power_of_two(out.quantization.scale) == -15:
        return partial(to_q15, scale=x.quantization.scale)
    return pointwise.through_float(real, x, out)
