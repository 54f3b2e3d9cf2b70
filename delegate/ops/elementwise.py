"""What ops that work element by element share, and arithmetic on two tensors or more."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from delegate.errors import OpError
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.ir.numerics import ETHOS_U, Rounding
from delegate.ir.shape_env import ShapeEnv, broadcast_shapes
from delegate.ir.tensors import Array, Operand
from delegate.kernels import ethos_u, integer_rules, pointwise
from delegate.kernels.clamp import ACTIVATIONS, UNBOUNDED, Activation, Bounds, working_bounds
from delegate.kernels.context import BindContext, Kernel, PrepareContext
from delegate.kernels.pointwise import IntegerRule
from delegate.ops.base import Op
from delegate.ops.signatures import Signatures

INTEGERS = "int8|uint8|int16|uint16|uint32|uint64|index"
"""The kinds of integer that have no scale."""


class Elementwise(Op):
    """An op whose inputs broadcast against one another."""

    all_inputs_are_data = True
    storage: ClassVar[Literal["own", "in_place", "view"]] = "in_place"

    def keeps_rows(self, *inputs: Any) -> bool:
        given = [x for x in inputs if x]
        out_rank = max(x.rank for x in given)
        return all(x.rank == out_rank for x in given if x.data is None)

    def infer(self, env: ShapeEnv, *inputs: Any, **named: Any) -> Shape:
        return broadcast_shapes(*(operand.shape for operand in inputs))

    def permuted(self, order: Sequence[int], *inputs: Operand | None) -> Op | None:
        return self if all(inputs) else None


class Pointwise(Elementwise):
    """An op given by a NumPy `function` or by `record`, and if quantized by `integer_rule`."""

    function: ClassVar[Callable[..., Any]]
    symbolic: ClassVar[Callable[..., Dim | None] | None] = None
    """The op on dims, if it is one that shapes are computed with. None means undecided."""

    def __init_subclass__(cls, name: str | None = None) -> None:
        super().__init_subclass__(name)
        cls.traces = cls.symbolic is not None

    @property
    def bounds(self) -> Bounds:
        """The real values that the result is clamped to."""
        return UNBOUNDED

    def record(self, ctx: BindContext, out: Array, /, *inputs: Any, **named: Any) -> None:
        """The `pointwise.Steps` for inputs that are not quantized."""
        pointwise.calling(type(self).function)(ctx, out, *inputs)

    def integer_rule(self, *operands: Any, **named: Any) -> IntegerRule:
        """Takes the inputs, the output and the rounding."""
        raise NotImplementedError

    def prepare(self, prep: PrepareContext, *inputs: Any, **named: Any) -> Kernel:
        bounds = working_bounds(self.bounds, prep.out)
        if self.rounds_even(prep):
            rule = integer_rules.to_even(type(self).function, inputs, prep.out)
            return pointwise.by_integer_rule(prep, rule, bounds)
        if inputs[0].is_quantized:
            rule = self._rule_for(prep.rounding, *inputs, prep.out)
            return pointwise.by_integer_rule(prep, rule, bounds)
        return pointwise.recorded(prep, self.record, bounds)

    def _rule_for(self, rounding: Rounding, *operands: Operand) -> IntegerRule:
        rule = None
        if rounding == ETHOS_U:
            rule = ethos_u.rule_for(self.op_name, self.attributes(), *operands)
        return rule or self.integer_rule(*operands, rounding)

    def compute(self, *inputs: Any, **named: Any) -> Any:
        """Only tracing calls this, with arrays of dims."""
        symbolic = type(self).symbolic
        assert symbolic
        return np.asarray(np.frompyfunc(symbolic, len(inputs), 1)(*inputs), object)

    def trace(self, *inputs: Operand | None) -> list[Array] | None:
        if self.bounds != UNBOUNDED:
            return None
        values = super().trace(*inputs)
        if values is None or None in values[0].ravel().tolist():
            return None
        return values


class Arithmetic(Pointwise):
    """A function of two tensors, with a fused activation."""

    fuses_activation = True
    signatures = Signatures("T T -> T", T=f"float|float64|{INTEGERS}|q8|qint16")
    even_signatures = Signatures("quint16 q8|quint16 -> quint16", "q8 quint16 -> quint16")

    has_multiplier = True

    activation: Activation = "NONE"

    @property
    def bounds(self) -> Bounds:
        return ACTIVATIONS[self.activation]


class Linear(Arithmetic):
    """A sum or a difference. Plain integers wrap around."""

    rounds_itself = True

    by_shift: bool = False
    """Whether int16 inputs whose scales are powers of two are aligned by a rounding shift."""

    def integer_rule(self, a: Operand, b: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
        combine = type(self).function
        rule = integer_rules.shifted(combine, a, b, out) if self.by_shift else None
        return rule or integer_rules.linear(combine, a, b, out, rounding)


class Add(Linear, name="ADD"):
    function, symbolic = np.add, operator.add


class Sub(Linear, name="SUB"):
    function, symbolic = np.subtract, operator.sub


class Mul(Arithmetic, name="MUL"):
    signatures = Arithmetic.signatures + Signatures(
        "complex64 complex64 -> complex64", "qint16 qint16 -> q8"
    )
    function, symbolic = np.multiply, operator.mul
    rounds_itself = True

    def limitation(self, prep: PrepareContext) -> str | None:
        if prep.out.dtype.kind == "c" and self.activation != "NONE":
            return f"complex numbers cannot take the fused activation {self.activation}"
        return None

    def integer_rule(self, a: Operand, b: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
        return integer_rules.product(a, b, out, rounding)


def _floored(a: Dim, b: Dim) -> Dim | None:
    """a // b on dims, or None if b is 0 or its sign is not known."""
    if not isinstance(b, int):
        return a // b if dims.never_negative(b) else None
    if b == 0:
        return None
    return a // b if b > 0 else -a // -b


