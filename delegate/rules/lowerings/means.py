"""Lowerings of a MEAN that changes quantization. Each is within one step of the CPU path."""

from dataclasses import replace

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.insertion import Purpose
from delegate.ir.shape_env import known_ints
from delegate.ir.tensors import Quantization
from delegate.ops.elementwise import Add
from delegate.ops.layers import DepthwiseConv2D
from delegate.ops.quantization import Dequantize
from delegate.ops.reduction import Mean, resolve_axes
from delegate.rules.lowerings.accuracy import quantized
from delegate.rules.registry import lowers


@lowers(Mean, name="requantize", exact=False, storable=True)
def mean_then_add_zero(emit: Builder, x: Value, axes: Value) -> Value | None:
    """Only to a scale that is no finer: a finer one would magnify the first rounding."""
    out = emit.outputs[0].operand
    if not _requantizes(emit, x) or (old := x.operand.quantization).scale > out.quantization.scale:
        return None
    emit.inexact("the mean is first rounded at the input's scale: up to 1 step off")
    mean = emit(emit.source, x, axes, like=x.type.with_shape(out.shape))
    zero = emit.constant(np.full([1] * out.rank, old.zero_point), x.type.dtype, old)
    change = old, out.quantization
    return emit.insert(Purpose.CONVERSION, Add(), mean, zero, like=out.type, details=change)[0]


@lowers(Mean, name="requantize", exact=False, storable=True)
def convolve_with_ones(emit: Builder, x: Value, axes: Value) -> Value | None:
    """Over an 8-bit image's height or width. The weights' scale does the division."""
    out = emit.outputs[0].type
    listed = known_ints(axes.operand)
    if not (_requantizes(emit, x) and listed and x.type.dtype.itemsize == 1):
        return None
    if x.operand.rank != 4 or not dims.is_static(x.type.shape[1:]) or 0 in x.type.shape:
        return None
    reduced = resolve_axes(listed, 4)
    height, width, depth = dims.static(x.type.shape[1:])
    if not {1, 2}.issuperset(reduced):
        return None
    emit.inexact("the convolution rounds in its own way: up to 1 step off")
    window = (height if 1 in reduced else 1, width if 2 in reduced else 1)
    share = 1 / (window[0] * window[1])
    ones = emit.constant(np.ones((1, *window, depth)), x.type.dtype, Quantization((share,), (0,)))
    of_sums = Quantization((share * x.operand.quantization.scale,), (0,))
    zeros = emit.constant(np.zeros(depth), np.int32, of_sums)
    op = DepthwiseConv2D(round_even=emit.source.round_even)
    return emit.reshape(emit(op, x, ones, zeros, like=out), out.shape)


@lowers(Mean, name="requantize", exact=False, storable=True)
def mean_in_float(emit: Builder, x: Value, axes: Value) -> Value | None:
    if not _requantizes(emit, x):
        return None
    emit.inexact("the mean is computed in float: up to 1 step off")
    real = emit(Dequantize(), x)
    like = real.type.with_shape(emit.outputs[0].type.shape)
    return quantized(emit, emit(replace(emit.source, round_even=False), real, axes, like=like))


def _requantizes(emit: Builder, x: Value) -> bool:
    return x.operand.is_quantized and x.type.quantization != emit.outputs[0].type.quantization
