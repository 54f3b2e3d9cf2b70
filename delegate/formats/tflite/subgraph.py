"""Turns one TFLite subgraph into a Graph, in which every tensor is written once."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from delegate.errors import ModelError, UnsupportedError
from delegate.formats.tflite.blockwise import on_blocks
from delegate.formats.tflite.operators import CONVERTERS
from delegate.formats.tflite.schema import (
    NEWER_FIELDS,
    OPERATORS,
    TABLES,
    Record,
    Table,
    schema,
    snake_case,
)
from delegate.formats.tflite.source import Source
from delegate.formats.tflite.tensors import Blocks, TensorReader, ints, text
from delegate.graph.graph import Graph, Node, describe
from delegate.graph.host.custom import COMPILERS, Custom, CustomOps, already_compiled, with_options
from delegate.graph.host.resources import Variable
from delegate.graph.scopes import module_of
from delegate.ir.model import Operation
from delegate.ir.tensors import Operand
from delegate.ops.base import Op, UnknownOp
from delegate.text import printable, quoted


class Code:
    """An entry of the file's table of operators."""

    def __init__(self, code: Table) -> None:
        # Old files have only the deprecated field, and new ones cap it at 127.
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        self.is_custom = number == schema.BuiltinOperator.CUSTOM
        builtin = OPERATORS.get(number, f"BUILTIN_{number}")
        self.name = text(code.customCode) if self.is_custom else builtin
        self.has_newer_fields: bool = code.has_newer_fields


@dataclass(frozen=True)
class TfliteFile:
    """What the subgraphs of one file share."""

    content: bytes
    codes: Sequence[Code]
    reader: TensorReader
    graph: Callable[[int], Graph]
    custom_ops: CustomOps
    entries: frozenset[int]
    """The graphs that a user may run."""
    resources: dict[tuple[bytes, bytes], Variable] = field(default_factory=dict)


def import_subgraph(table: Table, index: int, first_id: int, file: TfliteFile) -> Graph:
    return _SubgraphImporter(table, file).graph(index, first_id)


