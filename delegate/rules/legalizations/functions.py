"""Functions that TFLite lacks, by formulas that keep their precision near zero."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import TypeVar

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.tensors import Quantization
from delegate.kernels.clamp import ACTIVATIONS
from delegate.ops import (
    activations,
    elementwise,
    layers,
    logic,
    normalization,
    reduction,
    unary,
)
from delegate.ops.base import Op
from delegate.ops.layers import DepthwiseConv2D
from delegate.ops.primitives import Table
from delegate.rules.registry import legalizes

_Op = TypeVar("_Op", bound=Op)
_ERF = (
    1.12837927,
    0.102769054,
    -0.000191825326,
    -0.000619791265,
    8.76406086e-05,
    -5.66916309e-06,
    1.41902065e-07,
)
"""erf(x) = tanh(x * P(x * x)) within 1e-6 for |x| up to 3.9, where it is 1. Fitted by least
squares."""


def _formula(op: type[_Op]) -> Callable[[Callable[[Builder[_Op], Value], Value]], None]:
    def register(formula: Callable[[Builder[_Op], Value], Value]) -> None:
        legalizes(op)(lambda emit, x: formula(emit, x) if x.dtype == np.float32 else None)

    return register


def _co_root(emit: Builder, x: Value) -> Value:
    return emit(unary.Sqrt(), (1 - x) * (1 + x))


def _cosh(emit: Builder, x: Value) -> Value:
    return emit(unary.Exp(), x - math.log(2)) + emit(unary.Exp(), -math.log(2) - x)


_formula(unary.Tan)(lambda emit, x: emit(unary.Sin(), x) / emit(unary.Cos(), x))
_formula(unary.Atan)(lambda emit, x: emit(elementwise.Atan2(), x, emit(unary.ZerosLike(), x) + 1))
_formula(unary.Asin)(lambda emit, x: emit(elementwise.Atan2(), x, _co_root(emit, x)))
_formula(unary.Acos)(lambda emit, x: emit(elementwise.Atan2(), _co_root(emit, x), x))
_formula(unary.Cosh)(_cosh)
_formula(unary.Sinh)(lambda emit, x: emit(activations.Tanh(), x) * _cosh(emit, x))
_formula(unary.Atanh)(lambda emit, x: emit(unary.Log1p(), 2 * x / (1 - x)) / 2)


def _above(emit: Builder, x: Value, limit: float, large: Value, otherwise: Value) -> Value:
    return emit(
        logic.SelectV2(), emit(logic.Greater(), x, x.like(limit), like=bool), large, otherwise
    )


@_formula(unary.Expm1)
def expm1(emit: Builder, x: Value) -> Value:
    power = emit(unary.Exp(), x)
    return _above(emit, x, 20, power, emit(activations.Tanh(), x / 2) * (power + 1))


@_formula(unary.Log1p)
def log1p(emit: Builder, x: Value) -> Value:
    """The second term makes up for the rounding of 1 + x."""
    total = x + 1
    plain = emit(unary.Log(), _above(emit, x, 2**24, x, total))
    near = plain + (x - (total - 1)) / total
    return _above(emit, emit(unary.Abs(), x), 0.5, plain, near)


@_formula(unary.Softplus)
def softplus(emit: Builder, x: Value) -> Value:
    tail = emit(unary.Log1p(), emit(unary.Exp(), -emit(unary.Abs(), x)))
    return emit(activations.Relu(), x) + tail


@_formula(unary.Asinh)
def asinh(emit: Builder, x: Value) -> Value:
    size = emit(unary.Abs(), x)
    inverse = 1 / size
    rest = size / (inverse + emit(unary.Sqrt(), inverse * inverse + 1))
    return emit(unary.Sign(), x) * emit(unary.Log1p(), size + rest)


@_formula(unary.Acosh)
def acosh(emit: Builder, x: Value) -> Value:
    return emit(unary.Log1p(), x - 1 + emit(unary.Sqrt(), x - 1) * emit(unary.Sqrt(), x + 1))


@_formula(unary.Erf)
def erf(emit: Builder, x: Value) -> Value:
    emit.inexact("it is approximated within 1e-6")
    x = emit(activations.ReluN1To1(), x / 3.9) * 3.9
    square = x * x
    series = reduce(lambda total, c: total * square + c, _ERF[-2::-1], x.like(_ERF[-1]))
    return emit(activations.Tanh(), x * series)


@_formula(activations.Elu)
def elu(emit: Builder[activations.Elu], x: Value) -> Value:
    below = emit(activations.Elu(), emit(elementwise.Minimum(), x, x.like(0)))
    return emit(activations.Relu(), x) + below * float(emit.source.alpha)


@legalizes(elementwise.TruncateMod)
def remainder(emit: Builder, a: Value, b: Value) -> Value:
    if a.dtype.kind == "u":
        return emit(elementwise.FloorMod(), a, b)
    size = emit(elementwise.FloorMod(), emit(unary.Abs(), a), emit(unary.Abs(), b))
    return emit(logic.SelectV2(), emit(logic.Less(), a, a.like(0), like=bool), -size, size)


@legalizes(unary.Abs)
def wide_absolute(emit: Builder, x: Value) -> Value | None:
    return emit(elementwise.Maximum(), x, -x) if x.dtype == np.int64 else None


@legalizes(reduction.ReduceExtreme)
def extreme(emit: Builder[reduction.ReduceExtreme], x: Value, axes: Value) -> Value | None:
    if x.dtype == bool:
        kind = (
            reduction.ReduceAny
            if isinstance(emit.source, reduction.ReduceMax)
            else reduction.ReduceAll
        )
        return emit(kind(keep_dims=emit.source.keep_dims), x, axes)
    plain = replace(emit.source, ieee=False)
    return None if plain == emit.source else emit(plain, x, axes, like=emit.outputs[0].type)


@legalizes(normalization.AlongAxis)
def along_the_last_axis(emit: Builder[normalization.AlongAxis], x: Value) -> Value | None:
    op = emit.source
    if op.axis == -1:
        return None
    y = emit(replace(op, axis=-1), emit.move_axis(x, op.axis, -1), like=emit.outputs[0].type)
    return emit.move_axis(y, -1, op.axis)


@legalizes(normalization.LocalResponseNormalization)
def response_by_a_band(
    emit: Builder[normalization.LocalResponseNormalization], x: Value
) -> Value | None:
    op = emit.source
    depth = x.shape[-1]
    if op.axis != -1 or not isinstance(depth, int) or x.dtype != np.float32:
        return None
    distances = np.abs(np.subtract.outer(range(depth), range(depth)))
    band = np.where(distances <= op.radius, op.alpha, 0)
    weights = emit.constant(band, x.dtype)
    bias = emit.constant([op.bias] * depth, x.dtype)
    energy = emit(layers.FullyConnected(keep_dims=True), x * x, weights, bias)
    return x * emit(elementwise.Pow(), energy, x.like(-op.beta))


@legalizes(Table, exact=False)
def straight_table(emit: Builder, x: Value, table: Value) -> Value | None:
    """Turns a table that is a clamped line, such as a hard sigmoid, into a 1x1 convolution."""
    out = emit.outputs[0].type
    depth = x.shape[-1] if x.rank else 1
    if x.dtype.itemsize > 1 or x.dtype != out.dtype or not isinstance(depth, int):
        return None
    entries = table.need("the table").astype(float)
    limits = np.iinfo(x.dtype)
    old, new = x.operand.quantization, table.operand.quantization
    steps = np.arange(256) + limits.min - old.zero_point
    sloping = (entries.min() < entries) & (entries < entries.max())
    if sloping.sum() < 2 or not (x.rank == 4 or dims.is_static(x.shape)):
        return None
    slope, offset = np.polyfit(steps[sloping], entries[sloping] - new.zero_point, 1)
    for activation in ("NONE", "RELU", "RELU6", "RELU_N1_TO_1"):
        real = np.clip((slope * steps + offset) * new.scale, *ACTIVATIONS[activation])
        line = np.clip(real / new.scale + new.zero_point, limits.min, limits.max)
        if abs(slope) > 1e-3 and np.abs(line - entries).max() < 0.8:
            unit = float(np.float32(abs(slope) * new.scale / old.scale / 127))
            middle = int(limits.min) + 128
            stored = np.full((1, 1, 1, depth), middle + math.copysign(127, slope))
            weights = emit.constant(stored, x.dtype, Quantization((unit,), (middle,)))
            sums = np.full(depth, round(offset * new.scale / (unit * old.scale)))
            bias = emit.constant(sums, np.int32, Quantization((unit * old.scale,), (0,)))
            image = x if x.rank == 4 else emit.reshape(x, (1, 1, -1, depth))
            y = emit(DepthwiseConv2D(activation=activation), image, weights, bias, like=out)
            return emit.reshape(y, out.shape)
    return None
