"""The constants that one stream has uploaded."""

import hashlib
import threading
from collections import Counter
from collections.abc import Iterable

from accelerator_server.rpc.capacity import Capacity
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.errors import DeviceError, ResultCode

_SPARE_BYTES = 2**28
_LEAST_CHARGE = 256  # about what an entry itself takes, or empty constants would be free
_HASH_BYTES = 32


class ConstantStore:
    """A constant is kept while a model uses it, if the latest request named it, or if it was just
    uploaded. Any other is *spare*.

    The most recent spare constants are kept too, up to 256 MiB and while there is room, so that a
    model's constants last from its first query to its last prepare. Releasing a model drops its
    own, and releasing the last model drops them all. A client uploads again what was dropped.

    Equal constants of two clients are stored and counted twice, since any saving would tell one
    client what the other has.
    """

    def __init__(self, capacity: Capacity) -> None:
        self._limits, self._server_quota = capacity.limits, capacity.constants
        self._complete: dict[bytes, bytearray] = {}  # the least recently used first
        self._partial: dict[bytes, tuple[bytearray, int]] = {}
        self._users: Counter[bytes] = Counter()
        self._fresh: set[bytes] = set()
        """Uploaded, and not yet used by a request."""
        self._latest: set[bytes] = set()
        """Named by the latest query or prepare."""
        self._awaits_upload = False
        """Whether the latest request is to come again, after an upload."""
        self._size = 0
        self._lock = threading.Lock()

    def upload(self, chunk: pb.Upload) -> None:
        key, data = chunk.sha256, chunk.data
        self._limits.check("tensor_bytes", chunk.total_size, "bytes in one tensor")
        if len(key) != _HASH_BYTES:
            raise DeviceError(ResultCode.BAD_DATA, f"a SHA-256 has {_HASH_BYTES} bytes")
        with self._lock:
            if key in self._complete:  # two threads of the client sent it
                self._fresh.add(key)
                return
            received, total = self._partial.get(key, (bytearray(), chunk.total_size))
            end = chunk.offset + len(data)
            if chunk.offset > len(received) or end > total or total != chunk.total_size:
                raise DeviceError(
                    ResultCode.BAD_DATA, "a constant's chunks are out of order, or too long"
                )
            if key not in self._partial:
                self._reserve(max(total, _LEAST_CHARGE))
                self._partial[key] = received, total
            received[chunk.offset : end] = data
            if len(received) == total:
                self._finish(key)

    def take(self, keys: list[bytes]) -> dict[bytes, bytearray]:
        """Those of the constants that are here. Each is kept until it is given back."""
        with self._lock:
            found = {key: self._complete.pop(key) for key in keys if key in self._complete}
            self._complete.update(found)
            self._users.update(found.keys())
            self._latest = set(keys)
            self._awaits_upload = len(found) < len(keys)
            if not self._awaits_upload:
                self._fresh.difference_update(keys)
            return found

    def give_back(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            self._users -= Counter(keys)
            spare = 0
            for key in reversed(self._spare()):
                spare += len(self._complete[key])
                if spare > _SPARE_BYTES:
                    self._refund(self._complete.pop(key))

    def release(self, keys: list[bytes], *, is_last: bool) -> None:
        """Gives back a model's constants, and drops those that nothing else needs."""
        with self._lock:
            self._users -= Counter(keys)
            own = set(keys)
            if not self._awaits_upload:
                self._latest = set() if is_last else self._latest - own
            for key in self._spare():
                if is_last or key in own:
                    self._refund(self._complete.pop(key))

    def reserve(self, size: int) -> None:
        """Counts bytes that the stream keeps outside this store, until `refund`."""
        with self._lock:
            self._reserve(size)

    def refund(self, size: int) -> None:
        with self._lock:
            self._size -= size
            self._server_quota.give_back(size)

    def close(self) -> None:
        with self._lock:
            self._complete.clear()
            self._partial.clear()
            self._server_quota.give_back(self._size)
            self._size = 0

    def _spare(self) -> list[bytes]:
        return [
            key
            for key in self._complete
            if key not in self._users and key not in self._fresh and key not in self._latest
        ]

    def _reserve(self, size: int) -> None:
        """Counts a constant in full at its first chunk."""
        if size > self._room():
            for key in self._spare():
                self._refund(self._complete.pop(key))
                if size <= self._room():
                    break
        try:
            what = "bytes of one client's constants"
            self._limits.check("constant_bytes", self._size + size, what)
            self._server_quota.take(size)
        except DeviceError:
            self._fresh.clear()  # the rest of a model that does not fit would stay for good
            raise
        self._size += size

    def _room(self) -> int:
        return min(self._limits.constant_bytes - self._size, self._server_quota.room)

    def _refund(self, data: bytearray) -> None:
        size = max(len(data), _LEAST_CHARGE)
        self._size -= size
        self._server_quota.give_back(size)

    def _finish(self, key: bytes) -> None:
        data, _ = self._partial.pop(key)
        if hashlib.sha256(data).digest() != key:
            self._refund(data)
            raise DeviceError(ResultCode.BAD_DATA, "a constant does not match its hash")
        self._complete[key] = data
        self._fresh.add(key)
