"""Joins fragments into an AcceleratorModel, with the map from its operations to source nodes."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from delegate.graph.fragment import Fragment
from delegate.graph.graph import Graph, Node
from delegate.graph.shape_inference import ShapeInference
from delegate.graph.value import Padded, Reordered, Value, reshape_target
from delegate.ir.insertion import Insertion, Purpose
from delegate.ir.layout import NEW, Layout, OperandForm, arranged_values, own_order
from delegate.ir.model import AcceleratorModel, Operation
from delegate.ir.tensors import Operand
from delegate.ops.quantization import Bitcast
from delegate.ops.shapes import Reshape
from delegate.ops.unary import Cast


@dataclass(frozen=True, slots=True)
class Origin:
    """The source nodes of one operation, and why it was inserted if it was."""

    nodes: tuple[int, ...]
    inserted: Insertion | None


@dataclass(frozen=True)
class LoweredPartition:
    model: AcceleratorModel
    op_map: tuple[Origin, ...]
    """One entry for each of the model's operations."""
    inputs: tuple[int, ...]
    """The graph's tensors that are the model's inputs."""
    outputs: tuple[int, ...]
    keys: tuple[Hashable, ...] = ()
    """For each operation, the key of its first output, by which its step is known."""
    layouts: tuple[Layout, ...] = ()
    """That of each input. A tensor that is read in several is several inputs."""
    forms: Mapping[int, OperandForm] = field(default_factory=dict)
    """For each of the graph's tensors that the model writes, its operand, and the way back from
    that to the graph's layout and type. The float tensors inside a fused group are not there."""

    @property
    def nodes(self) -> list[int]:
        return self.nodes_of(range(len(self.op_map)))

    def nodes_of(self, operations: Iterable[int]) -> list[int]:
        """The source nodes of those operations. An index that the model lacks has none."""
        known = (index for index in operations if 0 <= index < len(self.op_map))
        return sorted({node for index in known for node in self.op_map[index].nodes})


def graph_of(model: AcceleratorModel, op_map: Iterable[Origin]) -> Graph:
    """The model as a graph again. The keys of its values are the indices of its operands."""
    nodes = tuple(
        Node(
            position,
            operation.op,
            "",
            replace(operation, inserted=origin.inserted),
            origins=frozenset(origin.nodes),
        )
        for position, (operation, origin) in enumerate(zip(model.operations, op_map, strict=True))
    )
    return Graph(0, model.operands, nodes, model.inputs, model.outputs)


def build(
    fragments: Iterable[Fragment],
    inference: ShapeInference,
    is_output: Callable[[int], bool],
    stored_as: Mapping[int, tuple[Hashable, Layout]],
) -> LoweredPartition:
    """Links the fragments into one model.

    `stored_as` has the key and the layout of each tensor that is written in another form.
    """
    linker = _Linker(inference)
    for fragment in fragments:
        linker.add(fragment)
    return linker.finish(is_output, stored_as)


class _Input(NamedTuple):
    tensor: int
    """Its index in the graph."""
    operand: int
    """Its index in the model."""
    layout: Layout


class _Linker:
    """Numbers the operands and operations of one model."""

    def __init__(self, inference: ShapeInference) -> None:
        self._inference = inference
        self._operands: list[Operand] = []
        self._indices: dict[Hashable, int] = {}
        """The index of each operand, by its `_identity`."""
        self._inputs: list[_Input] = []
        self._operations: list[Operation[int]] = []
        self._origins: dict[Hashable, tuple[set[int], Insertion | None]] = {}
        """The source nodes of each operation and why it was inserted, by its first output's key."""
        self._written: dict[Hashable, Value] = {}
        """The form in which each tensor is first written."""

    def add(self, fragment: Fragment) -> None:
        """An operation that several fragments have is made once, and belongs to all their nodes."""
        for step in _with_conversions(fragment.steps, self._written):
            key = step.outputs[0].key
            if key not in self._origins:
                self._add_operation(step)
                self._origins[key] = (set(), step.inserted)
            nodes, _ = self._origins[key]
            nodes.update(fragment.nodes)

    def finish(
        self, is_output: Callable[[int], bool], stored_as: Mapping[int, tuple[Hashable, Layout]]
    ) -> LoweredPartition:
        forms = self._forms(stored_as)
        outputs = tuple(filter(is_output, forms))
        model = AcceleratorModel(
            tuple(self._operands),
            tuple(self._operations),
            tuple(given.operand for given in self._inputs),
            tuple(forms[tensor].operand for tensor in outputs),
        )
        return LoweredPartition(
            model,
            op_map=tuple(Origin(tuple(sorted(ids)), why) for ids, why in self._origins.values()),
            inputs=tuple(given.tensor for given in self._inputs),
            outputs=outputs,
            keys=tuple(self._origins),
            layouts=tuple(given.layout for given in self._inputs),
            forms=forms,
        )

    def _forms(self, stored_as: Mapping[int, tuple[Hashable, Layout]]) -> dict[int, OperandForm]:
        declared = self._inference.tensors
        places: dict[int, tuple[Hashable, Layout]] = {
            key: (key, own_order(declared[key].rank))
            for key in self._written
            if isinstance(key, int)
        }
        places.update(stored_as)
        forms = {}
        for tensor, (key, layout) in places.items():
            value = self._written[key]
            index = self._indices[_identity(value)]
            forms[tensor] = OperandForm(index, _padded(layout, value), declared[tensor].type)
        return forms

    def _add_operation(self, step: Operation[Value]) -> None:
        reads = tuple(value and self._read(value) for value in step.inputs)
        writes = tuple(self._add_operand(value, value.operand) for value in step.outputs)
        self._operations.append(Operation(step.definition, reads, writes))
        for value in step.outputs:
            self._written.setdefault(_tensor(value), value)

    def _add_operand(self, value: Value, operand: Operand) -> int:
        index = len(self._operands)
        self._indices[_identity(value)] = index
        self._operands.append(operand)
        return index

    def _read(self, value: Value) -> int:
        """The value's operand. One that is not there yet becomes a constant or an input."""
        if (identity := _identity(value)) in self._indices:
            return self._indices[identity]
        key = _tensor(value)
        tensor = key.key if isinstance(key, Reordered) else key
        if not isinstance(tensor, int):  # a constant that a rule has made
            return self._add_operand(value, value.operand)
        source = self._inference.constant(tensor)
        layout = key.layout if isinstance(key, Reordered) else own_order(source.rank)
        layout = _padded(layout, value)
        if source.data is None:
            index = self._add_operand(value, value.operand)
            self._inputs.append(_Input(tensor, index, layout))
            return index
        data = source.data if value.key == tensor else arranged_values(source.data, layout)
        return self._add_operand(value, replace(value.operand, data=data))


