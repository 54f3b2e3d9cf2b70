"""ONNX's element types, declared types and stored tensors."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from onnx import TensorProto, TypeProto, numpy_helper
from onnx.onnx_pb import SparseTensorProto

from delegate.errors import ModelError, UnsupportedError
from delegate.formats.folder import is_inside
from delegate.graph.allowance import Allowance
from delegate.ir import dims
from delegate.ir.dims import Dim
from delegate.ir.tensors import (
    DTYPES,
    SMALL_TYPES,
    Array,
    DType,
    TensorType,
    check_shape,
    format_shape,
)
from delegate.kernels.bit_packing import unpacked
from delegate.text import quoted

_RENAMED = {
    "float": "float32",
    "double": "float64",
    "float4e2m1": "float4_e2m1fn",
    "float8e8m0": "float8_e8m0fnu",
}
_RENAMED |= {name.replace("_", ""): name for name in SMALL_TYPES}
_TYPE_NAMES = {code: name.lower() for name, code in TensorProto.DataType.items()}
_NO_NAME = re.compile(r"|\?|\*|-1|None")
"""What exporters write for unrelated dims."""
_RESERVED = re.compile(r"((u|g|loop)\d+(_\d+)+|d?\d+)_*")
"""Names that we make up, and those that would read as numbers."""


def element_type(code: int) -> DType:
    name = _TYPE_NAMES.get(code, f"number {code}")
    if (dtype := DTYPES.get(_RENAMED.get(name, name))) is None:
        raise UnsupportedError(f"the type {name} is not supported")
    return dtype


def declared_type(
    declared: TypeProto | None, unnamed: Iterator[str]
) -> tuple[TensorType | None, bool]:
    """The type if there is one, and whether it has a rank. Without a rank it is a scalar's."""
    if declared is None or (kind := declared.WhichOneof("value")) is None:
        return None, False
    if kind != "tensor_type":
        raise UnsupportedError(f"the type {kind.removesuffix('_type')} is not supported")
    if not (tensor := declared.tensor_type).elem_type:
        return None, False
    shape: list[Dim] = []
    for dim in tensor.shape.dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape.append(dim.dim_value)
        elif _NO_NAME.fullmatch(name := text(dim.dim_param)):
            shape.append(dims.symbol(next(unnamed)))
        else:
            shape.append(dims.symbol(f"{name}_" if _RESERVED.fullmatch(name) else name))
    return TensorType(element_type(tensor.elem_type), tuple(shape)), tensor.HasField("shape")


def text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def _bits(dtype: DType) -> int:
    return SMALL_TYPES.get(dtype.name, 8 * dtype.itemsize)


class TensorProtoReader:
    def __init__(self, folder: Path | None, file_size: int) -> None:
        self._folder = folder and folder.resolve()
        self._allowance = Allowance(file_size)
        self.data_files: set[Path] = set()

    def read(self, tensor: TensorProto, raw: Array | None = None) -> Array:
        """`raw` has its bytes, if they were taken out of it."""
        dtype, shape = element_type(tensor.data_type), tuple(tensor.dims)
        check_shape(shape, dtype)
        count = math.prod(shape)
        bits = _bits(dtype)
        try:
            if tensor.data_location == TensorProto.EXTERNAL:
                raw = np.frombuffer(self.external_bytes(tensor), np.uint8)
            if raw is not None and bits < 8:
                array = unpacked(raw, bits, np.dtype(np.uint8))[:count].view(dtype).reshape(shape)
            elif raw is not None:
                array = raw.view(dtype).reshape(shape)
            else:
                array = numpy_helper.to_array(tensor)
                self._allowance.spend(array.nbytes)  # each call of a function reads its own
        except (ValueError, TypeError):
            raise ModelError(f"its data does not fit {dtype}{format_shape(shape)}") from None
        array.flags.writeable = False
        return array

    def read_sparse(self, tensor: SparseTensorProto) -> Array:
        values, indices = self.read(tensor.values), self.read(tensor.indices)
        shape = tuple(tensor.dims)
        check_shape(shape, values.dtype)
        self._allowance.spend(math.prod(shape) * values.itemsize)
        dense = np.zeros(shape, values.dtype)
        try:
            flat = np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices
            dense.reshape(-1)[flat] = values
        except (ValueError, TypeError, IndexError):
            raise ModelError(f"its sparse data does not fit {format_shape(shape)}") from None
        return dense

    def external_bytes(self, tensor: TensorProto) -> bytes:
        dtype, shape = element_type(tensor.data_type), tuple(tensor.dims)
        check_shape(shape, dtype)
        size = -(-math.prod(shape) * _bits(dtype) // 8)
        entries = {entry.key: text(entry.value) for entry in tensor.external_data}
        location = entries.get("location", "")
        where = f"its data is in the file {quoted(location)}"
        if self._folder is None:
            raise ModelError(f"{where}; give the model's path, not its bytes")
        offset, length = entries.get("offset", "0"), entries.get("length", str(size))
        if not all(re.fullmatch(r"[0-9]{1,19}", number) for number in (offset, length)):
            raise ModelError(f"{where}, at an offset or a length that is not a count of bytes")
        if int(length) != size:
            raise ModelError(f"{where}, as {length} bytes, but its type needs {size}")
        try:
            if not is_inside(self._folder, location):
                raise ModelError(f"{where}, which is not inside the model's folder")
            path = (self._folder / location).resolve()
            available = path.stat().st_size
            if not path.is_file():
                raise ModelError(f"{where}, which is not a regular file")
            if int(offset) + size > available:
                raise ModelError(f"{where}, which ends before byte {int(offset) + size:,}")
            if path not in self.data_files:
                self.data_files.add(path)
                self._allowance.stored += available
            self._allowance.spend(size)
            with path.open("rb") as file:
                file.seek(int(offset))
                return file.read(size)
        except (OSError, ValueError, RuntimeError) as error:  # before 3.13, a loop of links
            reason = getattr(error, "strerror", error)
            raise ModelError(f"{where}, which cannot be read: {reason}") from None
