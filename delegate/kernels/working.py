"""Working types: how tensors are stored between kernels.

An 8-bit or 16-bit tensor with one scale is *centred*: stored as float32 values of q - zero point.
Those are exact, BLAS takes them as they are, and their padding is 0. Float16 is stored as float32.
Everything else keeps its declared type.

BLAS multiplies centred values exactly while sums stay within 2**24, and float64 takes over past
that. A float multiply rescales a sum faster than LiteRT's integer rule, but may round otherwise.
Both only rise with the sum, so comparing them on each side of each output step covers every sum.
The few that differ are nudged by one.
"""

import numpy as np

from delegate.errors import TooLargeError
from delegate.ir.tensors import Array, DType, TensorType

FLOAT = np.dtype(np.float32)
ALIGNMENT = 64


def centre(tensor: TensorType) -> int | None:
    """The zero point if the tensor's working values are centred, and otherwise None."""
    quantization = tensor.quantization
    if quantization is None or quantization.axis is not None or tensor.dtype.itemsize > 2:
        return None
    return quantization.zero_point


def working_dtype(tensor: TensorType) -> DType:
    return FLOAT if centre(tensor) is not None or tensor.dtype == np.float16 else tensor.dtype


def centred_range(tensor: TensorType) -> tuple[int, int]:
    limits, zero_point = np.iinfo(tensor.dtype), centre(tensor) or 0
    return limits.min - zero_point, limits.max - zero_point


def store(tensor: TensorType, declared: Array, working: Array) -> None:
    """Writes values of the declared type into a working buffer."""
    working[...] = declared
    if zero_point := centre(tensor):
        working -= zero_point


def to_working(tensor: TensorType, declared: Array) -> Array:
    """Values of the declared type in the working type; the same array if it can be."""
    if working_dtype(tensor) == tensor.dtype:
        return np.asarray(declared, order="C")
    working = np.empty(declared.shape, FLOAT)
    store(tensor, declared, working)
    return working


def to_declared(tensor: TensorType, working: Array) -> Array:
    """A new array of the declared type, with the values of a working buffer."""
    zero_point = centre(tensor)
    return np.array(working + zero_point if zero_point else working, tensor.dtype, order="C")


def allocate(size: int) -> Array:
    try:
        raw = np.empty(size + ALIGNMENT, np.uint8)
    except MemoryError:
        raise TooLargeError(f"there is not enough memory for {size:,} bytes") from None
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size]
