"""Reads a TFLite tensor: its type, its quantization and its constant data."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from delegate.errors import ModelError, UnsupportedError
from delegate.formats.tflite.compression import PACKED, densified
from delegate.formats.tflite.schema import NEWER_FIELDS, TENSOR_TYPES, Table
from delegate.graph.allowance import Allowance
from delegate.ir import dims
from delegate.ir.dims import Dim
from delegate.ir.tensors import (
    DTYPES,
    MAX_RANK,
    SMALL_TYPES,
    Array,
    DType,
    Operand,
    Quantization,
    TensorType,
)
from delegate.kernels.bit_packing import unpacked


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="backslashreplace")


def ints(vector: Array | None) -> list[int]:
    return [] if vector is None else list(np.asarray(vector).tolist())


class Blocks(NamedTuple):
    """How packed rows are read. `scales` and `zero_points` are indices of tensors."""

    element: Any
    depth: int
    block_size: int
    scales: int
    zero_points: int | None


class TensorReader:
    """Reads the tensors of one file, and names their unknown dims apart."""

    def __init__(self, model: Table, content: bytes) -> None:
        self._buffers = model.buffers or []
        self._content = content
        self._allowance = Allowance(len(content))
        self._counts = {"d": 0, "t": 0}

    def read(self, tensor: Table, *, is_input: bool, is_written: bool) -> Operand:
        """Raises UnsupportedError for a valid tensor that has no representation here."""
        type_name = TENSOR_TYPES.get(tensor.type, f"type {tensor.type}").lower()
        name = text(tensor.name)
        varies = is_input or is_written or tensor.isVariable
        if type_name == "resource":
            return Operand(TensorType(DTYPES["int32"], ()), None, name)
        bits, source_type = 0, type_name
        if type_name in PACKED and not varies:
            type_name, bits = PACKED[type_name]
        if type_name not in DTYPES or type_name in PACKED:
            raise UnsupportedError(f"is of type {type_name}")
        if tensor.sparsity is not None and varies:
            raise UnsupportedError("is sparse, and not a constant")
        if tensor.externalBuffer:
            raise UnsupportedError("has its data in another file")
        if any(table and table.has_newer_fields for table in self._tables(tensor)):
            raise UnsupportedError(NEWER_FIELDS)
        dtype, stored = DTYPES[type_name], self._stored_shape(tensor)
        quantization = _quantization(tensor.quantization, dtype, stored)
        if quantization and bits:
            quantization = replace(quantization, source_type=source_type)
        kind = TensorType(dtype, stored, quantization)
        kind.validate()
        if not varies:
            return Operand(kind, self._data(tensor, kind, bits), name)
        if tensor.isVariable and not is_input:
            return Operand(kind, None, name)
        shape = tuple(self._dim_sizes(tensor, kind, "d" if is_input else "t"))
        return Operand(kind.with_shape(shape), None, name, None if shape == stored else stored)

    def read_blocks(self, tensor: Table, others: Sequence[Table]) -> tuple[Operand, Blocks]:
        """A constant matrix with blockwise quantization, as rows of packed bytes."""
        details, shape = tensor.quantization.details, self._stored_shape(tensor)
        element: Any = TENSOR_TYPES.get(tensor.type, "").lower()
        bits = SMALL_TYPES.get(element, 8)
        is_plain = (
            details is not None
            and details.blockShape is None
            and tensor.sparsity is None
            and not details.has_newer_fields
        )
        if (
            element not in (*PACKED, "int8")
            or len(shape) != 2
            or shape[1] * bits % 8
            or not is_plain
        ):
            raise UnsupportedError("has blockwise quantization of a form that is not supported")
        if not (
            0 <= details.scales < len(others)
            and details.zeroPoints < len(others)
            and details.blockSize > 0
        ):
            raise ModelError("its blocks have no scales, or no size")
        kind = TensorType(DTYPES["uint8"], (shape[0], shape[1] * bits // 8))
        points = details.zeroPoints if details.zeroPoints >= 0 else None
        blocks = Blocks(element, shape[1], details.blockSize, details.scales, points)
        return Operand(kind, self._data(tensor, kind, 0), text(tensor.name)), blocks

    def placeholder(self, tensor: Table) -> Operand:
        """Stands for a tensor that only unsupported nodes can touch."""
        return Operand(
            TensorType(DTYPES["uint8"], self._stored_shape(tensor)), None, text(tensor.name)
        )

    def _tables(self, tensor: Table) -> Iterator[Table]:
        yield from (tensor, tensor.quantization, *self._buffers[tensor.buffer : tensor.buffer + 1])
        if tensor.sparsity:
            yield from (tensor.sparsity, *(tensor.sparsity.dimMetadata or []))

    @staticmethod
    def _stored_shape(tensor: Table) -> tuple[int, ...]:
        if tensor.shape is not None and len(tensor.shape) > MAX_RANK:
            raise ModelError(f"rank {len(tensor.shape)} is above the limit of {MAX_RANK}")
        return tuple(1 if dim == -1 else dim for dim in ints(tensor.shape))

    def _dim_sizes(self, tensor: Table, stored: TensorType, prefix: str) -> Iterator[Dim]:
        marks = tensor.shapeSignature
        channels = stored.quantization.axis if stored.quantization else None
        if marks is None or len(marks) != len(stored.shape):
            marks = tensor.shape
        for axis, (dim, mark) in enumerate(zip(stored.shape, ints(marks), strict=True)):
            if mark == -1 and axis != channels:  # the number of scales fixes the channels
                self._counts[prefix] += 1
                yield dims.symbol(f"{prefix}{self._counts[prefix] - 1}")
            else:
                yield dim

    def _data(self, tensor: Table, kind: TensorType, bits: int) -> Array | None:
        """`bits` is the width of a value, if several are packed into a byte."""
        raw = self._bytes(tensor.buffer)
        shape = dims.static(kind.shape)
        size = math.prod(shape) * kind.dtype.itemsize
        if raw.size or tensor.sparsity is not None:  # it may be copied, and buffers may be shared
            unpacked_size = raw.size * 8 // bits if bits else 0
            self._allowance.spend(max(size, unpacked_size))
        if bits:
            raw = unpacked(raw, bits, kind.dtype).view(np.uint8)
        if tensor.sparsity is not None:
            stored = raw[: raw.size - raw.size % kind.dtype.itemsize].view(kind.dtype)
            raw = densified(stored, shape, tensor.sparsity).view(np.uint8)
        if size and not raw.size:
            return None
        if raw.size < size:
            raise ModelError(f"its buffer has {raw.size:,} bytes, and {kind} needs {size:,}")
        values = raw[:size] != 0 if kind.dtype == bool else raw[:size].view(kind.dtype)
        data = np.require(values.reshape(shape), requirements="A")
        data.flags.writeable = False
        return data

    def _bytes(self, index: int) -> Array:
        if index >= max(len(self._buffers), 1):
            raise ModelError(f"its buffer {index} does not exist")
        buffer = self._buffers[index] if self._buffers else None
        if buffer and buffer.offset > 1:  # stored after the flatbuffer
            if buffer.offset + buffer.size > len(self._content):
                raise ModelError("its data lies past the end: the file is cut short")
            return np.frombuffer(self._content, np.uint8, buffer.size, buffer.offset)
        return np.zeros(0, np.uint8) if buffer is None or buffer.data is None else buffer.data


def _quantization(given: Table, dtype: DType, shape: tuple[int, ...]) -> Quantization | None:
    if given is not None and given.detailsType:
        raise UnsupportedError("has a custom quantization")
    if given is None or given.scale is None or not len(given.scale) or dtype.kind not in "iu":
        return None
    scales = tuple(given.scale.tolist())
    zero_points = tuple(ints(given.zeroPoint)) or (0,)
    if len(zero_points) == 1:
        zero_points *= len(scales)
    if len(scales) == 1:
        return Quantization(scales, zero_points) if scales[0] else None
    # Old converters gave a bias the axis of its filter.
    return Quantization(scales, zero_points, 0 if len(shape) == 1 else given.quantizedDimension)
