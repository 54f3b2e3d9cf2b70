"""Runs many samples of a small integer model as one batch, which gives each the same bits.

Float sums depend on how BLAS blocks a product, so a float model is never stacked.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from delegate.ir.dims import Shape, is_static
from delegate.ir.model import AcceleratorModel, Operation
from delegate.ir.tensors import Operand
from delegate.ops.elementwise import Elementwise
from delegate.ops.shapes import Reshape
from delegate.runtime.storage import footprint

_MOST_ELEMENTS = 2**19
"""In a stack's largest tensor, so that it stays in cache."""
_MOST_ROWS = 16
_MOST_CONSTANT_BYTES = 2**22
"""The weights are packed a second time."""


def stacked(
    model: AcceleratorModel, shapes: Sequence[Shape]
) -> tuple[AcceleratorModel, int] | None:
    """The model for several samples of these shapes along its first axis, and how many."""
    operands = model.at_shapes(shapes)
    varying = {i for i, x in enumerate(model.operands) if x.data is None}
    if not varying.issuperset(model.outputs):
        return None
    if not all(_is_one_integer_row(operands[i]) for i in varying):
        return None
    largest = max([1, *(operands[i].expected_size for i in varying)])
    count = min(_MOST_ELEMENTS // largest, _MOST_ROWS)
    if count < 2 or footprint(model).constant_bytes > _MOST_CONSTANT_BYTES:
        return None
    count = 2 ** int(math.log2(count))
    operations = []
    for operation in model.operations:
        inputs, (out, *_) = operation.operands(operands)
        if not (operation.reads[0] in varying or isinstance(operation.definition, Elementwise)):
            return None
        if not operation.definition.keeps_rows(*inputs):
            return None
        if operation.definition.storage == "view":
            operands.append(Operand.constant(np.array([count, *out.shape[1:]], np.int32)))
            reads = operation.reads[0], len(operands) - 1
            operations.append(Operation(Reshape(), reads, operation.outputs))
        else:
            operations.append(operation)
    for index in varying:
        operands[index] = Operand(
            operands[index].type.with_shape((count, *operands[index].shape[1:]))
        )
    return replace(model, operands=tuple(operands), operations=tuple(operations)), count


def _is_one_integer_row(x: Operand) -> bool:
    return x.dtype.kind in "iu" and x.shape[:1] == (1,) and is_static(x.shape) and x.data is None
