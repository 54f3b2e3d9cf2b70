"""Runs a file on a device whose arithmetic is not that of our kernels, which the search uses.

It gets 2 to 16 held-out samples, or random inputs if there are none. The file fails if the device
loses over 6 dB against our kernels and ends below 20 dB, or below 10 dB for random inputs or a
source that was quantized already. With `--min-sqnr`, the device must meet that. Bisection then
finds the node that it computes wrongly, and the search goes on without that form.
"""

import math
import warnings
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache

import numpy as np

from delegate.data.bridge import Bridge, Interface
from delegate.data.feeds import Feed
from delegate.data.fidelity import RUINED_SQNR, Fidelity
from delegate.data.noise import Noise, decibels
from delegate.errors import DelegateError, DeviceError, FallbackWarning
from delegate.fitting.measuring import Measurer, SourceModel
from delegate.fitting.samples import CalibrationSample
from delegate.fitting.written import WrittenFile
from delegate.graph.graph import Step
from delegate.ir.tensors import Array
from delegate.planner import workload
from delegate.planner.planning import Planning
from delegate.progress import busy
from delegate.session.engine import Engine
from delegate.session.link import Link
from delegate.session.samples import random_inputs
from delegate.session.session import MAX_LOOP_ITERATIONS, Session

_AFFORDABLE_WORK = 2e9
"""In multiply-adds. A vendor's simulator takes some seconds for each thousand million."""
_FEWEST_SAMPLES, _MOST_SAMPLES = 2, 16
_ENOUGH, _OWN_LOSS = 20, 6
"""In decibels. Only above the first may a device's own arithmetic lose more than the second."""
_RUINED = 0.1
_EARLY_SHARE = 0.25
"""An error grows on its way, so at its source it may be only this share of that at the end."""


@dataclass(frozen=True)
class Confirmation:
    """A file's results for the same few samples, on the device and by our kernels."""

    samples: int
    on_device: Noise
    simulated: Noise

    @classmethod
    def of(cls, on_device: Fidelity, simulated: Fidelity) -> "Confirmation":
        noises = (each.noise.without_bands() for each in (on_device, simulated))
        return cls(on_device.samples, *noises)

    def sqnr_beside(self, others: Fidelity) -> float:
        """What the device is expected to give where our kernels gave `others`."""
        added = self.on_device.worst.share - self.simulated.worst.share
        return decibels(others.noise.worst.share + max(added, 0))


def on_noise(source: SourceModel, planning: Planning) -> Measurer | None:
    """For a fit that has no samples. None if the model does not run on random inputs."""
    feeds = [random_inputs(planning, seed) for seed in range(_FEWEST_SAMPLES)]
    samples = [
        CalibrationSample(number, feed, source.reference.facts("random inputs", feed))
        for number, feed in enumerate(feeds)
    ]
    measurer = Measurer(source, samples)
    try:
        return measurer if measurer.wanted else None
    except DelegateError:
        return None


class DeviceRunner:
    def __init__(
        self, link: Link, source: SourceModel, tried: Measurer, is_rough: bool, progress: bool
    ) -> None:
        """`tried` has the samples to run. The comparison `is_rough` if they are noise, or if the
        source has rounding noise of its own, which other arithmetic draws anew."""
        self._link, self._source, self._progress = link, source, progress
        self._tried = tried
        self._enough = RUINED_SQNR if is_rough else _ENOUGH

    def is_sound(self, sqnr: float, simulated_sqnr: float) -> bool:
        return sqnr >= min(self._enough, simulated_sqnr - _OWN_LOSS)

    def confirm(self, file: WrittenFile) -> Confirmation:
        """On the first few samples. Raises DeviceError unless the device runs all its part."""
        schedules, graph = file.placed.schedules, file.planning.signature.graph
        work = sum(workload.work_in_a_run(schedules, graph).values())
        count = min(max(int(_AFFORDABLE_WORK / (work or 1)), _FEWEST_SAMPLES), _MOST_SAMPLES)
        bridge = Bridge(self._source.reference.interface, Interface.of(file.planning))
        feeds = [bridge.inputs(sample.inputs) for sample in self._tried.samples[:count]]
        with busy("Running the file on the device", self._progress):
            results = iter(self._results(file, feeds))
        on_device = self._tried.measure_run(lambda _: bridge.outputs(next(results)), count)
        return Confirmation.of(on_device, self._tried.measure(file.model, count))

    def miscomputed_step(self, file: WrittenFile) -> Step | None:
        """The one after which the device's results part most from our kernels', by bisection.

        Each start of the graph is a file of its own, so that its toolchain fuses what it did.
        """
        bridge = Bridge(self._source.reference.interface, Interface.of(file.planning))
        feed = bridge.inputs(self._tried.samples[0].inputs)
        steps = [step for step in file.graph.steps if step.outputs and not step.inserted]

        @cache
        def error(count: int) -> float:
            start = file.ending_with(steps[count - 1])
            with Session(start.model) as session:
                wanted = session.run(feed)
            (got,) = self._results(start, [feed])
            return max(map(_relative_error, got.values(), wanted.values()))

        if not steps or file.graph.variables:
            return None
        try:
            with busy("Finding what the device computes wrongly", self._progress):
                most = min(error(len(steps)), _RUINED) * _EARLY_SHARE
                ends = range(1, len(steps))
                return steps[bisect_left(ends, True, key=lambda count: error(count) > most)]
        except DeviceError:  # the verdict has the first failure
            return None

    def _results(self, file: WrittenFile, feeds: Sequence[Feed]) -> list[Feed]:
        """By the toolchain's own runtime, or else partition by partition."""
        compiled, signature = file.placed.compiled, file.planning.signature
        if compiled and compiled.file is file.planning:
            graph = file.model.graphs[signature.graph]
            names = {index: name for name, index in signature.inputs.items()}
            samples = [[feed[names[index]] for index in graph.arguments] for feed in feeds]
            if results := compiled.compile(samples=samples).results:
                positions = {name: graph.results.index(i) for name, i in signature.outputs.items()}
                return [{name: own[at] for name, at in positions.items()} for own in results]
        with (
            warnings.catch_warnings(action="ignore", category=FallbackWarning),
            closing(self._engine(file)) as engine,
        ):
            outputs = [engine.run(feed).outputs for feed in feeds]
        for event in engine.log.events():
            raise DeviceError(event.code, event.message, nodes=event.nodes)
        return outputs

    def _engine(self, file: WrittenFile) -> Engine:
        """Unlike a Session, it takes a file that is not whole whatever the Delegate requires."""
        return Engine(
            file.planning,
            self._link,
            max_loop_iterations=MAX_LOOP_ITERATIONS,
            carry=None,
            has_custom_ops=False,
        )


def _relative_error(got: Array, wanted: Array) -> float:
    """Its power over that of the tensor's variation, which no zero point changes."""
    real = np.nan_to_num(wanted.astype(np.float64))
    if got.shape != wanted.shape:
        return math.inf
    if not real.size:
        return 0
    error = np.square(np.nan_to_num(got.astype(np.float64)) - real).mean()
    return float(error / (real.var() or np.square(real).mean() or 1))
