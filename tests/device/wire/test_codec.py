"""Models, arrays and addresses survive the wire."""

import dataclasses

import numpy as np
import pytest
from msgspec import inspect

from delegate import AcceleratorModel, ConfigError, Operand, Operation, Quantization, TensorType
from delegate.device.client.constants import digest
from delegate.device.wire.addresses import grpc_target
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.device.wire.models import MOST_INLINE_BYTES, decode_model, encode_model, named_sizes
from delegate.device.wire.tensors import decode_tensor, encode_tensor
from delegate.ir import dims
from delegate.ir.tensors import DTYPES
from delegate.ops import OPS


def round_trip(model):
    message = pb.Model()
    named = encode_model(model, digest, message)
    message = pb.Model.FromString(message.SerializeToString())
    assert named_sizes(message) == {key: data.nbytes for key, data in named.items()}
    return decode_model(message, {key: data.tobytes() for key, data in named.items()}), named


@pytest.mark.parametrize("dtype", DTYPES)
def test_arrays(dtype):
    block = (np.arange(24) % 5 + 1).astype(DTYPES[dtype]).reshape(2, 3, 4)
    for array in (block, block.T, block[:, ::-2], block[:0], block[1, 1, 1, ...]):
        message = pb.Tensor()
        encode_tensor(array, message)
        np.testing.assert_array_equal(decode_tensor(message), array, strict=True)


def test_models():
    large = np.arange(MOST_INLINE_BYTES, dtype=np.int16).reshape(2, -1).T
    dynamic = TensorType(DTYPES["uint8"], (dims.symbol("n"), 0, 3), Quantization((0.1,), (255,)))
    operands = (
        Operand(dynamic, None, "né\n", (8, 0, 3)),
        Operand.constant(np.ones((2, 3), np.int8), Quantization((1e-9, 0.0), (-1, 2), 0)),
        Operand.constant(np.array(2.5, np.float16)),
        Operand.constant(np.zeros(0, np.int32)),
        Operand.constant(large),
        Operand.constant(large.copy()),
    )
    operations = (Operation(OPS["ADD"](activation="RELU6"), (0, None, 2), (3, 4)),)
    decoded, named = round_trip(AcceleratorModel(operands, operations, (0,), (4, 3)))
    assert len(named) == 1
    assert (decoded.operations, decoded.inputs, decoded.outputs) == (operations, (0,), (4, 3))
    for got, sent in zip(decoded.operands, operands, strict=True):
        assert (got.type, got.name, got.planned_shape) == (sent.type, sent.name, sent.planned_shape)
        np.testing.assert_array_equal(got.data, sent.data, strict=True)


def values_of(kind):
    """Some values of an attribute's type. A type that the wire cannot carry fails here."""
    match kind:
        case inspect.LiteralType():
            return list(kind.values)
        case inspect.UnionType():
            return [value for member in kind.types for value in values_of(member)]
        case inspect.TupleType():
            return [tuple(values_of(item)[-1] for item in kind.item_types)]
        case inspect.VarTupleType():
            return [(), tuple(values_of(kind.item_type))]
    return {
        inspect.NoneType: [None],
        inspect.BoolType: [False, True],
        inspect.IntType: [1, 3],
        inspect.FloatType: [0.1, 2.0],
        inspect.StrType: ["", "text"],
    }[type(kind)]


@pytest.mark.parametrize("name", OPS)
def test_every_attribute_of_every_op(name):
    choices = {field.name: values_of(field.type) for field in inspect.type_info(OPS[name]).fields}
    base = OPS[name](**{key: values[-1] for key, values in choices.items()})
    ops = [dataclasses.replace(base, **{k: v}) for k, values in choices.items() for v in values]
    operations = tuple(Operation(op, (), ()) for op in (base, *ops))
    assert round_trip(AcceleratorModel((), operations, (), ()))[0].operations == operations


def test_numpy_numbers_as_attributes():
    operations = (Operation(OPS["MAX_POOL_2D"](size=tuple(np.array([2, 3]))), (), ()),)
    assert round_trip(AcceleratorModel((), operations, (), ()))[0].operations == operations


@pytest.mark.parametrize(
    ("address", "target"),
    [
        ("grpc://127.0.0.1:50/", "127.0.0.1:50"),
        ("GRPC://LocalHost:50", "localhost:50"),
        ("[::1]:0", "[::1]:0"),
        ("unix:///run/a b", "unix:/run/a%20b"),
        ("unix:\udcff", "unix:%FF"),
    ],
)
def test_addresses(address, target):
    assert grpc_target(address) == target


@pytest.mark.parametrize(
    "address",
    [
        *("grpc://host", "grpc://:1", "grpc://host:65536", "grpc://host:x", "grpc://[::1:1"),
        *("http://host:1", "grpc://host:1/path", "grpc://me:secret@host:1", "grpc://\udcff:1"),
        *("grpc://host:1?device=a", "unix:", "unix:a\0b", "unix:" + "a" * 200),
    ],
    ids=ascii,
)
def test_bad_addresses(address):
    with pytest.raises(ConfigError, match=r"not an address|socket's path"):
        grpc_target(address)
