"""Cases for ops that put a border around a tensor."""

from tests.ops.cases.shapes import ANY
from tests.ops.draw import FLOAT, INDEX, Q8, Q16, case


def paddings(draw, most):
    amounts = [[draw.pick(0, draw.int(0, limit)) for _ in range(2)] for limit in most]
    return draw.constant([len(most), 2], draw.pick(*INDEX), amounts)


@case("PAD", ANY)
def pad(draw):
    shape = draw.shape((1, 5))
    return draw.emit(draw.input(shape), paddings(draw, [3] * len(shape)))


@case("PAD", Q8)
def pad_a_large_image(draw):
    return draw.emit(draw.input([2, 40, 30, 8]), paddings(draw, [3] * 4))


@case("PADV2", ANY)
def pad_with_a_value(draw):
    shape, kind = draw.shape((1, 5)), draw.type()
    x, amounts = draw.input(shape, kind), paddings(draw, [3] * len(shape))
    return draw.emit(x, amounts, draw.either(draw.pick([], [1]), kind))


@case("MIRROR_PAD", FLOAT + INDEX + Q8 + Q16)
def mirror(draw):
    shape, mode = draw.shape(), draw.pick("REFLECT", "SYMMETRIC")
    most = [dim - (mode == "REFLECT") for dim in shape]
    return draw.emit(draw.input(shape), paddings(draw, most), mode=mode)
