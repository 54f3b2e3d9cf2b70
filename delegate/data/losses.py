"""Notices when quantizing the samples for an integer input destroys them, as wrong scaling does."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from delegate.ir.tensors import Array
from delegate.planner.interface import TensorInfo
from delegate.text import quoted

_MOST_CLIPPED = 0.25
"""Of a sample's nonzero values."""
_FEWEST_STEPS = 4
_LEAST_VALUES = 8
"""Fewer may well lie close together."""


class InputLosses:
    """A few extreme samples are part of any data, so only what befalls most of them counts."""

    def __init__(self) -> None:
        self._inputs: dict[str, TensorInfo] = {}
        self._samples, self._clipped, self._coarse = Counter[str](), Counter[str](), Counter[str]()

    def add(self, info: TensorInfo, values: Array, steps: Array) -> None:
        """`steps` are a sample's real `values`, quantized but not yet clipped."""
        if not values.any():
            return
        name, limits = info.name, np.iinfo(info.dtype)
        self._inputs[name] = info
        self._samples[name] += 1
        outside = np.count_nonzero((steps < limits.min - 1) | (steps > limits.max + 1))
        self._clipped[name] += int(outside > _MOST_CLIPPED * np.count_nonzero(values))
        if values.size >= _LEAST_VALUES and np.ptp(steps) < _FEWEST_STEPS:
            self._coarse[name] += len(np.unique(values)) > len(np.unique(steps))

    def failures(self) -> Iterator[str]:
        for name, count in self._samples.items():
            if self._clipped[name] > count / 2:
                yield self._failure(name, "lie far outside its range, and are clipped")
            elif self._coarse[name] > count / 2:
                yield self._failure(name, f"land on {_FEWEST_STEPS} of its steps or fewer")

    def _failure(self, name: str, what: str) -> str:
        info = self._inputs[name]
        limits = np.iinfo(info.dtype)
        low, high = float(limits.min), float(limits.max)
        if q := info.quantization:
            low, high = ((end - q.zero_point) * q.scale for end in (low, high))
        return (
            f"FAILED: the input {quoted(name)} takes {low:.3g} to {high:.3g}, and most samples"
            f" {what}. Check their scaling."
        )
