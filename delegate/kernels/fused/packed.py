"""Multiplies a few rows by weights of 2 or 4 bits, without unpacking those to memory."""

from types import ModuleType

import numpy as np

from delegate.ir.tensors import Array

_FIELDS = {"uint4": (4, 0), "int4": (4, 0x88), "uint2": (2, 0), "int2": (2, 0xAA)}
"""An element's bits, and those of a byte that make its fields unsigned."""
_LEAST_WEIGHTS = 2**18
MOST_ROWS = 32
"""For more, BLAS repays the unpacking."""


def suits(element: str, depth: int, block_size: int, data_shape: tuple[int, ...]) -> bool:
    if element not in _FIELDS:
        return False
    bits, _ = _FIELDS[element]
    has_whole_blocks = depth % block_size == 0 and block_size * bits % 64 == 0
    outputs, row_bytes = data_shape
    return has_whole_blocks and 8 * row_bytes == depth * bits and outputs * depth >= _LEAST_WEIGHTS


def product(
    loops: ModuleType, element: str, rows: Array, data: Array, scales: Array, points: Array | int
) -> Array:
    """`points` is the zero point of each block, or of all."""
    bits, flip = _FIELDS[element]
    outputs, blocks = scales.shape
    result = np.empty((len(rows), outputs), np.float32)
    flat_scales = np.require(scales.ravel(), requirements="A")  # a file need not align them
    for row, out in zip(rows, result, strict=True):
        planes = row.reshape(-1, 8 // bits).T.ravel()
        block_bytes = data.shape[1] // blocks
        loops.packed_product(planes, data.ravel(), flat_scales, bits, flip, block_bytes, out)
    middle = 0 if flip else 2 ** (bits - 1)
    if not isinstance(points, int) or points != middle:
        block_sums = rows.reshape(len(rows), blocks, -1).sum(2)
        result -= block_sums @ (scales * (np.asarray(points, np.float32) - middle)).T
    return result
