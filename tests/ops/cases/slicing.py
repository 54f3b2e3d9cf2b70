"""Cases for ops that take or replace a part of a tensor."""

from tests.ops.cases.shapes import ANY
from tests.ops.draw import BOOL, FLOAT, INDEX, Q8, Q16, case


@case("STRIDED_SLICE", ANY)
def strided_slice(draw):
    shape = draw.shape((1, 5), (2, 6))
    count = draw.int(1, len(shape))
    shrink = draw.pick(0, draw.int(0, 2**count - 1))
    strides = [1 if shrink >> i & 1 else draw.pick(1, 1, 2, 3, -1, -2) for i in range(count)]
    begin = [draw.int(-dim, dim - 1) for dim in shape[:count]]
    end = [draw.pick(9 * step, draw.int(-7, 7)) for step in strides]
    masks = {key: draw.int(0, 2**count - 1) & ~shrink for key in ("begin_mask", "end_mask")}
    return draw.emit(draw.input(shape), begin, end, strides, shrink_axis_mask=shrink, **masks)


@case("STRIDED_SLICE", FLOAT)
def ellipsis_and_new_axes(draw):
    ellipsis, new = draw.rng.permutation(3)[:2].tolist()
    x = draw.input(draw.shape((3, 4), (3, 5)))  # LiteRT misreads an ellipsis that spans no axis
    masks = {"ellipsis_mask": 1 << ellipsis, "new_axis_mask": draw.pick(0, 1 << new)}
    return draw.emit(x, [1, 0, 1], [3, 2, 3], [1, 1, 1], **masks)


@case("STRIDED_SLICE", FLOAT)
def end_as_an_offset(draw):
    begin, lengths = draw.pair(0, 3), draw.pair(1, 4)
    return draw.emit(draw.input([7, 8]), list(begin), list(lengths), [1, 2], offset=True)


@case("SLICE", ANY)
def slice_of(draw):
    shape, index = draw.shape((1, 5)), draw.pick(*INDEX)
    begin = [draw.int(0, dim - 1) for dim in shape]
    size = [draw.pick(-1, draw.int(1, n - start)) for n, start in zip(shape, begin, strict=True)]
    x, rank = draw.input(shape), [len(shape)]
    return draw.emit(x, draw.either(rank, index, begin), draw.constant(rank, index, size))


@case("DYNAMIC_UPDATE_SLICE", FLOAT + INDEX + BOOL + ("qint8", "qint16", "float16"))
def update_a_slice(draw):
    shape, kind = draw.shape(), draw.type()
    x = draw.input(shape, kind)
    update = draw.input(draw.pick(shape, *[[draw.int(1, n) for n in shape]] * 3), kind)
    start = [draw.int(-1, dim) for dim in shape]
    return draw.emit(x, update, draw.either([len(shape)], draw.pick(*INDEX), start))


@case("SPLIT", FLOAT + Q8 + Q16 + ("int32",))
def split(draw):
    shape, count = draw.shape(), draw.int(1, 4)
    axis = draw.axis(len(shape))
    shape[axis] *= count
    return draw.builder.node("SPLIT", [axis, draw.input(shape)], count)


@case("SPLIT_V", FLOAT + INDEX + Q8 + Q16)
def split_by_sizes(draw):
    shape, sizes = draw.shape(), [draw.int(1, 4), *draw.shape((0, 3), (0, 4))]
    axis = draw.axis(len(shape))
    shape[axis] = sum(sizes)
    if draw.flag():
        sizes[draw.axis(len(sizes))] = -1
    inputs = [draw.input(shape), draw.constant([len(sizes)], draw.pick(*INDEX), sizes), axis]
    return draw.builder.node("SPLIT_V", inputs, len(sizes))


@case("UNPACK", FLOAT + Q8 + Q16 + ("int32", "bool"))
def unpack(draw):
    shape = draw.shape()
    axis = draw.axis(len(shape))
    return draw.builder.node("UNPACK", [draw.input(shape)], shape[axis], axis=axis)
