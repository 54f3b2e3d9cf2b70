"""Runs a candidate on the calibration samples, and measures it against the source model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from delegate.data.bridge import Bridge, Interface
from delegate.data.feeds import Feed
from delegate.data.fidelity import Fidelity, FidelityMeter, ReferenceModel
from delegate.errors import InputError
from delegate.fitting.samples import CalibrationSample
from delegate.graph.graph import ChannelsLast, Graph, Model
from delegate.graph.linking import model_of
from delegate.ir.tensors import Array
from delegate.session.parsed import ParsedModel
from delegate.session.session import Session
from delegate.text import quoted

Run = Callable[[Feed], list[Array]]
"""Takes a sample of the source model. Gives real values, in the source's order and layout."""


@dataclass(frozen=True)
class SourceModel:
    """The model that is being fitted, as the reference for each candidate."""

    model: ParsedModel
    reference: ReferenceModel
    layout: ChannelsLast
    """That of the candidates."""

    @contextmanager
    def opened(self, candidate: Model | None) -> Iterator[tuple[Session, Bridge]]:
        """On the CPU path. None stands for the source model itself."""
        if candidate is None:
            session = Session(self.model)
            layout = self.reference.interface.channels_last
        else:
            session = Session(candidate)
            layout = self.layout
        with session:
            own = Interface(session.inputs, session.outputs, layout)
            yield session, Bridge(self.reference.interface, own)

    @contextmanager
    def running(self, candidate: Graph | Model | None) -> Iterator[Run]:
        model = model_of(candidate) if isinstance(candidate, Graph) else candidate
        with self.opened(model) as (session, bridge):
            yield lambda sample: bridge.outputs(session.run(bridge.inputs(sample)))


class Measurer:
    """Some samples, and the source model's outputs for them."""

    def __init__(self, source: SourceModel, samples: Sequence[CalibrationSample]) -> None:
        self._source, self.samples = source, samples

    def measure(self, candidate: Graph | Model, most: int | None = None) -> Fidelity:
        """On the first `most` samples, or on all."""
        with self._source.running(candidate) as run:
            return self.measure_run(run, most)

    def measure_run(self, run: Run, most: int | None = None) -> Fidelity:
        meter = FidelityMeter(self._source.reference)
        for sample, wanted in zip(self.samples[:most], self.wanted, strict=False):
            meter.add(sample.facts, run(sample.inputs), wanted)
        return meter.result()

    @cached_property
    def wanted(self) -> list[list[Array]]:
        """The source model's outputs for each sample."""
        with self._source.running(None) as run:
            return [self._checked(sample, run(sample.inputs)) for sample in self.samples]

    def _checked(self, sample: CalibrationSample, outputs: list[Array]) -> list[Array]:
        for info, x in zip(self._source.reference.outputs, outputs, strict=True):
            if x.dtype.kind == "f" and np.isnan(x).any():
                raise InputError(
                    f"{sample.facts.name}: the model itself gives NaN in its output"
                    f" {quoted(info.name)}; check the sample and its scaling"
                )
        return outputs
