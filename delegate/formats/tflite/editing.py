"""Small changes to a TFLite file's own tables, which keep each operator's number."""

from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np

from delegate.formats.tflite.flatbuffer import pack, unpack
from delegate.formats.tflite.schema import OPERATORS, Table, schema
from delegate.formats.tflite.tensors import text
from delegate.ir.tensors import Array

_STAND_IN = b"stand-in"


def operators_of(model: Table) -> list[Table]:
    """Graph by graph, as the nodes that are read from them are numbered."""
    return [operator for graph in model.subgraphs or () for operator in graph.operators or ()]


def op_name(model: Table, operator: Table) -> str:
    """Such as "CONV_2D", or a custom op's own name."""
    code = model.operatorCodes[operator.opcodeIndex]
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    if number == schema.BuiltinOperator.CUSTOM:
        return text(code.customCode)
    return OPERATORS.get(number, f"operator code {number}")


def resource_variables(model: Table) -> dict[tuple[bytes, bytes], list[Table]]:
    """For each variable's container and name, the tensors that are assigned to it."""
    variables: dict[tuple[bytes, bytes], list[Table]] = {}
    for graph in model.subgraphs:
        by_handle = {}
        for operator in graph.operators or ():
            name = op_name(model, operator)
            if name == "VAR_HANDLE":
                options = operator.builtinOptions or schema.VarHandleOptionsT()
                key = options.container or b"", options.sharedName or b""
                by_handle[int(operator.outputs[0])] = variables.setdefault(key, [])
            elif name == "ASSIGN_VARIABLE":
                handle, value = indices(operator.inputs)
                by_handle.get(handle, []).append(graph.tensors[value])
    return variables


def with_stand_ins(content: bytes, operators: Collection[int]) -> bytes:
    """With a custom op in place of each of those operators. Any compiler leaves it to the host."""
    if not operators:
        return content
    model = _editable(content)
    stand_in = _add_stand_in_code(model)
    every = operators_of(model)
    for position in operators:
        operator = every[position]
        operator.opcodeIndex = stand_in
        operator.builtinOptions = operator.builtinOptions2 = None
        operator.builtinOptionsType = operator.builtinOptions2Type = 0
        operator.intermediates = None
    return pack(model)


def with_first_operators(content: bytes, count: int) -> bytes:
    """Only for a compiler to look at: the rest of the last graph is one custom op."""
    model = _editable(content)
    graphs = []
    for graph in model.subgraphs:
        graphs.append(graph)
        if count < len(graph.operators or ()):
            _cut_short(graph, count, _add_stand_in_code(model))
            break
        count -= len(graph.operators or ())
    model.subgraphs = graphs
    model.signatureDefs = None
    return pack(model)


def _cut_short(graph: Table, count: int, stand_in: int) -> None:
    kept = graph.operators[:count]
    read = {index for operator in kept for index in indices(operator.inputs)}
    written = {index for operator in kept for index in indices(operator.outputs)}
    read_later = {
        index for operator in graph.operators[count:] for index in indices(operator.inputs)
    }
    result = schema.TensorT()
    result.type, result.shape, result.name = schema.TensorType.INT8, [1], _STAND_IN
    graph.tensors = [*graph.tensors, result]
    rest = schema.OperatorT()
    rest.opcodeIndex = stand_in
    rest.inputs = sorted(written & read_later)
    rest.outputs = [len(graph.tensors) - 1]
    graph.operators = [*kept, rest]
    graph.inputs = [index for index in indices(graph.inputs) if index in read]
    graph.outputs = [index for index in indices(graph.outputs) if index in written] + rest.outputs


def indices(vector: Array | None) -> list[int]:
    """A file may leave out a vector that is empty."""
    return [] if vector is None else list(map(int, vector))


def _add_stand_in_code(model: Table) -> int:
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
    code.customCode = _STAND_IN
    model.operatorCodes = [*(model.operatorCodes or ()), code]
    return len(model.operatorCodes) - 1


def with_tensor_names(content: bytes, names: Mapping[tuple[int, int], bytes | None]) -> bytes:
    """`names` goes by the index of a graph, and of a tensor in it."""
    if not names:
        return content
    model = _editable(content)
    for (graph, tensor), name in names.items():
        model.subgraphs[graph].tensors[tensor].name = name
    return pack(model)


def without_metadata(content: bytes, name: bytes) -> tuple[bytes, bytes | None]:
    """The file without that entry and without any attached files, and what the entry held."""
    model = _editable(content)
    held = None
    for entry in (entry for entry in model.metadata or () if entry.name == name):
        with suppress(IndexError):
            buffer = model.buffers[entry.buffer]
            if buffer.data is not None and not _is_a_tensors(model, entry.buffer):
                held, buffer.data = buffer.data.tobytes(), None
    model.metadata = [entry for entry in model.metadata or () if entry.name != name]
    return pack(model), held


def _is_a_tensors(model: Table, buffer: int) -> bool:
    graphs = model.subgraphs or ()
    return any(tensor.buffer == buffer for graph in graphs for tensor in graph.tensors or ())


def with_one_graph(content: bytes, index: int) -> bytes:
    """Only for a compiler to look at: what the graph calls is missing."""
    model = _editable(content)
    model.subgraphs = [model.subgraphs[index]]
    model.signatureDefs = None
    return pack(model)


def _editable(content: bytes) -> Table:
    """Data that lies behind the tables is drawn in, since packing them again would lose it."""
    model = unpack(content)
    for buffer in model.buffers or ():
        if buffer.offset > 1:
            buffer.data = np.frombuffer(
                content[buffer.offset : buffer.offset + buffer.size], np.uint8
            )
            buffer.offset = buffer.size = 0
    return model
