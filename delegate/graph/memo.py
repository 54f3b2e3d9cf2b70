"""What shape inference remembers of a graph from one pass to the next. A Graph never changes."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from delegate.graph.graph import Graph
from delegate.ir.tensors import Array, Operand


@dataclass
class Memo:
    """It must not refer to its graph, or neither would ever be freed."""

    folded: dict[int, list[Array]] = field(default_factory=dict)
    """The outputs of nodes that depend on the file's constants alone, by node id."""
    folded_bytes: int = 0
    derived: dict[int, dict[Hashable, Array]] = field(default_factory=dict)
    """By node id, the constants that its latest decomposition made and still needs."""
    arguments: dict[int, Operand] = field(default_factory=dict)
    """What the caller of a nested graph has said of the inputs that the file leaves untyped."""
    untyped_by: str | None = None
    """The unsupported node that keeps the caller from saying so."""
    results: dict[Hashable, Any] = field(default_factory=dict)
    """What the graph gives a caller, by the shapes of its arguments."""
    stateful: bool | None = None


_memos: WeakKeyDictionary[Graph, Memo] = WeakKeyDictionary()


def memo(graph: Graph) -> Memo:
    return _memos.get(graph) or _memos.setdefault(graph, Memo())
