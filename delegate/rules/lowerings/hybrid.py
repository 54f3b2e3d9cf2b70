"""Lowerings for a float input that meets quantized weights."""

from dataclasses import replace
from typing import Literal

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.insertion import Purpose
from delegate.kernels.linear import is_signed_in_disguise
from delegate.kernels.products import is_pointwise
from delegate.ops import Op
from delegate.ops.base import Inputs
from delegate.ops.layers import Conv2D, FullyConnected
from delegate.ops.matmul import BatchMatMul
from delegate.ops.quantization import Bitcast, Dequantize, DynamicQuantize
from delegate.ops.shapes import Reshape
from delegate.rules.registry import When, lowers, rules_for

Hybrid = Literal["auto", "dequantize", "qd8"]


def hybrid_lowerings() -> list[str]:
    return [rule.name for rule in rules_for(When.HYBRID)]


def is_hybrid(op: Op, inputs: Inputs) -> bool:
    weights = [inputs[position] for position in op.weight_inputs if position < len(inputs)]
    if not any(operand and operand.is_quantized for operand in weights):
        return False
    return bool(inputs[0] and inputs[0].dtype == np.float32)


@lowers(Op, name="dequantize", exact=False, when=When.HYBRID)
def dequantize_weights(emit: Builder, *inputs: Value | None) -> tuple[Value, ...]:
    emit.inexact("it computes in float, while the CPU may quantize the input")
    real = list(inputs)
    for position, value in enumerate(inputs):
        if position in emit.source.weight_inputs and value and value.operand.is_quantized:
            (real[position],) = emit.insert(
                Purpose.HYBRID_WEIGHTS, Dequantize(), _as_meant(emit, value), details=(value.dtype,)
            )
    return emit.source_on(*real)


@lowers(Op, name="qd8", exact=False, when=When.HYBRID)
def quantize_rows(emit: Builder, x: Value, *inputs: Value | None) -> Value | None:
    """QD8: the input is quantized as the model runs, in the rows that XNNPACK would use."""
    weights, bias = (*inputs, None)[:2]
    if weights is None or weights.type.dtype.itemsize > 1:
        return None
    op = emit.source
    others: tuple[Value | None, ...] = (bias,)
    if isinstance(op, BatchMatMul):
        axes = op.row_axes
        others = ()
    elif isinstance(op, Conv2D):
        grouped = op.is_grouped(x.operand, weights.operand)
        op = replace(op, per_pixel=is_pointwise(op.window(weights.operand)) and not grouped)
        axes = op.row_axes(x.operand, weights.operand)
    elif isinstance(op, FullyConnected) and dims.is_static(weights.type.shape):
        axes = (-1,)
        (_, depth) = dims.static(weights.type.shape)
        if x.type.shape[-1] != depth and not op.keep_dims:
            (x,) = emit.insert(Purpose.ROWS, Reshape(), x, emit.constant([-1, depth], np.int32))
    else:
        return None
    emit.inexact("it quantizes the input by XNNPACK's rule, and the CPU by LiteRT's")
    quantized, rows = emit.insert(
        Purpose.HYBRID_WEIGHTS, DynamicQuantize(axes=axes), x, details=(weights.dtype,)
    )
    return emit(op, quantized, _as_meant(emit, weights), *others, rows, like=emit.outputs[0].type)


def _as_meant(emit: Builder, weights: Value) -> Value:
    if not is_signed_in_disguise(weights.type):
        return weights
    quantization = replace(weights.operand.quantization, source_type="uint8")
    signed = replace(weights.type, dtype=np.dtype(np.int8), quantization=quantization)
    if weights.is_constant:
        return emit(Bitcast(), weights, like=signed)
    return emit.insert(Purpose.UNSIGNED_WEIGHTS, Bitcast(), weights, like=signed)[0]
