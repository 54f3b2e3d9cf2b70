"""Turns a plain NumPy function into a kernel, for ops that need no tuning."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from delegate.core.errors import OpError
from delegate.core.kernels.site import Kernel, Setup, Site
from delegate.core.kernels.working import (
    centred_range,
    store,
    to_declared,
    working_dtype,
)
from delegate.core.tensors import Array, Operand, format_shape

Function = Callable[..., Any]
"""Takes an array (or None) per input, and returns an array, or a list of them, one per output."""


def as_arrays(results: Any) -> list[Array]:
    return [np.asarray(r) for r in (results if isinstance(results, list | tuple) else [results])]


def on_declared(setup: Setup, function: Function) -> Kernel:
    """Runs `function` on values in their declared types. Float16 is computed as float32."""

    def read(operand: Operand, buffer: Array) -> Array:
        return to_declared(operand.type, buffer) if _is_centred(operand) else buffer

    def run(inputs: Sequence[Any], outputs: Sequence[Array]) -> None:
        arguments = [o and read(o, buffer) for o, buffer in zip(setup.inputs, inputs, strict=True)]
        for operand, buffer, result in zip(
            setup.outputs, outputs, _results(function, arguments, outputs), strict=True
        ):
            store(operand.type, result, buffer)

    if not any(o and _is_centred(o) for o in (*setup.inputs, *setup.outputs)):
        return on_working(setup, function)
    return _kernel(setup, run)


def on_working(setup: Setup, function: Function) -> Kernel:
    """Runs `function` on working values: centred float32 where a tensor is quantized."""

    def run(inputs: Sequence[Any], outputs: Sequence[Array]) -> None:
        for buffer, result in zip(outputs, _results(function, inputs, outputs), strict=True):
            buffer[...] = result

    return _kernel(setup, run)


def on_centred(setup: Setup, function: Function) -> Kernel:
    """For a `function` that moves or adds the values of input 0, and fills the rest with zeros.
    A quantized result is brought to the output's scale, and saturates."""
    x, out = setup.inputs[0], setup.out
    if x is None or not out.is_quantized:
        return on_working(setup, function)
    ratio, bounds = x.quantization.scale / out.quantization.scale, centred_range(out.type)

    def rescaled(values: Array, *others: Array) -> Array:
        return np.asarray(np.rint(function(values.astype(float), *others) * ratio).clip(*bounds))

    return on_working(setup, rescaled)


def _is_centred(operand: Operand) -> bool:
    return operand.is_quantized and working_dtype(operand.type) != operand.dtype


def _results(function: Function, inputs: Sequence[Any], outputs: Sequence[Array]) -> list[Array]:
    results = as_arrays(function(*inputs))
    for buffer, result in zip(outputs, results, strict=True):
        if result.shape != buffer.shape:  # assignment would broadcast it silently
            raise OpError(
                f"the result is {format_shape(result.shape)}, not {format_shape(buffer.shape)}"
            )
    return results


def _kernel(setup: Setup, run: Callable[[Sequence[Any], Sequence[Array]], None]) -> Kernel:
    def bind(site: Site) -> None:
        inputs = [operand and site.input(i) for i, operand in enumerate(setup.inputs)]
        site.call(run, inputs, [site.output(i) for i in range(len(setup.outputs))])

    return bind
