"""Cases for pooling."""

from tests.ops.draw import FLOAT, Q8, Q16, case


@case("L2_POOL_2D", FLOAT)
@case("AVERAGE_POOL_2D MAX_POOL_2D", FLOAT + Q8 + Q16)
def pool(draw):
    size, padding = draw.pick((2, 2), draw.pair(1, 7)), draw.pick("SAME", "VALID")
    image = [draw.int(1, 9) + (dim - 1) * (padding == "VALID") for dim in size]
    x = draw.input([draw.int(1, 3), *image, draw.int(1, 9)])
    stride = draw.pair(1, 4)
    return draw.emit(x, size=size, stride=stride, padding=padding, activation=draw.activation())


@case("AVERAGE_POOL_2D", Q16)
def sums_too_large_for_float32(draw):
    size = draw.pair(25, 40)
    shape = [1, size[0] + 3, size[1] + 3, 16]
    x = draw.input(shape, values=abs(draw.values(shape, "int16") | 1))
    return draw.emit(x, size=size, padding=draw.pick("SAME", "VALID"))
