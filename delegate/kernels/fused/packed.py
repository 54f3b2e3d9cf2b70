"""Multiplies a few rows by weights of 2 or 4 bits, without unpacking those to memory."""

from types import ModuleType

import numpy as np

from delegate.ir.tensors import Array

_FIELDS = {"uint4": (4, 0), "int4": (4, 0x88888888), "uint2": (2, 0), "int2": (2, 0xAAAA)}
"""An element's bits, and those of a word that make its fields unsigned."""
_WORD_TYPES = {4: "<u4", 2: "<u2"}
WEIGHTS_TO_LOAD = 2**18
"""A product with so many is worth loading the loops for."""
MOST_ROWS = 32
"""For more, BLAS repays the unpacking."""


def suits(element: str, depth: int, block_size: int, row_bytes: int) -> bool:
    if element not in _FIELDS:
        return False
    bits, _ = _FIELDS[element]
    has_whole_blocks = depth % block_size == 0 and block_size % 32 == 0
    return has_whole_blocks and 8 * row_bytes == depth * bits


def product(
    loops: ModuleType, element: str, rows: Array, data: Array, scales: Array, points: Array | int
) -> Array:
    """`points` is the zero point of each block, or of all."""
    bits, flip = _FIELDS[element]
    words = data.ravel().view(_WORD_TYPES[bits])
    is_common = isinstance(points, int)
    point = (2 ** (bits - 1) if flip else 0) + (points if is_common else 0)
    result = np.empty((len(rows), len(scales)), np.float32)
    for row, out in zip(rows, result, strict=True):
        loops.packed_product(row, words, scales.ravel(), bits, flip, point, out)
    if not is_common:
        block_sums = rows.reshape(len(rows), scales.shape[1], -1).sum(2)
        result -= block_sums @ (scales * np.asarray(points, np.float32)).T
    return result
