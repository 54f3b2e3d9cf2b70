"""Arithmetic, activations and casts."""

import math
from functools import reduce

import ml_dtypes
import numpy as np

from delegate.errors import OpError, UnsupportedError
from delegate.formats.onnx.registry import converts, one_of
from delegate.formats.onnx.tensors import element_type
from delegate.graph.builder import Builder
from delegate.graph.decomposition import Decompose
from delegate.graph.value import Value
from delegate.ir.tensors import DType
from delegate.ops import Op, activations, elementwise, indexing, logic, unary
from delegate.ops.indexing import Gather
from delegate.ops.quantization import Bitcast

_SAME = {
    elementwise: "Add Sub Mul Div BitwiseAnd BitwiseOr BitwiseXor",
    activations: "Tanh HardSwish Mish",
    unary: "Neg Sqrt Exp Expm1 Log Log1p Floor Ceil Round Erf Softplus"
    " Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh",
}
"""The ops whose classes have ONNX's own names."""
_RENAMED: dict[str, Op] = {
    "Sigmoid": activations.Logistic(),
    "And": logic.LogicalAnd(),
    "Or": logic.LogicalOr(),
    "Xor": logic.NotEqual(),
    "Not": logic.LogicalNot(),
    "Where": logic.SelectV2(),
}
_ROWS = {name: getattr(m, name)() for m, names in _SAME.items() for name in names.split()}
_RECTIFIERS = {op.limits: op() for op in activations.Rectifier.__subclasses__()}


def _as_it_is(op: Op) -> Decompose:
    return lambda emit, *inputs: emit(op, *inputs)


def _in_turn(op: Op) -> Decompose:
    return lambda emit, *inputs: reduce(lambda a, b: emit(op, a, b), inputs)


for _name, _op in (_ROWS | _RENAMED).items():
    converts(_name)(_as_it_is(_op))
converts("Sum")(_in_turn(elementwise.Add()))
converts("Max")(_in_turn(elementwise.Maximum()))
converts("Min")(_in_turn(elementwise.Minimum()))


@converts("Mean")
def mean(emit: Builder, *inputs: Value) -> Value:
    return reduce(Value.__add__, inputs) / len(inputs)


@converts("Abs")
def absolute(emit: Builder, x: Value) -> Value:
    return x if x.dtype.kind == "u" else emit(unary.Abs(), x)


@converts("Sign")
def sign(emit: Builder, x: Value) -> Value:
    return clip(emit, x, None, x.like(1)) if x.dtype.kind == "u" else emit(unary.Sign(), x)


@converts("Reciprocal")
def reciprocal(emit: Builder, x: Value) -> Value:
    return 1 / x


@converts("Pow")
def power(emit: Builder, x: Value, y: Value) -> Value:
    if y.rank <= x.rank and y.shape in ((), (1,)) and y.values == [2]:
        return x * x
    common = np.dtype(np.float64) if x.dtype.kind != "f" and y.dtype.kind == "f" else x.dtype
    return emit.cast(emit(elementwise.Pow(), emit.cast(x, common), emit.cast(y, common)), x.dtype)


@converts("Mod")
def mod(emit: Builder, a: Value, b: Value, *, fmod: int = 0) -> Value:
    return emit(elementwise.TruncateMod() if fmod else elementwise.FloorMod(), a, b)


@converts("BitwiseNot")
def bitwise_not(emit: Builder, x: Value) -> Value:
    return emit(elementwise.BitwiseXor(), x, emit.constant(np.array(-1).astype(x.dtype)))


@converts("BitShift")
def bit_shift(emit: Builder, x: Value, y: Value, *, direction: str) -> Value:
    """A count that is negative, or not below the width, shifts every bit out."""
    width = 8 * x.dtype.itemsize
    count = clip(emit, y, y.like(0), y.like(width - 1))
    inside = emit(logic.Equal(), count, y)
    if one_of("direction", direction, "LEFT", "RIGHT") == "LEFT":
        powers = emit.constant((np.uint64(1) << np.arange(width, dtype=np.uint64)).astype(x.dtype))
        shifted = x * emit(Gather(), powers, emit.cast(count, np.int32))
        emptied = x.like(0)
    else:
        shifted = emit(elementwise.RightShift(), x, count)
        emptied = x.like(0) if x.dtype.kind == "u" else clip(emit, x, x.like(-1), x.like(0))
    return emit(logic.SelectV2(), inside, shifted, emptied)


