"""Turns a function of one tensor, however many operations compute it, into a lookup table.

The tensor has 8 bits, or unsigned 16. Signed 16 bits are left out, since their chips interpolate.
"""

from collections.abc import Sequence

import numpy as np

from delegate.errors import OpError
from delegate.graph.value import Value, constant
from delegate.ir.model import Operation
from delegate.ir.tensors import Operand
from delegate.ops.elementwise import Elementwise
from delegate.ops.primitives import Table
from delegate.ops.quantization import Dequantize, Quantize
from delegate.runtime import evaluate


def as_table(steps: Sequence[Operation[Value]]) -> tuple[Operation[Value]] | None:
    """`steps` run from a DEQUANTIZE to a QUANTIZE. Their constants must be single numbers."""
    written = {y.key for step in steps for y in step.outputs}
    given = {x.key: x for step in steps for x in step.reads if x.key not in written}
    varying = [x for x in given.values() if not x.is_constant]
    out = steps[-1].outputs[0]
    if len(varying) != 1 or (x := varying[0]).type.kind not in ("qint8", "quint8", "quint16"):
        return None
    if x.shape != out.shape or any(
        c.operand.expected_size != 1 for c in given.values() if c is not x
    ):
        return None
    if not all(isinstance(s.definition, Elementwise | Quantize | Dequantize) for s in steps):
        return None
    every = np.arange(256**x.dtype.itemsize) + np.iinfo(x.dtype).min
    known = {
        key: Operand.constant(
            (every if y is x else y.operand.value.ravel()).astype(y.dtype), y.type.quantization
        )
        for key, y in given.items()
    }
    for step in steps:
        (y,) = step.outputs
        inputs = [each and known[each.key] for each in step.inputs]
        try:
            (values,) = evaluate(step.definition, inputs, [Operand(y.type.with_shape(every.shape))])
        except OpError:  # some input is an error, which no entry can say
            return None
        known[y.key] = Operand.constant(values, y.type.quantization)
    table = constant(known[out.key].value, out.dtype, out.type.quantization)
    if Table().refusal([x.operand, table.operand], [out.operand]):
        return None
    return (Operation(Table(), (x, table), (out,)),)
