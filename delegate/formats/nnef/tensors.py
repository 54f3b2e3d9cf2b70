"""Reads NNEF's tensor files. Khronos's reader needs a file on disk, and ours may be in memory."""

import math
import struct

import numpy as np

from delegate.errors import ModelError, UnsupportedError
from delegate.ir.tensors import Array, DType, TensorType, format_shape

ELEMENTS: dict[str, DType] = {
    "scalar": np.dtype(np.float32),
    "integer": np.dtype(np.int32),
    "logical": np.dtype(np.bool_),
}
_HEADER = struct.Struct("<2s2B2I8I2II72x")
_KINDS = "fuuiib"
"""By item type: float, unsigned, quantized unsigned, quantized signed, signed, logical."""


def read_tensor(content: bytes, declared: TensorType) -> Array:
    """The values in the type that they are stored in, which need not be the declared one."""
    if len(content) < _HEADER.size or content[:2] != b"\x4e\xef":
        raise ModelError("it is not an NNEF tensor file")
    _, major, minor, length, rank, *sizes, bits, code, signed = _HEADER.unpack_from(content)
    if (major, minor) != (1, 0):
        raise UnsupportedError(f"its version is {major}.{minor}, and only 1.0 is supported")
    if rank > len(sizes):
        raise ModelError(f"its rank of {rank} is above the format's limit of {len(sizes)}")
    shape = tuple(sizes[:rank])
    if shape != declared.shape:
        raise ModelError(
            f"it has the shape {format_shape(shape)},"
            f" but the graph declares {format_shape(declared.shape)}"
        )
    if code >= len(_KINDS):
        raise UnsupportedError(f"its item type {code} is not a standard one")
    kind = "i" if code == 1 and signed else _KINDS[code]  # as the first writers marked a sign
    if bits not in {"f": (16, 32, 64), "b": (1, 8)}.get(kind, range(1, 65)):
        raise ModelError(f"items of type {code} cannot have {bits} bits")
    count = math.prod(shape)
    present = len(content) - _HEADER.size
    needed = (count * bits + 7) // 8
    if not length == present == needed:
        raise ModelError(
            f"its shape needs {needed:,} bytes; its header states {length:,},"
            f" and it holds {present:,}"
        )
    data = np.frombuffer(content, np.uint8, offset=_HEADER.size)
    if kind == "b":
        return (np.unpackbits(data, count=count) if bits == 1 else data).astype(bool).reshape(shape)
    if bits in (8, 16, 32, 64):
        return data.view(f"<{kind}{bits // 8}").reshape(shape)
    if bits > 8:
        raise UnsupportedError(f"integers of {bits} bits are not supported")
    # Narrow items are packed most significant bit first. Each is put at the top of a byte.
    rows = np.unpackbits(data, count=count * bits).reshape(count, bits)
    return np.reshape(np.packbits(rows, axis=1).view(f"{kind}1") >> (8 - bits), shape)


def as_declared(data: Array, dtype: DType) -> Array:
    """Floats of any width are rounded to the type, and integers must fit it."""
    if dtype.kind == "f" and data.dtype.kind in "iu":
        raise ModelError(f"it holds {data.dtype}, but graph.quant does not say what those mean")
    if data.dtype.kind.replace("u", "i") != dtype.kind:
        name = next(name for name, element in ELEMENTS.items() if element == dtype)
        raise ModelError(f"it holds {data.dtype}, but the graph declares the type {name}")
    with np.errstate(over="ignore"):
        converted = data.astype(dtype, copy=False)
    if dtype.kind == "i" and not np.array_equal(converted, data):
        raise UnsupportedError(f"it holds integers that do not fit {dtype}")
    converted.flags.writeable = False
    return converted
