"""Runs a file on a device whose arithmetic is not that of our kernels, which the search uses."""

import warnings
from contextlib import closing
from dataclasses import dataclass

from delegate.data.bridge import Bridge, Interface
from delegate.data.feeds import Feed
from delegate.data.fidelity import Fidelity
from delegate.data.noise import decibels
from delegate.errors import DeviceError, FallbackWarning, PlacementError
from delegate.fitting.measuring import Measurer, SourceModel
from delegate.fitting.written import WrittenFile
from delegate.ir.tensors import Array
from delegate.planner import workload
from delegate.progress import busy
from delegate.reports.comparing.comparison import compare
from delegate.session.delegate import Delegate, link_of
from delegate.session.engine import Engine
from delegate.session.session import MAX_LOOP_ITERATIONS

_AFFORDABLE_WORK = 2e9
"""In multiply-adds. A vendor's simulator takes some seconds for each thousand million."""
_FEWEST_SAMPLES, _MOST_SAMPLES = 2, 16


@dataclass(frozen=True)
class Confirmation:
    """A file's results for the same few samples, on the device and by our kernels."""

    on_device: Fidelity
    simulated: Fidelity

    def sqnr_beside(self, others: Fidelity) -> float:
        """What the device is expected to give where our kernels gave `others`."""
        added = self.on_device.noise.worst.share - self.simulated.noise.worst.share
        return decibels(others.noise.worst.share + max(added, 0))


class DeviceRunner:
    def __init__(self, device: Delegate, source: SourceModel, progress: bool) -> None:
        self._device, self._source, self._progress = device, source, progress

    def measure(self, file: WrittenFile, held_out: Measurer) -> Fidelity:
        """On the first few samples. Raises DeviceError unless the device runs all its part."""
        schedules, graph = file.placed.schedules, file.planning.signature.graph
        work = sum(workload.work_in_a_run(schedules, graph).values())
        count = min(max(int(_AFFORDABLE_WORK / (work or 1)), _FEWEST_SAMPLES), _MOST_SAMPLES)
        bridge = self._bridge(file)
        with (
            warnings.catch_warnings(action="ignore", category=FallbackWarning),
            busy("Running the file on the device", self._progress),
            closing(self._engine(file)) as engine,
        ):

            def run(sample: Feed) -> list[Array]:
                outputs = engine.run(bridge.inputs(sample)).outputs
                for event in engine.log.events():
                    raise DeviceError(event.code, event.message, nodes=event.nodes)
                return bridge.outputs(outputs)

            return held_out.measure_run(run, count)

    def miscomputed_nodes(self, file: WrittenFile, held_out: Measurer) -> list[int]:
        """The ids of the file's nodes whose own error on the device is past its tolerance."""
        inputs = self._bridge(file).inputs(held_out.samples[0].inputs)
        try:
            with busy("Finding what the device computes wrongly", self._progress):
                comparison = compare(file.content, self._device, inputs)
        except (DeviceError, PlacementError):  # the verdict has the first failure
            return []
        return [node.id for node in comparison.nodes if node.diverges]

    def _bridge(self, file: WrittenFile) -> Bridge:
        return Bridge(self._source.reference.interface, Interface.of(file.planning))

    def _engine(self, file: WrittenFile) -> Engine:
        """Unlike a Session, it takes a file that is not whole whatever the Delegate requires."""
        return Engine(
            file.planning,
            link_of(self._device),
            max_loop_iterations=MAX_LOOP_ITERATIONS,
            carry=None,
            has_custom_ops=False,
        )
