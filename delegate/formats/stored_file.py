"""Reads a model's file a second time, so that its bytes need not stay in memory."""

from pathlib import Path
from typing import NamedTuple

from delegate.errors import ModelError


class FileStamp(NamedTuple):
    """Tells whether a file has changed."""

    size: int
    modified_ns: int

    @classmethod
    def of(cls, path: Path) -> "FileStamp":
        status = path.stat()
        return cls(status.st_size, status.st_mtime_ns)


def read_again(path: Path, stamp: FileStamp, model_name: str) -> bytes:
    try:
        if FileStamp.of(path) != stamp:
            raise ModelError(f"{model_name} has changed since it was loaded")
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"{model_name}: cannot read it again: {error.strerror}") from None
