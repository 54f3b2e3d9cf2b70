"""Arithmetic, logic and activations. NNEF lines shapes up at their first axes, not their last."""

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from delegate.errors import OpError
from delegate.formats.nnef.operations.registry import OPERATIONS, operation
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir.tensors import format_shape
from delegate.ops import activations, elementwise, logic, unary
from delegate.ops.base import Op

RECTIFIERS: dict[tuple[float, float], Op] = {
    (0, math.inf): activations.Relu(),
    (0, 6): activations.Relu6(),
    (0, 1): activations.Relu0To1(),
    (-1, 1): activations.ReluN1To1(),
}
DIRECT: dict[str, Op] = {
    "add": elementwise.Add(),
    "sub": elementwise.Sub(),
    "mul": elementwise.Mul(),
    "div": elementwise.Div(),
    "pow": elementwise.Pow(),
    "min": elementwise.Minimum(),
    "max": elementwise.Maximum(),
    "lt": logic.Less(),
    "gt": logic.Greater(),
    "le": logic.LessEqual(),
    "ge": logic.GreaterEqual(),
    "eq": logic.Equal(),
    "ne": logic.NotEqual(),
    "and": logic.LogicalAnd(),
    "or": logic.LogicalOr(),
    "not": logic.LogicalNot(),
    "select": logic.SelectV2(),
    "neg": unary.Neg(),
    "abs": unary.Abs(),
    "sign": unary.Sign(),
    "exp": unary.Exp(),
    "log": unary.Log(),
    "sin": unary.Sin(),
    "cos": unary.Cos(),
    "tan": unary.Tan(),
    "asin": unary.Asin(),
    "acos": unary.Acos(),
    "atan": unary.Atan(),
    "sinh": unary.Sinh(),
    "cosh": unary.Cosh(),
    "asinh": unary.Asinh(),
    "acosh": unary.Acosh(),
    "atanh": unary.Atanh(),
    "floor": unary.Floor(),
    "ceil": unary.Ceil(),
    "sqr": unary.Square(),
    "sqrt": unary.Sqrt(),
    "rsqrt": unary.Rsqrt(),
    "softplus": unary.Softplus(),
    "tanh": activations.Tanh(),
    "sigmoid": activations.Logistic(),
    "relu": activations.Relu(),
}


def aligned(emit: Builder, *operands: Value) -> list[Value]:
    """With trailing 1s up to the highest rank, NumPy's broadcasting is NNEF's."""
    rank = max(x.rank for x in operands)
    for axis in range(rank):
        sizes = {x.shape[axis] for x in operands if axis < x.rank} - {1}
        if sum(isinstance(dim, int) for dim in sizes) > 1:
            shapes = " and ".join(format_shape(x.shape) for x in operands)
            raise OpError(f"{shapes} do not broadcast; NNEF pads a shorter shape with trailing 1s")
    return [emit.unsqueeze(x, range(x.rank, rank)) if 0 < x.rank < rank else x for x in operands]


def direct(op: Op, emit: Builder, *operands: Value) -> Value:
    return emit(op, *aligned(emit, *operands))


OPERATIONS.update({name: partial(direct, op) for name, op in DIRECT.items()})


def literal(x: Value) -> float | None:
    """The value of a constant of rank 0."""
    return float(x.need("it")) if x.is_constant and not x.rank else None


@operation("copy")
def copy(emit: Builder, x: Value) -> Value:
    return x


@operation("copy_n")
def copy_n(emit: Builder, x: Value, *, times: int) -> list[Value]:
    if not 0 < times <= 2**16:
        raise OpError(f"times must be from 1 to {2**16:,}, but is {times}")
    return [x] * times


@operation("cast")
def cast(emit: Builder, x: Value, *, dtype: np.dtype[np.generic]) -> Value:
    return emit.cast(x, dtype)


@operation("add_n")
def add_n(emit: Builder, terms: Sequence[Value]) -> Value:
    if not terms:
        raise OpError("it has nothing to add")
    return reduce(Value.__add__, aligned(emit, *terms))


@operation("rcp")
def rcp(emit: Builder, x: Value) -> Value:
    return 1 / x


@operation("rsqr")
def rsqr(emit: Builder, x: Value) -> Value:
    return 1 / (x * x)


@operation("log2")
def log2(emit: Builder, x: Value) -> Value:
    return emit(unary.Log(), x) / math.log(2)


@operation("round")
def rounded(emit: Builder, x: Value) -> Value:
    """Halves go away from zero, as in Khronos's executor. Adding 0.5 first would round twice."""
    size = emit(unary.Abs(), x)
    whole = emit(unary.Floor(), size)
    up = emit(logic.GreaterEqual(), size - whole, x.like(0.5))
    return emit(unary.Sign(), x) * emit(logic.SelectV2(), up, whole + 1, whole)


@operation("clamp")
def clamp(emit: Builder, x: Value, low: Value, high: Value) -> Value:
    if op := rectifier(low, high):
        return emit(op, x)
    x, low, high = aligned(emit, x, low, high)
    return emit(elementwise.Maximum(), emit(elementwise.Minimum(), x, high), low)


def rectifier(low: Value, high: Value) -> Op | None:
    a, b = literal(low), literal(high)
    return None if a is None or b is None else RECTIFIERS.get((a, b))


@operation("elu")
def elu(emit: Builder, x: Value, *, alpha: float) -> Value:
    return emit(activations.Elu(alpha=alpha), x)


@operation("selu")
def selu(emit: Builder, x: Value, *, alpha: float, **keyword: float) -> Value:
    return elu(emit, x, alpha=alpha) * keyword["lambda"]


@operation("gelu")
def gelu(emit: Builder, x: Value) -> Value:
    """The approximation by which NNEF's standard library defines it."""
    return x * emit(activations.Logistic(), x * 1.702)


@operation("silu")
def silu(emit: Builder, x: Value) -> Value:
    return x * emit(activations.Logistic(), x)


@operation("softabs")
def softabs(emit: Builder, x: Value, *, epsilon: float) -> Value:
    return emit(unary.Sqrt(), x * x + epsilon)


@operation("leaky_relu")
def leaky_relu(emit: Builder, x: Value, *, alpha: float) -> Value:
    return emit(activations.LeakyRelu(alpha=alpha), x)


OPERATIONS["prelu"] = partial(direct, activations.Prelu())


@operation("batch_normalization")
def batch_normalization(emit: Builder, *operands: Value, epsilon: float) -> Value:
    x, mean, variance, offset, scale = aligned(emit, *operands)
    return (x - mean) * (scale / emit(unary.Sqrt(), variance + epsilon)) + offset
