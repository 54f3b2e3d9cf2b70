"""Layers with weights: convolutions and FULLY_CONNECTED."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from delegate.errors import OpError
from delegate.ir import dims
from delegate.ir.dims import Shape
from delegate.ir.numerics import ETHOS_U
from delegate.ir.shape_env import ShapeEnv, need_rank
from delegate.ir.tensors import MAX_RANK, Array, Operand
from delegate.kernels import products
from delegate.kernels.clamp import ACTIVATIONS, Activation
from delegate.kernels.context import Kernel, PrepareContext
from delegate.kernels.depthwise import depthwise
from delegate.kernels.dynamic import Rule
from delegate.kernels.fused import tiled
from delegate.kernels.linear import Layer
from delegate.kernels.products import Product
from delegate.kernels.windows import Padding, Pair, Window
from delegate.ops.base import Op
from delegate.ops.quantization import parameters_shape
from delegate.ops.signatures import Signatures

_FLOAT = Signatures("T T T? -> T", T="float")
_HYBRID = Signatures("float32 weights8|quint8 float32? -> float32")
_INTEGER = Signatures(
    "qint8 weights8 int32? -> qint8",
    "quint8 quint8|weights8 int32? -> quint8",
    "qint16 weights8 int32|int64? -> qint16",
)
_DYNAMIC = Signatures("int8 weights8|quint8 float32? float32 -> float32")
_EVEN = Signatures(
    "quint16 weights8|quint8|q16|qint16/channel int32? -> quint16",
    "qint16 quint8 int32? -> qint16",
)
_IMAGE = (-3, -2, -1)


class Weighted(Op):
    """Takes an input, weights and a bias. An int8 input without a scale comes from
    DYNAMIC_QUANTIZE, and its row parameters are a fourth input."""

    fuses_activation = True
    multiplies = True
    parameters = (1, 2)
    rounds_itself = has_multiplier = True
    weight_inputs: ClassVar[tuple[int, ...]] = (1,)
    channel_axis: ClassVar[int] = 0
    """The axis of the weights that runs over output channels."""

    activation: Activation = "NONE"

    def keeps_rows(self, *inputs: Any) -> bool:
        return all(x.data is not None for x in inputs[1:] if x) and not any(inputs[3:])

    def row_axes(self, x: Operand, weights: Operand) -> tuple[int, ...]:
        """The axes of the input that share a scale under dynamic quantization."""
        raise NotImplementedError

    def limitation(self, prep: PrepareContext) -> str | None:
        weights = prep.inputs[1]
        if (
            weights
            and weights.is_quantized
            and weights.quantization.axis not in (None, self.channel_axis)
        ):
            return (
                f"the weights' scales are on axis {weights.quantization.axis}, not"
                " on the output channels"
            )
        return None

    def work(self, prep: PrepareContext) -> int:
        weights = prep.inputs[1] or prep.out
        return prep.out.expected_size * weights.expected_size // max(prep.out.expected_shape[-1], 1)

    def _check(
        self,
        env: ShapeEnv,
        x: Operand,
        weights: Operand,
        bias: Operand | None,
        rows: Operand | None,
    ) -> None:
        if bias:
            channels = weights.shape[self.channel_axis]
            env.same(
                dims.product(bias.shape), channels, "the numbers of biases and output channels"
            )
        if rows:
            wanted = parameters_shape(x, self.row_axes(x, weights))
            env.same_shape(
                rows.shape, wanted, "the row parameters' shape and the one for this input"
            )

    def _layer(
        self,
        prep: PrepareContext,
        x: Operand,
        weights: Operand,
        bias: Operand | None,
        product: Callable[[Array], Product],
    ) -> Layer:
        matrix = np.moveaxis(weights.value, self.channel_axis, 0)
        return Layer(
            x,
            weights,
            matrix,
            bias,
            prep.out,
            ACTIVATIONS[self.activation],
            product,
            prep.rounding,
            self.rounds_even(prep),
            float32_scales=prep.rounding == ETHOS_U and x.dtype == np.uint8,
            searches=prep.searches,
        )


class Convolution(Weighted):
    """A 2-D convolution of [batch, height, width, channels]."""

    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Padding = "VALID"
    narrow_sums: bool = False
    """Whether an int16 input with no bias is rescaled as it is with an int32 bias, not an int64."""

    def window(self, weights: Operand) -> Window:
        _, height, width, _ = dims.static(weights.shape)
        return Window((height, width), self.stride, self.dilation, self.padding)

    def limitation(self, prep: PrepareContext) -> str | None:
        if (weights := prep.inputs[1]) and not dims.is_static(weights.shape):
            return f"the filter's shape must be known, but it is {weights.type}"
        return super().limitation(prep)

    def infer(
        self,
        env: ShapeEnv,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        rows: Operand | None = None,
    ) -> Shape:
        self._check_filter(x, weights)
        self._check(env, x, weights, bias, rows)
        window = self.window(weights)
        height, width = (window.count(axis, x.shape[axis + 1]) for axis in (0, 1))
        return x.shape[0], height, width, weights.shape[self.channel_axis]

    def _check_filter(self, x: Operand, weights: Operand) -> None:
        need_rank(x, "the input", 4)
        need_rank(weights, "the filter", 4)
        if 0 in weights.shape or x.shape[3] == 0:
            raise OpError(
                f"the filter {weights.type} or the input {x.type} has no channels or no cells"
            )
        if isinstance(x.shape[3], int) and not self._fits(x.shape[3], dims.static(weights.shape)):
            raise OpError(
                f"the filter {weights.type} does not fit the channels of the input {x.type}"
            )

    def _fits(self, channels: int, weights: tuple[int, ...]) -> bool:
        groups, rest = divmod(channels, weights[3])
        return rest == 0 and weights[0] % groups == 0

    def _in_integers(self, layer: Layer) -> Kernel:
        narrow = layer.bias.dtype == np.int32 if layer.bias else self.narrow_sums
        wide = layer.x.dtype == np.int16 and not narrow
        return layer.in_integers("wide" if wide else "fixed")


class Conv2D(Convolution, name="CONV_2D"):
    """The filter is [outputs, height, width, depth]. A deeper input is split into groups."""

    signatures = _FLOAT + _INTEGER + _HYBRID + _DYNAMIC
    even_signatures = _EVEN
    scale_inputs = (3,)

    per_pixel: bool = False
    """Whether a dynamically quantized input has parameters per pixel, not per image."""

    def row_axes(self, x: Operand, weights: Operand) -> tuple[int, ...]:
        if self.per_pixel and not products.is_pointwise(self.window(weights)):
            raise OpError(
                "only a 1x1 convolution with no stride or padding has parameters per pixel"
            )
        return (-1,) if self.per_pixel else _IMAGE

    @staticmethod
    def is_grouped(x: Operand, weights: Operand) -> bool:
        """An input of unknown depth is taken to be as deep as the filter."""
        return isinstance(x.shape[3], int) and x.shape[3] != weights.shape[3]

    def prepare(
        self,
        prep: PrepareContext,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        rows: Operand | None = None,
    ) -> Kernel:
        product = partial(products.convolution, window=self.window(weights))
        layer = self._layer(prep, x, weights, bias, product)
        if rows:
            return layer.dynamic(self.row_axes(x, weights))
        if x.is_quantized:
            in_tiles = partial(tiled.convolution, window=self.window(weights))
            return self._in_integers(replace(layer, fused_product=in_tiles))
        if not weights.is_quantized:
            return layer.in_float()
        grouped = self.is_grouped(x, weights)
        uneven = len(set(weights.quantization.scales)) > 1
        return layer.hybrid("asymmetric" if grouped or uneven else "symmetric", _IMAGE)


class DepthwiseConv2D(Convolution, name="DEPTHWISE_CONV_2D"):
    """The filter is [1, height, width, outputs], with a whole number of outputs per channel."""

    signatures = _FLOAT + _INTEGER + _HYBRID
    even_signatures = _EVEN
    channel_axis = 3

    def _fits(self, channels: int, weights: tuple[int, ...]) -> bool:
        return weights[0] == 1 and weights[3] % channels == 0

    def prepare(
        self, prep: PrepareContext, x: Operand, weights: Operand, bias: Operand | None = None
    ) -> Kernel:
        product = partial(depthwise, window=self.window(weights), is_exact=x.is_quantized)
        layer = self._layer(prep, x, weights, bias, product)
        if x.is_quantized:
            return self._in_integers(layer)
        return layer.hybrid("asymmetric", _IMAGE) if weights.is_quantized else layer.in_float()


class FullyConnected(Weighted, name="FULLY_CONNECTED"):
    """The weights are [outputs, depth]. The input is read as rows of that depth."""

    signatures = (
        _FLOAT
        + _INTEGER
        + _HYBRID
        + _DYNAMIC
        + Signatures("qint8 weights8 int32? -> qint16", "quint8 quint8 int32? -> qint16")
        + Signatures("qint16 qint16|qint16/channel int32|int64? -> qint16")
    )
    even_signatures = _EVEN
    scale_inputs = (3,)

    keep_dims: bool = False
    asymmetric_inputs: bool = False
    """With quantized weights and a float input: whether its rows get a zero point."""
    shuffled: bool = False
    """Whether uint8 weights are stored in blocks of 4 by 16, with their top bits flipped."""

    def limitation(self, prep: PrepareContext) -> str | None:
        if self.shuffled and any(o and o.type.kind != "quint8" for o in prep.inputs[:2]):
            return "shuffled weights and their input must be uint8"
        return super().limitation(prep)

    def row_axes(self, x: Operand, weights: Operand) -> tuple[int, ...]:
        return (-1,)

    def infer(
        self,
        env: ShapeEnv,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        rows: Operand | None = None,
    ) -> Shape:
        need_rank(x, "the input", 1, MAX_RANK)
        need_rank(weights, "the weights", 2)
        self._check(env, x, weights, bias, rows)
        channels, depth = weights.shape
        if self.shuffled:
            env.same_shape(
                weights.shape,
                (channels // 4 * 4, depth // 16 * 16),
                "the shapes of shuffled weights and of their whole blocks of 4 by 16",
            )
        if self.keep_dims or rows or depth in (0, x.shape[-1]):
            env.same(x.shape[-1], depth, "the depths of the input and the weights")
            rows_shape = x.shape[:-1] if self.keep_dims else (dims.product(x.shape[:-1]),)
            return (*rows_shape, channels)
        size = dims.product(x.shape)
        if isinstance(size, int) and isinstance(depth, int) and size % depth:
            raise OpError(f"the input {x.type} is no whole number of rows of {depth}")
        return size // depth, channels

    def prepare(
        self,
        prep: PrepareContext,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        rows: Operand | None = None,
    ) -> Kernel:
        layer = self._layer(prep, x, weights, bias, products.dense)
        layer = replace(layer, fused_product=tiled.dense)
        if rows:
            return layer.dynamic((-1,))
        if prep.rounding == ETHOS_U and x.is_quantized and len(weights.quantization.scales) == 1:
            layer = replace(layer, float32_scales=True)
        if self.shuffled:
            channels, depth = layer.matrix.shape
            blocks = layer.matrix.reshape(channels // 4, depth // 16, 4, 16) ^ 0x80
            layer = replace(layer, matrix=blocks.swapaxes(1, 2).reshape(channels, depth))
            return layer.in_integers("fixed")
        if weights.dtype == np.int16:
            return layer.in_integers("wide")
        if x.is_quantized and prep.rounding == "reference":
            return layer.in_integers("float")
        if x.is_quantized:
            wide = x.dtype == np.int16 and not (bias and bias.dtype == np.int32)
            return layer.in_integers("wide" if wide else "fixed")
        if not weights.is_quantized:
            return layer.in_float()
        depth = weights.value.shape[1]
        rule: Rule = "asymmetric" if self.asymmetric_inputs else "symmetric"
        return layer.hybrid(rule, (-1,), lambda values: values.reshape(-1, depth))
