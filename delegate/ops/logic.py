"""Comparisons, logic, and choices between two tensors."""

from collections.abc import Sequence

import numpy as np

from delegate.ir import dims
from delegate.ir.dims import Shape
from delegate.ir.numerics import Rounding
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Array, Operand, TensorType
from delegate.kernels import integer_rules, pointwise
from delegate.kernels.clamp import UNBOUNDED, working_bounds
from delegate.kernels.context import Kernel, PrepareContext
from delegate.kernels.pointwise import IntegerRule
from delegate.ops.base import Op
from delegate.ops.elementwise import INTEGERS, Elementwise, Pointwise
from delegate.ops.signatures import Signatures


class Relation(Pointwise):
    signatures = Signatures("T T -> bool", T=f"float|float64|bool|{INTEGERS}|q8|qint16")

    def output_types(self, a: Operand, b: Operand) -> list[TensorType]:
        return [TensorType(np.dtype(bool), ())]

    def integer_rule(self, a: Operand, b: Operand, out: Operand, rounding: Rounding) -> IntegerRule:
        return integer_rules.comparison(type(self).function, a, b, rounding)


class Equal(Relation, name="EQUAL"):
    function = np.equal


class NotEqual(Relation, name="NOT_EQUAL"):
    function = np.not_equal


class Less(Relation, name="LESS"):
    function = np.less


class LessEqual(Relation, name="LESS_EQUAL"):
    function = np.less_equal


class Greater(Relation, name="GREATER"):
    function = np.greater


class GreaterEqual(Relation, name="GREATER_EQUAL"):
    function = np.greater_equal


class LogicalAnd(Pointwise, name="LOGICAL_AND"):
    signatures, function = Signatures("bool bool -> bool"), np.logical_and


class LogicalOr(Pointwise, name="LOGICAL_OR"):
    signatures, function = Signatures("bool bool -> bool"), np.logical_or


class LogicalNot(Pointwise, name="LOGICAL_NOT"):
    signatures, function = Signatures("bool -> bool"), np.logical_not


class SelectV2(Elementwise, name="SELECT_V2"):
    """The condition and both choices broadcast against one another."""

    signatures = Signatures("bool T T -> T", T="any")
    traces = True

    def output_types(self, condition: Operand, a: Operand, b: Operand) -> list[TensorType]:
        return [a.type]

    def choose(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)

    def compute(self, condition: Array, a: Array, b: Array) -> Array:
        """Only tracing calls this."""
        return self.choose(condition, a, b)

    def prepare(self, prep: PrepareContext, condition: Operand, a: Operand, b: Operand) -> Kernel:
        out = prep.out
        if not a.is_quantized or a.quantization == b.quantization == out.quantization:
            return pointwise.arithmetic(prep, self.choose, UNBOUNDED)
        # LiteRT copies stored values whatever their scales. Here the real values are kept.
        left, right = integer_rules.nearest(a, out), integer_rules.nearest(b, out)
        return pointwise.arithmetic(
            prep,
            lambda mask, x, y: self.choose(mask, left(x), right(y)),
            working_bounds(UNBOUNDED, out),
        )


class Select(SelectV2, name="SELECT"):
    """The condition has the choices' shape, is a scalar, or is a vector that picks whole rows."""

    def infer(self, env: ShapeEnv, condition: Operand, a: Operand, b: Operand) -> Shape:
        if all(dims.product(operand.shape) == 1 for operand in (condition, a, b)):
            return a.shape  # converters mix scalars with tensors of one element
        shape = env.same_shape(a.shape, b.shape, "the shapes of the choices")
        covered = condition.rank if condition.rank <= 1 else len(shape)
        what = "the shapes of the condition and of what it chooses between"
        return (*env.same_shape(condition.shape, shape[:covered], what), *shape[covered:])

    def choose(self, condition: Array, a: Array, b: Array) -> Array:
        rows = (condition.size, -1)
        return np.where(condition.reshape(-1, 1), a.reshape(rows), b.reshape(rows)).reshape(a.shape)

    def permuted(self, order: Sequence[int], *inputs: Operand | None) -> Op | None:
        return None  # its condition may be aligned on the first axis
