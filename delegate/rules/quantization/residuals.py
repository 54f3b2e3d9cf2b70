"""Gives a layer about 16 bits of weights on a chip that has 8.

A second layer multiplies the same input by what rounding took off the first one's weights, and
their results are added. That doubles the layer's cycles and flash.
"""

from dataclasses import dataclass, replace

import numpy as np

from delegate.graph.graph import Step
from delegate.graph.value import Value, constant
from delegate.ir.tensors import Operand
from delegate.ops.elementwise import Add
from delegate.ops.layers import Weighted
from delegate.rules.quantization.weights import dequantized, quantize_weights


@dataclass(frozen=True)
class LayerWithResidual:
    first: Step
    """It keeps the layer's id, and its bias."""
    residual: Step
    total: Step
    """It has the layer's activation, and writes its output."""


def with_residual(layer: Step) -> LayerWithResidual:
    op, (x, weights, *_), (y,) = layer.definition, layer.reads, layer.outputs
    assert isinstance(op, Weighted)
    linear = replace(op, activation="NONE")
    terms = tuple(Value((y.key, term), replace(y.operand, name="")) for term in ("first", "rest"))
    add = Add(activation=layer.attributes["activation"])
    return LayerWithResidual(
        replace(layer, definition=linear, outputs=terms[:1]),
        Step(linear, (x, weights), terms[1:], origins=layer.origins),
        Step(add, terms, (y,), origins=layer.origins),
    )


def residual_weights(exact: Operand, rounded: Operand) -> Operand:
    missing = constant(exact.value - dequantized(rounded), np.float32)
    return quantize_weights(missing.operand, rounded.quantization.axis)
