"""What a converter sees of a TFLite operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from delegate.errors import ModelError, UnsupportedError
from delegate.formats.tflite.schema import Table
from delegate.graph.graph import Graph
from delegate.graph.host.resources import Variable
from delegate.ir.tensors import Operand


def _no_graph(index: int) -> Graph:
    raise UnsupportedError(f"subgraph {index} is not at hand")


@dataclass
class Source:
    """One operator. A converter may change its lists of inputs and outputs to suit the op."""

    options: Table
    inputs: list[int | None]
    outputs: list[int]
    tensors: list[Operand]
    intermediates: Sequence[Operand] = ()
    """Tensors that hold no values, only the quantization of steps inside the operator."""
    graph: Callable[[int], Graph] = _no_graph
    """Imports another subgraph of the model."""
    resources: dict[tuple[bytes, bytes], Variable] = field(default_factory=dict)
    """The model's resource variables so far, by container and name."""
    handles: dict[int | None, Variable] = field(default_factory=dict)
    """The variable behind each tensor that a VAR_HANDLE of this graph has written."""
    updated: dict[int, int] = field(default_factory=dict)
    """For each input tensor that the operator writes to, the output that is its new value."""

    def input(self, position: int) -> Operand | None:
        index = self.inputs[position] if position < len(self.inputs) else None
        return None if index is None else self.tensors[index]

    def output(self, position: int = 0) -> Operand:
        if position >= len(self.outputs):
            raise ModelError(f"it lacks output {position}")
        return self.tensors[self.outputs[position]]

    def constant(self, values: npt.ArrayLike, dtype: npt.DTypeLike = np.int32) -> int:
        """Adds a constant to the graph, and returns its index."""
        self.tensors.append(Operand.constant(np.array(values, dtype)))
        return len(self.tensors) - 1

    def update(self, position: int) -> None:
        """Appends an output that is the new value of the variable at that input."""
        if position >= len(self.inputs) or (index := self.inputs[position]) is None:
            raise ModelError(f"it lacks its state, input {position}")
        self.tensors.append(Operand(self.tensors[index].type, None, self.tensors[index].name))
        self.updated[index] = len(self.tensors) - 1
        self.outputs.append(self.updated[index])