def _truncated(a: Dim, b: Dim) -> Dim | None:
    """a / b on dims, rounded towards zero, or None if a sign is not known."""
    for sign in (1, -1):
        if dims.never_negative(a * sign):
            flip = -1 if isinstance(b, int) and b < 0 else 1
            size = _floored(a * sign, b * flip)
            return None if size is None else size * (sign * flip)
    return None


def _remainder(a: Dim, b: Dim) -> Dim | None:
    whole = _floored(a, b)
    return None if whole is None else a - whole * b


def _check_divisor(divisor: Array) -> None:
    if not divisor.all():
        raise OpError("an integer is divided by zero")


def _dividing(kernel: Kernel, divisor: Operand) -> Kernel:
    """The kernel, after a check that an integer divisor holds no zero."""

    def bind(ctx: BindContext) -> None:
        ctx.call(_check_divisor, ctx.input(1))
        kernel(ctx)

    return kernel if divisor.dtype.kind == "f" else bind


class Div(Arithmetic, name="DIV"):
    """Integers are rounded towards zero, and dividing one by zero is an error."""

    symbolic = _truncated

    def record(self, ctx: BindContext, out: Array, a: Array, b: Array) -> None:
        if out.dtype.kind == "f":
            ctx.call(np.divide, a, b, out)
            return
        multiple = ctx.scratch(out.shape, out.dtype)
        ctx.call(np.fmod, a, b, multiple)
        ctx.call(np.subtract, a, multiple, multiple)
        ctx.call(np.floor_divide, multiple, b, out)

    def integer_rule(self, a: Operand, b: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
        return integer_rules.quotient(a, b, out, rounding)

    def prepare(self, prep: PrepareContext, a: Operand, b: Operand) -> Kernel:
        return _dividing(super().prepare(prep, a, b), b)


class Flooring(Pointwise):
    signatures = Signatures("T T -> T", T=f"float|float64|{INTEGERS}")

    def prepare(self, prep: PrepareContext, a: Operand, b: Operand) -> Kernel:
        return _dividing(super().prepare(prep, a, b), b)


class FloorDiv(Flooring, name="FLOOR_DIV"):
    """Dividing an integer by zero is an error."""

    symbolic = _floored

    @staticmethod
    def function(a: Array, b: Array) -> Any:
        return np.floor(np.divide(a, b, dtype=np.float64)) if a.dtype.kind == "f" else a // b


class FloorMod(Flooring, name="FLOOR_MOD"):
    """The remainder has the divisor's sign. Dividing an integer by zero is an error."""

    function, symbolic = np.remainder, _remainder


class TruncateMod(Flooring, name="TRUNCATE_MOD"):
    """The remainder has the dividend's sign. Dividing an integer by zero is an error."""

    function = np.fmod


class Pow(Pointwise, name="POW"):
    """A negative power of an integer is an error."""

    signatures = Signatures("T T -> T", T="float|float64|index")

    @staticmethod
    def function(base: Array, exponent: Array) -> Any:
        if exponent.dtype.kind == "i" and exponent.min() < 0:
            raise OpError(f"an integer is raised to the negative power {exponent.min()}")
        return np.power(base, exponent)


class Extreme(Pointwise):
    """LiteRT compares stored values whatever their scales. Here the real values count."""

    signatures = Arithmetic.signatures + Signatures("quint16 quint16 -> quint16")

    def integer_rule(self, a: Operand, b: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
        left, right = integer_rules.nearest(a, out), integer_rules.nearest(b, out)
        return lambda x, y: type(self).function(left(x), right(y))

    def prepare(self, prep: PrepareContext, a: Operand, b: Operand) -> Kernel:
        if a.type.quantization == b.type.quantization == prep.out.type.quantization:
            return pointwise.arithmetic(prep, type(self).function, UNBOUNDED)
        return super().prepare(prep, a, b)


class Maximum(Extreme, name="MAXIMUM"):
    function, symbolic = np.maximum, dims.maximum


class Minimum(Extreme, name="MINIMUM"):
    function, symbolic = np.minimum, dims.minimum


class SquaredDifference(Pointwise, name="SQUARED_DIFFERENCE"):
    signatures = Signatures("T T -> T", T="float|index|q8")

    def record(self, ctx: BindContext, out: Array, a: Array, b: Array) -> None:
        ctx.call(np.subtract, a, b, out)
        ctx.call(np.square, out, out)

    def integer_rule(self, a: Operand, b: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
        return integer_rules.squared_difference(a, b, out, rounding)


class Atan2(Pointwise, name="ATAN2"):
    signatures = Signatures("T T -> T", T="float|float64")
    function = np.arctan2


class BitwiseAnd(Pointwise, name="BITWISE_AND"):
    signatures = Signatures("T T -> T", T=INTEGERS)
    function = np.bitwise_and


class BitwiseOr(Pointwise, name="BITWISE_OR"):
    signatures = Signatures("T T -> T", T=INTEGERS)
    function = np.bitwise_or


class BitwiseXor(Pointwise, name="BITWISE_XOR"):
    signatures = Signatures("T T -> T", T=INTEGERS)
    function = np.bitwise_xor


class RightShift(Pointwise, name="RIGHT_SHIFT"):
    """The sign is kept, and the count is clamped to between 0 and the type's width less one."""

    signatures = Signatures("T T -> T", T=INTEGERS)

    @staticmethod
    def function(x: Array, count: Array) -> Any:
        return x >> np.clip(count, 0, 8 * x.itemsize - 1)


class AddN(Pointwise, name="ADD_N"):
    signatures = Signatures("T* -> T", T="float|index")
    storage = "own"

    def record(self, ctx: BindContext, out: Array, first: Array, *others: Array) -> None:
        ctx.call(np.copyto, out, first)
        for other in others:
            ctx.call(np.add, out, other, out)
