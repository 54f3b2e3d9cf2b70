"""The loops themselves. Importing this compiles them, or reads them from Numba's cache.

Arrays are flat. Offsets are unsigned, since a test for a negative index would stop a loop from
being vectorized. Rounding is IEEE's, as NumPy's is: `fastmath` is on only where sums are exact
integers, or of floats whose order is free.
"""

import numpy as np
from numba import int32, njit, types, uint32, uint64

from delegate.ir.tensors import Array
from delegate.kernels.fused.vectors import LANES, add_product, load, store, zeros


def _flat(dtype: types.Type, *, is_written: bool = False) -> types.Array:
    return types.Array(dtype, 1, "C", readonly=not is_written)


_F32, _F64, _INTS = map(_flat, (types.float32, types.float64, types.int64))
_OUT32, _OUT64 = (_flat(each, is_written=True) for each in (types.float32, types.float64))
_OFFSETS = _flat(types.uint64)
_INT, _FLOAT = types.int64, types.float32
_OPTIONS = {"cache": True, "nogil": True, "error_model": "numpy"}

FLOOR, FLOOR_THEN_EVEN, AWAY, EVEN = range(4)
"""How `rescale` rounds."""
ADD, SUBTRACT, MULTIPLY = range(3)
"""How two tensors are combined."""
_BLOCK = 1024


@njit(types.void(_OUT32, _F32, _F32, _F32, _FLOAT, _FLOAT), **_OPTIONS)
def rescale_in_float32(
    sums: Array, factors: Array, offsets: Array, shifts: Array, low: float, high: float
) -> None:
    """In place: floor(sum * factor + offset), then rint of that * shift if there are any.

    The constants are for some whole rows, and repeat.
    """
    period = len(factors)
    for start in range(0, len(sums), period):
        at, count = uint64(start), uint64(min(period, len(sums) - start))
        if len(shifts):
            for i in range(count):
                level = np.rint(np.floor(sums[at + i] * factors[i] + offsets[i]) * shifts[i])
                sums[at + i] = min(max(level, low), high)
        else:
            for i in range(count):
                level = np.floor(sums[at + i] * factors[i] + offsets[i])
                sums[at + i] = min(max(level, low), high)


@njit(types.void(_OUT32, _INT, _INTS, _F32, _F32), **_OPTIONS)
def replace_sums(sums: Array, depth: int, channels: Array, old: Array, new: Array) -> None:
    for miss in range(len(channels)):
        for i in range(uint64(channels[miss]), uint64(len(sums)), uint64(depth)):
            if sums[i] == old[miss]:
                sums[i] = new[miss]


@njit(inline="always")
def _rounded(
    total: float, before: float, factor: float, after: float, shift: float, how: int
) -> float:
    if how == FLOOR:
        return np.floor((total + before) * factor + after)
    if how == FLOOR_THEN_EVEN:
        return np.rint(np.floor(total * factor + after) * shift)
    if how == EVEN:
        return np.rint((total + before) * factor / after)
    real = (total + before) * factor
    return np.trunc(real + np.copysign(after, real))


@njit(
    [types.void(s, _OUT32, _F64, _F64, _F64, _F64, _INT, _FLOAT, _FLOAT) for s in (_F32, _F64)],
    **_OPTIONS,
)
def rescale(
    sums: Array,
    out: Array,
    before: Array,
    factors: Array,
    after: Array,
    shifts: Array,
    how: int,
    low: float,
    high: float,
) -> None:
    """In float64. `out` may be `sums`, which a vector loop would refuse without the copy."""
    period = len(factors)
    levels = np.empty(period, np.float32)
    for start in range(0, len(sums), period):
        at, count = uint64(start), uint64(min(period, len(sums) - start))
        if how == FLOOR:
            for i in range(count):
                levels[i] = _rounded(sums[at + i], before[i], factors[i], after[i], 0.0, FLOOR)
        elif how == FLOOR_THEN_EVEN:
            for i in range(count):
                levels[i] = _rounded(
                    sums[at + i], 0.0, factors[i], after[i], shifts[i], FLOOR_THEN_EVEN
                )
        elif how == EVEN:
            for i in range(count):
                levels[i] = _rounded(sums[at + i], before[i], factors[i], after[i], 0.0, EVEN)
        else:
            for i in range(count):
                levels[i] = _rounded(sums[at + i], before[i], factors[i], after[i], 0.0, AWAY)
        for i in range(count):
            out[at + i] = min(max(levels[i], low), high)


