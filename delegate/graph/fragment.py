"""Operations together with the source nodes that they came from."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from delegate.graph.graph import Step
from delegate.graph.value import Value
from delegate.ir.model import Operation


@dataclass(frozen=True, slots=True)
class Fragment:
    """One way to run some source nodes, usually one. Models are linked from fragments alone, so
    no operation can lack an origin."""

    nodes: frozenset[int]
    steps: tuple[Operation[Value], ...]
    lowerings: tuple[str, ...] = ()
    """The names of those that made it, in the order that they were applied."""
    notes: tuple[str, ...] = ()
    """How its results can differ from the CPU path's. There are none if it is exact."""

    def __post_init__(self) -> None:
        if not self.nodes:
            raise ValueError("an operation must come from at least one source node")

    @property
    def graph_steps(self) -> list[Step]:
        return [Step.of(step, self.nodes) for step in self.steps]

    def with_values(self, change: Callable[[Value], Value]) -> "Fragment":
        steps = (
            Operation(
                step.definition,
                tuple(x and change(x) for x in step.inputs),
                tuple(map(change, step.outputs)),
                step.inserted,
            )
            for step in self.steps
        )
        return replace(self, steps=tuple(steps))
