"""The entries of graph.quant: the values that a tensor may take, and how they are stored."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from delegate.errors import ModelError, OpError, UnsupportedError
from delegate.formats.nnef.operations import OPERATIONS
from delegate.formats.nnef.operations.quantizers import code_range
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir.dims import Shape
from delegate.ir.tensors import Array, DType, Quantization, TensorType, format_shape
from delegate.ops.quantization import Quantize
from delegate.text import quoted

_AFFINE = "zero_point_linear_quantize"
_PARAMETERS = {
    _AFFINE: ("zero_point", "scale"),
    "min_max_linear_quantize": ("min", "max"),
    "linear_quantize": ("min", "max"),
    "logarithmic_quantize": ("max",),
}


class QuantizationParameters:
    def __init__(self, entry: Mapping[str, Any]) -> None:
        self._op = entry["op-name"]
        if self._op not in _PARAMETERS:
            raise UnsupportedError(f"the quantizer {quoted(self._op)} is not a standard one")
        self._parameters: list[Array] = [
            np.array(entry[key], np.int32 if key == "zero_point" else np.float32)
            for key in _PARAMETERS[self._op]
        ]
        self._format = {key: entry[key] for key in ("bits", "signed", "symmetric") if key in entry}
        self._codes = code_range(**self._format)
        if self._op == _AFFINE:
            steps = self._parameters[1]
        else:
            steps = self._parameters[-1] - (self._parameters[0] if "min" in entry else 0)
        # A pruned channel has a step of 0.
        if not (np.isfinite(steps).all() and (steps >= 0).all() and steps.any()):
            raise ModelError("its scale, or its range, must be positive")

    @property
    def dtype(self) -> DType:
        """The narrowest type that holds its codes."""
        width = next(bits for bits in (8, 16, 32, 64) if bits >= self._format["bits"])
        return np.dtype(f"{'i' if self._codes[0] else 'u'}{width // 8}")

    @property
    def is_linear(self) -> bool:
        return len(self._parameters) == 2

    def stored_as(self, dtype: DType, shape: Shape) -> TensorType | None:
        """The quantized type whose stored values are its codes, if there is one."""
        if self._op != _AFFINE or dtype.name not in ("int8", "uint8", "int32"):
            return None
        zero_points, scales = np.broadcast_arrays(*self._fitted(shape))
        axes = [axis for axis, dim in enumerate(scales.shape) if dim > 1]
        if len(axes) <= 1:
            quantization = Quantization(
                tuple(scales.ravel().tolist()),
                tuple(zero_points.ravel().tolist()),
                axes[0] if axes else None,
            )
            with suppress(OpError):
                quantized = TensorType(dtype, shape, quantization)
                quantized.validate()
                return quantized
        return None

    def working_type(self) -> TensorType | None:
        """The type that integer ops give a tensor on this grid: all of 8 bits, with one scale."""
        whole = self._codes in ((0, 255), (-128, 127))
        single = all(values.size == 1 for values in self._parameters)
        return self.stored_as(self.dtype, ()) if whole and single else None

    def decoded(self, codes: Array) -> Array:
        """The real values that stored integers stand for."""
        if not self.is_linear:
            raise UnsupportedError(f"integers stored for {self._op} are not supported")
        parameters = [values.astype(np.float64) for values in self._fitted(codes.shape)]
        if self._op == _AFFINE:
            zero_point, scale = parameters
            return np.asarray((codes - zero_point) * scale)
        low, high = parameters
        first, last = map(float, self._codes)
        return np.asarray((codes - first) / (last - first) * (high - low) + low)

    def rounded(self, emit: Builder, x: Value) -> Value:
        """Takes real values. Gives the working type if there is one, and otherwise real values."""
        if kind := self.working_type():
            return emit(Quantize(), x, like=kind)
        parameters = [
            emit.constant(values if values.size > 1 else values.reshape(()))
            for values in self._fitted(x.shape)
        ]
        result = OPERATIONS[self._op](emit, x, *parameters, **self._format)
        assert isinstance(result, Value)
        return result

    def _fitted(self, shape: Shape) -> list[Array]:
        """The parameters at the tensor's rank. A list for a bias of [1, n] runs along the n."""
        fitted = []
        for values in self._parameters:
            own = values.shape if values.size != 1 else ()
            if len(own) == 1 and shape == (1, *own):
                own = (1, *own)
            own += (1,) * (len(shape) - len(own))
            if len(own) > len(shape) or any(
                n not in (1, dim) for n, dim in zip(own, shape, strict=True)
            ):
                raise OpError(
                    f"graph.quant gives values of shape {format_shape(values.shape)}"
                    f" for a tensor of shape {format_shape(shape)}"
                )
            fitted.append(values.reshape(own))
        return fitted
