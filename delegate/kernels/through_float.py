"""Runs a float kernel on quantized operands, and rounds its result once, with ties to even."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np
import numpy.typing as npt

from delegate.ir.tensors import Array, Operand, Quantization, TensorType
from delegate.kernels.clamp import clamp
from delegate.kernels.context import BindContext, Kernel, PrepareContext
from delegate.kernels.working import FLOAT, centred_range, to_working


@dataclass(frozen=True)
class _RealContext:
    """A BindContext in which the quantized inputs are replaced by their real values."""

    ctx: BindContext
    real: Mapping[int, Array]

    def input(self, position: int = 0) -> Array:
        return self.real[position] if position in self.real else self.ctx.input(position)

    def output(self, position: int = 0) -> Array:
        return self.ctx.output(position)

    def scratch(self, shape: int | Sequence[int], dtype: npt.DTypeLike = "float32") -> Array:
        return self.ctx.scratch(shape, dtype)

    def loops(self) -> ModuleType | None:
        return self.ctx.loops()

    def call(self, function: Callable[..., object], *arguments: Any, **keywords: Any) -> None:
        self.ctx.call(function, *arguments, **keywords)


def changes_scale(prep: PrepareContext) -> bool:
    """Whether a quantized result comes from values with another scale or zero point."""
    operands = (*prep.inputs, *prep.outputs)
    return prep.out.is_quantized and any(
        x and x.is_quantized and x.quantization != prep.out.quantization for x in operands
    )


def in_input_steps(prep: PrepareContext) -> PrepareContext:
    """The operation with its scales divided by input 0's, so that sums and ties are exact."""
    x, *rest = prep.inputs
    out = prep.out
    if x is None or not x.is_quantized:
        return prep

    def rescaled(operand: Operand) -> Operand:
        old = operand.quantization
        new = Quantization((old.scale / x.quantization.scale,), old.zero_points)
        return replace(operand, type=replace(operand.type, quantization=new))

    return replace(prep, inputs=[rescaled(x), *rest], outputs=[rescaled(out)])


def in_float(prep: PrepareContext) -> PrepareContext:
    """The operation with real values in place of those that have one scale."""
    inputs = [x and _real(x) for x in prep.inputs]
    return replace(prep, inputs=inputs, outputs=[_real(x) for x in prep.outputs])


def rounded(prep: PrepareContext, kernel: Kernel) -> Kernel:
    """Dequantizes, runs a `kernel` that was prepared for `in_float(prep)`, and rounds."""
    scales = {i: _scale(x) for i, x in enumerate(prep.inputs) if x and x.is_quantized}

    def bind(ctx: BindContext) -> None:
        real = {i: ctx.scratch(ctx.input(i).shape) for i in scales}
        for i, scale in scales.items():
            ctx.call(np.multiply, ctx.input(i), scale, real[i])
        kernel(_RealContext(ctx, real))
        for position, out in enumerate(prep.outputs):
            to_steps(ctx, ctx.output(position), out, position)

    return bind


def to_steps(ctx: BindContext, real: Array, out: Operand, position: int = 0) -> None:
    """Writes the working values of `out` that are nearest to `real`. NaN becomes the zero point."""
    result = ctx.output(position)
    ctx.call(np.divide, real, _scale(out), result)
    ctx.call(np.rint, result, result)
    clamp(ctx, result, centred_range(out.type), result)
    is_nan = ctx.scratch(result.shape, bool)
    ctx.call(np.isnan, result, is_nan)
    ctx.call(np.copyto, result, 0, where=is_nan)


def _scale(x: Operand) -> Array:
    return np.array(x.quantization.scale, FLOAT)


def _real(x: Operand) -> Operand:
    if not x.is_quantized:
        return x
    data = None if x.data is None else np.asarray(to_working(x.type, x.data) * _scale(x))
    return replace(x, type=TensorType(FLOAT, x.shape), data=data)
