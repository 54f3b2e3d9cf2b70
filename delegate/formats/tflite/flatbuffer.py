"""Unpacks a TFLite file into the schema's tables, trusting nothing in it, and packs them again."""

import struct
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import flatbuffers
import numpy as np

from delegate.errors import ModelError, UnsupportedError
from delegate.formats.tflite.schema import IDENTIFIER, TABLES, VERSION, Table, names, schema
from delegate.ir.tensors import Array

MAX_TABLES = 2**20
"""The most tensors, operators and buffers that a file may hold, together."""

_ALIGNMENT = 16
"""That of a buffer, so that a runtime can use it where it lies."""
_NUMBERS = {
    name: struct.Struct(f"<{code}")
    for name, code in zip(
        ("bool", "int8", "uint8", "int32", "uint32", "int64", "uint64", "float32"),
        "?bBiIqQf",
        strict=True,
    )
}
_OFFSET, _SIGNED_OFFSET = _NUMBERS["uint32"], _NUMBERS["int32"]


def unpack(content: bytes) -> Table:
    """The whole file as a `schema.ModelT`. Its arrays are views of `content`."""
    if not content:
        raise ModelError("the file is empty")
    if content[4:8] != IDENTIFIER:
        raise ModelError(f"it is not a TFLite model{_hint(content)}")
    try:
        model = _Reader(content).table("Model", 0)
    except (struct.error, ValueError):
        raise ModelError("the TFLite file is cut short or damaged") from None
    if model.version != VERSION:
        raise ModelError(f"its schema version is {model.version}, and only {VERSION} is known")
    return model


def start_of(content: bytes, table: Table, name: str) -> int:
    """Where the first element of a table's string or vector lies in the file."""
    slot = next(field.slot for field in table.layout if field.name == name)
    reader = _Reader(content)
    return reader.follow(table.position + reader.slots(table.position)[slot]) + _OFFSET.size


