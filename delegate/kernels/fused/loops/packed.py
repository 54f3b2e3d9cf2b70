"""Products with weights of 2 or 4 bits."""

import numpy as np
from numba import int32, njit, types, uint32, uint64

from delegate.ir.tensors import Array
from delegate.kernels.fused.loops.signatures import (
    FLOAT,
    INT,
    OPTIONS,
    OUT_SINGLES,
    SINGLES,
)

_WORDS = [types.Array(each, 1, "C", True, aligned=False) for each in (types.uint32, types.uint16)]
_SCALES = types.Array(types.float32, 1, "C", True, aligned=False)


@njit(inline="always")
def _field(word: int, mask: int) -> float:
    """Left in its place, since a shift would cost as much as the product."""
    return FLOAT(int32(word & mask))


@njit(inline="always")
def _sum_of_four(x: Array, quad: int) -> float:
    at = quad * uint64(4)
    return x[at] + x[at + uint64(1)] + x[at + uint64(2)] + x[at + uint64(3)]


@njit(
    [types.void(SINGLES, words, _SCALES, INT, INT, FLOAT, OUT_SINGLES) for words in _WORDS],
    fastmath=True,
    **OPTIONS,
)
def packed_product(
    x: Array, words: Array, scales: Array, bits: int, flip: int, point: float, out: Array
) -> None:
    """A vector times rows of words with 8 fields each, less `point`. Blocks have 4 words, or a
    multiple. Each word is first XORed with `flip`, which makes signed fields unsigned."""
    size, blocks = uint64(len(x) // 8), uint64(len(scales) // len(out))
    quads = size // blocks // uint64(4)
    planes, sums = np.empty((8, size), np.float32), np.empty(size, np.float32)
    for field in range(8):
        place = FLOAT(0.5 ** (bits * field)) if field < 7 else FLOAT(1)
        for i in range(size):
            planes[field, i] = x[8 * i + field] * place
    offsets = x.reshape(blocks, -1).sum(1) * point
    p0, p1, p2, p3, p4, p5, p6, p7 = planes
    m0, m1, m2, m3, m4, m5, m6 = [int32((2**bits - 1) << (bits * field)) for field in range(7)]
    top, flipped = uint32(7 * bits), uint32(flip)
    for row in range(uint64(len(out))):
        at = row * size
        for i in range(size):
            word = uint32(words[at + i] ^ flipped)
            total = _field(word, m0) * p0[i] + _field(word, m1) * p1[i]
            total += _field(word, m2) * p2[i] + _field(word, m3) * p3[i]
            total += _field(word, m4) * p4[i] + _field(word, m5) * p5[i]
            sums[i] = total + _field(word, m6) * p6[i] + _field(word >> top, m0) * p7[i]
        total = FLOAT(0)
        if quads == 1:
            for block in range(blocks):
                total += (_sum_of_four(sums, block) - offsets[block]) * scales[row * blocks + block]
        else:
            for block in range(blocks):
                part = -offsets[block]
                for quad in range(block * quads, (block + uint64(1)) * quads):
                    part += _sum_of_four(sums, quad)
                total += part * scales[row * blocks + block]
        out[row] = total
