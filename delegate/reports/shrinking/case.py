"""A graph with values for its inputs, and the parts that can be cut out of it."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from delegate.formats.tflite.writer import write
from delegate.graph.graph import Graph, Step
from delegate.graph.host.base import callees_of
from delegate.graph.host.resources import VarHandle
from delegate.graph.linking import model_of
from delegate.graph.value import Value
from delegate.ir.tensors import Array, Operand
from delegate.session.session import Session


@dataclass(frozen=True)
class Case:
    graph: Graph
    values: Mapping[Hashable, Array]
    """By key. It has those of the inputs, but for the variables."""

    @property
    def steps(self) -> Sequence[Step]:
        return self.graph.steps

    @property
    def arguments(self) -> Sequence[Value]:
        return self.graph.input_values[: len(self.graph.arguments)]

    @property
    def inputs(self) -> dict[str, Array]:
        return {f"input_{i}": self.values[x.key] for i, x in enumerate(self.arguments)}

    @cached_property
    def file(self) -> bytes:
        """It has no metadata, and no tensor of its main graph keeps its name."""
        names = {x.key: f"output_{i}" for i, x in enumerate(self.graph.output_values)}
        names |= {x.key: name for x, name in zip(self.arguments, self.inputs, strict=True)}
        renamed = {
            x.key: Value(x.key, replace(x.operand, name=names.get(x.key, "")))
            for x in self.graph.values
        }
        return b"".join(write(model_of(self.graph.substituted(renamed))))

    def traced(self) -> "Case":
        """With the value of every tensor, from a run on the CPU path."""
        state = self.graph.output_values[len(self.graph.results) :]
        computing = (step for step in self.steps if not isinstance(step.definition, VarHandle))
        written = [y for step in computing for y in step.outputs if y not in state]
        with Session(model_of(self.graph.with_results(written))) as session:
            arrays = session.run(list(self.inputs.values())).values()
        traced = {y.key: array for y, array in zip(written, arrays, strict=True)}
        return replace(self, values={**self.values, **traced})

    def part(self, positions: Sequence[int]) -> "Case":
        """Those steps of a traced case. Whatever else they read becomes an input."""
        chosen = {self.steps[position].id for position in positions}
        writers = (self.graph.writer(x) for i in positions for x in self.steps[i].reads)
        chosen.update(
            step.id for step in writers if step and isinstance(step.definition, VarHandle)
        )
        cut = Case(self.graph.part([step for step in self.steps if step.id in chosen]), self.values)
        sized = {x.key: self._at_its_traced_shape(x) for x in cut.arguments}
        return Case(cut.graph.substituted(sized), self.values)

    def callees(self) -> Iterator[Graph]:
        return (callee for node in self.graph.nodes for callee in callees_of(node))

    def _at_its_traced_shape(self, x: Value) -> Value:
        kind = x.type.with_shape(self.values[x.key].shape)
        return Value(x.key, Operand(kind, None, x.operand.name))
