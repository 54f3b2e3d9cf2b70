"""Large tensors' data, cut into pieces and put together again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.ir.tensors import Array

LEAST_BYTES = 2**22
"""A smaller tensor goes in its own message."""
_PIECE_BYTES = 2**20
_NOTHING = np.empty(0, np.uint8)


@dataclass
class Bulk:
    """The large tensors of one call, which go beside its messages."""

    to_send: list[Array] = field(default_factory=list)
    received: list[Array] = field(default_factory=list)
    """Their bytes. There are none if the pieces were malformed, or above the limit."""
    received_bytes: int = 0
    """As the sender has announced them."""


def bytes_of(data: Array) -> Array:
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8)


def pieces_of(arrays: Sequence[Array]) -> Iterator[pb.Piece]:
    for raw in map(bytes_of, arrays):
        for start in range(0, raw.size, _PIECE_BYTES):
            data = raw[start : start + _PIECE_BYTES].tobytes()
            yield pb.Piece(total_size=0 if start else raw.size, data=data)


class PieceJoiner:
    """For one direction of a stream. It holds the pieces of one call at most."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._call_id: int | None = None
        self._announced, self._is_spoiled = 0, False
        self._tensors: list[Array] = []
        self._unfilled: Array = _NOTHING

    def add(self, call_id: int, piece: pb.Piece) -> None:
        if call_id != self._call_id:
            self._start(call_id)
        if size := piece.total_size:
            self._announced += size
            is_too_much = self._announced > self._most_bytes
            self._is_spoiled |= is_too_much or size < LEAST_BYTES or self._unfilled.size > 0
            if not self._is_spoiled:
                self._unfilled = np.empty(size, np.uint8)
                self._tensors.append(self._unfilled)
        data = np.frombuffer(piece.data, np.uint8)
        self._is_spoiled |= data.size > self._unfilled.size
        if not self._is_spoiled:
            self._unfilled[: data.size] = data
            self._unfilled = self._unfilled[data.size :]

    def take(self, call_id: int) -> Bulk:
        """For the message that follows the pieces, if there were any."""
        if self._call_id is None:
            return Bulk()
        is_whole = not (self._is_spoiled or self._unfilled.size)
        bulk = Bulk([], self._tensors if is_whole else [], self._announced)
        is_own = call_id == self._call_id
        self._start(None)
        return bulk if is_own else Bulk()

    def _start(self, call_id: int | None) -> None:
        self._call_id, self._announced, self._is_spoiled = call_id, 0, False
        self._tensors, self._unfilled = [], _NOTHING
