"""What a device's stated tolerance allows, and whether it is one at all."""

import math
from numbers import Integral, Real

import numpy as np

from delegate.device.protocol import DeviceTolerance
from delegate.ir.tensors import Array, DType
from delegate.text import counted

_MOST_STEPS = {"steps": 2**8 - 1, "wide_steps": 2**16 - 1}


def tolerance_problem(tolerance: object) -> str | None:
    if not isinstance(tolerance, DeviceTolerance):
        return f"its tolerance is a {type(tolerance).__name__}, not a DeviceTolerance"
    for name, most in _MOST_STEPS.items():
        steps = getattr(tolerance, name)
        if (
            isinstance(steps, bool)
            or not isinstance(steps, Integral)
            or not 0 <= int(steps) <= most
        ):
            return f"its tolerance's {name} is {steps!r}, not a whole number from 0 to {most:,}"
    relative: object = tolerance.relative
    if not isinstance(relative, Real) or not 0 <= float(relative) < math.inf:
        return f"its tolerance's relative is {relative!r}, not a finite number of 0 or more"
    return None


def allowed_steps(tolerance: DeviceTolerance, dtype: DType) -> int:
    """Wider integers are counts, indices and sums, which must be exact."""
    if dtype.kind not in "iu":
        return 0
    return int({1: tolerance.steps, 2: tolerance.wide_steps}.get(dtype.itemsize, 0))


def allowed_error(tolerance: DeviceTolerance, expected: Array) -> float:
    """How far an element of one operation's result may be off, in stored values."""
    if expected.dtype.kind not in "fc":
        return allowed_steps(tolerance, expected.dtype)
    peak = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return float(tolerance.relative) * float(peak)


def tolerance_in_words(tolerance: DeviceTolerance) -> str:
    """Empty for an exact device."""
    parts = []
    if tolerance.steps:
        parts.append(f"{counted(tolerance.steps, 'step')} in 8 bits")
    if tolerance.wide_steps:
        parts.append(f"{counted(tolerance.wide_steps, 'step')} in 16 bits")
    if tolerance.relative:
        parts.append(f"{tolerance.relative:g} of the peak in floats")
    return ", ".join(parts)
