"""A convolution's constant weights and bias, for the rules that rearrange or invent them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir.tensors import Array, Quantization, TensorType
from delegate.ops.layers import Convolution
from delegate.rules.lowerings.pieces import has_fixed_shapes

_LARGEST_WEIGHT = 127
_UNSIGNED_TOTAL = 255


@dataclass(frozen=True)
class Filter:
    """The weights are [outputs, height, width, depth], or [1, height, width, outputs]."""

    weights: Array
    quantization: Quantization | None
    bias: Array | None
    bias_quantization: Quantization | None

    @classmethod
    def of_source(cls, emit: Builder[Convolution]) -> Self | None:
        """None unless it is constant, of the input's kind of number, and used at fixed shapes."""
        x, weights, bias = (*emit.inputs, None)[:3]
        if not (x and weights and has_fixed_shapes(emit)):
            return None
        if weights.data is None or (bias and bias.data is None):
            return None
        quantization = weights.type.quantization
        if x.operand.is_quantized != weights.operand.is_quantized:
            return None
        if quantization and len(set(quantization.zero_points)) > 1:
            return None
        if bias is None:
            return cls(weights.data, quantization, None, None)
        return cls(weights.data, quantization, bias.operand.value.ravel(), bias.type.quantization)

    @classmethod
    def averaging(cls, shares: Array, x: TensorType) -> Self:
        """A 1x1 filter from a matrix whose rows each add up to 1, as the filter's then do too."""
        outputs = len(shares)
        shape = (outputs, 1, 1, -1)
        if x.quantization is None:
            return cls(
                shares.astype(x.dtype).reshape(shape), None, np.zeros(outputs, x.dtype), None
            )
        is_unsigned = x.dtype == np.uint8
        counts = np.array([_as_counts(row, is_unsigned) for row in shares])
        scales = (1 / counts.sum(1)).astype(np.float32).tolist()
        if len(set(scales)) == 1:
            scales = scales[:1]
        quantization = _symmetric(scales)
        of_sums = _symmetric([float(np.float32(s * x.quantization.scale)) for s in scales])
        weights = counts.astype(np.uint8 if is_unsigned else np.int8).reshape(shape)
        bias = np.zeros(outputs, np.int64 if x.dtype == np.int16 else np.int32)
        return cls(weights, quantization, bias, of_sums)

    @property
    def size(self) -> tuple[int, int]:
        return self.weights.shape[1], self.weights.shape[2]

    def with_weights(self, weights: Array) -> Self:
        return replace(self, weights=weights)

    def padded(self, height: int, width: int) -> Array:
        """The weights, with zeros below and to the right up to that size."""
        margins = [(0, 0), (0, height - self.size[0]), (0, width - self.size[1]), (0, 0)]
        zero = self.quantization.zero_points[0] if self.quantization else 0
        return np.pad(self.weights, margins, constant_values=zero)

    def repeated(self, times: int, weights: Array) -> Self:
        """With these weights, which have all the output channels that many times over."""
        return type(self)(
            weights,
            _repeated(self.quantization, times),
            None if self.bias is None else np.tile(self.bias, times),
            _repeated(self.bias_quantization, times),
        )

    def apply(self, emit: Builder, op: Convolution, x: Value, like: TensorType) -> Value:
        inputs = [emit.constant(np.ascontiguousarray(self.weights), None, self.quantization)]
        if self.bias is not None:
            inputs.append(emit.constant(self.bias, None, self.bias_quantization))
        return emit(op, x, *inputs, like=like)


def _repeated(quantization: Quantization | None, times: int) -> Quantization | None:
    if quantization is None or quantization.axis is None:
        return quantization
    scales, zero_points = quantization.scales * times, quantization.zero_points * times
    return replace(quantization, scales=scales, zero_points=zero_points)


def _symmetric(scales: list[float]) -> Quantization:
    return Quantization(tuple(scales), (0,) * len(scales), 0 if len(scales) > 1 else None)


def _as_counts(shares: Array, is_unsigned: bool) -> Array:
    """The 8-bit integers whose proportions are nearest. With a scale of its own, a row of
    fractions is exact. Unsigned weights have only one scale, so all rows get the same total."""
    if is_unsigned:
        running_totals = np.rint(np.cumsum(shares) * _UNSIGNED_TOTAL)
        return np.asarray(np.diff(running_totals, prepend=0))
    largest = np.arange(1, _LARGEST_WEIGHT + 1)[:, np.newaxis]
    candidates = np.rint(shares / shares.max() * largest)
    errors = np.abs(candidates / candidates.sum(1, keepdims=True) - shares).sum(1)
    best = candidates[errors.round(6).argmin()]
    # Kernels round twice, which matters only where the sum is divided by little.
    return np.asarray(best * 2 ** np.floor(np.log2(_LARGEST_WEIGHT / best.max())))
