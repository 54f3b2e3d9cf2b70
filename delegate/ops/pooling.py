"""Pooling over the height and width of [batch, height, width, channels]."""

from collections.abc import Callable
from typing import Any, ClassVar

from delegate.ir.dims import Shape
from delegate.ir.shape_env import ShapeEnv, need_rank
from delegate.ir.tensors import Operand
from delegate.kernels import pooling
from delegate.kernels.clamp import ACTIVATIONS, Activation, Bounds, working_bounds
from delegate.kernels.context import Kernel, PrepareContext
from delegate.kernels.windows import Padding, Pair, Window
from delegate.ops.base import Op
from delegate.ops.signatures import Signatures


class Pool(Op):
    fuses_activation = True
    signatures = Signatures("T -> T", T="float|q8|qint16")
    keeps_scale = True
    kernel: ClassVar[Callable[[Window, Operand, Operand, Bounds], Kernel]]

    size: Pair
    stride: Pair = (1, 1)
    padding: Padding = "VALID"
    activation: Activation = "NONE"

    def keeps_rows(self, *inputs: Any) -> bool:
        return True

    @property
    def window(self) -> Window:
        return Window(self.size, self.stride, (1, 1), self.padding)

    def infer(self, env: ShapeEnv, x: Operand) -> Shape:
        need_rank(x, "the input", 4)
        batch, height, width, channels = x.shape
        return batch, self.window.count(0, height), self.window.count(1, width), channels

    def work(self, prep: PrepareContext) -> int:
        return prep.out.expected_size * self.size[0] * self.size[1]

    def prepare(self, prep: PrepareContext, x: Operand) -> Kernel:
        bounds = working_bounds(ACTIVATIONS[self.activation], prep.out)
        return type(self).kernel(self.window, x, prep.out, bounds)


class AveragePool2D(Pool, name="AVERAGE_POOL_2D"):
    even_signatures = Signatures("quint16 -> quint16")
    kernel = pooling.average_pool

    @property
    def is_proportional(self) -> bool:
        return self.activation in ("NONE", "RELU")


class L2Pool2D(Pool, name="L2_POOL_2D"):
    """The root of the mean square of each window."""

    signatures = Signatures("T -> T", T="float")
    kernel = pooling.l2_pool


class MaxPool2D(Pool, name="MAX_POOL_2D"):
    signatures = Signatures("T -> T", T="float|q8|q16")
    moves_data = True
    kernel = pooling.max_pool
