"""Quantization, and the products of integers.

ONNX's tensors have no scales: each node that reads integers says what they mean. Where it says so
with constants, a decomposition uses QUANTIZE and DEQUANTIZE, which QDQ fusion can join to the
op between them. Otherwise it emits the arithmetic as ordinary ops.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_args

import ml_dtypes
import numpy as np

from delegate.errors import OpError, UnsupportedError
from delegate.formats.onnx.converters.elementwise import narrowed
from delegate.formats.onnx.converters.products import mat_mul
from delegate.formats.onnx.converters.sliding import conv
from delegate.formats.onnx.registry import converts
from delegate.formats.onnx.tensors import element_type
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.shape_env import resolve_axis
from delegate.ir.tensors import SMALL_TYPES, DType, Quantization, TensorType, widened
from delegate.kernels.bit_packing import packed_rows
from delegate.ops import elementwise, indexing, logic, reduction, unary
from delegate.ops.packed import BlockDequantize, Element
from delegate.ops.quantization import Dequantize, Quantize

_EXACT_IN_FLOAT32 = 2**24


@converts("QuantizeLinear", domain="com.microsoft")
@converts("QuantizeLinear")
def quantize(
    emit: Builder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    named = element_type(output_dtype) if output_dtype else None
    dtype = zero_point.dtype if zero_point else named or np.dtype(np.uint8)
    if output_dtype and named != dtype:
        raise OpError(f"output_dtype is {named}, but the zero point is {dtype}")
    if widened(dtype).kind not in "iuf" or dtype.itemsize > 2 or dtype == np.float16:
        raise UnsupportedError(f"quantizing to {dtype} is not supported")
    real = widened(element_type(precision) if precision else scale.dtype)
    if real.kind != "f":
        raise UnsupportedError(f"a division by the scale in {real} is not supported")
    x, scale = emit.cast(x, real), emit.cast(scale, real)
    zero_point = zero_point and emit.cast(zero_point, widened(dtype))
    fixed = None
    if not block_size and widened(dtype) == dtype:
        fixed = _quantization(x, scale, zero_point, axis)
    if fixed and fixed.axis is None:
        y = emit(Quantize(round_even=True), x, like=TensorType(dtype, (), fixed))
        return emit.relabel(y, None)
    steps = x / _spread(emit, scale, x, axis, block_size)
    if real == np.float16:  # kernels compute in float32, so the quotient is rounded by a cast
        steps = emit.cast(emit.cast(steps, np.float32), np.float16)
    offset = zero_point and _spread(emit, zero_point, x, axis, block_size)
    if widened(dtype).kind == "f":
        steps = emit.cast(steps, np.float32)
        return narrowed(emit, steps + offset if offset else steps, dtype, saturate=bool(saturate))
    return _saturated(emit, steps, offset, dtype)


@converts("DequantizeLinear", domain="com.microsoft")
@converts("DequantizeLinear")
def dequantize(
    emit: Builder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    real = element_type(output_dtype) if output_dtype else scale.dtype
    is_small = x.dtype.name in SMALL_TYPES
    if not (is_small or x.dtype.kind in "iu") or x.dtype.itemsize > 4 or widened(real).kind != "f":
        raise UnsupportedError(f"dequantizing {x.dtype} to {real} is not supported")
    _check_zero_point(x, zero_point)
    stored = x.dtype.name
    scale = emit.cast(scale, widened(scale.dtype))
    zero_point = zero_point and emit.cast(zero_point, widened(x.dtype))
    if weights := _kept_packed(emit, x, scale, zero_point, axis, block_size):
        return emit.cast(weights, real)
    x = emit.cast(x, widened(x.dtype))
    fixed = None if block_size or x.dtype.kind == "f" else _quantization(x, scale, zero_point, axis)
    if fixed and is_small:
        fixed = replace(fixed, source_type=stored)
    is_activation = fixed and fixed.axis is None and x.dtype.itemsize <= 2
    if fixed and (is_activation or x.is_constant):
        return emit.cast(emit(Dequantize(), emit.relabel(x, fixed)), real)
    centred = _centred(emit, x, zero_point and _spread(emit, zero_point, x, axis, block_size))
    factor = emit.cast(_spread(emit, scale, x, axis, block_size), np.float32)
    return emit.cast(emit.cast(centred, np.float32) * factor, real)


def _kept_packed(
    emit: Builder, x: Value, scale: Value, zero_point: Value | None, axis: int, block_size: int
) -> Value | None:
    """A constant matrix that no tensor's type can describe: in blocks, or of small floats."""
    element: Any = x.dtype.name
    if x.rank != 2 or x.data is None or not x.data.size or element not in get_args(Element):
        return None
    if not (block_size > 0 or "float" in element) or not scale.is_constant:
        return None
    # Rows run along the blocks, or else across the axis that has the scales.
    along = resolve_axis(axis, 2) if block_size else 1 - resolve_axis(axis, 2)
    rows = np.moveaxis(x.data, along, 1)
    op = BlockDequantize(
        element=element, depth=rows.shape[1], block_size=block_size or rows.shape[1]
    )

    def by_row(c: Value) -> Value:
        if c.rank == 2:
            return emit.move_axis(c, along, 1)
        return emit.broadcast(emit.reshape(c, (-1, 1)), (len(rows), op.blocks))

    data = emit.constant(packed_rows(rows, SMALL_TYPES.get(element, 8)))
    if zero_point and "float" in element:
        zero_point = emit.cast(zero_point, scale.dtype)
    weights = emit(op, data, by_row(scale), by_row(zero_point) if zero_point else None)
    return emit.move_axis(weights, 1, along)


