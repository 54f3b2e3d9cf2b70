"""Resizing the height and width of [batch, height, width, channels]."""

from functools import partial

from delegate.core.dims import Shape
from delegate.core.errors import OpError
from delegate.core.facts import Facts, known_dims, need_rank
from delegate.core.kernels import resize
from delegate.core.kernels.site import Kernel, Setup
from delegate.core.kernels.working import centre
from delegate.core.ops.base import Op
from delegate.core.ops.signatures import Signatures
from delegate.core.tensors import Operand, format_shape


class Resize(Op):
    """Takes an image, and its new height and width."""

    shape_inputs = (1,)
    keeps_scale = True

    align_corners: bool = False
    half_pixel_centers: bool = False

    @property
    def grid(self) -> resize.Grid:
        return resize.Grid(self.align_corners, self.half_pixel_centers)

    def infer(self, facts: Facts, x: Operand, size: Operand) -> Shape:
        need_rank(x, "the input", 4)
        facts.same_shape(size.shape, (2,), "the shapes of the size and of a height and a width")
        if 0 in x.shape[1:3]:
            raise OpError(f"the input {x.type} has no pixels to resize")
        extents = known_dims(size) or facts.unknown_shape(2)
        if any(isinstance(extent, int) and extent <= 0 for extent in extents):
            raise OpError(f"the new size must be positive, but is {format_shape(extents)}")
        return x.shape[0], *extents, x.shape[3]


class ResizeBilinear(Resize, name="RESIZE_BILINEAR"):
    signatures = Signatures("T int32 -> T", T="float|q8|qint16|int8|uint8|int16")

    def infer(self, facts: Facts, x: Operand, size: Operand) -> Shape:
        if self.align_corners and self.half_pixel_centers:
            raise OpError("align_corners and half_pixel_centers cannot both be set")
        return super().infer(facts, x, size)

    def prepare(self, setup: Setup, x: Operand, size: Operand) -> Kernel:
        if x.dtype.kind == "f":
            return partial(resize.bilinear_float, grid=self.grid)
        return partial(
            resize.bilinear_signed if x.dtype.kind == "i" else resize.bilinear_unsigned,
            grid=self.grid,
            zero_point=centre(x.type) or 0,
        )


class ResizeNearestNeighbor(Resize, name="RESIZE_NEAREST_NEIGHBOR"):
    signatures = Signatures("T int32 -> T", T="any")

    def prepare(self, setup: Setup, x: Operand, size: Operand) -> Kernel:
        return partial(resize.nearest, grid=self.grid)
