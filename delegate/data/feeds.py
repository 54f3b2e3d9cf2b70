"""Converts a sample to a model's input types, and its outputs to real numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from delegate.data.losses import InputLosses
from delegate.errors import InputError
from delegate.ir.tensors import Array, dequantize_array, format_shape
from delegate.planner.interface import TensorInfo
from delegate.text import quoted

Feed = dict[str, Array]


def adapted(
    given: Mapping[str, Any], inputs: Sequence[TensorInfo], losses: InputLosses | None = None
) -> Feed:
    """A sample in the inputs' own shapes and types. It holds their values in their order."""
    by_name = given.keys() == {info.name for info in inputs}
    arrays = [given[info.name] for info in inputs] if by_name else given.values()
    return {
        info.name: _typed(_shaped(np.asarray(x), info), info, losses)
        for info, x in zip(inputs, arrays, strict=True)
    }


def _fits(shape: tuple[int, ...], info: TensorInfo) -> bool:
    pairs = zip(shape, info.shape, strict=False)
    return len(shape) == len(info.shape) and all(isinstance(b, str) or a == b for a, b in pairs)


def _shaped(x: Array, info: TensorInfo) -> Array:
    x = x[np.newaxis] if x.ndim + 1 == len(info.shape) else x
    if _fits(x.shape, info):
        return x
    hint = ""
    if x.ndim > 2 and _fits(np.moveaxis(x, 1, -1).shape, info):
        hint = "; the model has its channels last"
    elif x.ndim > 2 and _fits(np.moveaxis(x, -1, 1).shape, info):
        hint = "; the model has its channels first"
    raise InputError(
        f"input {quoted(info.name)} is {format_shape(info.shape)},"
        f" but a sample is {format_shape(x.shape)}{hint}"
    )


def _typed(x: Array, info: TensorInfo, losses: InputLosses | None) -> Array:
    name = f"input {quoted(info.name)}"
    if x.dtype.kind == "f":
        if not np.isfinite(x).all():
            raise InputError(f"{name} holds {'NaN' if np.isnan(x).any() else 'an infinity'}")
        if info.dtype.kind == "f":
            return x.astype(info.dtype, copy=False)
        if (q := info.quantization) and q.axis is None:
            limits = np.iinfo(info.dtype)
            with np.errstate(over="ignore"):  # a mask of the lowest float saturates
                steps = np.rint(x / np.float32(q.scale)) + q.zero_point
            if losses:
                losses.add(info, x, steps)
            return np.asarray(steps.clip(limits.min, limits.max), info.dtype)
    elif x.dtype.newbyteorder("=") == info.dtype:
        return x.astype(info.dtype, copy=False)
    elif x.dtype.kind == info.dtype.kind == "i" and info.dtype.itemsize >= 4:  # ids, or indices
        narrowed = x.astype(info.dtype)
        if not info.quantization and np.array_equal(narrowed, x):
            return narrowed
    floats = "float32 values, scaled as the model expects"
    wanted = floats if info.dtype.kind == "f" else str(info.dtype)
    if info.quantization:
        wanted += f", or {floats}"
    raise InputError(f"{name} is {info.dtype}, but the samples are {x.dtype}; pass {wanted}")


def real_values(x: Array, info: TensorInfo) -> Array:
    """An output as the numbers that it stands for."""
    if (q := info.quantization) is None:
        return x.astype(np.float64)
    return dequantize_array(x, q, np.float64)
