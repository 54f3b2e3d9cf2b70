"""How a model holds one of the graph's tensors: the order of its axes, and its signedness."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from delegate.errors import OpError
from delegate.ir.dims import Shape
from delegate.ir.tensors import Array, DType, Operand, TensorType

Layout = tuple[int, ...]
"""For each axis as it is stored, the tensor's own axis, or NEW."""
NEW = -1
"""An added axis of 1."""

OTHER_SIGNEDNESS: dict[str, DType] = {
    "int8": np.dtype(np.uint8),
    "uint8": np.dtype(np.int8),
    "int16": np.dtype(np.uint16),
    "uint16": np.dtype(np.int16),
}
_Size = TypeVar("_Size")


@dataclass(frozen=True, slots=True)
class OperandForm:
    """One of the graph's tensors as an operand of a model."""

    operand: int
    layout: Layout
    source: TensorType
    """The type that the graph gives it."""

    def restore(self, values: Array) -> Array:
        """The operand's values, in the graph's own layout and type."""
        values = retyped(values, self.source.dtype)
        kept = [axis for axis in self.layout if axis != NEW]
        values = values.squeeze(tuple(i for i, axis in enumerate(self.layout) if axis == NEW))
        return np.asarray(values.transpose(inverse(kept)), order="C")


def retyped(values: Array, dtype: DType) -> Array:
    """Values in the other signedness, or indices in another width."""
    if values.dtype == dtype:
        return values
    if dtype.itemsize <= 2:
        return flipped(values)
    if not np.array_equal(result := values.astype(dtype), values):
        raise OpError(f"index {values[result != values][0]} is out of range")
    return result


def flipped(values: Array) -> Array:
    """Stored values of one signedness as those of the other: a new array, half the range away."""
    other = OTHER_SIGNEDNESS[values.dtype.name]
    bits = values.view(f"u{values.itemsize}")
    top_bit = bits.dtype.type(1 << (8 * values.itemsize - 1))
    return np.asarray(bits ^ top_bit).view(other)


def own_order(rank: int) -> Layout:
    return tuple(range(rank))


def is_own_order(layout: Layout) -> bool:
    return layout == own_order(len(layout))


def inverse(order: Sequence[int]) -> Layout:
    return tuple(map(order.index, range(len(order))))


def data_order(shape: Shape, layout: Layout) -> Layout:
    """The axes that decide where elements lie. Layouts that agree on them differ by a reshape."""
    return tuple(axis for axis in layout if axis != NEW and shape[axis] != 1)


def arranged_shape(shape: Sequence[_Size], layout: Layout) -> tuple[_Size | int, ...]:
    return tuple(1 if axis == NEW else shape[axis] for axis in layout)


def arranged_values(values: Array, layout: Layout) -> Array:
    """A view."""
    ordered = values.transpose([axis for axis in layout if axis != NEW])
    return np.expand_dims(ordered, [i for i, axis in enumerate(layout) if axis == NEW])


def arranged(operand: Operand, layout: Layout) -> Operand:
    if layout == own_order(operand.rank):
        return operand
    quantization = operand.type.quantization
    if quantization and quantization.axis is not None:
        quantization = replace(quantization, axis=layout.index(quantization.axis))
    return Operand(
        TensorType(operand.dtype, arranged_shape(operand.shape, layout), quantization),
        None if operand.data is None else arranged_values(operand.data, layout),
        operand.name,
        operand.planned_shape and arranged_shape(operand.planned_shape, layout),
    )
