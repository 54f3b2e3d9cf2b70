"""A folder of answers, each under the hash of its question. Processes may share it.

Any file may be deleted at any time, and a damaged one counts as missing. If the folder cannot be
written, nothing is stored.
"""

import hashlib
import uuid
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

MAX_BYTES = 2**26
MAX_ENTRIES = 4096

_Answer = TypeVar("_Answer")
_ENTRY_NAMES = "[0-9a-f]" * 64 + ".json"


class _Entry(msgspec.Struct):
    checksum: str
    """Of the key and the answer, so that neither damage nor another entry's content passes."""
    answer: msgspec.Raw


class CacheFolder:
    """A key is a SHA-256 in hexadecimal."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self, key: str, kind: type[_Answer]) -> _Answer | None:
        path = self._path(key)
        with suppress(OSError, ValueError, RecursionError, msgspec.DecodeError):
            if path.is_file() and path.stat().st_size <= MAX_BYTES:
                entry = msgspec.json.decode(path.read_bytes(), type=_Entry)
                if entry.checksum == _checksum(key, bytes(entry.answer)):
                    with suppress(OSError):  # a folder that cannot be written can still be read
                        path.touch()
                    return msgspec.json.decode(entry.answer, type=kind)
        return None

    def write(self, key: str, answer: object) -> None:
        draft = self._folder / f".{uuid.uuid4().hex}.tmp"
        with suppress(OSError, ValueError, TypeError):
            content = msgspec.json.encode(answer)
            entry = _Entry(_checksum(key, content), msgspec.Raw(content))
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(msgspec.json.encode(entry))
                draft.replace(self._path(key))
            finally:
                draft.unlink(missing_ok=True)

    def remove(self, key: str) -> None:
        with suppress(OSError):
            self._path(key).unlink()

    def evict(self) -> None:
        """Deletes the entries that were used least recently, until the folder is within limits."""
        entries = []
        for path in self._folder.glob(_ENTRY_NAMES):
            with suppress(OSError):  # another process may be evicting too
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        total = 0
        for count, (_, size, path) in enumerate(sorted(entries, reverse=True), 1):
            total += size
            if count > MAX_ENTRIES or total > MAX_BYTES:
                with suppress(OSError):
                    path.unlink()

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.json"


def _checksum(key: str, answer: bytes) -> str:
    return hashlib.sha256(key.encode() + answer).hexdigest()
