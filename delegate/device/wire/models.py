"""AcceleratorModels to and from their wire form."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

from delegate import extensions
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.device.wire.tensors import decode_array, decode_dtype, encode_dtype
from delegate.errors import ModelError
from delegate.ir import dims
from delegate.ir.model import AcceleratorModel, Operation
from delegate.ir.tensors import MAX_RANK, Array, Operand, Quantization, TensorType
from delegate.ops import OPS, Op
from delegate.ops.base import UnknownOp
from delegate.text import printable, quoted

MOST_INLINE_BYTES = 1024

_ATTRIBUTE_FIELDS = {bool: "flag", int: "integer", float: "real", str: "text"}


def encode_model(
    model: AcceleratorModel, digest: Callable[[Array], bytes], message: pb.Model
) -> dict[bytes, Array]:
    """Fills `message`, and returns the constants that it names by hash.

    The receiver validates a model. Only a fault that the wire cannot carry raises ModelError here.
    """
    try:
        return _encode_model(model, digest, message)
    except (KeyError, ValueError):
        model.validate()
        raise


def _encode_model(
    model: AcceleratorModel, digest: Callable[[Array], bytes], message: pb.Model
) -> dict[bytes, Array]:
    named = {}
    for operand in model.operands:
        data = operand.data
        if data is not None and (data.dtype, data.shape) != (operand.dtype, operand.shape):
            raise ValueError("a constant's bytes would be read as another type")
        encoded = message.operands.add(
            dtype=encode_dtype(operand.dtype),
            name=operand.name,
            planned_shape=operand.planned_shape,
        )
        for dim in operand.shape:
            if isinstance(dim, int):
                encoded.shape.add(size=dim)
            else:
                encoded.shape.add(symbol=str(dim))
        if quantization := operand.type.quantization:
            encoded.quantization.scales.extend(quantization.scales)
            encoded.quantization.zero_points.extend(quantization.zero_points)
            encoded.quantization.source_type = quantization.source_type
            if quantization.axis is not None:
                encoded.quantization.axis = quantization.axis
        if data is not None and data.nbytes <= MOST_INLINE_BYTES:
            encoded.data = data.tobytes()
        elif data is not None:
            encoded.sha256 = digest(data)
            named[encoded.sha256] = data
    for operation in model.operations:
        inputs = [-1 if index is None else index for index in operation.inputs]
        step = message.operations.add(op=operation.op, inputs=inputs, outputs=operation.outputs)
        for name, value in operation.attributes.items():
            _encode_attribute(value, step.attributes[name])
    message.inputs.extend(model.inputs)
    message.outputs.extend(model.outputs)
    return named


def named_sizes(message: pb.Model) -> dict[bytes, int]:
    """The bytes declared for each hash that a model names. Decoding checks the declarations."""
    return {
        operand.sha256: math.prod(dim.size for dim in operand.shape[:MAX_RANK])
        * decode_dtype(operand.dtype).itemsize
        for operand in message.operands
        if operand.HasField("sha256")
    }


def decode_model(
    message: pb.Model, constants: Mapping[bytes, bytes | bytearray]
) -> AcceleratorModel:
    """The model, not yet validated. `constants` holds the data for each hash that it names."""
    extensions.load()
    operands = []
    for index, operand in enumerate(message.operands):
        try:
            operands.append(_decode_operand(operand, constants))
        except ModelError as error:
            raise ModelError(f"operand {index}: {error}") from None
    operations = (
        Operation(
            _decode_op(step),
            tuple(None if i == -1 else i for i in step.inputs),
            tuple(step.outputs),
        )
        for step in message.operations
    )
    return AcceleratorModel(
        tuple(operands), tuple(operations), tuple(message.inputs), tuple(message.outputs)
    )


def _decode_operand(message: pb.Operand, constants: Mapping[bytes, bytes | bytearray]) -> Operand:
    shape = tuple(dims.symbol(e.symbol) if e.HasField("symbol") else e.size for e in message.shape)
    quantization = None
    if message.HasField("quantization"):
        given = message.quantization
        axis = given.axis if given.HasField("axis") else None
        quantization = Quantization(
            tuple(given.scales), tuple(given.zero_points), axis, given.source_type
        )
    tensor = TensorType(decode_dtype(message.dtype), shape, quantization)
    data = None
    if source := message.WhichOneof("constant"):
        stored = message.data if source == "data" else constants[message.sha256]
        data = decode_array(stored, tensor.dtype, dims.static(shape))
    return Operand(tensor, data, message.name, tuple(message.planned_shape) or None)


def _decode_op(message: pb.Operation) -> Op:
    name = printable(message.op)
    if (definition := OPS.get(message.op)) is None:
        return UnknownOp(unknown_name=name, problem=f"{name} is not an op that this server knows")
    fields = {field.name for field in dataclasses.fields(definition)}
    if unknown := sorted(set(message.attributes) - fields):
        return UnknownOp(unknown_name=name, problem=f"{name} has no attribute {quoted(unknown[0])}")
    try:
        given = {k: _decode_attribute(v) for k, v in message.attributes.items()}
        return dataclasses.replace(msgspec.convert(given, definition))  # which sets the defaults
    except msgspec.ValidationError as error:
        return UnknownOp(
            unknown_name=name, problem=f"an attribute of {name} is not understood: {error}"
        )


def _encode_attribute(value: object, message: pb.Attribute) -> None:
    if isinstance(value, tuple):
        message.list.SetInParent()
        for item in value:
            _encode_attribute(item, message.list.items.add())
    elif isinstance(value, np.generic):
        _encode_attribute(value.item(), message)
    elif value is not None:
        setattr(message, _ATTRIBUTE_FIELDS[type(value)], value)


def _decode_attribute(message: pb.Attribute) -> Any:
    field = message.WhichOneof("value")
    if field == "list":
        return [_decode_attribute(item) for item in message.list.items]
    return getattr(message, field) if field else None
