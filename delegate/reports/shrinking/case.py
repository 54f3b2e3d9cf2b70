"""A network with values for its inputs, and the parts that can be cut out of it."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from delegate.formats.tflite.writer import write
from delegate.graph.graph import OriginalNode
from delegate.graph.network import Control, Network
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.ir.tensors import Array
from delegate.session.session import Session


@dataclass(frozen=True)
class Case:
    network: Network
    values: Mapping[Hashable, Array]
    """By key. It has those of the inputs, but for the variables."""

    @cached_property
    def steps(self) -> list[Operation[Value]]:
        return [step for _, step in self.network]

    @property
    def arguments(self) -> Sequence[Value]:
        return self.network.inputs[: len(self.network.inputs) - self.network.variables]

    @property
    def inputs(self) -> dict[str, Array]:
        return {f"input_{i}": self.values[x.key] for i, x in enumerate(self.arguments)}

    @cached_property
    def file(self) -> bytes:
        """It has no metadata, and no tensor of its main graph keeps its name."""
        network = self.network
        everything = (
            *network.inputs,
            *network.outputs,
            *(x for s in self.steps for x in (*s.reads, *s.outputs)),
        )
        names = {x.key: f"output_{i}" for i, x in enumerate(network.outputs)}
        names |= {x.key: name for x, name in zip(self.arguments, self.inputs, strict=True)}
        renamed = (
            Value(x.key, replace(x.operand, name=names.get(x.key, ""), data=x.data))
            for x in everything
        )
        network = network.substituted({x.key: x for x in renamed})
        return b"".join(write(network, {}, _no_originals))

    def traced(self) -> "Case":
        """With the value of every tensor, from a run on the CPU path."""
        network, count = self.network, self.network.variables
        state = network.outputs[len(network.outputs) - count :]
        kept = {x.key for x in state}
        written = [
            y
            for step in self.steps
            for y in step.outputs
            if y.key not in kept and step.op != "VAR_HANDLE"
        ]
        exposed = Case(replace(network, outputs=(*written, *state)), self.values)
        arrays = Session(exposed.file).run(self.inputs).values()
        return replace(
            self, values={**self.values, **{y.key: a for y, a in zip(written, arrays, strict=True)}}
        )

    def part(self, positions: Sequence[int]) -> "Case":
        """Those steps of a traced case. Whatever else they read becomes an input."""
        network, fragments = self.network, list(self.network)
        wanted = {x.key for i in positions for x in self.steps[i].reads}
        handles = (
            i
            for i, s in enumerate(self.steps)
            if s.op == "VAR_HANDLE" and s.outputs[0].key in wanted
        )
        chosen = [fragments[i] for i in sorted({*positions, *handles})]
        written = {y.key: y for _, step in chosen for y in step.outputs}
        read = {x.key: x for _, step in chosen for x in step.reads if not x.is_constant}
        first = len(network.inputs) - network.variables, len(network.outputs) - network.variables
        pairs = zip(network.inputs[first[0] :], network.outputs[first[1] :], strict=True)
        state = [(x, y) for x, y in pairs if x.key in read]
        is_state = {each.key for pair in state for each in pair}
        inputs = [
            Value(
                key,
                replace(
                    x.operand,
                    type=x.type.with_shape(self.values[key].shape),
                    data=None,
                    planned_shape=None,
                ),
            )
            for key, x in read.items()
            if key not in written and key not in is_state
        ]
        outputs = [y for key, y in written.items() if key not in read and key not in is_state]
        cut = Network(
            (*inputs, *(x for x, _ in state)), (*outputs, *(y for _, y in state)), (), len(state)
        )
        return Case(cut.with_steps(chosen).substituted({x.key: x for x in inputs}), self.values)

    def callees(self) -> Iterator[Network]:
        for step in self.steps:
            if isinstance(step.definition, Control):
                yield from (network for _, network in step.definition.graphs)


def _no_originals(ids: object) -> Sequence[OriginalNode]:
    return ()
