"""A model's inputs and outputs, as firmware sees them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from delegate.errors import InputError
from delegate.firmware.c_text import macro_words
from delegate.formats.tflite.editing import indices
from delegate.formats.tflite.schema import TENSOR_TYPES, Table
from delegate.ir.tensors import DType, Quantization
from delegate.planner.planning import Planning
from delegate.planner.shaping import at_stored_shapes
from delegate.text import quoted


@dataclass(frozen=True, kw_only=True)
class EdgeTensor:
    name: str
    index: int
    """Its position among the inputs, or among the outputs."""
    macro: str
    """What its macros start with, such as NET_INPUT_IMAGE."""
    dtype: DType
    shape: tuple[int, ...]
    quantization: Quantization | None

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.elements * self.dtype.itemsize

    def to_dict(self) -> dict[str, Any]:
        quantization = self.quantization
        return {
            "name": self.name,
            "index": self.index,
            "macro": self.macro,
            "dtype": self.dtype.name,
            "shape": list(self.shape),
            "bytes": self.size,
            "scales": list(map(float, quantization.scales)) if quantization else [],
            "zero_points": list(map(int, quantization.zero_points)) if quantization else [],
        }


def edges_of(file: Planning, name: str) -> tuple[list[EdgeTensor], list[EdgeTensor]]:
    """The inputs and the outputs, at the shapes that the file stores."""
    tensors = at_stored_shapes(file.inferences[file.signature.graph]).tensors

    def described(named: dict[str, int], prefix: str) -> list[EdgeTensor]:
        words = macro_words(list(named))
        return [
            EdgeTensor(
                name=tensor_name,
                index=position,
                macro=f"{prefix}_{words[position]}",
                dtype=tensors[index].dtype,
                shape=tuple(map(int, tensors[index].expected_shape)),
                quantization=tensors[index].type.quantization,
            )
            for position, (tensor_name, index) in enumerate(named.items())
        ]

    return (
        described(dict(file.signature.inputs), f"{name.upper()}_INPUT"),
        described(dict(file.signature.outputs), f"{name.upper()}_OUTPUT"),
    )


def check_fixed_shapes(source: Planning) -> None:
    """A TFLite file stores a size for each open dim. Past the batch, a 1 is only a placeholder."""
    inputs, _ = source.interface()
    tensors = source.model.graphs[source.signature.graph].tensors
    for info in inputs:
        stored = tensors[source.signature.inputs[info.name]].expected_shape
        for axis, dim in enumerate(info.shape):
            has_stored_size = source.model.tflite and (axis == 0 or stored[axis] > 1)
            if isinstance(dim, str) and not has_stored_size:
                raise InputError(_open_shape(info.name, info.shape))


def _open_shape(name: str, shape: Sequence[int | str]) -> str:
    example = "x".join("N" if isinstance(dim, str) else str(dim) for dim in shape)
    return (
        f"input {quoted(name)} has the open shape [{', '.join(map(str, shape))}], and a compiler"
        f" needs a fixed one; give --shape {quoted(f'{name}={example}')} with a size for each N"
    )


def has_edges(graph: Table, inputs: Sequence[EdgeTensor], outputs: Sequence[EdgeTensor]) -> bool:
    """Whether a compiled file's graph has tensors of those types and sizes, in that order."""
    for listed, edges in ((graph.inputs, inputs), (graph.outputs, outputs)):
        tensors = [graph.tensors[index] for index in indices(listed)]
        found = [(TENSOR_TYPES[x.type].lower(), math.prod(indices(x.shape))) for x in tensors]
        if found != [(edge.dtype.name, edge.elements) for edge in edges]:
            return False
    return True
