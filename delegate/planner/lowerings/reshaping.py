"""Reshapes for rules to emit, to shapes whose dims may be symbolic."""

import numpy as np

from delegate.builder.fragment import Emitter, Value, spelled
from delegate.ir.dims import Shape
from delegate.ops.indexing import Gather
from delegate.ops.joining import Concatenation
from delegate.ops.shapes import Reshape, ShapeOf


def reshaped(emit: Emitter, x: Value, shape: Shape, why: str | None = None) -> Value:
    """`x` in that shape. Each of its symbolic dims must be one of the source's inputs'."""
    if x.type.shape == shape:
        return x
    target = spelled(shape) or _measured(emit, shape)
    return emit.insert(why, Reshape(), x, target)[0] if why else emit(Reshape(), x, target)


def can_reshape(emit: Emitter, shape: Shape) -> bool:
    known = {dim for value in emit.inputs if value for dim in value.type.shape}
    return bool(spelled(shape)) or all(isinstance(dim, int) or dim in known for dim in shape)


def _measured(emit: Emitter, shape: Shape) -> Value:
    """The shape as a tensor, picked from the inputs' shapes and its own static dims."""
    sizes = [dim for dim in shape if isinstance(dim, int)]
    parts = [emit.constant(sizes, np.int32)] if sizes else []
    listed: Shape = tuple(sizes)
    for value in filter(None, emit.inputs):
        if set(shape).intersection(value.type.shape).difference(listed):
            parts.append(emit(ShapeOf(), value))
            listed += value.type.shape
    positions = emit.constant([listed.index(dim) for dim in shape], np.int32)
    return emit(Gather(), emit(Concatenation(), *parts), positions)
