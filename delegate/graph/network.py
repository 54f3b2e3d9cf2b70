"""A whole graph as a flat list of our own operations, as it is written to a file."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from delegate.graph.fragment import Fragment
from delegate.graph.value import Value
from delegate.ir.dims import Shape
from delegate.ir.model import AcceleratorModel, Operation
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Operand, TensorType
from delegate.ops.base import Inputs, Op

Traced = tuple[frozenset[int], Operation[Value]]
"""An operation, after the ids of its source nodes."""


@dataclass(frozen=True, eq=False)
class Network:
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    fragments: tuple[Fragment, ...]
    variables: int = 0
    """The number of variable tensors, which are the last inputs and outputs, as in a Graph."""

    def __iter__(self) -> Iterator[Traced]:
        return ((fragment.nodes, step) for fragment in self.fragments for step in fragment.steps)

    def with_steps(self, steps: Iterable[Traced]) -> "Network":
        return replace(self, fragments=tuple(Fragment(nodes, (step,)) for nodes, step in steps))

    def substituted(self, values: Mapping[Hashable, Value]) -> "Network":
        """With these values in place of those that have their keys."""

        def change(x: Value) -> Value:
            return values.get(x.key, x)

        fragments = tuple(fragment.with_values(change) for fragment in self.fragments)
        inputs, outputs = tuple(map(change, self.inputs)), tuple(map(change, self.outputs))
        return Network(inputs, outputs, fragments, self.variables)

    def readers(self) -> dict[Hashable, list[Operation[Value] | None]]:
        """By key. None stands for the caller, who reads the outputs."""
        found: dict[Hashable, list[Operation[Value] | None]] = {x.key: [None] for x in self.outputs}
        for _, step in self:
            for x in step.reads:
                found.setdefault(x.key, []).append(step)
        return found

    @staticmethod
    def of(
        model: AcceleratorModel, origins: Iterable[tuple[Iterable[int], str | None]]
    ) -> "Network":
        """`origins` has each operation's nodes, and why it was inserted. Keys are operand
        indices."""
        values = [Value(*numbered) for numbered in enumerate(model.operands)]
        fragments = []
        for operation, (nodes, why) in zip(model.operations, origins, strict=True):
            inputs = tuple(None if i is None else values[i] for i in operation.inputs)
            outputs = tuple(values[i] for i in operation.outputs)
            step = Operation(operation.definition, inputs, outputs, why)
            fragments.append(Fragment(frozenset(nodes), (step,)))
        edges = (tuple(values[i] for i in side) for side in (model.inputs, model.outputs))
        return Network(next(edges), next(edges), tuple(fragments))

    def as_model(self) -> tuple[AcceleratorModel, dict[Hashable, int]]:
        """The model, and the index of each key's operand."""
        indices: dict[Hashable, int] = {}
        operands: list[Operand] = []

        def index(x: Value) -> int:
            if x.key not in indices:
                indices[x.key] = len(operands)
                operands.append(x.operand)
            return indices[x.key]

        inputs = tuple(map(index, self.inputs))
        operations = tuple(
            Operation(
                s.definition, tuple(x and index(x) for x in s.inputs), (*map(index, s.outputs),)
            )
            for _, s in self
        )
        outputs = tuple(map(index, self.outputs))
        return AcceleratorModel(tuple(operands), operations, inputs, outputs), indices


class Control(Op):
    """TFLite's own form of a host op: control flow, or an access to a resource variable."""

    operator: str
    types: tuple[TensorType, ...] = ()
    """Those of its outputs."""
    graphs: tuple[tuple[str, Network], ...] = ()
    """The graphs that it calls, each after the field of its options that names it."""
    variable: str = ""

    @property
    def op_name(self) -> str:
        return self.operator

    def refusal(self, inputs: Inputs, outputs: object) -> None:
        return None

    def output_types(self, *inputs: Operand) -> list[TensorType]:
        return list(self.types)

    def infer(self, env: ShapeEnv, *inputs: Operand) -> list[Shape]:
        return [kind.shape for kind in self.types]
