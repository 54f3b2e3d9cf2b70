"""Expands compressed weights, and puts ops in the forms that quantize best."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.value import Value, constant
from delegate.ir.tensors import Operand
from delegate.kernels.linear import is_signed_in_disguise
from delegate.ops.elementwise import Div, Mul
from delegate.ops.layers import Weighted
from delegate.ops.pooling import AveragePool2D
from delegate.ops.quantization import Dequantize
from delegate.ops.reduction import Mean
from delegate.rules.quantization.weights import dequantized
from delegate.rules.registry import When, rule


@rule(When.BEFORE_QUANTIZING, Dequantize)
def expand_constant(emit: Builder, x: Value) -> Value | None:
    return _expanded(x) if x.is_constant else None


@rule(When.BEFORE_QUANTIZING, Weighted)
def expand_weights(
    emit: Builder, x: Value, weights: Value, *others: Value | None
) -> Sequence[Value] | None:
    if not (weights.is_constant and weights.operand.is_quantized):
        return None
    return emit.source_on(x, _expanded(weights), *others)


@rule(When.BEFORE_QUANTIZING, Weighted)
def drop_hybrid_option(emit: Builder, *inputs: Value | None) -> Sequence[Value] | None:
    if not emit.source.attributes().get("asymmetric_inputs"):
        return None
    return emit.in_place(replace(emit.source, asymmetric_inputs=False), *inputs)  # type: ignore[call-arg]


@rule(When.BEFORE_QUANTIZING, AveragePool2D)
def global_pool_as_mean(emit: Builder[AveragePool2D], x: Value) -> Sequence[Value] | None:
    """A MEAN can have a finer scale than its input, and a pool cannot."""
    op = emit.source
    is_global = op.size == x.shape[1:3] and op.padding == "VALID"
    if not is_global or op.activation != "NONE":
        return None
    return emit.in_place(Mean(keep_dims=True), x, constant([1, 2], np.int32))


@rule(When.BEFORE_QUANTIZING, Div)
def multiply_by_the_inverse(emit: Builder[Div], x: Value, divisor: Value) -> Sequence[Value] | None:
    if divisor.type.kind != "float32" or divisor.data is None or not divisor.data.all():
        return None
    inverse = Value(object(), Operand.constant(np.asarray(1 / divisor.data)))
    return emit.in_place(Mul(activation=emit.source.activation), x, inverse)


def _expanded(x: Value) -> Value:
    stored = x.operand
    if is_signed_in_disguise(stored.type):
        stored = Operand.constant(stored.value.view(np.int8), stored.type.quantization)
    data = dequantized(stored) if stored.type.quantization else stored.value.astype(np.float32)
    return Value(object(), Operand.constant(data, None, x.operand.name))
