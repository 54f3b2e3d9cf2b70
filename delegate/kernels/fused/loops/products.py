"""The sums of an integer layer. They are exact, and so may be added in any order."""

import numpy as np
from numba import njit, types, uint64

from delegate.ir.tensors import Array
from delegate.kernels.fused.loops.signatures import (
    DOUBLES,
    INT,
    INTS,
    OFFSETS,
    OPTIONS,
    OUT_DOUBLES,
    OUT_SINGLES,
    SINGLES,
)
from delegate.kernels.fused.loops.vectors import LANES, add_product, load, store, zeros


@njit(
    [
        types.void(SINGLES, weights, sums, INTS, INT, INT)
        for weights, sums in ((SINGLES, OUT_SINGLES), (DOUBLES, OUT_DOUBLES))
    ],
    fastmath=True,
    **OPTIONS,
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


@njit(types.void(SINGLES, SINGLES, OUT_SINGLES, INTS, INT), **OPTIONS)
def depthwise_in_tiles(
    image: Array, weights: Array, sums: Array, geometry: Array, first_row: int
) -> None:
    """As `depthwise`, for at least LANES channels. `weights` are by tap, and then by channel.

    Six pixels whose windows miss the margins share each load of the weights.
    """
    height, width, depth, columns, window_height, window_width = geometry[:6]
    down, across, dilation_down, dilation_across, top, left = geometry[6:]
    step, last = uint64(across * depth), uint64(depth - LANES)
    reach = 5 * across + (window_width - 1) * dilation_across
    taps = np.empty((window_height * window_width, 2), np.uint64)
    for number in range(len(sums) // (columns * depth)):
        column = 0
        while column < columns:
            y0, x0 = (first_row + number) * down - top, column * across - left
            count = 0
            for window_row in range(window_height):
                for window_column in range(window_width):
                    y, x = y0 + window_row * dilation_down, x0 + window_column * dilation_across
                    if 0 <= y < height and 0 <= x < width:
                        taps[count, 0] = (y * width + x) * depth
                        taps[count, 1] = (window_row * window_width + window_column) * depth
                        count += 1
            are_six = x0 >= 0 and x0 + reach < width and column + 6 <= columns
            for first in range(uint64(0), uint64(depth), uint64(LANES)):
                channel = min(first, last)
                at = uint64((number * columns + column) * depth) + channel
                s0 = s1 = s2 = s3 = s4 = s5 = zeros()
                if not are_six:
                    for tap in range(uint64(count)):
                        factors = load(weights, taps[tap, 1] + channel)
                        s0 = add_product(s0, factors, load(image, taps[tap, 0] + channel))
                    store(sums, at, s0)
                    continue
                for tap in range(uint64(count)):
                    factors, start = load(weights, taps[tap, 1] + channel), taps[tap, 0] + channel
                    s0 = add_product(s0, factors, load(image, start))
                    s1 = add_product(s1, factors, load(image, start + step))
                    s2 = add_product(s2, factors, load(image, start + uint64(2) * step))
                    s3 = add_product(s3, factors, load(image, start + uint64(3) * step))
                    s4 = add_product(s4, factors, load(image, start + uint64(4) * step))
                    s5 = add_product(s5, factors, load(image, start + uint64(5) * step))
                for total in (s0, s1, s2, s3, s4, s5):
                    store(sums, at, total)
                    at += uint64(depth)
            column += 6 if are_six else 1


@njit(types.void(SINGLES, OFFSETS, OFFSETS, SINGLES, OUT_SINGLES), **OPTIONS)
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
