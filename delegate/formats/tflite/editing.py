"""Small changes to a TFLite file's own tables, which keep each operator's number."""

from collections.abc import Collection, Mapping

import numpy as np

from delegate.formats.tflite.flatbuffer import pack, unpack
from delegate.formats.tflite.schema import Table, schema

_STAND_IN = b"stand-in"


def operators_of(model: Table) -> list[Table]:
    """Graph by graph, as the nodes that are read from them are numbered."""
    return [operator for graph in model.subgraphs or () for operator in graph.operators or ()]


def with_stand_ins(content: bytes, operators: Collection[int]) -> bytes:
    """With a custom op in place of each of those operators. Any compiler leaves it to the host."""
    if not operators:
        return content
    model = _editable(content)
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
    code.customCode = _STAND_IN
    model.operatorCodes = [*model.operatorCodes, code]
    every = operators_of(model)
    for position in operators:
        operator = every[position]
        operator.opcodeIndex = len(model.operatorCodes) - 1
        operator.builtinOptions = operator.builtinOptions2 = None
        operator.builtinOptionsType = operator.builtinOptions2Type = 0
        operator.intermediates = None
    return pack(model)


def with_tensor_names(content: bytes, names: Mapping[tuple[int, int], bytes | None]) -> bytes:
    """`names` goes by the index of a graph, and of a tensor in it."""
    if not names:
        return content
    model = _editable(content)
    for (graph, tensor), name in names.items():
        model.subgraphs[graph].tensors[tensor].name = name
    return pack(model)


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
