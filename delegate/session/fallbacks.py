"""The record of each time that the CPU stood in for a device that failed."""

import inspect
import time
import warnings
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Literal

from delegate.errors import DeviceError, FallbackWarning, ResultCode
from delegate.ir.tensors import Operand
from delegate.log import log
from delegate.planner.replanning import Replanning
from delegate.planner.target import Target
from delegate.text import counted

Call = Literal["supported_operations", "prepare", "execute"]

MOST_KEPT = 1000


@dataclass(frozen=True, kw_only=True)
class Fallback:
    """A device call failed, and the CPU did the work."""

    code: ResultCode
    call: Call
    nodes: tuple[int, ...]
    """The source nodes that the device blamed, or else all that the call was about."""
    message: str
    time: float = field(default=0, compare=False)
    """When it happened, in seconds since the epoch, as `time.time()` gives it."""

    def __str__(self) -> str:
        return f"{self.message} [{self.code}]"


def differences(target: Target, tensors: tuple[Operand, ...]) -> list[str]:
    """How the CPU's arithmetic on these tensors is not the device's."""
    found = []
    if target.float_precision == "float16" and any(t.dtype == "float32" for t in tensors):
        found.append("in float32, not float16")
    if target.info.rounding != "reference" and any(t.is_quantized for t in tensors):
        found.append(f"with LiteRT's rounding, not {target.info.rounding} rounding")
    return found


def describe(
    call: Call, error: DeviceError, target: Target, tensors: tuple[Operand, ...]
) -> Fallback:
    """The event for an error in source terms. `tensors` are those that the CPU computes with."""
    message = f"{call} failed on {target.info.name}, so the CPU stands in: {error.message}"
    if ways := differences(target, tensors):
        message += f"; results may differ, as the CPU computes {' and '.join(ways)}"
    return Fallback(code=error.code, call=call, nodes=error.nodes, message=message)


def events_of(replanning: Replanning, *, only_passing: bool = False) -> list[Fallback]:
    """The event for each failure that a graph was planned around."""
    tensors = tuple(replanning.inference.tensors)
    return [
        describe(failure.call, failure.error, replanning.target, tensors)
        for failure in replanning.failures
        if failure.may_pass or not only_passing
    ]


class FallbackLog:
    """Warns of each event, logs it, and keeps the latest."""

    def __init__(self) -> None:
        self._events: deque[Fallback] = deque(maxlen=MOST_KEPT)

    def events(self) -> list[Fallback]:
        return list(self._events.copy())

    def add(self, event: Fallback) -> None:
        self._events.append(replace(event, time=time.time()))
        nodes = counted(len(event.nodes), "node")
        log.warning(
            "%s failed with %s, so the CPU stands in for %s", event.call, event.code.value, nodes
        )
        warnings.warn(str(event), FallbackWarning, stacklevel=_levels_to_the_caller())


def _levels_to_the_caller() -> int:
    frame, levels = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").startswith("delegate."):
        frame, levels = frame.f_back, levels + 1
    return levels
