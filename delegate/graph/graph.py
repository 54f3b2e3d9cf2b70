"""A source model in the one op vocabulary, whatever format it came in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from delegate.graph.scopes import own_name
from delegate.ir.model import Operation
from delegate.ir.tensors import Operand
from delegate.text import printable, quoted


@dataclass(frozen=True)
class OriginalNode:
    """A node of the model that a file was exported from."""

    id: int
    op: str
    name: str
    module: str | None = None
    source: str | None = None

    def __str__(self) -> str:
        return describe(self.id, self.name, self.op) + written_in(self.module, self.source)


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One operator of the file. Its operation indexes the tensors of its graph."""

    id: int
    """The position among all the model's nodes, the main graph's first."""
    op: str
    """The file's own name for the op."""
    name: str
    operation: Operation[int]
    originals: tuple[OriginalNode, ...] = ()
    module: str | None = None
    """Its path in the program that made the model, such as encoder.layers.3.attn."""
    source: str | None = None
    """The line that made it, as file:line."""

    def __str__(self) -> str:
        return describe(self.id, self.name, self.op) + (
            came_from(self.originals) or written_in(self.module, self.source)
        )


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in execution order. Only the shapes of inputs and constants are to be trusted.

    An input's `planned_shape` is the shape that the file stores beside its symbolic one.
    """

    index: int
    tensors: tuple[Operand, ...]
    nodes: tuple[Node, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    variables: int = 0
    """The number of variable tensors. They are the last inputs, and their new values the last
    outputs."""
    undeclared: frozenset[int] = frozenset()
    """The tensors whose types here are placeholders, which only shape inference can replace."""

    @property
    def arguments(self) -> tuple[int, ...]:
        """The inputs that a caller gives."""
        return self.inputs[: len(self.inputs) - self.variables]

    @property
    def results(self) -> tuple[int, ...]:
        """The outputs that a caller gets."""
        return self.outputs[: len(self.outputs) - self.variables]

    def node(self, node_id: int) -> Node:
        return self.nodes[node_id - self.nodes[0].id]


@dataclass(frozen=True)
class Signature:
    """An entry point: a graph, and names for its inputs and outputs."""

    graph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(frozen=True)
class ChannelsLast:
    """The inputs and outputs whose second axis in the original model is now their last, by their
    positions in the main graph."""

    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    """What messages call the model: its path, if it has one."""
    graphs: tuple[Graph, ...]
    signatures: Mapping[str, Signature]
    op_names: frozenset[str]
    """Every op name of the model's format, used here or not."""
    lacking: str | None = None
    """Why it can be planned but not run, if some of its constants are only stand-ins."""
    tflite: bytes | None = field(default=None, repr=False)
    """The file, if it is a TFLite one. The constants are views of it."""
    pixel_scaling: "PixelScaling | None" = None
    """How it takes images, if its file says."""
    channels_last: ChannelsLast = ChannelsLast()


class PixelScaling(NamedTuple):
    """An input's values are (pixel - mean) / std. Each has one value, or one for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


def written_in(module: str | None, source: str | None) -> str:
    """Where there is no line, the module comes from the name, and would only repeat it."""
    return printable(f" in {module}" * bool(module) + f" at {source}") if source else ""


def came_from(originals: Sequence[OriginalNode]) -> str:
    more = f" and {len(originals) - 3} more" if len(originals) > 3 else ""
    return f", from the original's {', '.join(map(str, originals[:3]))}{more}" if originals else ""


def describe(node_id: int, name: str, op: str) -> str:
    return f"node {node_id} {quoted(own_name(name))} ({printable(op)})"
