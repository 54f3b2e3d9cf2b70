"""Takes the large weights out of an ONNX file before protobuf sees it.

Protobuf would copy each twice. Here each is read once, into an aligned array.
"""

from typing import BinaryIO

from onnx import GraphProto, ModelProto, TensorProto

from delegate.ir.tensors import Array
from delegate.kernels.working import allocate

_TO_THE_DATA = (
    ModelProto.GRAPH_FIELD_NUMBER,
    GraphProto.INITIALIZER_FIELD_NUMBER,
    TensorProto.RAW_DATA_FIELD_NUMBER,
)
_LEAST_BYTES = 4096
_MOST_FIELDS = 1_000_000
_VARINT, _LENGTH_DELIMITED = 0, 2
_WIDTHS = {1: 8, 5: 4}
"""The bytes of a value, for protobuf's wire types that have a fixed width."""


def without_weights(file: BinaryIO, size: int) -> tuple[bytes, dict[int, Array]]:
    """The file without its large weights, and their bytes by the initializer's position."""
    reader = _WireReader(file)
    return reader.message(size, 0), reader.weights


class _WireReader:
    def __init__(self, file: BinaryIO) -> None:
        self.weights: dict[int, Array] = {}
        self._file, self._fields, self._initializer = file, 0, -1

    def message(self, end: int, depth: int) -> bytes:
        """Copies the message that ends at `end`, less the weights in it.

        `depth` is 0 for the model, 1 for its graph and 2 for an initializer.
        """
        file = self._file
        kept = bytearray()
        while (start := file.tell()) < end and self._fields < _MOST_FIELDS:
            self._fields += 1
            tag = _varint(file)
            number, kind = divmod(tag, 8)
            length = _bytes_left_in_field(file, kind)
            stop = file.tell() + length
            if stop > end:
                raise ValueError("a field is malformed")
            leads_to_data = kind == _LENGTH_DELIMITED and number == _TO_THE_DATA[depth]
            if leads_to_data and depth == 1:
                self._initializer += 1
            if not leads_to_data or (depth and length < _LEAST_BYTES):
                file.seek(start)
                kept += file.read(stop - start)
            elif depth == 2:
                data = allocate(length)
                self.weights[self._initializer] = data
                file.readinto(data.data)  # type: ignore[attr-defined]
            else:
                inner = self.message(stop, depth + 1)
                kept += _encoded(tag) + _encoded(len(inner)) + inner
        return bytes(kept + file.read(end - file.tell()))


def _bytes_left_in_field(file: BinaryIO, wire_type: int) -> int:
    """Reads the varint that follows a field's tag, if one does. Returns the bytes after that."""
    if wire_type in _WIDTHS:
        return _WIDTHS[wire_type]
    if wire_type == _LENGTH_DELIMITED:
        return _varint(file)
    if wire_type != _VARINT:
        raise ValueError("a field is malformed")
    _varint(file)
    return 0


def _varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError("a number is malformed")


def _encoded(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encoded(number >> 7)
    )
