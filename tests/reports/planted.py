"""A device that gets one operation wrong."""

from dataclasses import replace

import numpy as np

from accelerator_server import SimulatedDevice
from delegate.device.protocol import Execution


def nudged(values):
    """One value moves by three steps, or by a hundredth of the peak."""
    flat = values.reshape(-1).copy()
    if values.dtype.kind == "f":
        flat[0] += 0.01 * max(np.abs(flat).max(), 1e-3)
    else:
        flat[0] = flat[0] - 3 if flat[0] > 3 else flat[0] + 3
    return flat.reshape(values.shape)


class Planted(SimulatedDevice):
    """Corrupts the result of the operation at `position`, and computes the rest from that.

    Only models with `length` operations are hit, so a node that ran alone would look sound.
    """

    def __init__(self, profile, position, length, corrupt=nudged):
        super().__init__(profile)
        self._position, self._length, self._corrupt = position, length, corrupt
        self._victims = {}

    def prepare(self, model, **options):
        handle = super().prepare(model, **options)
        if len(model.operations) == self._length:
            operations = list(model.operations)
            victim, *others = operations[self._position].outputs
            spare = len(model.operands)
            operations[self._position] = replace(
                operations[self._position], outputs=(spare, *others)
            )
            rest = replace(
                model,
                operands=(*model.operands, model.operands[victim]),
                operations=tuple(operations),
                inputs=(*model.inputs, victim),
            )
            self._victims[handle] = victim, super().prepare(rest, **options)
        return handle

    def execute(self, handle, inputs, *, capture=(), **options):
        if handle not in self._victims:
            return super().execute(handle, inputs, capture=capture)
        victim, rest = self._victims[handle]
        sound = super().execute(handle, inputs, capture=[victim]).captured[victim]
        result = super().execute(rest, [*inputs, self._corrupt(sound)], capture=capture)
        return Execution(result.outputs, captured=result.captured)
