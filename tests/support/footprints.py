"""Measures the memory that a model's partitions are planned to take."""

from accelerator_server import SimulatedDevice
from delegate import Delegate, Session
from delegate.runtime.storage import footprint


class _Measuring(SimulatedDevice):
    def __init__(self):
        super().__init__()
        self.footprints = []

    def prepare(self, model, **options):
        self.footprints.append(footprint(model))
        return super().prepare(model, **options)


def footprints(path):
    """What each of the model's partitions needs on the reference device."""
    device = _Measuring()
    with Delegate(device) as delegate, Session(path, delegate):
        return device.footprints
