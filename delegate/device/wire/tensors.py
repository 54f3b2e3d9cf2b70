"""Arrays to and from their wire form."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.device.wire.pieces import LEAST_BYTES, Bulk
from delegate.errors import ModelError
from delegate.ir.tensors import (
    DTYPES,
    MAX_TENSOR_BYTES,
    Array,
    DType,
    check_shape,
    format_shape,
    type_name,
)

MAX_MESSAGE_BYTES = MAX_TENSOR_BYTES + 2**26
CHANNEL_OPTIONS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
)

_NUMBERS: dict[str, pb.DataType] = {name: getattr(pb, name.upper()) for name in DTYPES}
_NAMES = {int(number): name for name, number in _NUMBERS.items()}


def encode_dtype(dtype: DType) -> pb.DataType:
    if (number := _NUMBERS.get(type_name(dtype))) is None:
        raise ModelError(f"{dtype} is not a tensor type")
    return number


@cache
def decode_dtype(number: int) -> DType:
    if number not in _NAMES:
        raise ModelError(f"{number} is not a data type")
    return DTYPES[_NAMES[number]]


def encode_tensor(array: Array, message: pb.Tensor, bulk: Bulk | None = None) -> None:
    """Fills `message` in place, which saves protobuf a copy. A large tensor is left to `bulk`."""
    message.dtype = encode_dtype(array.dtype)
    message.shape.extend(array.shape)
    if bulk and array.nbytes >= LEAST_BYTES:
        bulk.to_send.append(array)
        message.in_pieces = len(bulk.to_send)
    else:
        message.data = array.tobytes()


def decode_tensor(message: pb.Tensor, bulk: Bulk | None = None) -> Array:
    """A read-only array."""
    dtype = decode_dtype(message.dtype)
    if not (number := message.in_pieces):
        return decode_array(message.data, dtype, message.shape)
    if not (bulk and number <= len(bulk.received)):
        raise ModelError("the pieces of a tensor have not all come")
    return decode_array(bulk.received[number - 1], dtype, message.shape)


def decode_array(data: bytes | bytearray, dtype: DType, sizes: Sequence[int]) -> Array:
    shape = tuple(sizes)
    check_shape(shape, dtype)
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise ModelError(f"{len(data):,} bytes are not a {dtype}{format_shape(shape)}")
    array = np.ndarray(shape, dtype, data)
    array.flags.writeable = False
    return array


def fits_a_message(arrays: Sequence[Array]) -> bool:
    return sum([array.nbytes for array in arrays]) <= MAX_TENSOR_BYTES


def in_runs(arrays: Sequence[Array], count: int) -> list[Sequence[Array]]:
    """Splits the tensors of `count` runs, which a message has in one flat list."""
    per_run, rest = divmod(len(arrays), count)
    if rest or not per_run:
        raise ModelError(f"{len(arrays):,} tensors are not those of {count:,} runs")
    return [arrays[start : start + per_run] for start in range(0, len(arrays), per_run)]
