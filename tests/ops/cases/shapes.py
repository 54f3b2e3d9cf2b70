"""Cases for ops that read or change a shape."""

import math

from tests.ops.draw import BOOL, FLOAT, INDEX, Q8, Q16, case

ANY = FLOAT + INDEX + Q8 + Q16 + BOOL


@case("RESHAPE", ANY)
def reshape(draw):
    shape = draw.shape((0, 5))
    split = draw.int(0, len(shape))
    target = [math.prod(shape[split:]), 1, math.prod(shape[:split])]
    if draw.flag():
        target[draw.int(0, 2)] = -1
    if draw.flag():
        return draw.emit(draw.input(shape), new_shape=target)
    return draw.emit(draw.input(shape), target)


@case("SHAPE", FLOAT + Q8)
def shape_of(draw):
    x = draw.builder.input("x0", [None, *draw.shape((0, 3))], **draw.type())
    draw.inputs["x0"] = draw.values([draw.int(1, 5), *x.shape[1:]], x.dtype)
    dtype = draw.pick("int32", "int64")
    return draw.emit(x, out_type=dtype, dtype=dtype)


@case("RANK", FLOAT + Q8 + BOOL, emits="ADD")
def rank(draw):
    """A rank is always known, so the device gets it as a constant."""
    return draw.builder.op(
        "ADD", draw.emit(draw.input(draw.shape((0, 5)))), draw.input([], "int32")
    )


@case("EXPAND_DIMS", ANY)
def expand_dims(draw):
    shape = draw.shape((0, 4))
    axis = draw.constant(draw.pick([], [1]), draw.pick(*INDEX), draw.axis(len(shape) + 1))
    return draw.emit(draw.input(shape), axis)


@case("SQUEEZE", ANY)
def squeeze(draw):
    shape = draw.shape((1, 5), (1, 2))
    ones = [axis - draw.pick(0, len(shape)) for axis, dim in enumerate(shape) if dim == 1]
    return draw.emit(draw.input(shape), squeeze_dims=ones[: draw.int(0, len(ones))])


@case("BROADCAST_ARGS", INDEX)
def broadcast_args(draw):
    a, b = draw.broadcastable(ranks=(1, 4))
    return draw.emit(draw.input([len(a)], values=a), draw.input([len(b)], values=b))
