"""Reductions, sorting, softmax and norms."""

from dataclasses import replace

import numpy as np

from delegate.formats.onnx.writing.emitter import DraftTensor, Emitter
from delegate.formats.onnx.writing.forms.registry import writes, writes_alike
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ops.base import Op
from delegate.ops.normalization import L2Normalization, Softmax
from delegate.ops.reduction import Cumsum, Reduction
from delegate.ops.sorting import ArgMax
from delegate.ops.transformer import Norm

writes_alike(DETERMINANT="Det")

_REDUCTIONS = {
    "MEAN": "ReduceMean",
    "SUM": "ReduceSum",
    "REDUCE_PROD": "ReduceProd",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
}


def _reduced(
    onnx: Emitter, name: str, op: Reduction, x: DraftTensor, axes: Value, rank: int
) -> DraftTensor:
    keep = int(op.keep_dims)
    if axes.data is None:
        return onnx(name, x, onnx.int_list(axes), keepdims=keep, noop_with_empty_axes=1)
    if not (rank and axes.data.size):
        return x
    return onnx(name, x, onnx.ints(np.unique(axes.data % rank)), keepdims=keep)


@writes(*_REDUCTIONS)
def reduction(onnx: Emitter, op: Reduction, x: Value, axes: Value) -> DraftTensor:
    real = onnx.real(x)
    wide = real.dtype
    if wide.kind == "b":
        wide = np.dtype(np.uint8)
    elif wide.kind == "u" and op.name in ("SUM", "REDUCE_PROD"):  # ONNX Runtime has neither
        wide = np.dtype(np.int64)
    y = _reduced(onnx, _REDUCTIONS[op.name], op, onnx.cast(real, wide), axes, x.rank)
    return onnx.cast(y, real.dtype)


@writes("REDUCE_ANY", "REDUCE_ALL")
def any_or_all(onnx: Emitter, op: Reduction, x: Value, axes: Value) -> DraftTensor:
    """By counting, which is also right for no elements."""
    is_any = op.name == "REDUCE_ANY"
    counted = onnx.cast(x if is_any else onnx("Not", x), np.int32)
    found = onnx.cast(_reduced(onnx, "ReduceSum", op, counted, axes, x.rank), bool)
    return found if is_any else onnx("Not", found)


@writes("CUMSUM")
def running_sum(onnx: Emitter, op: Cumsum, x: Value, axis: Value) -> DraftTensor:
    return onnx(
        "CumSum", x, onnx.scalar(axis), exclusive=int(op.exclusive), reverse=int(op.reverse)
    )


@writes("ARG_MAX", "ARG_MIN")
def position_of_extreme(onnx: Emitter, op: ArgMax, x: Value, axis: Value) -> DraftTensor:
    name = "ArgMax" if op.name == "ARG_MAX" else "ArgMin"
    found = onnx(name, x, gives=np.int64, axis=axis.need("ONNX's axis").item(), keepdims=0)
    return onnx.cast(found, onnx.out.dtype)


@writes("TOPK_V2")
def top(onnx: Emitter, op: Op, x: Value, count: Value) -> list[DraftTensor]:
    values, indices = onnx.several("TopK", [x, onnx.int_list(count)], [None, np.int64])
    return [values, onnx.cast(indices, onnx.outputs[1].dtype)]


@writes("SOFTMAX", "LOG_SOFTMAX")
def softmax(onnx: Emitter, op: Softmax, x: Value) -> DraftTensor:
    if x.operand.is_quantized and op.beta > 0:
        old = x.operand.quantization
        real = onnx.dequantized(onnx.stored(x), replace(old, scales=(old.scale * op.beta,)))
    else:
        real = onnx.real(x)
        if op.beta != 1:
            real = onnx("Mul", real, onnx.constant(op.beta, real.dtype))
    return onnx("Softmax" if op.name == "SOFTMAX" else "LogSoftmax", real, axis=op.axis)


@writes("L2_NORMALIZATION")
def unit_length(onnx: Emitter, op: L2Normalization, x: Value) -> DraftTensor:
    """LpNormalization has no least length, which only floats can fall short of."""
    if x.operand.is_quantized:
        return onnx("LpNormalization", x, axis=op.axis, p=2)
    length = onnx("ReduceL2", x, onnx.ints([op.axis]))
    return onnx("Div", x, onnx("Max", length, onnx.constant(1e-6, x.dtype)))


@writes("LAYER_NORM", "RMS_NORM")
def norm(
    onnx: Emitter, op: Norm, x: Value, scale: Value | None = None, bias: Value | None = None
) -> DraftTensor:
    """A scale or a bias of another shape than the normalized axes is applied afterwards."""
    axis = op.axis % x.rank
    row = x.shape[axis:]
    is_centred = op.name == "LAYER_NORM"
    takes_scale = scale is not None and scale.shape == row
    takes_bias = (
        is_centred and bias is not None and bias.shape == row and (takes_scale or not scale)
    )
    if scale and takes_scale:
        factor = onnx.real(scale)
    elif dims.is_static(row):
        factor = onnx.constant(np.ones(dims.static(row)), x.dtype)
    else:
        sizes = onnx("Shape", x, gives=np.int64, start=axis)
        factor = onnx("Expand", onnx.constant(1, x.dtype), sizes)
    name = "LayerNormalization" if is_centred else "RMSNormalization"
    shift: Value | DraftTensor | None = bias
    if bias and bias.dtype == np.int32:
        shift = onnx.dequantized(onnx.stored(bias), bias.operand.quantization)
    y = onnx(
        name,
        x,
        factor,
        shift if takes_bias else None,
        axis=axis - x.rank,
        epsilon=float(op.epsilon),
    )
    if scale and not takes_scale:
        y = onnx("Mul", y, scale)
    return onnx("Add", y, shift) if bias and not takes_bias else y
