"""Cases for ops that put elements in another order, or repeat them."""

import math

from tests.ops.cases.shapes import ANY
from tests.ops.draw import FLOAT, INDEX, Q8, Q16, case


@case("TRANSPOSE", ANY)
def transpose(draw):
    shape = draw.shape((1, 6), (1, 4))
    axes = [int(axis) - draw.pick(0, 0, len(shape)) for axis in draw.rng.permutation(len(shape))]
    return draw.emit(draw.input(shape), axes)


@case("REVERSE_V2", ANY)
def reverse(draw):
    shape = draw.shape()
    first, last = sorted(draw.pair(0, len(shape) - 1))  # LiteRT takes only adjacent axes
    axes = [axis - draw.pick(0, len(shape)) for axis in range(first, last + 1)]
    return draw.emit(draw.input(shape), axes)


@case("REVERSE_SEQUENCE", FLOAT + INDEX + Q16 + ("quint8",))
def reverse_sequences(draw):
    shape = draw.shape((2, 4))
    batch, sequence = draw.rng.permutation(len(shape))[:2].tolist()
    lengths = [draw.int(0, shape[sequence]) for _ in range(shape[batch])]
    x, ends = draw.input(shape), draw.either([len(lengths)], draw.pick(*INDEX), lengths)
    return draw.emit(x, ends, seq_dim=sequence, batch_dim=batch)


@case("TILE", ANY)
def tile(draw):
    shape = draw.shape()
    multiples = [draw.pick(0, *[1, 2, 3] * 4) for _ in shape]
    return draw.emit(draw.input(shape), draw.constant([len(shape)], draw.pick(*INDEX), multiples))


@case("BROADCAST_TO", ANY)
def broadcast_to(draw):
    target = draw.shape((1, 5))
    shape = [draw.pick(1, dim) for dim in target[draw.int(0, len(target)) :]]
    return draw.emit(draw.input(shape), draw.constant([len(target)], draw.pick(*INDEX), target))


@case("DEPTH_TO_SPACE", FLOAT + INDEX + Q8)
def depth_to_space(draw):
    (n, h, w, c), size = draw.shape((4, 4), (1, 4)), draw.int(1, 3)
    return draw.emit(draw.input([n, h, w, c * size * size]), block_size=size)


@case("SPACE_TO_DEPTH", FLOAT + INDEX + Q8)
def space_to_depth(draw):
    (n, h, w, c), size = draw.shape((4, 4), (1, 4)), draw.int(1, 3)
    return draw.emit(draw.input([n, h * size, w * size, c]), block_size=size)


def blocks(draw):
    """A block's shape, how many blocks there are on each axis, and edges that leave something."""
    block = draw.shape((1, 2), (1, 4))
    counts = [draw.int(1, 5) for _ in block]
    edges = []
    for size, count in zip(block, counts, strict=True):
        before = draw.pick(0, draw.int(0, size * count - 1))
        edges.append([before, draw.pick(0, draw.int(0, size * count - 1 - before))])
    return block, counts, edges


@case("SPACE_TO_BATCH_ND", FLOAT + INDEX + Q8 + Q16)
def space_to_batch(draw):
    block, counts, edges = blocks(draw)
    space = [size * n - sum(pair) for size, n, pair in zip(block, counts, edges, strict=True)]
    return draw.emit(draw.input([draw.int(1, 3), *space, draw.int(1, 3)]), block, edges)


@case("BATCH_TO_SPACE_ND", FLOAT + INDEX + Q8 + Q16)
def batch_to_space(draw):
    block, counts, edges = blocks(draw)
    x = draw.input([draw.int(1, 3) * math.prod(block), *counts, draw.int(1, 3)])
    return draw.emit(x, block, edges)