@converts("DynamicQuantizeLinear")
def quantize_dynamically(emit: Builder, x: Value) -> list[Value]:
    """For an input of zeros the specification divides 0 by 0. ONNX Runtime's scale of 1 is used."""
    axes, zero = list(range(x.rank)), x.like(0)
    low = emit(elementwise.Minimum(), emit(reduction.ReduceMin(), x, emit.ints(axes)), zero)
    high = emit(elementwise.Maximum(), emit(reduction.ReduceMax(), x, emit.ints(axes)), zero)
    is_flat = emit(logic.Equal(), low, high, like=bool)
    scale = emit(logic.SelectV2(), is_flat, x.like(1), (high - low) / 255)
    byte = np.dtype(np.uint8)
    zero_point = _saturated(emit, -low / scale, None, byte)
    return [_saturated(emit, x / scale, zero_point, byte), scale, zero_point]


@converts("MatMulInteger")
def integer_product(
    emit: Builder, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    _check_bytes(a, b)
    left = _centred(emit, a, a_zero and _by_row(emit, a_zero, a))
    return mat_mul(emit, left, _centred(emit, b, b_zero and _by_column(emit, b_zero)))


@converts("ConvInteger")
def integer_convolution(
    emit: Builder,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    **attributes: Any,
) -> Value:
    """Float32 convolutions, of weights cut into digits small enough for each sum to be exact."""
    _check_bytes(x, w)
    image = emit.cast(_centred(emit, x, x_zero and _scalar(emit, x_zero)), np.float32)
    weights = _centred(emit, w, w_zero and _spread(emit, w_zero, w, 0))
    terms = max(math.prod(dims.static(w.shape[1:])), 1)
    base = _EXACT_IN_FLOAT32 // (255 * terms)
    if base < 2:
        raise UnsupportedError(f"a filter of {terms:,} values for each output is too large")

    def product(digits: Value, largest: int) -> Value:
        if largest <= base:
            return emit.cast(
                conv(emit, image, emit.cast(digits, np.float32), **attributes), np.int32
            )
        upper = emit(elementwise.FloorDiv(), digits, digits.like(base))
        return product(upper, -(-largest // base)) * base + product(digits - upper * base, base)

    return product(weights, 255)


@converts("QLinearMatMul")
def quantized_product(
    emit: Builder,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    _check_bytes(a, b)
    if _is_fixed(a_scale, a_zero, y_scale, y_zero) and _is_fixed(b_scale, b_zero, listed=True):
        real = dequantize(emit, a, a_scale, a_zero), dequantize(emit, b, b_scale, b_zero, axis=-1)
        return quantize(emit, mat_mul(emit, *real), y_scale, y_zero)
    sums = integer_product(emit, a, b, a_zero, b_zero)
    scales = _by_row(emit, a_scale, a), _by_column(emit, b_scale), _by_row(emit, y_scale, sums)
    return _rescaled(emit, sums, *scales, _by_row(emit, y_zero, sums))


@converts("QLinearConv")
def quantized_convolution(
    emit: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **attributes: Any,
) -> Value:
    _check_bytes(x, w)
    if (
        _is_fixed(x_scale, x_zero, y_scale, y_zero)
        and _is_fixed(w_scale, w_zero, listed=True)
        and w.is_constant
        and (bias is None or bias.is_constant)
    ):
        y = conv(
            emit,
            dequantize(emit, x, x_scale, x_zero),
            dequantize(emit, w, w_scale, w_zero, axis=0),
            bias and dequantize(emit, bias, w_scale * _scalar(emit, x_scale), axis=0),
            **attributes,
        )
        return quantize(emit, y, y_scale, y_zero)
    sums = integer_convolution(emit, x, w, x_zero, w_zero, **attributes)
    if bias:
        sums += _spread(emit, bias, sums, 1)
    scales = _scalar(emit, x_scale), _spread(emit, w_scale, sums, 1), _scalar(emit, y_scale)
    return _rescaled(emit, sums, *scales, _scalar(emit, y_zero))


def _is_one(parameter: Value) -> bool:
    return parameter.shape in ((), (1,))


def _is_fixed(*parameters: Value, listed: bool = False) -> bool:
    """Whether they are constants, each of one value or, if `listed`, of one for each channel."""
    fits: Callable[[Value], bool] = (lambda p: p.rank <= 1) if listed else _is_one
    return all(p.is_constant and fits(p) and p.dtype != np.float16 for p in parameters)


def _quantization(
    x: Value, scale: Value, zero_point: Value | None, axis: int
) -> Quantization | None:
    """The parameters as a Quantization, or None unless they are constants that one can express."""
    scales = scale.data
    points = np.zeros(1, int) if zero_point is None else zero_point.data
    if scales is None or points is None or scale.dtype != np.float32 or scale.rank > 1:
        return None
    if not scales.size or points.size not in (1, scales.size):
        return None
    if not (np.isfinite(scales) & (scales > 0)).all():
        return None
    along = None if scales.size == 1 else resolve_axis(axis, x.rank)
    if along is not None and x.shape[along] != scales.size:
        return None
    points = np.broadcast_to(points.ravel(), scales.size)
    return Quantization(tuple(scales.ravel().tolist()), tuple(points.tolist()), along)


def _scalar(emit: Builder, parameter: Value) -> Value:
    if not _is_one(parameter):
        raise OpError(f"a scale or zero point must be one value here, but is {parameter.type}")
    return emit.reshape(parameter, ())


def _spread(emit: Builder, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """Scales or zero points, shaped to broadcast against `x`."""
    if _is_one(parameter):
        return _scalar(emit, parameter)
    axis = resolve_axis(axis, x.rank)
    what = "the shapes of the parameters and of those needed"
    if block_size < 0:
        raise OpError(f"block_size must not be negative, but is {block_size}")
    if not block_size:
        emit.env.same_shape(parameter.shape, (x.shape[axis],), what)
        return emit.unsqueeze(parameter, range(1, x.rank - axis))
    blocks = (x.shape[axis] + block_size - 1) // block_size
    emit.env.same_shape(parameter.shape, (*x.shape[:axis], blocks, *x.shape[axis + 1 :]), what)
    size = emit.ints(min(block_size, 2**31 - 1))
    owners = emit(elementwise.FloorDiv(), emit.counting(x.shape[axis]), size)
    return emit(indexing.Gather(axis=axis), parameter, owners)


def _by_row(emit: Builder, parameter: Value, matrix: Value) -> Value:
    return _spread(emit, parameter, matrix, -2) if parameter.rank <= 1 else parameter


def _by_column(emit: Builder, parameter: Value) -> Value:
    return _scalar(emit, parameter) if _is_one(parameter) else parameter


def _check_bytes(*operands: Value) -> None:
    for x in operands:
        if x.dtype not in (np.int8, np.uint8):
            raise UnsupportedError(f"it takes int8 and uint8, not {x.dtype}")


def _check_zero_point(x: Value, zero_point: Value | None) -> None:
    if zero_point and zero_point.dtype != x.dtype:
        raise OpError(f"the zero point is {zero_point.dtype}, but its tensor is {x.dtype}")


def _centred(emit: Builder, x: Value, zero_point: Value | None) -> Value:
    _check_zero_point(x, zero_point)
    wide = emit.cast(x, np.float32 if x.dtype.kind == "f" else np.int32)
    return wide - emit.cast(zero_point, wide.dtype) if zero_point else wide


def _saturated(emit: Builder, steps: Value, zero_point: Value | None, dtype: DType) -> Value:
    """Rounds with ties to even, and then adds the zero point."""
    steps = emit(unary.Round(), emit.cast(steps, np.float32))
    limits = ml_dtypes.iinfo(dtype)
    if zero_point:
        steps += emit.cast(zero_point, np.float32)
    steps = emit(elementwise.Maximum(), steps, steps.like(limits.min))
    return emit.cast(emit(elementwise.Minimum(), steps, steps.like(limits.max)), dtype)


def _rescaled(
    emit: Builder, sums: Value, left: Value, right: Value, scale: Value, zero_point: Value
) -> Value:
    _check_bytes(zero_point)
    sums, left, right, scale = (emit.cast(x, np.float32) for x in (sums, left, right, scale))
    return _saturated(emit, sums * (left * right / scale), zero_point, zero_point.dtype)
