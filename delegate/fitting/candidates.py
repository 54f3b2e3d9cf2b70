"""What the searches of a fit start from, and what they end with."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property

from delegate.fitting.assessment import Assessment
from delegate.fitting.calibration import SampleWorkers
from delegate.fitting.error_sources import ErrorSource, error_sources
from delegate.fitting.layer_rounding import LayerRounder
from delegate.fitting.measured_file import MeasuredFile
from delegate.fitting.measuring import SourceModel
from delegate.fitting.samples import Samples
from delegate.fitting.sensitivity import output_noises
from delegate.fitting.step_costs import work_by_step
from delegate.fitting.tuning import Tuned

_PROBED_WORK = 2e10
"""In bytes multiplied. As many samples probe the sources of error as take this much to run once."""
_FEWEST_PROBES, _MOST_PROBES = 3, 8


@dataclass(frozen=True)
class Basis:
    """A calibrated graph before any search, and the noise of each of its sources of error."""

    tuned: Tuned
    rounder: LayerRounder
    fixed: frozenset[Hashable]
    """The ids of the steps whose precision the user has set, and of `joins`."""
    joins: frozenset[Hashable]
    """Those that put an output of uneven parts together, in float."""
    source: SourceModel
    samples: Samples
    workers: SampleWorkers

    @cached_property
    def noises(self) -> Mapping[ErrorSource, float]:
        graph = self.tuned.graph
        affordable = int(_PROBED_WORK / (work_by_step(graph).total() or 1))
        count = min(max(affordable, _FEWEST_PROBES), _MOST_PROBES)
        probes = (self.samples.held_out or self.samples.usual)[:count]
        return output_noises(graph, error_sources(self.tuned), self.source, probes, self.workers)


@dataclass(frozen=True)
class Candidate:
    tuned: Tuned | None
    """None if the model was quantized already."""
    assessment: Assessment
    basis: Basis | None = None
    """None if nothing was calibrated."""
    measured: tuple[MeasuredFile, ...] = ()
    """It, and the others that it was chosen from."""
    bits_cut: float = 0
    """From its weights, on average, to meet a board's budgets."""
