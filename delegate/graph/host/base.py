"""Ops that the session runs itself, because they touch state, call graphs or call the user."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, ClassVar, Literal, Protocol, Self

from delegate.device.protocol import Reason
from delegate.errors import UnsupportedError
from delegate.graph.graph import Graph, Node
from delegate.graph.memo import memo
from delegate.ir.dims import Shape
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Array, Operand
from delegate.kernels.context import PrepareContext
from delegate.ops.base import Inputs, Op


class HostContext(Protocol):
    """One run of a session."""

    variables: dict[Hashable, Any]
    """The state, which is kept if the run succeeds. Values are replaced, never changed in place."""

    def call(self, graph: Graph, arguments: Sequence[Array]) -> list[Array]:
        """Runs a graph."""

    def count_iteration(self) -> None:
        """Raises OpError once the run's loops have gone on for too long."""


class RankInDoubtError(UnsupportedError):
    """An op's outputs would be one of these, which differ in rank."""

    def __init__(self, message: str, candidates: Sequence[list[Operand]]) -> None:
        super().__init__(message)
        self.candidates = candidates


class HostOp(Op):
    """No device is asked about one, and none is folded. It is not part of the vocabulary."""

    placement: ClassVar[Literal["host", "cpu"]] = "host"
    reason: ClassVar[Reason]
    repeats: ClassVar[bool] = False
    """Whether it is a loop."""

    @property
    def op_name(self) -> str:
        return type(self).__name__

    def run(self, context: HostContext, *inputs: Any, **named: Any) -> Sequence[Array]:
        raise NotImplementedError

    @property
    def has_effects(self) -> bool:
        """Whether it reads or changes anything but its operands."""
        return True

    @property
    def callees(self) -> Sequence[Graph]:
        return ()

    def with_callees(self, change: Callable[[Graph], Graph]) -> Self:
        """The same op, calling other graphs."""
        return self

    def calls(self, inputs: Inputs) -> Sequence[tuple[Graph, Sequence[Shape]]]:
        """The graphs that it may call with these inputs, each with shapes that cover the calls."""
        return ()

    def introduce(self, inputs: Inputs, pure: Collection[int]) -> None:
        """Tells its callees what the file does not. The inputs at `pure` never change."""

    def refusal(self, inputs: Inputs, outputs: Sequence[Operand]) -> str | None:
        return self.limitation(PrepareContext(inputs, outputs))


def as_declared(env: ShapeEnv, shape: Shape) -> Shape:
    """A shape that only the file tells. What it leaves open depends on data."""
    return tuple(dim if isinstance(dim, int) else env.unknown() for dim in shape)


def has_effects(node: Node) -> bool:
    op = node.operation.definition
    return isinstance(op, HostOp) and op.has_effects


def is_stateful(graph: Graph) -> bool:
    """Whether runs of the graph must take turns."""
    if (known := memo(graph)).stateful is None:
        known.stateful = bool(graph.variables) or any(map(has_effects, graph.nodes))
    return known.stateful


def callees_of(node: Node) -> Sequence[Graph]:
    op = node.operation.definition
    return op.callees if isinstance(op, HostOp) else ()
