"""Reads and writes our own JSON entries in a TFLite file's metadata."""

from typing import TypeVar

import msgspec
import numpy as np

from delegate.errors import ModelError
from delegate.formats.tflite.schema import Table
from delegate.ir.tensors import Array

_Entry = TypeVar("_Entry", bound=msgspec.Struct)


def encoded(entry: msgspec.Struct) -> Array:
    return np.frombuffer(msgspec.json.encode(entry), np.uint8)


def read_entry(model: Table, name: bytes, kind: type[_Entry]) -> _Entry | None:
    """None if the file has no entry of that name."""
    entry = next((each for each in model.metadata or () if each.name == name), None)
    if entry is None:
        return None
    try:
        return msgspec.json.decode(model.buffers[entry.buffer].data.tobytes(), type=kind)
    except (msgspec.MsgspecError, LookupError, AttributeError, TypeError, RecursionError):
        raise ModelError(f"its metadata {name.decode()!r} is damaged, or too new") from None
