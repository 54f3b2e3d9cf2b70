"""Rewrites of a TFLite model that keep its meaning."""

from copy import deepcopy
from functools import partial
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

_DTYPES = {number: name.lower() for name, number in vars(schema.TensorType).items()}


def edited(model, edit):
    """The model's bytes after `edit` has changed its unpacked form."""
    content = model if isinstance(model, bytes) else Path(model).read_bytes()
    unpacked = schema.ModelT.InitFromPackedBuf(content)
    edit(unpacked)
    builder = flatbuffers.Builder(len(content))
    builder.Finish(unpacked.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def with_inner_outputs(model):
    """Every tensor that the main graph computes, but from constants alone, becomes an output."""

    def expose(unpacked):
        graph = unpacked.subgraphs[0]
        fixed = {index for index, _, _ in _constants(unpacked)}
        varying = [op for op in graph.operators if not fixed.issuperset(op.inputs)]
        written = [int(index) for op in varying for index in op.outputs]
        graph.outputs = [i for i in written if graph.tensors[i].type != schema.TensorType.RESOURCE]
        unpacked.signatureDefs = None

    return edited(model, expose)


def each_hybrid_node(model):
    """A model of each float node with 8-bit weights, and the name of the tensor that it reads."""
    graph = schema.ModelT.InitFromPackedBuf(Path(model).read_bytes()).subgraphs[0]

    def isolate(unpacked, position):
        graph = unpacked.subgraphs[0]
        op = graph.operators[position]
        graph.operators, graph.inputs, graph.outputs = [op], op.inputs[:1], op.outputs
        unpacked.signatureDefs = None

    for position, op in enumerate(graph.operators):
        if [_DTYPES[graph.tensors[i].type] for i in op.inputs[:2]] == ["float32", "int8"]:
            yield (
                edited(model, partial(isolate, position=position)),
                graph.tensors[op.inputs[0]].name.decode(),
            )


def with_unknown_dims(model, rng):
    """About two in three of the inputs' dims are marked as unknown."""

    def forget(unpacked):
        graph = unpacked.subgraphs[0]
        for index in graph.inputs:
            tensor = graph.tensors[index]
            known = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
            tensor.shapeSignature = [-1 if rng.random() < 2 / 3 else n for n in known]

    return edited(model, forget)


def with_constants_as_inputs(model):
    """The model with the main graph's constants as further inputs, and their values by name."""
    values = {}

    def expose(unpacked):
        graph = unpacked.subgraphs[0]
        for index, tensor, data in _constants(unpacked):
            values[tensor.name.decode()] = data
            graph.inputs, tensor.buffer = [*graph.inputs, index], 0

    return edited(model, expose), values


def with_float_weights(model):
    """Each quantized 8-bit constant is replaced by the real values that it stands for."""

    def dequantize(unpacked):
        for _, tensor, data in _constants(unpacked):
            given = tensor.quantization
            if data.itemsize > 1 or given is None or given.scale is None:
                continue
            if not given.zeroPoint.any():  # old converters called int8 weights uint8
                data = data.view(np.int8)
            shape = [-1] + [1] * (data.ndim - 1 - given.quantizedDimension)
            real = (data - given.zeroPoint.reshape(shape)) * given.scale.reshape(shape)
            unpacked.buffers[tensor.buffer].data = real.astype(np.float32).ravel().view(np.uint8)
            tensor.type, tensor.quantization = schema.TensorType.FLOAT32, None

    return edited(model, dequantize)


def _constants(unpacked):
    for index, tensor in enumerate(unpacked.subgraphs[0].tensors):
        data = unpacked.buffers[tensor.buffer].data
        is_plain = _DTYPES[tensor.type] != "int4" and tensor.sparsity is None
        if data is not None and len(data) and is_plain:
            yield index, tensor, data.view(_DTYPES[tensor.type]).reshape(tensor.shape)


def with_a_product_for_each_column(model):
    """An integer BATCH_MATMUL with a scale per column becomes one product for each, and their
    concatenation. LiteRT would read such scales as 0."""

    def split(unpacked):
        graph, operators = unpacked.subgraphs[0], []
        constants = {index: data for index, _, data in _constants(unpacked)}
        for op in graph.operators:
            if isinstance(op.builtinOptions, schema.BatchMatMulOptionsT):
                a, b = (graph.tensors[i] for i in op.inputs)
                if a.type != schema.TensorType.FLOAT32 and len(b.quantization.scale) > 1:
                    operators += _by_column(unpacked, op, constants[op.inputs[1]])
                    continue
            operators.append(op)
        graph.operators = operators

    return edited(model, split)


def _by_column(unpacked, op, weights):
    tensors, products = unpacked.subgraphs[0].tensors, []
    whole = tensors[op.inputs[1]].quantization
    columns = np.split(weights, len(whole.scale), whole.quantizedDimension)
    for column, scale in zip(columns, whole.scale, strict=True):
        right, out, product = map(deepcopy, (tensors[op.inputs[1]], tensors[op.outputs[0]], op))
        right.shape, right.buffer = column.shape, len(unpacked.buffers)
        right.quantization = schema.QuantizationParametersT(scale=[scale], zeroPoint=[0])
        out.shape, out.shapeSignature = [*out.shape[:-1], 1], None
        unpacked.buffers.append(schema.BufferT(data=column.ravel().view(np.uint8)))
        product.inputs, product.outputs = [op.inputs[0], len(tensors)], [len(tensors) + 1]
        tensors += [right, out]
        products.append(product)
    code = schema.BuiltinOperator.CONCATENATION
    unpacked.operatorCodes.append(schema.OperatorCodeT(code, builtinCode=code))
    join = schema.OperatorT(
        opcodeIndex=len(unpacked.operatorCodes) - 1,
        inputs=[product.outputs[0] for product in products],
        outputs=op.outputs,
        builtinOptionsType=schema.BuiltinOptions.ConcatenationOptions,
        builtinOptions=schema.ConcatenationOptionsT(axis=-1),
    )
    return [*products, join]
