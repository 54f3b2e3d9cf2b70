"""Prepares a layer with weights for its types: float, integer, hybrid or dynamically quantized."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from delegate.ir.numerics import Rounding
from delegate.ir.tensors import Array, Operand, TensorType
from delegate.kernels import epilogue, requantize
from delegate.kernels.clamp import Bounds, clamp, working_bounds
from delegate.kernels.context import BindContext, Kernel, Searches
from delegate.kernels.dynamic import Rule, quantize_rows, unpack_parameters
from delegate.kernels.products import Product
from delegate.kernels.working import centred_range

Rescaling = Literal["float", "fixed", "wide"]
"""How integer sums are rescaled: by `round_in_float`, `FixedPoint` or `round_wide`."""


def is_signed_in_disguise(weights: TensorType) -> bool:
    """Whether hybrid weights are int8 bytes that an old converter labelled uint8."""
    quantization = weights.quantization
    return (
        weights.dtype == np.uint8 and quantization is not None and not any(quantization.zero_points)
    )


@dataclass(frozen=True)
class Layer:
    """A product with constant weights, a bias and an activation."""

    x: Operand
    weights: Operand
    matrix: Array
    """The stored weights, with the output channel first."""
    bias: Operand | None
    out: Operand
    activation: Bounds
    product: Callable[[Array], Product]
    rounding: Rounding = "reference"
    round_even: bool = False
    float32_scales: bool = False
    """Whether the product of the input's scale and the weights' is rounded to float32."""
    searches: Searches | None = None
    fused_product: Callable[[Array, Product], Product] | None = None
    """Gives one for exact sums in float32, from the weights and the product to fall back on."""

    def in_float(self) -> Kernel:
        matrix = self.matrix
        if self.weights.is_quantized:
            matrix = (self._centred(matrix).T * self._scales.astype(np.float32)).T
        bias = self.bias and self.bias.value.ravel()
        product = self.product(matrix.astype(np.float32, copy=False))
        return _kernel(product, epilogue.add_bias(bias, self.activation))

    def in_integers(self, rescaling: Rescaling) -> Kernel:
        """Exact sums, rescaled to the output's type."""
        matrix = self._centred(self.matrix)
        flat = matrix.reshape(len(matrix), -1)
        positive = np.maximum(flat, 0).sum(1, np.float64)
        negative = positive - flat.sum(1, np.float64)
        low, high = centred_range(self.x.type)
        reach = np.maximum(positive * high - negative * low, negative * high - positive * low)
        if reach.max(initial=0) > 2**24:  # past this, float32 cannot hold every partial sum
            matrix = matrix.astype(np.float64)
        bias = np.zeros(len(matrix), np.int64)
        if self.bias:
            bias += self.bias.value.ravel()
        bounds = working_bounds(self.activation, self.out)
        scales = self.x.quantization.scale * self._scales
        if self.float32_scales:
            scales = scales.astype(np.float32).astype(np.float64)
        multipliers = np.broadcast_to(scales / self.out.quantization.scale, bias.shape)
        product = self.product(matrix)
        if self.fused_product and matrix.dtype == np.float32:
            product = self.fused_product(matrix, product)
        if self.round_even:
            units = np.broadcast_to(scales, bias.shape)
            even = requantize.round_to_even(units, self.out.quantization.scale, bias, bounds)
            return _kernel(product, even)
        if rescaling == "fixed":
            fixed = requantize.FixedPoint(
                multipliers, bias, bounds, reach, self.rounding, self.searches
            )
            return _kernel(product, fixed)
        rescale = requantize.round_in_float if rescaling == "float" else requantize.round_wide
        return _kernel(product, rescale(multipliers, bias, bounds))

    def hybrid(
        self, rule: Rule, axes: tuple[int, ...], rows: Callable[[Array], Array] = np.asarray
    ) -> Kernel:
        """LiteRT's hybrid kernels: float rows are quantized, and multiplied as integers."""
        if self.weights.dtype == np.uint8 and not is_signed_in_disguise(self.weights.type):
            return self.in_float()  # LiteRT has no kernel that honours such a zero point
        product = self._scaled_product(self.matrix.view(np.int8).astype(np.float32))

        def run(x: Array, centred: Array, scales: Array) -> None:
            values, scales[...], zero_points = quantize_rows(x, axes, rule)
            np.subtract(values, zero_points, centred)

        def bind(ctx: BindContext) -> None:
            x = rows(ctx.input())
            centred = ctx.scratch(x.shape)
            scales = ctx.scratch([1 if a - x.ndim in axes else n for a, n in enumerate(x.shape)])
            ctx.call(run, x, centred, scales)
            product(ctx, centred, scales)

        return bind

    def dynamic(self, axes: tuple[int, ...]) -> Kernel:
        """The input comes from DYNAMIC_QUANTIZE over `axes`, with its parameters as input 3."""
        product = self._scaled_product(self._centred(self.matrix))

        def bind(ctx: BindContext) -> None:
            x = ctx.input()
            scales, zero_points = unpack_parameters(ctx.input(3), x, axes)
            centred = ctx.scratch(x.shape)
            ctx.call(np.subtract, x, zero_points, centred)
            product(ctx, centred, scales)

        return bind

    def _scaled_product(self, matrix: Array) -> Callable[[BindContext, Array, Array], None]:
        product = self.product(matrix)
        weight_scales = self._scales.astype(np.float32)

        def bind(ctx: BindContext, centred: Array, scales: Array) -> None:
            out = ctx.output()
            product(ctx, centred, out, lambda sums, rows: None)
            by_row = out.reshape(scales.size, -1)
            ctx.call(np.multiply, by_row, scales.reshape(-1, 1, copy=False), by_row)
            ctx.call(np.multiply, out, weight_scales, out)
            if self.bias:
                ctx.call(np.add, out, self.bias.value.ravel(), out)
            clamp(ctx, out, self.activation, out)

        return bind

    @property
    def _scales(self) -> Array:
        return np.array(self.weights.quantization.scales)

    def _centred(self, matrix: Array) -> Array:
        centred = matrix.astype(np.float32, order="C")
        if any(zero_points := self.weights.quantization.zero_points):
            centred.T[...] -= np.array(zero_points, np.float32)
        return centred


def _kernel(product: Product, after: epilogue.Epilogue) -> Kernel:
    return lambda ctx: product(ctx, ctx.input(), ctx.output(), after(ctx))
