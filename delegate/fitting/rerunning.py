"""Runs a float graph step by step, so that a change is followed only as far as it reaches."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from delegate.graph.graph import Graph, Step
from delegate.graph.host.base import HostOp
from delegate.ir.tensors import Array, TensorType
from delegate.planner.linker import alone
from delegate.runtime import Program

Tensors = dict[Hashable, Array]
"""By key."""


@dataclass
class Disturbance:
    """What one step computes with instead of its own operands."""

    rounded: dict[Hashable, TensorType] = field(default_factory=dict)
    """By key, the inputs that it reads as they would be in that type."""
    stand_in: Step | None = None
    """The step with other constants."""


def rounded_to(x: Array, kind: TensorType) -> Array:
    assert kind.quantization
    limits = np.iinfo(kind.dtype)
    scale, zero_point = np.float32(kind.quantization.scale), kind.quantization.zero_point
    with np.errstate(over="ignore"):
        steps = np.rint(x / scale).clip(limits.min - zero_point, limits.max - zero_point)
    return np.asarray(steps * scale, np.float32)


class Rerunner:
    """A change goes no further than a host op, whose state or calls cannot be run apart."""

    def __init__(self, graph: Graph) -> None:
        self._steps = graph.steps
        self._programs: dict[Step, tuple[Program, list[Hashable]]] = {}
        self.last_use = {x.key: at for at, step in enumerate(self._steps) for x in step.reads}
        """By key, the position of the last step that needs each tensor."""
        for step in self._steps:
            if isinstance(step.definition, HostOp):
                self.last_use.update((x.key, len(self._steps)) for x in step.reads)
        self.last_use.update((x.key, len(self._steps)) for x in graph.output_values)

    def changes(
        self, baseline: Mapping[Hashable, Array], disturbances: Mapping[int, Disturbance], end: int
    ) -> Tensors:
        """The tensors that differ from the baseline after the steps before `end`, and that a later
        one needs. `disturbances` goes by the steps' positions."""
        changed: Tensors = {}
        for position in range(min(disturbances, default=end), end):
            step, disturbance = self._steps[position], disturbances.get(position)
            is_reached = disturbance or any(x.key in changed for x in step.reads)
            if not is_reached or isinstance(step.definition, HostOp):
                continue
            program, keys = self._program((disturbance and disturbance.stand_in) or step)
            inputs = [changed[key] if key in changed else baseline[key] for key in keys]
            if disturbance:
                inputs = _disturbed(keys, inputs, disturbance)
            outputs, _ = program.run(inputs)
            changed.update(zip((y.key for y in step.outputs), outputs, strict=True))
            for x in (*step.reads, *step.outputs):
                if self.last_use.get(x.key, 0) <= position:
                    changed.pop(x.key, None)
        return changed

    def _program(self, step: Step) -> tuple[Program, list[Hashable]]:
        if step not in self._programs:
            keys = dict.fromkeys(x.key for x in step.reads if x.operand.data is None)
            self._programs[step] = Program(alone(step)), list(keys)
        return self._programs[step]


def _disturbed(
    keys: Sequence[Hashable], inputs: Sequence[Array], disturbance: Disturbance
) -> list[Array]:
    kinds = (disturbance.rounded.get(key) for key in keys)
    return [rounded_to(x, kind) if kind else x for x, kind in zip(inputs, kinds, strict=True)]
