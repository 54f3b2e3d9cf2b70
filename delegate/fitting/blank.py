"""Tells when calibration data is too uniform to give ranges, or to measure anything."""

from collections.abc import Sequence

import numpy as np

from delegate.fitting.samples import Samples
from delegate.ir.tensors import Array
from delegate.rules.quantization.schemes import NARROW
from delegate.text import quoted

_LEAST_FLAT_VALUES = 16
"""A smaller input may well hold equal values."""
_MOST_COLOURS = 4
_LEAST_DISTINCT = 5


def why_blank(samples: Samples, precision: str) -> str | None:
    """A clause, or None if the samples vary enough for that precision."""
    if len(samples.usual) < 2:
        return "it has only one sample" if samples.given == 1 else "its samples are all the same"
    if len(samples.usual) < min(_LEAST_DISTINCT, samples.given / 2):
        return f"only {len(samples.usual)} of its {samples.given:,} samples differ"
    names = samples.usual[0].inputs
    columns = {name: [sample.inputs[name] for sample in samples.usual] for name in names}
    steps = 255 if precision in NARROW else 2**15
    if all(_are_alike(arrays, steps) for arrays in columns.values()):
        return "its samples differ by less than one quantization step"
    if all(_are_flat(arrays) for arrays in columns.values()):
        return "each of its samples is one flat value or colour"
    if "int" in precision:
        for name, arrays in columns.items():
            if arrays[0].dtype.kind == "f" and arrays[0].size and not any(map(np.any, arrays)):
                return f"the input {quoted(name)} is 0 in every sample, so its range is unknown"
    return None


def _step(arrays: Sequence[Array], steps: int) -> float:
    """The smallest difference that survives quantization."""
    if arrays[0].dtype.kind != "f":
        return 0
    low = min(float(x.min(initial=0)) for x in arrays)
    high = max(float(x.max(initial=0)) for x in arrays)
    return (high - low) / steps


def _are_alike(arrays: Sequence[Array], steps: int) -> bool:
    first, step = arrays[0].astype(np.float64), _step(arrays, steps)
    return all(x.shape == first.shape and (np.abs(x - first) <= step).all() for x in arrays)


def _are_flat(arrays: Sequence[Array]) -> bool:
    step = _step(arrays, 255)
    return all(_is_flat(x.astype(np.float64), step) for x in arrays)


def _is_flat(x: Array, step: float) -> bool:
    """Whether it has one value, or one for each of a few channels."""
    if x.size < _LEAST_FLAT_VALUES:
        return False
    channel_axes = [axis for axis, length in enumerate(x.shape) if length <= _MOST_COLOURS]
    by_channel = (np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for axis in channel_axes)
    return any(np.ptp(rows, axis=1).max() <= step for rows in (x.reshape(1, -1), *by_channel))
