"""Resizing the height and width of [batch, height, width, channels]."""

from functools import partial

from delegate.errors import OpError
from delegate.ir.dims import Shape
from delegate.ir.shape_env import ShapeEnv, known_dims, need_rank
from delegate.ir.tensors import Operand, format_shape
from delegate.kernels import resize
from delegate.kernels.context import Kernel, PrepareContext
from delegate.kernels.working import centre
from delegate.ops.base import Op
from delegate.ops.signatures import Signatures


class Resize(Op):
    """Takes an image, and its new height and width."""

    shape_inputs = (1,)
    keeps_scale = True

    align_corners: bool = False
    half_pixel_centers: bool = False

    @property
    def grid(self) -> resize.Sampling:
        return resize.Sampling(self.align_corners, self.half_pixel_centers)

    def infer(self, env: ShapeEnv, x: Operand, size: Operand) -> Shape:
        need_rank(x, "the input", 4)
        env.same_shape(size.shape, (2,), "the shapes of the size and of a height and a width")
        if 0 in x.shape[1:3]:
            raise OpError(f"the input {x.type} has no pixels to resize")
        sizes = known_dims(size) or env.unknown_shape(2)
        if any(isinstance(dim, int) and dim <= 0 for dim in sizes):
            raise OpError(f"the new size must be positive, but is {format_shape(sizes)}")
        return x.shape[0], *sizes, x.shape[3]


class ResizeBilinear(Resize, name="RESIZE_BILINEAR"):
    signatures = Signatures("T int32 -> T", T="float|q8|qint16|int8|uint8|int16")
    even_signatures = Signatures("quint16 int32 -> quint16")

    def infer(self, env: ShapeEnv, x: Operand, size: Operand) -> Shape:
        if self.align_corners and self.half_pixel_centers:
            raise OpError("align_corners and half_pixel_centers cannot both be set")
        return super().infer(env, x, size)

    def prepare(self, prep: PrepareContext, x: Operand, size: Operand) -> Kernel:
        if x.dtype.kind == "f":
            return partial(resize.bilinear_float, grid=self.grid)
        return partial(
            resize.bilinear_signed if x.dtype.kind == "i" else resize.bilinear_unsigned,
            grid=self.grid,
            zero_point=centre(x.type) or 0,
        )


class ResizeNearestNeighbor(Resize, name="RESIZE_NEAREST_NEIGHBOR"):
    moves_data = True
    signatures = Signatures("T int32 -> T", T="any")

    def prepare(self, prep: PrepareContext, x: Operand, size: Operand) -> Kernel:
        return partial(resize.nearest, grid=self.grid)
