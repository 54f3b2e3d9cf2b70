"""Which float32 tensors a half-precision device rounds, and how."""

import numpy as np

from delegate.ir.model import AcceleratorModel
from delegate.ir.tensors import Array, Operand
from delegate.ops.base import Op


def to_half(values: Array) -> Array:
    """A float32 copy with the nearest float16 values, which are infinite from 65,520 on."""
    return values.astype(np.float16).astype(np.float32)


def round_in_place(values: Array) -> None:
    values[...] = values.astype(np.float16)


def rounded_sources(model: AcceleratorModel) -> set[int]:
    """The inputs and constants to round. Those that decide a shape or hold scales are spared."""
    spared = {
        index
        for operation in model.operations
        for position, index in enumerate(operation.inputs)
        if position in (*operation.definition.shape_inputs, *operation.definition.scale_inputs)
    }
    constants = (i for i, operand in enumerate(model.operands) if operand.data is not None)
    sources = {*model.inputs, *constants} - spared
    return {index for index in sources if model.operands[index].dtype == np.float32}


def is_rounded_result(op: Op, position: int, result: Operand) -> bool:
    """Whether a half-precision device rounds this output. A view's is its input's memory."""
    return result.dtype == np.float32 and op.storage != "view" and position not in op.scale_outputs
