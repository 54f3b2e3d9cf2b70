"""ONNX Runtime's own fused and quantized layers. Its attention ops have a module to themselves."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from delegate.errors import UnsupportedError
from delegate.formats.onnx.converters import elementwise as functions
from delegate.formats.onnx.converters.indexing import gather
from delegate.formats.onnx.converters.normalization import rms_normalization
from delegate.formats.onnx.converters.products import gemm, mat_mul
from delegate.formats.onnx.converters.quantization import (
    dequantize,
    integer_product,
    quantize,
    quantize_dynamically,
)
from delegate.formats.onnx.converters.sliding import average_pool, conv, global_average_pool
from delegate.formats.onnx.registry import converts, find_converter
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.dims import Shape
from delegate.ir.shape_env import resolve_axis
from delegate.ir.tensors import SMALL_TYPES, widened
from delegate.kernels.bit_packing import packed_rows, unpacked
from delegate.ops import activations, indexing, logic, reduction
from delegate.ops.packed import BlockDequantize, BlockFullyConnected
from delegate.ops.transformer import LayerNorm, RmsNorm
from delegate.text import quoted

_ACTIVATIONS = (
    "Relu",
    "LeakyRelu",
    "Tanh",
    "Sigmoid",
    "HardSigmoid",
    "HardSwish",
    "Elu",
    "Softplus",
    "Softsign",
)
runtime_op = partial(converts, domain="com.microsoft")


@runtime_op("Gelu", "BiasGelu")
def gelu(emit: Builder, x: Value, bias: Value | None = None) -> Value:
    return emit(activations.Gelu(), x + bias if bias else x)


@runtime_op("FastGelu")
def fast_gelu(emit: Builder, x: Value, bias: Value | None = None) -> Value:
    return emit(activations.Gelu(approximate=True), x + bias if bias else x)


@runtime_op("QuickGelu")
def quick_gelu(emit: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    return x * emit(activations.Logistic(), x if alpha == 1 else x * alpha)


converts("SimplifiedLayerNormalization")(rms_normalization)


def _with_the_sum(emit: Builder, y: Value, total: Value, outputs: int) -> list[Value]:
    """The mean and the deviation are outputs 1 and 2, which only training uses."""
    supported = 2 if outputs == 4 else 1  # the result, and the sum as output 3
    if len(emit.outputs) > supported:
        raise UnsupportedError("its mean and its inverse deviation are not supported")
    return [y, total, total, total]


@runtime_op("SkipLayerNormalization")
def skip_layer_norm(
    emit: Builder,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: int,
) -> list[Value]:
    total = x + skip + bias if bias else x + skip
    return _with_the_sum(
        emit, emit(LayerNorm(epsilon=epsilon), total, scale, shift), total, outputs
    )


@runtime_op("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    emit: Builder,
    x: Value,
    skip: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: int,
) -> list[Value]:
    total = x + skip + bias if bias else x + skip
    return _with_the_sum(emit, emit(RmsNorm(epsilon=epsilon), total, scale), total, outputs)


@runtime_op("EmbedLayerNormalization")
def embed_layer_norm(
    emit: Builder,
    ids: Value,
    segments: Value | None,
    words: Value,
    places: Value,
    kinds: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    total = emit(indexing.Gather(), words, ids)
    total += emit(indexing.Gather(), places, positions or emit.counting(ids.shape[1]))
    if segments and kinds:
        total += emit(indexing.Gather(), kinds, segments)
    lengths = (
        emit(reduction.Sum(), mask, [1]) if mask else emit.broadcast(emit.ints(0), ids.shape[:1])
    )
    return [emit(LayerNorm(epsilon=epsilon), total, scale, shift), lengths, total]


@runtime_op("FusedMatMul", "TransposeMatMul")
def fused_mat_mul(
    emit: Builder,
    a: Value,
    b: Value,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def side(x: Value, batch: int, last: int) -> Value:
        x = emit.move_axis(x, 0, -2) if batch else x
        return emit.move_axis(x, -2, -1) if last and x.rank > 1 else x

    y = mat_mul(emit, side(a, transBatchA, transA), side(b, transBatchB, transB))
    return y if alpha == 1 else y * alpha


def _activated(emit: Builder, x: Value, name: str, parameters: Sequence[float]) -> Value:
    if name == "Clip":
        return functions.clip(emit, x, *map(x.like, parameters[:2]))
    if not name:
        return x
    if name not in _ACTIVATIONS or not (converter := find_converter("", name, 13)):
        raise UnsupportedError(f"the activation {quoted(name)} is not supported")
    known = (key for key in ("alpha", "beta", "gamma") if key in converter.signature.parameters)
    y = converter.decompose(emit, x, **dict(zip(known, parameters, strict=False)))
    return y if isinstance(y, Value) else y[0]


@runtime_op("FusedConv")
def fused_conv(
    emit: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    other: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    y = conv(emit, x, weights, bias, **window)
    return _activated(emit, y + other if other else y, activation, activation_params)


@runtime_op("FusedGemm")
def fused_gemm(
    emit: Builder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    **attributes: Any,
) -> Value:
    given = (attributes.pop(f"activation_{key}", None) for key in ("alpha", "beta", "gamma"))
    parameters = [value for value in given if value is not None]
    return _activated(emit, gemm(emit, a, b, c, **attributes), activation, parameters)


def _element(bits: int) -> Any:
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"weights have 2, 4 or 8 bits, not {bits}")
    return f"uint{bits}"


def _unpacked_points(emit: Builder, points: Value, rows: Shape, blocks: int, bits: int) -> Value:
    """Zero points in uint8 are packed as the weights are. Others are as the scales are."""
    if points.dtype != np.uint8:
        return emit.reshape(points, (*rows, blocks))
    values = unpacked(points.need("the zero points").ravel(), bits, np.dtype(np.uint8))
    return emit.constant(values.reshape(*dims.static(rows), -1)[..., :blocks])


@runtime_op("MatMulNBits")
def packed_product(
    emit: Builder,
    x: Value,
    data: Value,
    scales: Value,
    points: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    """`accuracy_level` allows less precision than float32, and does not ask for it."""
    if groups:
        raise UnsupportedError("g_idx is not supported")
    op = BlockFullyConnected(
        element=_element(bits), depth=K, block_size=block_size, offset=2 ** (bits - 1)
    )
    points = points and _unpacked_points(emit, points, (N,), op.blocks, bits)
    return emit(
        op, x, emit.reshape(data, (N, -1)), emit.reshape(scales, (N, op.blocks)), points, bias
    )


@runtime_op("GatherBlockQuantized")
def packed_gather(
    emit: Builder,
    data: Value,
    indices: Value,
    scales: Value,
    points: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Value:
    axis, along = (resolve_axis(each, data.rank) for each in (gather_axis, quantize_axis))
    if along != data.rank - 1 or axis == along:
        if data.dtype == np.uint8:
            raise UnsupportedError("uint8 data must have its blocks along its last axis")
        real = dequantize(emit, data, scales, points, axis=along, block_size=block_size)
        return gather(emit, real, indices, axis=axis)
    element: Any = data.dtype.name
    (depth,) = dims.static(data.shape[-1:])
    offset = 0
    if element == "uint8":
        element = _element(bits)
        depth = depth * 8 // bits
        offset = 2 ** (bits - 1)
        if points:
            blocks = -(-depth // block_size)
            points = _unpacked_points(emit, points, data.shape[:-1], blocks, bits)
    else:
        points = points and emit.cast(points, widened(points.dtype))
        data = emit.constant(packed_rows(data.need("the table"), SMALL_TYPES.get(element, 8)))
    op = BlockDequantize(element=element, depth=depth, block_size=block_size, offset=offset)
    return emit(op, *(x and gather(emit, x, indices, axis=axis) for x in (data, scales, points)))


@runtime_op("MatMulIntegerToFloat")
def scaled_product(
    emit: Builder,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = emit.cast(integer_product(emit, a, b, a_zero, b_zero), a_scale.dtype) * (a_scale * b_scale)
    return y + bias if bias else y


@runtime_op("DynamicQuantizeMatMul")
def dynamic_product(
    emit: Builder,
    x: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    a, a_scale, a_zero = quantize_dynamically(emit, x)
    return scaled_product(emit, a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _real(emit: Builder, operands: Sequence[Any]) -> list[Value]:
    """Dequantizes operands that come in threes: the integers, their scale and their zero point."""
    return [dequantize(emit, *operands[i : i + 3]) for i in range(0, len(operands), 3)]


def _quantized_op(name: str, inputs: int, rule: Callable[..., Value]) -> None:
    @runtime_op(name)
    def convert(emit: Builder, *operands: Any, channels_last: int = 0, **attributes: Any) -> Value:
        given = [
            emit.move_axis(x, -1, 1) if channels_last else x
            for x in _real(emit, operands[: 3 * inputs])
        ]
        y = rule(emit, *given, **attributes)
        scale, *optional = operands[3 * inputs :]
        zero_point = optional[0] if optional else None
        if channels_last:
            y = emit.move_axis(y, 1, -1)
        return quantize(emit, y, scale, zero_point or emit.constant(0, operands[0].dtype))


def _softmax(emit: Builder, x: Value, *, opset: int, axis: int = -1) -> Value:
    converter = find_converter("", "Softmax", opset)
    assert converter
    y = converter.decompose(emit, x, axis=axis)
    return y if isinstance(y, Value) else y[0]


_quantized_op("QLinearAdd", 2, lambda emit, a, b: a + b)
_quantized_op("QLinearMul", 2, lambda emit, a, b: a * b)
_quantized_op("QLinearSigmoid", 1, lambda emit, x: emit(activations.Logistic(), x))
_quantized_op("QLinearLeakyRelu", 1, functions.leaky_relu)
_quantized_op("QLinearAveragePool", 1, average_pool)
_quantized_op("QLinearGlobalAveragePool", 1, global_average_pool)
_quantized_op("QLinearSoftmax", 1, _softmax)


@runtime_op("QLinearConcat")
def quantized_concat(emit: Builder, scale: Value, point: Value, *parts: Value, axis: int) -> Value:
    return quantize(emit, emit.concat(_real(emit, parts), axis), scale, point)


@runtime_op("QLinearWhere")
def quantized_where(emit: Builder, condition: Value, *rest: Value) -> Value:
    return quantize(emit, emit(logic.SelectV2(), condition, *_real(emit, rest[:6])), *rest[6:8])


@runtime_op("QGemm")
def quantized_gemm(
    emit: Builder,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    real = (
        dequantize(emit, a, a_scale, a_zero),
        dequantize(emit, b, b_scale, b_zero, axis=1 - transB),
    )
    shift = bias and dequantize(emit, bias, a_scale * b_scale, axis=-1)
    y = gemm(emit, *real, shift, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return quantize(emit, y, y_scale, y_zero) if y_scale else y
