"""Turns a plain NumPy function into a kernel, for ops that need no tuning."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from delegate.errors import OpError
from delegate.ir.tensors import Array, Operand, format_shape
from delegate.kernels.context import BindContext, Kernel, PrepareContext
from delegate.kernels.working import centred_range, store, to_declared, working_dtype

Function = Callable[..., Any]
"""Takes an array (or None) per input, and returns an array, or a list of them, one per output."""


def as_arrays(results: Any) -> list[Array]:
    listed = results if isinstance(results, list | tuple) else [results]
    return [np.asarray(result) for result in listed]


def on_declared(prep: PrepareContext, function: Function) -> Kernel:
    """Runs `function` on values in their declared types. Float16 is computed as float32."""

    def read(operand: Operand, buffer: Array) -> Array:
        return to_declared(operand.type, buffer) if _is_centred(operand) else buffer

    def run(inputs: Sequence[Any], outputs: Sequence[Array]) -> None:
        arguments = [
            read(operand, buffer) if operand else None
            for operand, buffer in zip(prep.inputs, inputs, strict=True)
        ]
        results = _results(function, arguments, outputs)
        for operand, buffer, result in zip(prep.outputs, outputs, results, strict=True):
            store(operand.type, result, buffer)

    if not any(o and _is_centred(o) for o in (*prep.inputs, *prep.outputs)):
        return on_working(prep, function)
    return _kernel(prep, run)


def on_working(prep: PrepareContext, function: Function) -> Kernel:
    """Runs `function` on working values: centred float32 where a tensor is quantized."""

    def run(inputs: Sequence[Any], outputs: Sequence[Array]) -> None:
        for buffer, result in zip(outputs, _results(function, inputs, outputs), strict=True):
            buffer[...] = result

    return _kernel(prep, run)


def on_centred(prep: PrepareContext, function: Function) -> Kernel:
    """For a `function` that moves or adds the values of input 0, and fills the rest with zeros.
    A quantized result is brought to the output's scale, and saturates."""
    x, out = prep.inputs[0], prep.out
    if x is None or not out.is_quantized:
        return on_working(prep, function)
    ratio, bounds = x.quantization.scale / out.quantization.scale, centred_range(out.type)

    def rescaled(values: Array, *others: Array) -> Array:
        return np.asarray(np.rint(function(values.astype(float), *others) * ratio).clip(*bounds))

    return on_working(prep, rescaled)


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


def _kernel(prep: PrepareContext, run: Callable[[Sequence[Any], Sequence[Array]], None]) -> Kernel:
    def bind(ctx: BindContext) -> None:
        inputs = [ctx.input(i) if operand else None for i, operand in enumerate(prep.inputs)]
        ctx.call(run, inputs, [ctx.output(i) for i in range(len(prep.outputs))])

    return bind
