"""What the host does to a model's inputs and outputs where their form differs from the graph's."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from delegate.graph.shape_inference import ShapeInference
from delegate.ir.layout import (
    NEW,
    OperandForm,
    arranged_values,
    inverse,
    is_own_order,
    retyped,
)
from delegate.ir.tensors import Array, TensorType
from delegate.planner.linker import LoweredPartition


@dataclass(frozen=True)
class Conversion:
    """To the other signedness, between int64 and int32, or to another order or number of axes."""

    edge: Literal["input", "output"]
    position: int
    """Among the model's inputs, or its outputs."""
    tensor: str
    source: TensorType
    target: TensorType
    nodes: tuple[int, ...]
    """Those that read the input, or write the output."""
    form: OperandForm

    @property
    def permutation(self) -> tuple[int, ...] | None:
        """The transposition that the host does, if it does one. Added axes of 1 do not count."""
        order = tuple(axis for axis in self.form.layout if axis != NEW)
        if is_own_order(order):
            return None
        return order if self.edge == "input" else inverse(order)

    def __call__(self, values: Array) -> Array:
        if self.edge == "output":
            return self.form.restore(values)
        values = retyped(values, self.target.dtype)
        return np.asarray(arranged_values(values, self.form.layout), order="C")


def conversions(lowered: LoweredPartition, inference: ShapeInference) -> list[Conversion]:
    model = lowered.model
    found = []
    readers: dict[int, list[int]] = {}
    for number, operation in enumerate(model.operations):
        for index in operation.reads:
            readers.setdefault(index, []).append(number)
    writers = {i: [n] for n, operation in enumerate(model.operations) for i in operation.outputs}
    for position, (own, index) in enumerate(zip(lowered.inputs, model.inputs, strict=True)):
        host = inference.tensors[own]
        device = model.operands[index].type
        if _differ(form := OperandForm(index, lowered.layouts[position], host.type), device):
            nodes = tuple(lowered.nodes_of(readers[index]))
            found.append(Conversion("input", position, host.name, host.type, device, nodes, form))
    for position, (own, index) in enumerate(zip(lowered.outputs, model.outputs, strict=True)):
        host = inference.tensors[own]
        device = model.operands[index].type
        if _differ(form := lowered.forms[own], device):
            nodes = tuple(lowered.nodes_of(writers[index]))
            found.append(Conversion("output", position, host.name, device, host.type, nodes, form))
    return found


def _differ(form: OperandForm, device: TensorType) -> bool:
    return form.source.dtype != device.dtype or not is_own_order(form.layout)