class _SubgraphImporter:
    def __init__(self, subgraph: Table, file: TfliteFile) -> None:
        self._file = file
        self._operators = subgraph.operators or []
        self._count = len(subgraph.tensors or [])
        self._inputs = self._indices(ints(subgraph.inputs), "an input of the graph")
        self._outputs = self._indices(ints(subgraph.outputs), "an output of the graph")
        self._tensors: list[Operand] = []
        self._problems: dict[int, str] = {}
        self._tables = subgraph.tensors or []
        self._blocks: dict[int, Blocks] = {}
        self._handles: dict[int | None, Variable] = {}
        self._ranked = [tensor.hasRank for tensor in subgraph.tensors or []]
        self._versions: dict[int, int] = {}
        """For each variable tensor, the tensor that holds its latest value."""
        given = set(self._inputs)
        if len(given) != len(self._inputs):
            raise ModelError("the graph lists one tensor as two of its inputs")
        written = {index for operator in self._operators for index in ints(operator.outputs)}
        for index, tensor in enumerate(subgraph.tensors or []):
            try:
                self._read(index, tensor, index in given, index in written)
            except ModelError as error:
                raise ModelError(f"tensor {index} {quoted(text(tensor.name))}: {error}") from None
        constants = {index for index, tensor in enumerate(self._tensors) if tensor.data is not None}
        self._ready = given | constants | set(self._versions) | (self._problems.keys() - written)

    def graph(self, index: int, first_id: int) -> Graph:
        nodes = [self._node(*numbered) for numbered in enumerate(self._operators, first_id)]
        self._need(self._outputs)
        if index in self._file.entries:  # there is no node to mark as unsupported for these
            written = {output for node in nodes for output in node.operation.outputs}
            for output in self._outputs:
                if output in self._problems and output not in written:
                    raise UnsupportedError(f"the output {self._problems[output]}")
        return Graph(
            index,
            tuple(self._tensors),
            tuple(nodes),
            (*self._inputs, *self._versions),
            tuple(self._versions.get(i, i) for i in (*self._outputs, *self._versions)),
            variables=len(self._versions),
        )

    def _read(self, index: int, tensor: Table, is_input: bool, is_written: bool) -> None:
        reader = self._file.reader
        details = tensor.quantization.detailsType if tensor.quantization else None
        is_blockwise = details == schema.QuantizationDetails.BlockwiseQuantization
        try:
            if is_blockwise and not is_input and not is_written:
                operand, self._blocks[index] = reader.read_blocks(tensor, self._tables)
                self._tensors.append(operand)
                self._problems[index] = f"tensor {quoted(operand.name)} has blockwise quantization"
                return
            self._tensors.append(reader.read(tensor, is_input=is_input, is_written=is_written))
        except UnsupportedError as error:
            self._tensors.append(reader.placeholder(tensor))
            self._problems[index] = f"tensor {quoted(text(tensor.name))} {error}"
        else:
            if tensor.isVariable and not is_input:
                self._versions[index] = index

    def _node(self, node_id: int, operator: Table) -> Node:
        if operator.opcodeIndex >= len(self._file.codes):
            raise ModelError(
                f"node {node_id}: its operator code {operator.opcodeIndex} does not exist"
            )
        code = self._file.codes[operator.opcodeIndex]
        outputs = self._indices(ints(operator.outputs), f"an output of node {node_id}")
        name = self._tensors[outputs[0]].name if outputs else ""
        try:
            return Node(
                node_id,
                code.name,
                name,
                self._operation(operator, code, outputs),
                module=module_of(name),
            )
        except ModelError as error:
            raise ModelError(f"{describe(node_id, name, code.name)}: {error}") from None

    def _operation(self, operator: Table, code: Code, outputs: list[int]) -> Operation[int]:
        inputs = [None if index == -1 else index for index in ints(operator.inputs)]
        self._indices([index for index in inputs if index is not None], "an input")
        steps = self._indices(ints(operator.intermediates), "an intermediate")
        source = Source(
            None,
            list(inputs),
            list(outputs),
            self._tensors,
            [self._tensors[index] for index in steps],
            self._file.graph,
            self._file.resources,
            self._handles,
        )
        try:
            op = self._convert(operator, code, source)
            self._need(i for i in source.inputs if i is not None and i < self._count)
        except UnsupportedError as error:
            op = UnknownOp(unknown_name=code.name, problem=str(error))
            source = Source(None, [i for i in inputs if i in self._ready], outputs, self._tensors)
        reads = tuple(i if i is None else self._versions.get(i, i) for i in source.inputs)
        self._versions.update((i, new) for i, new in source.updated.items() if i in self._versions)
        return Operation(op, reads, tuple(map(self._write, source.outputs)))

    def _convert(self, operator: Table, code: Code, source: Source) -> Op:
        function = self._file.custom_ops.get(code.name)
        converter = CONVERTERS.get(code.name)
        if function is None and (converter is None or converter.custom != code.is_custom):
            if code.is_custom:
                raise UnsupportedError(_no_custom_kernel(code.name))
            raise UnsupportedError(f"there is no kernel for {code.name}")
        takes_blocks = not function and code.name in ("FULLY_CONNECTED", "EMBEDDING_LOOKUP")
        weights = source.inputs[1] if len(source.inputs) > 1 else None
        blocks = self._blocks.get(weights) if takes_blocks and weights is not None else None
        for position, index in enumerate((*source.inputs, *source.outputs)):
            if index in self._problems and not (blocks and position == 1):
                raise UnsupportedError(self._problems[index])
        if function:
            options = self._custom_options(operator) if code.is_custom else _fields(operator)
            return Custom(
                function=with_options(function, options),
                given=tuple(i if i is None else self._tensors[i] for i in source.inputs),
                declared=tuple(self._tensors[index].type for index in source.outputs),
                unranked=tuple(
                    not (self._ranked[index] or self._tensors[index].rank)
                    for index in source.outputs
                ),
            )
        assert converter
        if code.has_newer_fields or _has_newer_fields(operator):
            raise UnsupportedError(f"it {NEWER_FIELDS}")
        if converter.custom:
            source.options = self._custom_options(operator)
        elif converter.options:
            source.options = _options(operator, TABLES[converter.options])
        op = converter.convert(source)
        return on_blocks(op, source, blocks) if blocks else op

    def _custom_options(self, operator: Table) -> bytes:
        if (start := operator.largeCustomOptionsOffset) > 1:  # stored after the flatbuffer
            if (end := start + operator.largeCustomOptionsSize) > len(self._file.content):
                raise ModelError("its options lie past the end: the file is cut short")
            return self._file.content[start:end]
        return b"" if operator.customOptions is None else bytes(operator.customOptions)

    def _write(self, index: int) -> int:
        if index in self._versions:
            self._tensors.append(self._tensors[index])
            self._versions[index] = len(self._tensors) - 1
            index = self._versions[index]
        elif index in self._ready:
            raise ModelError(f"tensor {index} {quoted(self._tensors[index].name)} is written twice")
        self._ready.add(index)
        return index

    def _indices(self, indices: list[int], what: str) -> list[int]:
        for index in indices:
            if not 0 <= index < self._count:
                raise ModelError(f"{what} is tensor {index}, which does not exist")
        return indices

    def _need(self, indices: Iterable[int]) -> None:
        for index in indices:
            if index not in self._ready:
                raise ModelError(
                    f"tensor {index} {quoted(self._tensors[index].name)} is read,"
                    " but has no data and is not written before"
                )


def _tables(operator: Table) -> list[Table]:
    return [table for table in (operator.builtinOptions, operator.builtinOptions2) if table]


def _options(operator: Table, kind: type[Record]) -> Table:
    """Without a table of that kind, LiteRT takes each option as zero, not as its default."""
    for table in _tables(operator):
        if isinstance(table, kind):
            return table
    return kind(**{field.name: 0 for field in kind.layout if field.default})


def _has_newer_fields(operator: Table) -> bool:
    return (
        operator.builtinOptionsType >= len(vars(schema.BuiltinOptions))
        or operator.builtinOptions2Type >= len(vars(schema.BuiltinOptions2))
        or any(table.has_newer_fields for table in (operator, *_tables(operator)))
    )


def _fields(operator: Table) -> dict[str, object]:
    """A builtin's options, under the names that they have in schema.fbs."""
    return {
        snake_case(name): value
        for table in _tables(operator)
        for name, value in vars(table).items()
    }


def _no_custom_kernel(name: str) -> str:
    if name in COMPILERS:
        return already_compiled(name)
    return f"there is no kernel for the custom op {printable(name)}; give one in custom_ops"
