"""Finds the limits that a graph's clamps put on a tensor.

A range that ends at them does the clamping as it saturates, and the clamp needs no node.
"""

import math

from delegate.graph.graph import Graph, Step
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.kernels.clamp import ACTIVATIONS, Bounds
from delegate.ops.activations import Rectifier
from delegate.ops.elementwise import Extreme, Maximum


def limits_of_clamp(step: Operation[Value]) -> Bounds | None:
    """None unless the step only clamps its first input."""
    op = step.definition
    if isinstance(op, Rectifier):
        return op.limits
    if not isinstance(op, Extreme) or step.reads[0].shape != step.outputs[0].shape:
        return None
    bound = step.reads[1].operand
    if bound.data is None or bound.data.size != 1:
        return None
    level = float(bound.data.item())
    if bound.is_quantized:
        level = (level - bound.quantization.zero_point) * bound.quantization.scale
    return (level, math.inf) if isinstance(op, Maximum) else (-math.inf, level)


def only_clamp_of(graph: Graph, x: Value) -> Step | None:
    """The clamp that is the tensor's only use, if there is one."""
    readers = graph.readers(x)
    if len(readers) != 1 or graph.is_output(x) or not limits_of_clamp(readers[0]):
        return None
    return readers[0]


def limits_on(graph: Graph, x: Value) -> Bounds:
    """Past these, the tensor has no values or nothing sees them."""
    limits = [ACTIVATIONS["NONE"]]
    if writer := graph.writer(x):
        activation = writer.attributes["activation"] if writer.definition.fuses_activation else None
        limits.append(limits_of_clamp(writer) or ACTIVATIONS[activation or "NONE"])
    while clamp := only_clamp_of(graph, x):
        limits.append(limits_of_clamp(clamp) or ACTIVATIONS["NONE"])
        (x,) = clamp.outputs
    lows, highs = zip(*limits, strict=True)
    return max(lows), min(highs)
