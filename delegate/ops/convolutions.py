"""The transposed and the 3-D convolution."""

from functools import partial
from typing import Literal

from delegate.errors import OpError
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.ir.shape_env import ShapeEnv, known_dims, need_rank
from delegate.ir.tensors import Operand
from delegate.kernels import products
from delegate.kernels.context import Kernel, PrepareContext
from delegate.kernels.transposed import transposed_convolution
from delegate.kernels.windows import Window
from delegate.ops.layers import Convolution, Weighted
from delegate.ops.signatures import Signatures

Triple = tuple[int, int, int]


class TransposeConv(Convolution, name="TRANSPOSE_CONV"):
    """Takes an input, a filter of [outputs, height, width, depth], a bias and the output's shape.

    The stride, dilation and padding are those of the convolution that leads from the output back to
    the input, so padding is cut from the output. Several shapes lead to the same input. If none is
    given, SAME multiplies the input by the stride, and other paddings take the smallest. An input
    that is deeper than the filter is split into groups.
    """

    signatures = Signatures("T T T? int32? -> T", T="float") + Signatures(
        "qint8 weights8 int32? int32? -> qint8",
        "quint8 quint8|weights8 int32? int32? -> quint8",
        "qint16 weights8 int32|int64? int32? -> qint16",
        "float32 weights8 float32? int32? -> float32",
    )
    even_signatures = Signatures("T weights8|quint8 int32? int32? -> T", T="q16")
    shape_inputs = (3,)

    def infer(
        self,
        env: ShapeEnv,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        shape: Operand | None = None,
    ) -> Shape:
        self._check_filter(x, weights)
        self._check(env, x, weights, bias, None)
        window = self.window(weights)
        if shape is None:
            height, width = (self._dim(window, axis, x.shape[axis + 1]) for axis in (0, 1))
            return x.shape[0], height, width, weights.shape[0]
        env.same_shape(shape.shape, (4,), "the shapes of the output's shape and of four dims")
        if (wanted := known_dims(shape)) is None:
            return x.shape[0], env.unknown(), env.unknown(), weights.shape[0]
        for axis, what in enumerate(("height", "width")):
            env.same(
                x.shape[axis + 1],
                window.count(axis, wanted[axis + 1]),
                f"the input's {what} and the one for an output {what} of {wanted[axis + 1]}",
            )
        return (
            env.same(x.shape[0], wanted[0], "the batches of the input and the output"),
            *wanted[1:3],
            env.same(weights.shape[0], wanted[3], "the channels of the filter and the output"),
        )

    def _dim(self, window: Window, axis: int, dim: Dim) -> Dim:
        if self.padding == "SAME":
            return dim * self.stride[axis]
        return (dim - 1) * self.stride[axis] + window.span(axis) - sum(window.margins(axis, 0))

    def work(self, prep: PrepareContext) -> int:
        return super().work(prep) // max(self.stride[0] * self.stride[1], 1)

    def prepare(
        self,
        prep: PrepareContext,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        shape: Operand | None = None,
    ) -> Kernel:
        product = partial(transposed_convolution, window=self.window(weights))
        layer = self._layer(prep, x, weights, bias, product)
        if x.is_quantized:
            return self._in_integers(layer)
        if weights.is_quantized:
            return layer.hybrid("asymmetric", (-3, -2, -1))
        return layer.in_float()


class Conv3D(Weighted, name="CONV_3D"):
    """The filter is [frames, height, width, depth, outputs], and the input has channels last."""

    signatures = Signatures("T T T? -> T", T="float")
    weight_inputs = ()
    channel_axis = 4

    stride: Triple = (1, 1, 1)
    dilation: Triple = (1, 1, 1)
    padding: Literal["SAME", "VALID"] = "VALID"

    def limitation(self, prep: PrepareContext) -> str | None:
        if (weights := prep.inputs[1]) and not dims.is_static(weights.shape):
            return f"the filter's shape must be known, but it is {weights.type}"
        return None

    def _windows(self, weights: Operand) -> tuple[Window, Window]:
        """The window over the frames, and the one over each frame."""
        frames, height, width, _, _ = dims.static(weights.shape)
        return (
            Window((frames, 1), (self.stride[0], 1), (self.dilation[0], 1), self.padding),
            Window((height, width), self.stride[1:], self.dilation[1:], self.padding),
        )

    def infer(
        self, env: ShapeEnv, x: Operand, weights: Operand, bias: Operand | None = None
    ) -> Shape:
        need_rank(x, "the input", 5)
        need_rank(weights, "the filter", 5)
        if 0 in weights.shape:
            raise OpError(f"the filter {weights.type} has no channels or no cells")
        env.same(x.shape[4], weights.shape[3], "the depths of the input and the filter")
        self._check(env, x, weights, bias, None)
        deep, window = self._windows(weights)
        height, width = (window.count(axis, x.shape[axis + 2]) for axis in (0, 1))
        return x.shape[0], deep.count(0, x.shape[1]), height, width, weights.shape[4]

    def prepare(
        self, prep: PrepareContext, x: Operand, weights: Operand, bias: Operand | None = None
    ) -> Kernel:
        deep, window = self._windows(weights)
        product = partial(products.volumetric, deep=deep, window=window)
        return self._layer(prep, x, weights, bias, product).in_float()
