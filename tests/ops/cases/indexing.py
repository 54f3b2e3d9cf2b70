"""Cases for ops that read or write the elements that indices name."""

import math

import numpy as np

from tests.ops.cases.shapes import ANY
from tests.ops.draw import BOOL, FLOAT, INDEX, Q8, case


def below(draw, shape, sizes, kinds=INDEX):
    return draw.either(shape, draw.pick(*kinds), draw.rng.integers(0, sizes, shape))


@case("GATHER", ANY)
def gather(draw):
    shape = draw.shape()
    axis = draw.axis(len(shape))
    x = draw.input(shape)
    return draw.emit(x, below(draw, draw.shape((0, 2)), shape[axis], (*INDEX, "int16")), axis=axis)


@case("GATHER", FLOAT + Q8)
def gather_in_batches(draw):
    shape = draw.shape((2, 4))
    axis = draw.int(1, len(shape) - 1)
    shared, own = draw.int(1, axis), draw.shape((0, 2))
    x, indices = draw.input(shape), below(draw, shape[:shared] + own, shape[axis])
    return draw.emit(x, indices, axis=axis, batch_dims=draw.pick(shared, -len(own) or shared))


@case("GATHER_ND", ANY)
def gather_nd(draw):
    shape = draw.shape()
    depth = draw.int(1, len(shape))
    return draw.emit(draw.input(shape), below(draw, [*draw.shape((0, 2)), depth], shape[:depth]))


def ids(draw, rows):
    count = draw.int(1, 6)
    return draw.input([count], "int32", draw.rng.integers(0, rows, count))


@case("EMBEDDING_LOOKUP", FLOAT + Q8 + ("int32",))
def look_up(draw):
    shape = draw.shape((2, 4))
    return draw.emit(ids(draw, shape[0]), draw.constant(shape))


@case("EMBEDDING_LOOKUP", Q8)
def look_up_and_dequantize(draw):
    shape = draw.shape((2, 4))
    scales = [draw.scale(0.01, 1) for _ in range(draw.pick(1, shape[0]))]
    table = draw.constant(shape, {"dtype": draw.type()["dtype"], "scale": scales})
    return draw.emit(ids(draw, shape[0]), table, dtype="float32")


@case("SCATTER_ND", FLOAT + INDEX + Q8 + BOOL)
def scatter_nd(draw):
    shape, outer = draw.shape(), draw.shape((1, 2))
    depth = draw.int(1, len(shape))
    indices = below(draw, [*outer, depth], shape[:depth], ["int32"])
    kind, size = draw.type() | {"zero_point": 0}, outer + shape[depth:]
    # LiteRT adds stored values to a stored 0, and its sums wrap.
    values = draw.rng.integers(0, 4, size) if draw.quantized else None
    return draw.emit(indices, draw.input(size, kind, values), shape)


@case("SPARSE_TO_DENSE", FLOAT + INDEX + Q8)
def sparse_to_dense(draw):
    shape, kind, index = draw.shape(), draw.type(), draw.pick(*INDEX)
    places = draw.rng.permutation(math.prod(shape))[: draw.int(1, 5)]
    points = np.transpose(np.unravel_index(places, shape))
    layout = points.shape if len(shape) > 1 or draw.flag() else [len(places)] * (len(places) > 1)
    return draw.emit(
        draw.input(list(layout), index, points),
        draw.constant([len(shape)], index, shape),
        draw.input(draw.pick([], [len(places)]), kind),
        draw.either([], kind),
    )


@case("ONE_HOT", FLOAT + INDEX + BOOL)
def one_hot(draw):
    shape, depth = draw.shape((0, 3)), draw.int(1, 6)
    indices = draw.input(shape, draw.pick(*INDEX), draw.rng.integers(-1, depth + 1, shape))
    axis = draw.int(-1, len(shape))
    return draw.emit(indices, depth, draw.either([]), draw.either([]), axis=axis)
