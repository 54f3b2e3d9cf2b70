"""Cases for resizing."""

from tests.ops.draw import FLOAT, Q8, Q16, case


@case("RESIZE_NEAREST_NEIGHBOR", ("int32",))
@case("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", (*FLOAT, *Q8, *Q16, "uint8", "int8"))
def resize(draw):
    image = draw.pair(1, 14)
    size = draw.pick(draw.pair(1, 40), draw.pair(1, 5), [2 * dim for dim in image])
    corners = draw.flag()
    centres = draw.flag() and not (corners and draw.op == "RESIZE_BILINEAR")
    x = draw.input([draw.int(1, 3), *image, draw.int(1, 6)])
    return draw.emit(x, list(size), align_corners=corners, half_pixel_centers=centres)
