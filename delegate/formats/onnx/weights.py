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
_WIDTHS = {1: 8, 5: 4}


def without_weights(file: BinaryIO, size: int) -> tuple[bytes, dict[int, Array]]:
    """The rest of the file, and by the position of each initializer the bytes taken from it."""
    reader = _WireReader(file)
    return reader.message(size, 0), reader.weights


class _WireReader:
    def __init__(self, file: BinaryIO) -> None:
        self.weights: dict[int, Array] = {}
        self._file, self._fields, self._initializer = file, 0, -1

    def message(self, end: int, depth: int) -> bytes:
        file, kept = self._file, bytearray()
        while (start := file.tell()) < end and self._fields < _MOST_FIELDS:
            self._fields += 1
            number, kind = divmod(tag := _varint(file), 8)
            length = _WIDTHS[kind] if kind in _WIDTHS else _varint(file) * (kind == 2)
            if kind not in (0, 2, *_WIDTHS) or (stop := file.tell() + length) > end:
                raise ValueError("a field is malformed")
            is_on_the_way = kind == 2 and number == _TO_THE_DATA[depth]
            self._initializer += is_on_the_way and depth == 1
            if not is_on_the_way or (depth and length < _LEAST_BYTES):
                file.seek(start)
                kept += file.read(stop - start)
            elif depth == 2:
                self.weights[self._initializer] = data = allocate(length)
                file.readinto(data.data)  # type: ignore[attr-defined]
            else:
                inner = self.message(stop, depth + 1)
                kept += _encoded(tag) + _encoded(len(inner)) + inner
        return bytes(kept + file.read(end - file.tell()))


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
