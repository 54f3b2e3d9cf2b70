"""The graph: what readers give, rules rewrite, the planner places and writers store."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from delegate.graph.scopes import own_name
from delegate.graph.value import Value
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
    """An operator of a file, or one that a rule has made. It indexes the tensors of its graph."""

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
    origins: frozenset[int] = frozenset()
    """If a rule has made it, the ids of the source nodes whose work it does."""
    identity: Hashable = None
    """If a rule has made it, the `id` of its Step."""

    def with_originals(self, originals: tuple[OriginalNode, ...]) -> "Node":
        """It also gets the module and line of the first that has either."""
        known = (each for each in originals if each.module or each.source)
        first = next(known, OriginalNode(0, "", ""))
        return replace(self, originals=originals, module=first.module, source=first.source)

    def __str__(self) -> str:
        return describe(self.id, self.name, self.op) + (
            came_from(self.originals) or written_in(self.module, self.source)
        )


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Step(Operation[Value]):
    """A node as rules see it: with Values for its operands."""

    origins: frozenset[int]
    """The ids of the source nodes whose work it does."""
    id: Hashable = field(default_factory=object)
    """It lasts for as long as rewrites keep the step, even with other operands."""

    @staticmethod
    def of(operation: Operation[Value], origins: frozenset[int]) -> "Step":
        if isinstance(operation, Step):
            return replace(operation, origins=origins)
        definition, inserted = operation.definition, operation.inserted
        return Step(definition, operation.inputs, operation.outputs, inserted, origins=origins)

    def with_operands(self, change: Callable[[Value], Value]) -> "Step":
        inputs = tuple(None if x is None else change(x) for x in self.inputs)
        return replace(self, inputs=inputs, outputs=tuple(map(change, self.outputs)))


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in execution order. A graph never changes: a rewrite gives another.

    Of a graph that was read from a file, only the shapes of inputs and constants are to be trusted.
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
    keys: tuple[Hashable, ...] = ()
    """Each tensor's key, which lasts through rewrites. Without these, it is the tensor's index."""

    @staticmethod
    def of(
        inputs: Iterable[Value], steps: Iterable[Step], outputs: Iterable[Value], variables: int = 0
    ) -> "Graph":
        """Steps that write the same value are equal conversions, which are made only once."""
        indices: dict[Hashable, int] = {}
        tensors: list[Operand] = []

        def index(x: Value) -> int:
            if x.key not in indices:
                indices[x.key] = len(tensors)
                tensors.append(x.operand if x.data is None else replace(x.operand, data=x.data))
            return indices[x.key]

        given, results = tuple(map(index, inputs)), tuple(map(index, outputs))
        nodes: list[Node] = []
        writers: dict[int, int] = {}
        for step in steps:
            reads = tuple(None if x is None else index(x) for x in step.inputs)
            writes = tuple(map(index, step.outputs))
            if writes and (first := writers.setdefault(writes[0], len(nodes))) < len(nodes):
                nodes[first] = replace(nodes[first], origins=nodes[first].origins | step.origins)
                continue
            operation = Operation(step.definition, reads, writes, step.inserted)
            name = tensors[writes[0]].name if writes else ""
            nodes.append(
                Node(len(nodes), step.op, name, operation, origins=step.origins, identity=step.id)
            )
        keys = tuple(indices)
        return Graph(0, tuple(tensors), tuple(nodes), given, results, variables, keys=keys)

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

    @cached_property
    def values(self) -> tuple[Value, ...]:
        """One for each tensor."""
        return tuple(map(Value, self.keys or range(len(self.tensors)), self.tensors))

    @property
    def input_values(self) -> tuple[Value, ...]:
        return tuple(self.values[index] for index in self.inputs)

    @property
    def output_values(self) -> tuple[Value, ...]:
        return tuple(self.values[index] for index in self.outputs)

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        """One for each node."""
        return tuple(map(self._step, self.nodes))

    def writer(self, x: Value) -> Step | None:
        """None for an input or a constant."""
        return self._writers.get(x.key)

    def readers(self, x: Value) -> Sequence[Step]:
        """A step that reads it twice comes twice."""
        return self._readers.get(x.key, ())

    def is_output(self, x: Value) -> bool:
        return any(self.values[index].key == x.key for index in self.outputs)

    def with_steps(self, steps: Iterable[Step]) -> "Graph":
        return Graph.of(self.input_values, steps, self.output_values, self.variables)

    def with_results(self, results: Iterable[Value]) -> "Graph":
        """With other outputs for the caller. The variables stay."""
        state = self.output_values[len(self.results) :]
        return Graph.of(self.input_values, self.steps, (*results, *state), self.variables)

    def substituted(self, values: Mapping[Hashable, Value]) -> "Graph":
        """With these values in place of those that have their keys."""
        if not values:
            return self

        def changed(x: Value) -> Value:
            return values.get(x.key, x)

        steps = (step.with_operands(changed) for step in self.steps)
        inputs, outputs = map(changed, self.input_values), map(changed, self.output_values)
        return Graph.of(inputs, steps, outputs, self.variables)

    def part(self, steps: Sequence[Step]) -> "Graph":
        """Those steps alone. What else they read becomes an input, and what none of them reads an
        output."""
        written = {y.key: y for step in steps for y in step.outputs}
        read = {x.key: x for step in steps for x in step.reads if not x.is_constant}
        variables = zip(
            self.input_values[len(self.arguments) :],
            self.output_values[len(self.results) :],
            strict=True,
        )
        state = {old: new for old, new in variables if old.key in read}
        state_keys = {x.key for x in (*state, *state.values())}
        inputs = [x for key, x in read.items() if key not in written and key not in state_keys]
        outputs = [y for key, y in written.items() if key not in read and key not in state_keys]
        return Graph.of((*inputs, *state), steps, (*outputs, *state.values()), len(state))

    def __str__(self) -> str:
        def typed(indices: Iterable[int]) -> str:
            return ", ".join(f"%{index}: {self.tensors[index].type}" for index in indices)

        lines = [f"graph({typed(self.inputs)})"]
        for node in self.nodes:
            operation = node.operation
            inputs = ", ".join("none" if i is None else f"%{i}" for i in operation.inputs)
            line = f"  {typed(operation.outputs)} = {printable(node.op)}({inputs})"
            if node.origins:
                line += f"  # from {', '.join(map(str, sorted(node.origins)))}"
            if operation.inserted:
                line += f", for {operation.inserted}"
            lines.append(line)
        return "\n".join([*lines, f"  return {', '.join(f'%{i}' for i in self.outputs)}"])

    def _step(self, node: Node) -> Step:
        operation, values = node.operation, self.values
        return Step(
            operation.definition,
            tuple(None if index is None else values[index] for index in operation.inputs),
            tuple(values[index] for index in operation.outputs),
            operation.inserted,
            origins=node.origins or frozenset([node.id]),
            id=node.identity or node,
        )

    @cached_property
    def _writers(self) -> dict[Hashable, Step]:
        return {y.key: step for step in self.steps for y in step.outputs}

    @cached_property
    def _readers(self) -> dict[Hashable, list[Step]]:
        readers: dict[Hashable, list[Step]] = {}
        for step in self.steps:
            for x in step.reads:
                readers.setdefault(x.key, []).append(step)
        return readers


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


@dataclass(frozen=True)
class SramChoice:
    """What a compiler is to aim for. By default, that is speed."""

    sram_bytes: int | None = None
    least_sram: bool = False

    def as_options(self) -> dict[str, int | bool]:
        """Those that are set, as a device's `compile` takes them."""
        return {name: value for name, value in vars(self).items() if value}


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
    compile_options: SramChoice = SramChoice()
    """Those that its file records."""
    is_as_stored: bool = True
    """False if its graphs are no longer in the order of its file."""
    data_files: tuple[Path, ...] = ()
    """The other files that its weights were read from."""
    onnx: "OnnxSource | None" = field(default=None, repr=False)
    """The file, if it is an ONNX one."""


class OnnxSource(NamedTuple):
    read: Callable[[], bytes]
    """Raises ModelError if the file has changed since the model was read."""
    folder: Path | None
    """Where its external data is, if it was given by its path."""


class PixelScaling(NamedTuple):
    """An input's values are (pixel - mean) / std. Each has one value, or one for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


def written_in(module: str | None, source: str | None) -> str:
    """Where there is no line, the module comes from the name, and would only repeat it."""
    if not source:
        return ""
    return printable(f" in {module} at {source}" if module else f" at {source}")


def came_from(originals: Sequence[OriginalNode]) -> str:
    more = f" and {len(originals) - 3} more" if len(originals) > 3 else ""
    return f", from the original's {', '.join(map(str, originals[:3]))}{more}" if originals else ""


def describe(node_id: int, name: str, op: str) -> str:
    return f"node {node_id} {quoted(own_name(name))} ({printable(op)})"
