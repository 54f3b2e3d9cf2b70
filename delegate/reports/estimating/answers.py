"""Checks the figures that a device gives."""

from dataclasses import replace
from typing import Any

import numpy as np

from delegate.device.client import checked
from delegate.device.protocol import Cost, Timing, Verdict

_LARGEST_FIGURE = 1e38
"""Far above any real cost, and low enough that sums and products of figures stay finite."""
_NOT_FIGURES = ("basis", "stands_in_for", "host", "shares_sram")


def checked_timing(timing: object) -> Timing:
    if not isinstance(timing, Timing):
        raise checked.malformed(f"its timing is a {type(timing).__name__}, not a Timing")
    figures = _figures(timing)
    if figures["clock_hz"] < 1:
        raise checked.malformed(f"clock_hz is {timing.clock_hz}, which is below 1")
    return replace(timing, **figures, basis=str(timing.basis), host=str(timing.host))


def checked_cost(verdict: Verdict) -> Cost | None:
    if not verdict.accepted:
        raise checked.malformed(
            "it refuses an operation that it accepted while the model was planned"
        )
    return None if verdict.cost is None else _checked(verdict.cost)


def checked_operator_cost(verdict: Verdict) -> Cost:
    """For a verdict of a Compilation, in which an operator without a cost is free."""
    return Cost(compute_cycles=0) if verdict.cost is None else _checked(verdict.cost)


def _checked(cost: object) -> Cost:
    if not isinstance(cost, Cost):
        raise checked.malformed(f"a cost is a {type(cost).__name__}, not a Cost")
    figures = _figures(cost)
    return Cost(
        compute_cycles=figures["compute_cycles"],
        memory_cycles=figures["memory_cycles"],
        macs=int(cost.macs),
        **{name: int(getattr(cost, name)) for name in figures if name.endswith("_bytes")},
    )


def _figures(record: Cost | Timing) -> dict[str, Any]:
    """The fields as Python's own floats, whatever kind of number the device gave."""
    numbers = {name: value for name, value in vars(record).items() if name not in _NOT_FIGURES}
    for name, value in numbers.items():
        if not isinstance(value, int | float | np.integer | np.floating):
            raise checked.malformed(f"{name} is a {type(value).__name__}, not a number")
        if not 0 <= value <= _LARGEST_FIGURE:
            raise checked.malformed(f"{name} is not a number from 0 to {_LARGEST_FIGURE:g}")
    return {name: float(value) for name, value in numbers.items()}
