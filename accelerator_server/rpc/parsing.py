"""Parses requests, but not one whose structure would take long and much memory to parse.

Two bytes can stand for an empty operand that takes dozens once parsed, and parsing holds the
interpreter lock against every other client.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from accelerator_server.rpc.limits import Limits
from delegate.device.wire.generated import accelerator_pb2 as pb

_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_MOST_FIELDS = 10_000
_BULK = (
    (pb.Request.EXECUTE_FIELD_NUMBER, pb.Execute.INPUTS_FIELD_NUMBER, pb.Tensor.DATA_FIELD_NUMBER),
    (pb.Request.PIECE_FIELD_NUMBER, pb.Piece.DATA_FIELD_NUMBER),
    (pb.Request.UPLOAD_FIELD_NUMBER, pb.Upload.DATA_FIELD_NUMBER),
)
_PARENTS = {path[:depth] for path in _BULK for depth in range(len(path))}


@dataclass(frozen=True)
class Unparsed:
    """A request that is refused for its size, leaving aside its tensors' data."""

    id: int
    structure_bytes: int


def parse_request(limits: Limits, data: bytes) -> pb.Request | Unparsed:
    if len(data) > limits.structure_bytes:
        request_id, structure = 0, len(data)
        for path, value in itertools.islice(_fields(memoryview(data)), _MOST_FIELDS):
            if isinstance(value, int) and path == (pb.Request.ID_FIELD_NUMBER,):
                request_id = value
            elif isinstance(value, memoryview) and path in _BULK:
                structure -= len(value)
        if structure > limits.structure_bytes:
            return Unparsed(request_id % 2**64, structure)
    return pb.Request.FromString(data)


def _fields(
    view: memoryview, parent: tuple[int, ...] = ()
) -> Iterator[tuple[tuple[int, ...], int | memoryview]]:
    """Each field's path and value, within those messages that lead to bulk data."""
    while view:
        tag, view = _varint(view)
        path, kind = (*parent, tag >> 3), tag & 7
        if kind == _VARINT:
            number, view = _varint(view)
            yield path, number
            continue
        if kind == _DELIMITED:
            size, view = _varint(view)
        else:
            size = _FIXED_WIDTHS.get(kind, -1)
        if not 0 <= size <= len(view):
            raise DecodeError("a field is malformed")
        body, view = view[:size], view[size:]
        yield path, body
        if kind == _DELIMITED and path in _PARENTS:
            yield from _fields(body, path)


def _varint(view: memoryview) -> tuple[int, memoryview]:
    number = 0
    for position, byte in enumerate(view[:10]):
        number |= (byte & 0x7F) << 7 * position
        if byte < 0x80:
            return number, view[position + 1 :]
    raise DecodeError("a number is malformed")
