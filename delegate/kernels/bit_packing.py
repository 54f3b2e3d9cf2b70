"""Values of fewer than 8 bits, several to a byte."""

from functools import cache

import numpy as np

from delegate.ir.tensors import DTYPES, SMALL_TYPES, Array, DType


def packed(values: Array, bits: int) -> Array:
    fields = np.pad(values.ravel().view(np.uint8) & (2**bits - 1), (0, -values.size % (8 // bits)))
    shifted = fields.reshape(-1, 8 // bits) << np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(np.bitwise_or.reduce(shifted, 1))


def unpacked(raw: Array, bits: int, dtype: DType) -> Array:
    """An 8-bit value for each field of `bits` bits. The low field of a byte comes first."""
    at_the_top = raw[:, np.newaxis] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    return np.asarray(at_the_top.view(dtype) >> (8 - bits)).ravel()


@cache
def byte_values(element: str) -> Array:
    """For each of the 256 bytes, the values that it holds, in float32."""
    bits = SMALL_TYPES.get(element, 8)
    fields = unpacked(np.arange(256, dtype=np.uint8), bits, np.dtype(np.uint8))
    return fields.view(DTYPES[element]).astype(np.float32).reshape(256, -1)


def packed_rows(values: Array, bits: int) -> Array:
    """Each row of the last axis starts on a byte."""
    margins = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % (8 // bits))]
    whole = np.pad(values.view(np.uint8), margins)
    return packed(whole, bits).reshape(*values.shape[:-1], whole.shape[-1] * bits // 8)
