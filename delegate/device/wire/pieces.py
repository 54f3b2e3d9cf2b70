"""Large tensors' data, cut into pieces and put together again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.ir.tensors import Array

LEAST_BYTES = 2**22
"""A smaller tensor goes in its own message."""
_PIECE_BYTES = 2**20


class JoinedBytes(bytearray):
    """The data of one tensor that has come in pieces. Only its receiver has it."""


@dataclass
class Bulk:
    """The large tensors of one call, which go beside its messages."""

    to_send: list[Array] = field(default_factory=list)
    received: list[JoinedBytes] = field(default_factory=list)
    """There are none if the pieces were malformed, or above the limit."""
    received_bytes: int = 0
    """As the sender has announced them."""


def bytes_of(data: Array) -> Array:
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8)


def pieces_of(arrays: Sequence[Array]) -> Iterator[pb.Piece]:
    for raw in map(bytes_of, arrays):
        for start in range(0, raw.size, _PIECE_BYTES):
            data = raw[start : start + _PIECE_BYTES].tobytes()
            yield pb.Piece(total_size=0 if start else raw.size, data=data)


@dataclass
class _Joining:
    call_id: int
    tensors: list[JoinedBytes] = field(default_factory=list)
    announced_bytes: int = 0
    missing_bytes: int = 0
    is_spoiled: bool = False


class PieceJoiner:
    """For one direction of a stream. It holds the pieces of one call at most."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._call: _Joining | None = None

    def add(self, call_id: int, piece: pb.Piece) -> None:
        """Memory grows with what has come, and not with what is announced."""
        if self._call is None or self._call.call_id != call_id:
            self._call = _Joining(call_id)
        call, data = self._call, piece.data
        if size := piece.total_size:
            call.announced_bytes += size
            is_too_much = call.announced_bytes > self._most_bytes
            call.is_spoiled |= is_too_much or size < LEAST_BYTES or call.missing_bytes > 0
            call.missing_bytes = size
        call.missing_bytes -= len(data)
        call.is_spoiled |= call.missing_bytes < 0
        if call.is_spoiled:
            call.tensors.clear()
        elif size:
            call.tensors.append(JoinedBytes(data))
        elif data:
            call.tensors[-1] += data

    def take(self, call_id: int) -> Bulk:
        """For the message that follows the pieces, if there were any."""
        call, self._call = self._call, None
        if call is None or call.call_id != call_id:
            return Bulk()
        return Bulk([], [] if call.missing_bytes else call.tensors, call.announced_bytes)