def _identity(value: Value) -> Hashable:
    """What values must share to be one operand."""
    return value.key, value.type.quantization, value.type.dtype


def _padded(layout: Layout, value: Value) -> Layout:
    return (NEW,) * (value.operand.rank - len(layout)) + layout


def _tensor(value: Value) -> Hashable:
    """The key that all forms of a value have in common."""
    return value.key.key if isinstance(value.key, Padded) else value.key


def _with_conversions(
    steps: Iterable[Operation[Value]], written: Mapping[Hashable, Value]
) -> Iterator[Operation[Value]]:
    """The steps, each after a RESHAPE of any input that has been written at another rank, and a
    BITCAST or a CAST of any that has been written with another quantization or type."""
    for step in steps:
        inputs = list(step.inputs)
        for position, value in enumerate(step.inputs):
            if value is None:
                continue
            source = written.get(_tensor(value), value)
            if source is value or _identity(source) == _identity(value):
                continue
            kind = source.type.with_shape(value.shape)
            as_written = Value(value.key, replace(value.operand, type=kind))
            if source.key != value.key:
                yield Operation(
                    Reshape(),
                    (source, reshape_target(value.type.shape)),
                    (as_written,),
                    Insertion(Purpose.OTHER_RANK),
                )
            if kind.dtype != value.dtype:
                recast = Value(("retyped", _identity(value)), value.operand)
                inputs[position] = recast
                yield Operation(
                    Cast(), (as_written,), (recast,), Insertion(Purpose.OTHER_INDEX_TYPE)
                )
            elif kind.quantization != value.type.quantization:
                recast = Value(("relabelled", _identity(value)), value.operand)
                inputs[position] = recast
                op = Bitcast(width=value.type.dtype.itemsize)
                yield Operation(op, (as_written,), (recast,), Insertion(Purpose.OTHER_SCALES))
        yield step if tuple(inputs) == step.inputs else replace(step, inputs=tuple(inputs))


def side_by_side(models: Sequence[AcceleratorModel]) -> AcceleratorModel:
    """One model that holds all of these, sharing nothing, so that one query covers them."""
    if len(models) == 1:
        return models[0]
    operands: list[Operand] = []
    operations: list[Operation[int]] = []
    inputs: list[int] = []
    outputs: list[int] = []
    for model in models:
        base = len(operands)
        operands += model.operands
        inputs += (base + index for index in model.inputs)
        outputs += (base + index for index in model.outputs)
        for operation in model.operations:
            reads = tuple(None if index is None else base + index for index in operation.inputs)
            operations.append(
                Operation(operation.definition, reads, tuple(base + i for i in operation.outputs))
            )
    return AcceleratorModel(tuple(operands), tuple(operations), tuple(inputs), tuple(outputs))


def alone(step: Operation[Value]) -> AcceleratorModel:
    """A model of one operation. Its inputs are those that vary, each once."""
    operands: list[Operand] = []
    indices: dict[Hashable, int] = {}

    def index_of(x: Value) -> int:
        if x.key not in indices:
            indices[x.key] = len(operands)
            operands.append(x.operand)
        return indices[x.key]

    reads = tuple(x and index_of(x) for x in step.inputs)
    inputs = tuple(index for index, operand in enumerate(operands) if operand.data is None)
    outputs = tuple(range(len(operands), len(operands) + len(step.outputs)))
    operands += (replace(y.operand, data=None) for y in step.outputs)
    operation = Operation(step.definition, reads, outputs)
    return AcceleratorModel(tuple(operands), (operation,), inputs, outputs)