@njit(
    [
        types.void(_F32, weights, sums, _INTS, _INT, _INT)
        for weights, sums in ((_F32, _OUT32), (_F64, _OUT64))
    ],
    fastmath=True,
    **_OPTIONS,
)
def depthwise(
    image: Array, weights: Array, sums: Array, geometry: Array, first_row: int, pixels: int
) -> None:
    """Some rows of one image's sums, from three rows of the window at a time.

    `weights` have each tap's channels repeated for `pixels` pixels, which a stride of 1 lets it
    take together. A last tap of zeros stands for any row outside the image or the window.
    """
    height, width, depth, columns, window_height, window_width = geometry[:6]
    down, across, dilation_down, dilation_across, top, left = geometry[6:]
    tap_size, row_size = pixels * depth, columns * depth
    rows, taps = np.empty(3, np.int64), np.empty(3, np.int64)
    sums[:] = 0
    for number in range(len(sums) // row_size):
        for window_row in range(0, window_height, 3):
            for window_column in range(window_width):
                for k in range(3):
                    y = (first_row + number) * down - top + (window_row + k) * dilation_down
                    is_inside = window_row + k < window_height and 0 <= y < height
                    tap = (window_row + k) * window_width + window_column
                    rows[k] = y * width * depth if is_inside else 0
                    taps[k] = tap_size * (tap if is_inside else window_height * window_width)
                w0, w1, w2 = uint64(taps[0]), uint64(taps[1]), uint64(taps[2])
                shift = window_column * dilation_across - left
                first = max(-(shift // across), 0)
                end = min((width - 1 - shift) // across + 1, columns)
                for column in range(first, end, pixels):
                    at, x = (
                        uint64(number * row_size + column * depth),
                        (column * across + shift) * depth,
                    )
                    x0, x1, x2 = uint64(rows[0] + x), uint64(rows[1] + x), uint64(rows[2] + x)
                    for i in range(uint64(min(pixels, end - column) * depth)):
                        upper = image[x0 + i] * weights[w0 + i] + image[x1 + i] * weights[w1 + i]
                        sums[at + i] += upper + image[x2 + i] * weights[w2 + i]


@njit(types.void(_F32, _OFFSETS, _OFFSETS, _F32, _OUT32), **_OPTIONS)
def tiled_product(x: Array, starts: Array, taps: Array, panels: Array, sums: Array) -> None:
    """A row of sums for each start, six rows and one panel of channels at a time.

    A row's inputs are at its start plus each tap. A panel has LANES weights for each tap. The last
    rows and the last panel overlap the ones before, so there must be at least a whole tile.
    """
    rows, depth = uint64(len(starts)), uint64(len(taps))
    channels, lanes = uint64(len(sums)) // rows, uint64(LANES)
    for panel in range(uint64(len(panels)) // (depth * lanes)):
        column = min(panel * lanes, channels - lanes)
        for row in range(uint64(0), rows, uint64(6)):
            first = min(row, rows - uint64(6))
            x0, x1, x2 = starts[first], starts[first + uint64(1)], starts[first + uint64(2)]
            x3, x4 = starts[first + uint64(3)], starts[first + uint64(4)]
            x5 = starts[first + uint64(5)]
            s0 = s1 = s2 = s3 = s4 = s5 = zeros()
            for number in range(depth):
                tap, weights = taps[number], load(panels, (panel * depth + number) * lanes)
                s0 = add_product(s0, x[x0 + tap], weights)
                s1 = add_product(s1, x[x1 + tap], weights)
                s2 = add_product(s2, x[x2 + tap], weights)
                s3 = add_product(s3, x[x3 + tap], weights)
                s4 = add_product(s4, x[x4 + tap], weights)
                s5 = add_product(s5, x[x5 + tap], weights)
            at = first * channels + column
            for total in (s0, s1, s2, s3, s4, s5):
                store(sums, at, total)
                at += channels


@njit(types.void(_F32, _F32, _INT, _OUT32), **_OPTIONS)
def look_up(x: Array, table: Array, lowest: int, out: Array) -> None:
    for i in range(len(out)):
        out[i] = table[uint64(min(max(int(x[i]) - lowest, 0), len(table) - 1))]


@njit(types.void(_F32, _F32, _F32, _INT, _OUT32), **_OPTIONS)
def look_up_pairs(a: Array, b: Array, table: Array, lowest: int, out: Array) -> None:
    """The table has 256 entries for each value of `a`."""
    for i in range(len(out)):
        key = int(a[i] * _FLOAT(256) + b[i]) - lowest
        out[i] = table[uint64(min(max(key, 0), len(table) - 1))]


@njit(types.void(_F32, _F32, _FLOAT, _FLOAT, _FLOAT, _FLOAT, _OUT32), **_OPTIONS)
def add(a: Array, b: Array, j: float, k: float, low: float, high: float, out: Array) -> None:
    """rint(a * j + b * k), clamped. `out` may be an input."""
    levels = np.empty(_BLOCK, np.float32)
    for start in range(0, len(out), _BLOCK):
        at, count = uint64(start), uint64(min(_BLOCK, len(out) - start))
        for i in range(count):
            levels[i] = np.rint(a[at + i] * j + b[at + i] * k)
        for i in range(count):
            out[at + i] = min(max(levels[i], low), high)


@njit(inline="always")
def _multiplied(x: int, significand: int, left: int, right: int, rounds_once: bool) -> int:
    """As `Multiplier.apply`."""
    widened = min(max(x << left, -(2**31)), 2**31 - 1) if left else x
    product = widened * significand
    if rounds_once:
        return ((product >> (30 + right)) + 1) >> 1
    high = (product + 2**30) >> 31
    return (high + ((1 << right) >> 1) - (high < 0 and right > 0)) >> right


@njit(types.void(_F32, _F32, _INT, _INTS, _FLOAT, _FLOAT, _OUT32), **_OPTIONS)
def combine_in_fixed_point(
    a: Array, b: Array, how: int, constants: Array, low: float, high: float, out: Array
) -> None:
    """As `FixedPointPair`, clamped. `constants` are in the order that `pairs.bind` has them."""
    rounds_once = constants[0] == 1
    significand, left, right = constants[1:4]
    totals = np.empty(_BLOCK, np.int64)
    for start in range(0, len(out), _BLOCK):
        at, count = uint64(start), uint64(min(_BLOCK, len(out) - start))
        if how == MULTIPLY:
            for i in range(count):
                totals[i] = int32(a[at + i]) * int32(b[at + i])
        else:
            headroom, a_significand, a_right, b_significand, b_right = constants[4:]
            for i in range(count):
                x, y = int32(a[at + i]) << headroom, int32(b[at + i]) << headroom
                x = _multiplied(x, a_significand, 0, a_right, rounds_once)
                y = _multiplied(y, b_significand, 0, b_right, rounds_once)
                totals[i] = x + y if how == ADD else x - y
        for i in range(count):
            level = _multiplied(totals[i], significand, left, right, rounds_once)
            out[at + i] = int32(min(max(level, int(low)), int(high)))


@njit(types.void(_F32, _F32, _INT, _F64, _FLOAT, _FLOAT, _OUT32), **_OPTIONS)
def combine_to_even(
    a: Array, b: Array, how: int, scales: Array, low: float, high: float, out: Array
) -> None:
    """As `RoundedToEven`, clamped."""
    a_scale, b_scale, out_scale = scales
    levels = np.empty(_BLOCK, np.float32)
    for start in range(0, len(out), _BLOCK):
        at, count = uint64(start), uint64(min(_BLOCK, len(out) - start))
        for i in range(count):
            x, y = a[at + i] * a_scale, b[at + i] * b_scale
            real = x + y if how == ADD else x - y if how == SUBTRACT else x * y
            levels[i] = np.rint(real / out_scale)
        for i in range(count):
            out[at + i] = min(max(levels[i], low), high)


@njit(inline="always")
def _size_in_the_tail(x: float, end: float) -> float:
    return end if abs(x) > end else abs(x)


@njit(types.void(_F32, _FLOAT, _OUT32), **_OPTIONS)
def gelu_exponents(x: Array, end: float, exponents: Array) -> None:
    """The steps of `curves.gelu` before its exponential, which only NumPy's gives to the bit."""
    for i in range(len(x)):
        size = _size_in_the_tail(x[i], end)
        exponents[i] = size * size * _FLOAT(-0.5)


@njit(types.void(_F32, _FLOAT, _F32, _OUT32), **_OPTIONS)
def gelu_from_exponentials(x: Array, end: float, series: Array, exponentials: Array) -> None:
    """Its other steps. The results replace the exponentials."""
    c0, c1, c2, c3, c4, c5, c6, c7, c8, c9 = series
    for i in range(len(x)):
        size = _size_in_the_tail(x[i], end)
        t = _FLOAT(3) / (size + _FLOAT(3))
        tail = ((((t * c0 + c1) * t + c2) * t + c3) * t + c4) * t
        tail = (((((tail + c5) * t + c6) * t + c7) * t + c8) * t + c9) * t
        positive = _FLOAT(0) if x[i] < 0 else x[i]
        exponentials[i] = positive - tail * size * exponentials[i]


@njit(inline="always")
def _ordered(bits: int) -> int:
    """A float's bits as an integer that is ordered as the float is, and back."""
    return int32(bits ^ int32(int32(bits >> 31) & 0x7FFFFFFF))


@njit(types.void(_F32, _F32, _F32, _F32, _OUT32), **_OPTIONS)
def scale_rows(x: Array, by_row: Array, scale: Array, bias: Array, out: Array) -> None:
    """x * by_row * scale + bias, as a norm ends."""
    size = uint64(len(scale))
    for row in range(uint64(len(by_row))):
        at, factor = row * size, by_row[row]
        for i in range(size):
            out[at + i] = x[at + i] * factor * scale[i] + bias[i]


@njit(types.void(_OUT32, _F32, _OFFSETS, _INT), **_OPTIONS)
def mask_and_shift(scores: Array, mask: Array, starts: Array, length: int) -> None:
    """In place: adds to each row the mask from its start, and takes off its largest value.

    Floats are compared by their bits, which is vectorized. NaN spreads through the softmax anyway.
    """
    bits, size = scores.view(np.int32), uint64(length)
    largest = np.empty(1, np.int32)
    largest_float = largest.view(np.float32)
    for row in range(uint64(len(starts))):
        at, start = row * size, starts[row]
        for i in range(size):
            scores[at + i] += mask[start + i]
        top = int32(-(2**31))
        for i in range(size):
            top = max(top, _ordered(bits[at + i]))
        largest[0] = _ordered(top)
        shift = largest_float[0]
        for i in range(size):
            scores[at + i] -= shift


_WORDS = [types.Array(each, 1, "C", True, aligned=False) for each in (types.uint32, types.uint16)]
_SCALES = types.Array(types.float32, 1, "C", True, aligned=False)


@njit(inline="always")
def _field(word: int, mask: int) -> float:
    """Left in its place, since a shift would cost as much as the product."""
    return _FLOAT(int32(word & mask))


@njit(inline="always")
def _sum_of_four(x: Array, quad: int) -> float:
    at = quad * uint64(4)
    return x[at] + x[at + uint64(1)] + x[at + uint64(2)] + x[at + uint64(3)]


@njit(
    [types.void(_F32, words, _SCALES, _INT, _INT, _FLOAT, _OUT32) for words in _WORDS],
    fastmath=True,
    **_OPTIONS,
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
        place = _FLOAT(0.5 ** (bits * field)) if field < 7 else _FLOAT(1)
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
        total = _FLOAT(0)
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
