"""Keeps a float operation between two integer ones from being taken for a QDQ group."""

from dataclasses import replace

import numpy as np

from delegate.graph.graph import Graph, Step
from delegate.graph.value import Value
from delegate.ir.insertion import Insertion, Purpose
from delegate.ir.tensors import TensorType
from delegate.ops.quantization import Dequantize, Quantize
from delegate.ops.unary import Cast
from delegate.rules.quantization.schemes import is_float32

_HALF = np.dtype(np.float16)


def with_islands_in_float16(graph: Graph) -> Graph:
    """For a device that computes floats in float16, on which a CAST there and back changes nothing.

    A runtime would otherwise fuse the op with the conversions around it, and run it in integers.
    """
    steps: list[Step] = []
    for step in graph.steps:
        if not _looks_like_a_group(graph, step):
            steps.append(step)
            continue
        (y,) = step.outputs
        full = Value((y.key, "unrounded"), replace(y.operand, name=""))
        half = Value((y.key, _HALF), replace(full.operand, type=TensorType(_HALF, y.shape)))
        steps.append(replace(step, outputs=(full,)))
        for source, result in ((full, half), (half, y)):
            why = Insertion(Purpose.CONVERSION, (source.dtype, result.dtype))
            steps.append(Step(Cast(), (source,), (result,), why, origins=step.origins))
    return graph.with_steps(steps)


def _looks_like_a_group(graph: Graph, step: Step) -> bool:
    writers = [graph.writer(x) for x in step.reads if is_float32(x) and not x.is_constant]
    if not (writers and len(step.outputs) == 1 and is_float32(step.outputs[0])):
        return False
    is_dequantized = all(each and isinstance(each.definition, Dequantize) for each in writers)
    readers = graph.readers(step.outputs[0])
    return is_dequantized and any(isinstance(each.definition, Quantize) for each in readers)