def stream(model: Table, arrays: Mapping[int, Array]) -> Iterator[bytes]:
    """The file, piece by piece, with these arrays as the data of those buffers.

    They follow the tables as ordinary vectors, so no more than one is copied at a time.
    """
    for index in arrays:
        model.buffers[index] = schema.BufferT(np.zeros(0, np.uint8))
    head = bytearray(pack(model))
    packed = bytes(head)
    reader = _Reader(packed)
    end = len(head)
    gaps = []
    buffers = unpack(packed).buffers
    for index, array in arrays.items():
        gaps.append(-(end + _OFFSET.size) % _ALIGNMENT)
        start = end + gaps[-1]
        if start + array.nbytes >= 2**31 - _OFFSET.size:
            raise UnsupportedError("its constants pass 2 GiB, which is the most that we write")
        field = buffers[index].position + reader.slots(buffers[index].position)[0]
        _OFFSET.pack_into(head, field, start - field)
        end = start + _OFFSET.size + array.nbytes
    yield bytes(head)
    for gap, array in zip(gaps, arrays.values(), strict=True):
        yield bytes(gap) + _OFFSET.pack(array.nbytes)
        rows = array.reshape(-1) if array.flags.c_contiguous else array
        for part in np.array_split(rows, min(array.nbytes // 2**22 + 1, len(rows))):
            yield part.tobytes()


def pack(model: Table) -> bytes:
    """The file for a `schema.ModelT`."""
    builder = flatbuffers.Builder()
    builder.Finish(_packed(builder, model), IDENTIFIER)
    return bytes(builder.Output())


class _Reader:
    """Raises ValueError or struct.error for what lies outside the file.

    A file can list one table, string or vector many times, and so unpack to far more than its
    size. What is unpacked is therefore counted.
    """

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._listed = 0
        self._vtables: dict[int, tuple[int, ...]] = {}
        self._allowance = 64 * len(content)

    def follow(self, position: int) -> int:
        return position + int(_OFFSET.unpack_from(self._content, position)[0])

    def slots(self, position: int) -> tuple[int, ...]:
        """Where each field lies in the table at `position`, or 0 if it is not stored."""
        vtable = position - _SIGNED_OFFSET.unpack_from(self._content, position)[0]
        if vtable < 0:
            raise ValueError("a vtable lies before the start")
        if (slots := self._vtables.get(vtable)) is None:
            (size,) = struct.unpack_from("<H", self._content, vtable)
            slots = struct.unpack_from(f"<{size // 2 - 2}H", self._content, vtable + 4)
            self._vtables[vtable] = slots
        self._spend(2 * len(slots) + 4)
        return slots

    def table(self, name: str, reference: int) -> Table:
        table = TABLES[name]()
        table.position = position = self.follow(reference)
        slots, fields = self.slots(position), vars(table)
        known = table.layout[-1].slot + 1 if table.layout else 0
        table.has_newer_fields = any(slots[known:])
        for slot, field, kind, _ in table.layout:
            if slot < len(slots) and slots[slot]:
                if f"{field}Type" in fields and (members := _members(kind)):
                    kind = members.get(fields[f"{field}Type"], "")
                fields[field] = self._value(kind, position + slots[slot]) if kind else None
        return table

    def _value(self, kind: str, position: int) -> Any:
        if number := _NUMBERS.get(kind):
            return number.unpack_from(self._content, position)[0]
        if kind in TABLES:
            return self.table(kind, position)
        start = self.follow(position) + _OFFSET.size
        (count,) = _OFFSET.unpack_from(self._content, start - _OFFSET.size)
        if kind == "string":
            self._spend(count)
            if start + count >= len(self._content):  # a zero ends it
                raise ValueError("a string runs past the end")
            return self._content[start : start + count]
        if (element := kind[1:-1]) not in TABLES:
            self._spend(0 if element == "uint8" else 16 * count)  # bytes are never copied
            return np.frombuffer(self._content, np.dtype(element).newbyteorder("<"), count, start)
        self._listed += count
        if self._listed > len(self._content) // _OFFSET.size:
            raise ValueError("more tables than bytes")
        if self._listed > MAX_TABLES:
            raise ModelError(f"it has more than {MAX_TABLES:,} tensors, operators and buffers")
        return [self.table(element, start + _OFFSET.size * i) for i in range(count)]

    def _spend(self, amount: int) -> None:
        self._allowance -= amount
        if self._allowance < 0:
            raise ValueError("it unpacks to far more than its size")


@cache
def _members(kind: str) -> dict[int, str]:
    """The tables that a union may hold, by number. Any other kind has none."""
    union = getattr(schema, kind, None)
    return {n: name for n, name in names(union).items() if name in TABLES} if union else {}


def _packed(builder: flatbuffers.Builder, table: Table) -> int:
    values = vars(table)
    stored = [field for field in table.layout if values[field.name] is not None]
    offsets = {
        field.name: _packed_value(builder, field.kind, values[field.name])
        for field in stored
        if field.kind not in _NUMBERS
    }
    builder.StartObject(table.layout[-1].slot + 1 if table.layout else 0)
    for slot, name, kind, default in stored:
        if name in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offsets[name], 0)
        else:
            getattr(builder, f"Prepend{kind.title()}Slot")(slot, values[name], default)
    return int(builder.EndObject())


def _packed_value(builder: flatbuffers.Builder, kind: str, value: Any) -> int:
    if kind == "string":
        return int(builder.CreateString(value))
    if not kind.startswith("["):
        return _packed(builder, value)
    if (element := kind[1:-1]) not in TABLES:
        array = np.asarray(value, element)
        if element == "uint8":
            builder.Prep(_ALIGNMENT, array.size)
        return int(builder.CreateNumpyVector(array))
    offsets = [_packed(builder, table) for table in value]
    builder.StartVector(_OFFSET.size, len(offsets), _OFFSET.size)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return int(builder.EndVector())


def _hint(content: bytes) -> str:
    for start, what in (
        (b"version https://git-lfs", "a Git LFS pointer; run `git lfs pull`"),
        (b"PK\x03\x04", "a zip archive; unpack it first"),
        (b"<", "a web page; download the raw file"),
    ):
        if content[:64].lstrip().startswith(start):
            return f" but looks like {what}"
    return ", nor an ONNX or NNEF one"
