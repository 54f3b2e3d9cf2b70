"""Joins fragments into an AcceleratorModel, with the map from its operations to source nodes."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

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
    """`stored_as` has the key and the layout of each tensor that is not written just as it is."""
    operands: list[Operand] = []
    indices: dict[Hashable, int] = {}
    inputs: list[tuple[int, int, Layout]] = []
    operations: list[Operation[int]] = []
    written: dict[Hashable, Value] = {}
    writers: dict[Hashable, int] = {}
    owners: list[tuple[set[int], Insertion | None]] = []

    def add(value: Value, operand: Operand) -> int:
        indices[_identity(value)] = len(operands)
        operands.append(operand)
        return len(operands) - 1

    def read(value: Value) -> int:
        if (identity := _identity(value)) in indices:
            return indices[identity]
        key = _tensor(value)
        if not isinstance(tensor := key.key if isinstance(key, Reordered) else key, int):
            return add(value, value.operand)
        source = inference.constant(tensor)
        layout = key.layout if isinstance(key, Reordered) else own_order(source.rank)
        layout = _padded(layout, value)
        if source.data is None:
            inputs.append((tensor, len(operands), layout))
            return add(value, value.operand)
        data = source.data if value.key == tensor else arranged_values(source.data, layout)
        return add(value, replace(value.operand, data=data))

    for fragment in fragments:
        for step in _bridged(fragment.steps, written):
            key = step.outputs[0].key
            if key not in writers:
                writers[key] = len(operations)
                reads = tuple(value and read(value) for value in step.inputs)
                writes = tuple(add(value, value.operand) for value in step.outputs)
                operations.append(Operation(step.definition, reads, writes))
                owners.append((set(), step.inserted))
                for value in step.outputs:
                    written.setdefault(_tensor(value), value)
            owners[writers[key]][0].update(fragment.nodes)

    declared = inference.tensors
    places = {t: (t, own_order(declared[t].rank)) for t in written if isinstance(t, int)}
    forms = {
        t: OperandForm(
            indices[_identity(written[key])], _padded(layout, written[key]), declared[t].type
        )
        for t, (key, layout) in {**places, **stored_as}.items()
    }
    outputs = tuple(filter(is_output, forms))
    model = AcceleratorModel(
        tuple(operands),
        tuple(operations),
        tuple(index for _, index, _ in inputs),
        tuple(forms[tensor].operand for tensor in outputs),
    )
    op_map = tuple(Origin(tuple(sorted(nodes)), why) for nodes, why in owners)
    tensors = tuple(tensor for tensor, _, _ in inputs)
    layouts = tuple(layout for _, _, layout in inputs)
    return LoweredPartition(model, op_map, tensors, outputs, tuple(writers), layouts, forms)


def _identity(value: Value) -> Hashable:
    """What values must share to be one operand."""
    return value.key, value.type.quantization, value.type.dtype


def _padded(layout: Layout, value: Value) -> Layout:
    return (NEW,) * (value.operand.rank - len(layout)) + layout


def _tensor(value: Value) -> Hashable:
    """The key that all forms of a value have in common."""
    return value.key.key if isinstance(value.key, Padded) else value.key


def _bridged(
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
                inputs[position] = recast = Value(("retyped", _identity(value)), value.operand)
                yield Operation(
                    Cast(), (as_written,), (recast,), Insertion(Purpose.OTHER_INDEX_TYPE)
                )
            elif kind.quantization != value.type.quantization:
                inputs[position] = recast = Value(("relabelled", _identity(value)), value.operand)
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