def clip(emit: Builder, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    low, high = (bound and emit.reshape(bound, ()) for bound in (low, high))
    limits = _number(low, -math.inf), _number(high, math.inf)
    if x.dtype in (np.float32, np.float16) and limits in _RECTIFIERS:
        return emit(_RECTIFIERS[limits], x)
    x = emit(elementwise.Maximum(), x, low) if low else x
    return emit(elementwise.Minimum(), x, high) if high else x


def _number(bound: Value | None, default: float) -> float:
    """The bound's value. NaN, which equals no limit, if it is not a constant."""
    if bound is None:
        return default
    return math.nan if bound.data is None else bound.data.item()


@converts("Clip", since=11)
def clip_by_inputs(
    emit: Builder, x: Value, low: Value | None = None, high: Value | None = None
) -> Value:
    """A bound that is left out is the type's finite limit, which an infinity is clipped to."""
    if x.dtype.kind != "f":
        return clip(emit, x, low, high)
    most = float(np.finfo(x.dtype).max)
    y = clip(emit, x, low or x.like(-most), high)
    return y if high else clip(emit, y, None, x.like(most))


@converts("Clip")
def clip_by_attributes(
    emit: Builder, x: Value, *, min: float | None = None, max: float | None = None
) -> Value:
    bounds = (None if bound is None else x.like(bound) for bound in (min, max))
    return clip_by_inputs(emit, x, *bounds)


@converts("Relu")
def relu(emit: Builder, x: Value) -> Value:
    return clip(emit, x, x.like(0))


@converts("LeakyRelu")
def leaky_relu(emit: Builder, x: Value, *, alpha: float = 0.01) -> Value:
    return emit(activations.LeakyRelu(alpha=alpha), x)


@converts("PRelu")
def prelu(emit: Builder, x: Value, slope: Value) -> Value:
    return emit(activations.Prelu(), x, slope)


@converts("Elu")
def elu(emit: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return emit(activations.Elu(alpha=alpha), x)


@converts("Selu")
def selu(emit: Builder, x: Value, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Value:
    return elu(emit, x, alpha=alpha) * gamma


@converts("HardSigmoid")
def hard_sigmoid(emit: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return clip(emit, x * alpha + beta, x.like(0), x.like(1))


@converts("Gelu")
def gelu(emit: Builder, x: Value, *, approximate: str = "none") -> Value:
    approximate = one_of("approximate", approximate, "none", "tanh")
    return emit(activations.Gelu(approximate=approximate == "tanh"), x)


@converts("Cast")
def cast(emit: Builder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return narrowed(emit, x, element_type(to), saturate=bool(saturate), round_mode=round_mode)


@converts("CastLike")
def cast_like(
    emit: Builder, x: Value, other: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return narrowed(emit, x, other.dtype, saturate=bool(saturate), round_mode=round_mode)


def narrowed(
    emit: Builder, x: Value, dtype: DType, *, saturate: bool, round_mode: str = "up"
) -> Value:
    """A cast. To a float of 8 bits, it may first clip to that type's range."""
    if not dtype.name.startswith("float8") or x.dtype == dtype:
        return emit.cast(x, dtype)
    x, limits = emit.cast(x, np.float32), ml_dtypes.finfo(dtype)
    is_power = dtype.name == "float8_e8m0fnu"
    if saturate:
        x = clip(emit, x, x.like(float(limits.min)), x.like(float(limits.max)))
    if is_power and one_of("round_mode", round_mode, "up", "down", "nearest") != "nearest":
        carry = 2**23 - 1 if round_mode == "up" else 0  # any mantissa then raises the exponent
        bits = emit(Bitcast(width=4), x, like=np.int32) + carry
        exponent = emit(elementwise.FloorDiv(), bits, bits.like(2**23))
        places = emit.constant(np.arange(256, dtype=np.uint8).view(dtype), np.float32)
        x = emit(indexing.Gather(), places, emit.cast(emit.cast(exponent, np.uint8), np.int32))
    return emit.cast(x, dtype)


@converts("BitCast")
def bit_cast(emit: Builder, x: Value, *, to: int) -> Value:
    if (dtype := element_type(to)).itemsize != x.dtype.itemsize:
        raise OpError(f"{x.dtype} and {dtype} differ in width")
    return emit(Bitcast(width=dtype.itemsize), x, like=dtype)


@converts("Identity")
def identity(emit: Builder, x: Value) -> Value:
    return x


@converts("Dropout")
def dropout(
    emit: Builder,
    x: Value,
    rate: Value | None = None,
    training: Value | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
    opset: int,
) -> list[Value]:
    if training and training.values != [False] and not (rate and rate.values == [0]):
        raise UnsupportedError("training mode draws random numbers")
    return [x, emit.broadcast(emit.constant(1, bool if opset >= 10 else x.dtype), x.shape)]
