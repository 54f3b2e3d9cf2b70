"""No field of a TFLite file is passed over, unless it cannot change what the model computes."""

import numpy as np
import pytest

from delegate import ModelError, Session, UnsupportedError
from delegate.formats import load_model
from delegate.formats.tflite.flatbuffer import pack, unpack
from delegate.formats.tflite.operators import CONVERTERS
from delegate.formats.tflite.schema import TABLES, Field, Record, schema
from delegate.testing import ModelBuilder
from tests.ops.draw import Draw
from tests.ops.test_cases import CASES
from tests.support.litert import LiteRt, assert_all_close

HARMLESS = {
    "It describes the model, and no kernel reads it": """
        Model.description Model.metadataBuffer SubGraph.name
        SubGraph.debugMetadataIndex Operator.debugMetadataIndex Operator.mutatingVariableInputs
        Operator.customOptionsFormat QuantizationParameters.min QuantizationParameters.max""",
    "The tensors' types and shapes say the same": """
        OperatorCode.version DepthwiseConv2DOptions.depthMultiplier PackOptions.valuesCount
        FullyConnectedOptions.quantizedBiasType ShapeOptions.outType UniqueOptions.idxOutType
        UnidirectionalSequenceLSTMOptions.diagonalRecurrentTensors""",
    "The tensors that need it are refused": """
        Model.externalBuffers Model.externalBufferGroups Tensor.variantTensors
        QuantizationParameters.details""",
    "The decomposition computes the same": """
        StableHLOCompositeOptions.name StableHLOCompositeOptions.version
        StableHLOCompositeOptions.compositeAttributesFormat""",
    "It asks only for a check on the order of the indices": "SparseToDenseOptions.validateIndices",
    "It is read where a file needs it, as none of these does": """
        Operator.largeCustomOptionsSize ReshapeOptions.newShape""",
}


def models():
    for case in CASES:
        outputs = case.build(draw := Draw(case.op, case.kind, np.random.default_rng(0)))
        yield draw.builder.build(*(outputs if isinstance(outputs, list) else [outputs]))
    b = ModelBuilder()
    x = b.input("x", [1], "bool")
    callee = b.subgraph()
    callee.output(callee.input("x", [1], "bool"))
    b.subgraph()
    b.node("CALL_ONCE", [], [], init_subgraph_index=2)
    b.resource("state")
    for op, inputs, options in [
        ("IF", [x, x], {"then_subgraph_index": 1, "else_subgraph_index": 1}),
        ("WHILE", [x], {"cond_subgraph_index": 1, "body_subgraph_index": 1}),
    ]:
        b.output(*b.node(op, inputs, [b.tensor([1], "bool")], **options))
    b.signature("main")
    yield b.build()


@pytest.mark.slow
def test_each_field_is_read_or_harmless(monkeypatch):
    files, read = list(models()), set()

    def noting(table, name):
        read.add(f"{type(table).__name__.removesuffix('T')}.{name}")
        return object.__getattribute__(table, name)

    monkeypatch.setattr(Record, "__getattribute__", noting, raising=False)
    for file in files:
        load_model(file)
    tables = {row.options for row in CONVERTERS.values() if row.options}
    tables |= {"Model", "SubGraph", "Operator", "OperatorCode", "Tensor", "QuantizationParameters"}
    fields = {f"{name}.{field.name}" for name in tables for field in TABLES[name].layout}
    assert fields - read == {field for group in HARMLESS.values() for field in group.split()}


def dense():
    b = ModelBuilder()
    return b.build(b.op("FULLY_CONNECTED", b.input("x", [1, 2]), np.eye(2, dtype="float32"), None))


def test_a_quantization_spec_is_refused():
    model = unpack(dense())
    model.subgraphs[0].operators[0].builtinOptions.quantSpec = [1, 2]
    with pytest.raises(UnsupportedError, match="quant_spec"):
        Session(pack(model))


@pytest.mark.parametrize("name", ["FullyConnectedOptions", "Operator", "Tensor"])
def test_a_field_from_a_later_schema_is_refused(name, monkeypatch):
    layout = TABLES[name].layout
    with monkeypatch.context() as patch:
        patch.setattr(
            TABLES[name], "layout", (*layout, Field(layout[-1].slot + 1, "new", "int8", 0))
        )
        patch.setitem(TABLES[name].defaults, "new", 0)
        model = unpack(dense())
        (graph,) = model.subgraphs
        for table in (graph.operators[0], graph.operators[0].builtinOptions, graph.tensors[1]):
            table.new = 1
        content = pack(model)
    with pytest.raises(UnsupportedError, match="newer than our TFLite schema"):
        Session(content)


@pytest.mark.parametrize("op", ["ADD", "SUB"])
def test_int16_arithmetic_without_an_options_table(op, npu):
    b = ModelBuilder()
    x, y = (b.input(name, [4096], "int16", scale=2.0**-n) for name, n in [("x", 10), ("y", 12)])
    model = unpack(b.build(b.op(op, x, y, scale=2.0**-10)))
    operator = model.subgraphs[0].operators[0]
    operator.builtinOptions, operator.builtinOptionsType = None, 0
    inputs = list(np.random.default_rng(0).integers(-9000, 9000, (2, 4096), np.int16))
    assert_all_close(Session(pack(model), npu).run(inputs), LiteRt(pack(model)).run(inputs))


def with_buffers_at_the_end(content):
    model, start, tail = unpack(content), 4096, b""
    for number, buffer in enumerate(model.buffers):
        if buffer.data is not None:
            model.buffers[number] = schema.BufferT(None, start + len(tail), buffer.data.size)
            tail += buffer.data.tobytes()
    return pack(model).ljust(start, b"\0") + tail


def test_buffers_may_lie_after_the_flatbuffer(npu):
    content, x = with_buffers_at_the_end(dense()), np.array([[3, 5]], np.float32)
    assert_all_close(Session(content, npu).run(x), [x])
    with pytest.raises(ModelError, match=r"cut short|past the end"):
        Session(content[:-1])
