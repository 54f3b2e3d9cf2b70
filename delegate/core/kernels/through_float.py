"""Runs a float kernel on quantized operands, and rounds its result once, with ties to even."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from delegate.core.kernels.clamp import clamp
from delegate.core.kernels.site import Kernel, Setup, Site
from delegate.core.kernels.working import FLOAT, centred_range, to_working
from delegate.core.tensors import Array, Operand, Quantization, TensorType


@dataclass(frozen=True)
class _RealSite:
    """A site on which some inputs are replaced."""

    site: Site
    real: Mapping[int, Array]

    def input(self, position: int = 0) -> Array:
        return self.real[position] if position in self.real else self.site.input(position)

    def output(self, position: int = 0) -> Array:
        return self.site.output(position)

    def scratch(self, shape: int | Sequence[int], dtype: npt.DTypeLike = "float32") -> Array:
        return self.site.scratch(shape, dtype)

    def call(self, function: Callable[..., object], *arguments: Any, **keywords: Any) -> None:
        self.site.call(function, *arguments, **keywords)


def changes_scale(setup: Setup) -> bool:
    """Whether a quantized result comes from values with another scale or zero point."""
    operands = (*setup.inputs, *setup.outputs)
    return setup.out.is_quantized and any(
        x and x.is_quantized and x.quantization != setup.out.quantization for x in operands
    )


def in_input_steps(setup: Setup) -> Setup:
    """The operation with a step of input 0 as its unit, in which sums are exact and ties true."""
    (x, *rest), out = setup.inputs, setup.out
    if x is None or not x.is_quantized:
        return setup

    def rescaled(operand: Operand) -> Operand:
        old = operand.quantization
        new = Quantization((old.scale / x.quantization.scale,), old.zero_points)
        return replace(operand, type=replace(operand.type, quantization=new))

    return replace(setup, inputs=[rescaled(x), *rest], outputs=[rescaled(out)])


def in_float(setup: Setup) -> Setup:
    """The operation with real values in place of those that have one scale."""
    inputs = [x and _real(x) for x in setup.inputs]
    return replace(setup, inputs=inputs, outputs=[_real(x) for x in setup.outputs])


def rounded(setup: Setup, kernel: Kernel) -> Kernel:
    """`kernel` was prepared for `in_float(setup)`."""
    scales = {i: _scale(x) for i, x in enumerate(setup.inputs) if x and x.is_quantized}

    def bind(site: Site) -> None:
        real = {i: site.scratch(site.input(i).shape) for i in scales}
        for i, scale in scales.items():
            site.call(np.multiply, site.input(i), scale, real[i])
        kernel(_RealSite(site, real))
        for position, out in enumerate(setup.outputs):
            to_steps(site, site.output(position), out, position)

    return bind


def to_steps(site: Site, real: Array, out: Operand, position: int = 0) -> None:
    """Writes the working values of `out` that are nearest to `real`. NaN becomes the zero point."""
    result = site.output(position)
    site.call(np.divide, real, _scale(out), result)
    site.call(np.rint, result, result)
    clamp(site, result, centred_range(out.type), result)
    is_nan = site.scratch(result.shape, bool)
    site.call(np.isnan, result, is_nan)
    site.call(np.copyto, result, 0, where=is_nan)


def _scale(x: Operand) -> Array:
    return np.array(x.quantization.scale, FLOAT)


def _real(x: Operand) -> Operand:
    if not x.is_quantized:
        return x
    data = None if x.data is None else np.asarray(to_working(x.type, x.data) * _scale(x))
    return replace(x, type=TensorType(FLOAT, x.shape), data=data)
