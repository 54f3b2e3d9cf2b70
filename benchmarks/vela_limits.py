"""Single-op models on both sides of each limit that Vela states for the Ethos-U55."""

import itertools

import numpy as np

from tests.support.single_ops import bias, constant, single, varying

PADDINGS = ("SAME", "VALID")


def convolutions(side):
    for op, stride, padding, dilation in itertools.product(
        ("CONV_2D", "DEPTHWISE_CONV_2D"), (3, 4, (1, 4), (4, 1), 7), PADDINGS, (1, 2, 3)
    ):
        weights = constant([4 if op == "CONV_2D" else 1, 3, 3, 4])
        options = {"stride": stride, "padding": padding, "dilation": dilation}
        yield op, options, ([1, side(), side(), 4], weights, bias(4))
    for size in ((64, 64), (65, 1), (1, 65), (64, 65)):
        yield "CONV_2D", {}, ([1, 70, 70, 1], constant([2, *size, 1]), bias(2))
    for depth in (65_536, 65_537):
        yield "FULLY_CONNECTED", {}, ([1, depth], constant([2, depth], 127), bias(2))
        yield "FULLY_CONNECTED", {}, ([1, depth], varying([2, depth]), bias(2))
        yield "BATCH_MATMUL", {}, ([1, 1, depth], varying([1, depth, 2]))
        yield "BATCH_MATMUL", {}, ([1, 1, 2], varying([1, 2, depth]))
    for value in (2**39 - 1, 2**39, 2**40 - 1, 2**40, -(2**39), -(2**40)):
        yield (
            "FULLY_CONNECTED",
            {"dtype": "int16"},
            ([1, 8], constant([2, 8]), bias(2, value, "i8")),
        )
    yield "CONV_2D", {}, ([1, 8, 8, 4], varying([4, 1, 1, 4]), bias(4))
    yield "CONV_2D", {}, ([1, 8, 8, 4], constant([4, 1, 1, 4]), varying([4], "int32", 0.0005))
    for stride, height in itertools.product((1, 2, 3, (1, 2), (2, 1)), (1, 4)):
        rows, columns = np.broadcast_to(stride, 2).tolist()
        shape = [1, height * rows, 4 * columns, 2]
        options = {"stride": stride, "padding": "SAME", "shape_first": shape}
        yield "TRANSPOSE_CONV", options, ([1, height, 4, 2], constant([2, min(height, 3), 3, 2]))
    for size, extra in itertools.product((1, 2, 3), (0, 1)):
        shape = [1, 6 + size + extra, 6 + size + extra, 2]
        options = {"stride": 2, "padding": "VALID", "shape_first": shape}
        yield "TRANSPOSE_CONV", options, ([1, 4, 4, 2], constant([2, size, size, 2]))


def pools(side):
    for op, padding in itertools.product(("MAX_POOL_2D", "AVERAGE_POOL_2D"), PADDINGS):
        for size in (8, (9, 2), (2, 9), 256, (257, 1), (1, 257), (256, 257)):
            yield op, {"size": size, "padding": padding}, ([1, 260, 260, 1],)
        for stride in (3, 4, (1, 4), (4, 1)):
            yield op, {"size": 2, "stride": stride, "padding": padding}, ([1, side(), side(), 4],)


def reductions(side):
    for dim in (4_095, 4_096, 4_097):
        yield "MEAN", {}, ([1, dim, 1, 2], [1])
        yield "MEAN", {}, ([1, 1, dim, 2], [2])
    for width in (256, 257):
        yield "MEAN", {"dtype": "int16"}, ([1, 256, width, 1], [1, 2])
    for op, batch, height, axis in itertools.product(
        ("MEAN", "SUM", "REDUCE_MAX"), (1, 2), (1, 5), range(4)
    ):
        yield op, {}, ([batch, height, side(), 4], [axis])
    for depth, axis in itertools.product((127, 128), (2, 3)):
        yield "ARG_MAX", {}, ([1, 2, 2, depth], axis)
    for shape in ([1, 255, 257, 2], [1, 256, 256, 2], [1, 256, 257, 2], [65_537, 2]):
        yield "SOFTMAX", {"scale": 1 / 256, "zero_point": -128}, (shape,)


def movement(side):
    grids = ({}, {"align_corners": True}, {"half_pixel_centers": True})
    for op, grid in itertools.product(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), grids):
        ends = int("align_corners" in grid)
        for factors in ((1, 1), (2, 2), (3, 3), (4, 4), (8, 8), (16, 16), (2, 4), (1, 2)):
            yield op, grid, ([1, 4, 4, 2], [(4 - ends) * factor + ends for factor in factors])
        yield op, grid, ([1, 1, 1, 2], [5, 7])
        yield op, grid, ([1, 1, 4, 2], [1, 8 - ends])
    for axis, step in itertools.product(range(4), (2, -1)):
        strides = [step if each == axis else 1 for each in range(4)]
        masks = {"begin_mask": 15, "end_mask": 15}
        yield "STRIDED_SLICE", masks, ([4, side(), side(), 4], [0] * 4, [0] * 4, strides)
    for axis in range(4):
        yield "REVERSE_V2", {}, ([2, side(), side(), 4], [axis])
    for shape in ([2, 3, 4, 5], [300, 300, 2, 2], [1, 2, 2, 65_537]):
        yield "TRANSPOSE", {}, (shape, [3, 2, 1, 0])
    for other in (constant([]), varying([]), varying([1])):
        yield "ADD", {}, ([1, side()], other)
    for scale in (0.05, 0.1):
        yield "MAXIMUM", {}, ([1, side()], varying([1, 1], scale=scale))


def models(rng):
    """A label and a model for each side of each limit. Dims that do not matter are random."""
    for family in (convolutions, pools, reductions, movement):
        for op, options, operands in family(lambda: int(rng.integers(9, 24))):
            shown = [operand for operand in operands if not callable(operand)]
            yield f"{op} {shown} {options}", single(op, *operands, **options)
