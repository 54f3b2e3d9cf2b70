"""Names large constants by their hash, and uploads those that a server lacks."""

import hashlib
import weakref
from collections import deque
from collections.abc import Mapping

from delegate.device.client.failures import Deadline
from delegate.device.client.stream import Pending, Stream
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.device.wire.pieces import bytes_of
from delegate.ir.tensors import Array

_CHUNK_BYTES = 2**20
_CHUNKS_IN_FLIGHT = 16

_digests: dict[int, bytes] = {}


def digest(data: Array) -> bytes:
    """The SHA-256 of an array's bytes. A read-only array is hashed once in its life."""
    key = id(data)
    if known := _digests.get(key):
        return known
    result = hashlib.sha256(bytes_of(data).data).digest()
    if not data.flags.writeable:
        _digests[key] = result
        weakref.finalize(data, _digests.pop, key, None).atexit = False
    return result


def upload(stream: Stream, constants: Mapping[bytes, Array], deadline: Deadline) -> None:
    in_flight: deque[Pending] = deque()
    for sha256, data in constants.items():
        raw = bytes_of(data)
        for offset in range(0, raw.size, _CHUNK_BYTES):
            request = pb.Request(
                upload=pb.Upload(sha256=sha256, total_size=raw.size, offset=offset)
            )
            request.upload.data = raw[offset : offset + _CHUNK_BYTES].tobytes()
            in_flight.append(stream.send(request, deadline))
            if len(in_flight) == _CHUNKS_IN_FLIGHT:
                stream.wait(in_flight.popleft())
    for pending in in_flight:
        stream.wait(pending)
