"""Estimates how much noise each source of error alone puts on the outputs.

To run the rest of the graph for each would take time quadratic in its depth. So the graph is cut
into a bounded number of stretches. The noise of all a stretch's sources together is followed to the
outputs. It is shared among them by the error that each leaves a few steps past the stretch.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from delegate.data.feeds import Feed, adapted
from delegate.data.fidelity import FidelityMeter
from delegate.data.parallel import mapped
from delegate.fitting.calibration import SampleWorkers
from delegate.fitting.error_sources import ErrorSource
from delegate.fitting.measuring import SourceModel
from delegate.fitting.rerunning import Disturbance, Rerunner, Tensors, rounded_to
from delegate.fitting.samples import CalibrationSample
from delegate.graph.graph import Graph
from delegate.graph.linking import model_of
from delegate.ir.tensors import Array
from delegate.progress import tracked
from delegate.rules.quantization.masks import HUGE
from delegate.session.session import Session

_MOST_STRETCHES = 32
_SHORTEST_STRETCH = 6
_LOOKAHEAD = range(4, 13)
"""Steps past a stretch, at the narrowest of which its sources are compared."""
_LAST_STEPS = 24
"""Their sources are each followed to the outputs, whose parts only a meter can weigh."""
_MOST_SHARE = 10.0
_SWAMPING = 0.02
"""A source with this local error would hide how the others' errors grow on their way."""


@dataclass(frozen=True)
class _SourceStretch:
    sources: Sequence[ErrorSource]
    horizon: int
    """The position at which they are compared."""


@dataclass(frozen=True)
class _SampleEffects:
    baseline: list[Array]
    outputs: list[list[Array]]
    """With each stretch's noise."""
    to_host_ops: list[float]
    """For each stretch, the relative error that went into state or calls, and was not followed."""
    local_errors: list[Array]
    """For each source of each stretch, what it leaves at the horizon."""
    followed_errors: list[float]
    """For each stretch, the sum of those of the sources whose noise went to the outputs."""


def output_noises(
    graph: Graph,
    sources: Sequence[ErrorSource],
    model: SourceModel,
    samples: Sequence[CalibrationSample],
    workers: SampleWorkers,
) -> dict[ErrorSource, float]:
    """For each source, the error's power over the signal's, summed over the outputs' parts."""
    stretches = list(_stretches(graph, sources))
    meters = [FidelityMeter(model.reference) for _ in stretches]
    unfollowed, followed = np.zeros((2, len(stretches)))
    local_errors = [np.zeros(len(stretch.sources)) for stretch in stretches]
    with model.opened(model_of(graph)) as (session, bridge):
        names = [info.name for info in session.outputs]

        def real(outputs: list[Array]) -> list[Array]:
            return bridge.outputs(dict(zip(names, outputs, strict=False)))

        results = mapped(
            partial(_prober, graph, stretches),
            (bridge.inputs(sample.inputs) for sample in samples),
            workers.executor,
            lambda inputs: sum(x.nbytes for x in inputs.values()),
        )
        shown = tracked(results, "Finding what costs accuracy", len(samples), workers.progress)
        for effects, sample in zip(shown, samples, strict=True):
            wanted = real(effects.baseline)
            for meter, outputs in zip(meters, effects.outputs, strict=True):
                meter.add(sample.facts, real(outputs), wanted)
            unfollowed += np.array(effects.to_host_ops) / len(samples)
            followed += effects.followed_errors
            for total, added in zip(local_errors, effects.local_errors, strict=True):
                total += added
    noises: dict[ErrorSource, float] = {}
    for number, stretch in enumerate(stretches):
        noise = min(meters[number].result().noise.share + unfollowed[number], _MOST_SHARE)
        shares = local_errors[number] / (followed[number] or 1)
        noises.update(zip(stretch.sources, (noise * shares).tolist(), strict=True))
    return noises


def _stretches(graph: Graph, sources: Sequence[ErrorSource]) -> Iterator[_SourceStretch]:
    count = len(graph.steps)
    live = _live_counts(graph)
    length = max(math.ceil(count / _MOST_STRETCHES), _SHORTEST_STRETCH)
    early = [source for source in sources if source.position < count - _LAST_STEPS]
    for number, own in itertools.groupby(early, lambda source: source.position // length):
        end = min((number + 1) * length, count - _LAST_STEPS)
        horizon = min((end + ahead for ahead in _LOOKAHEAD), key=lambda at: live[at])
        yield _SourceStretch(list(own), horizon)
    yield from (_SourceStretch([source], count) for source in sources[len(early) :])


def _live_counts(graph: Graph) -> list[int]:
    """Before each step, how many of the tensors written so far are still needed."""
    last_use = Rerunner(graph).last_use
    changes = [0] * (len(graph.steps) + 2)
    for position, step in enumerate(graph.steps):
        for y in step.outputs:
            changes[position + 1] += 1
            changes[last_use.get(y.key, position) + 1] -= 1
    return list(itertools.accumulate(changes))


@contextmanager
def _prober(
    graph: Graph, stretches: Sequence[_SourceStretch]
) -> Iterator[Callable[[Iterable[Feed]], Iterable[_SampleEffects]]]:
    rerunner = Rerunner(graph)
    tensors = [x for x in graph.values if x.operand.data is None and x.key in rerunner.last_use]
    results = graph.output_values[: len(graph.results)]
    with Session(model_of(graph.with_results(tensors))) as session:

        def probe(sample: Feed) -> _SampleEffects:
            values = session.run(adapted(sample, session.inputs)).values()
            baseline: Tensors = dict(zip((x.key for x in tensors), values, strict=True))
            baseline.update((x.key, x.data) for x in results if x.data is not None)
            effects = _SampleEffects([baseline[x.key] for x in results], [], [], [], [])
            for stretch in stretches:
                errors = _local_errors(rerunner, baseline, stretch)
                is_followed = errors <= max(_SWAMPING, errors.min())
                effects.local_errors.append(errors)
                effects.followed_errors.append(float(errors[is_followed].sum()))
                followed = list(itertools.compress(stretch.sources, is_followed))
                changed = _changes(rerunner, baseline, followed, len(graph.steps))
                effects.outputs.append([changed.get(x.key, baseline[x.key]) for x in results])
                for x in results:
                    changed.pop(x.key, None)
                effects.to_host_ops.append(_relative_error(changed, baseline))
            return effects

        yield partial(map, probe)


def _local_errors(rerunner: Rerunner, baseline: Tensors, stretch: _SourceStretch) -> Array:
    if len(stretch.sources) == 1:
        return np.ones(1)
    each_alone = (_changes(rerunner, baseline, [one], stretch.horizon) for one in stretch.sources)
    return np.array([_relative_error(changed, baseline) for changed in each_alone])


def _changes(
    rerunner: Rerunner, baseline: Tensors, sources: Sequence[ErrorSource], end: int
) -> Tensors:
    disturbances: dict[int, Disturbance] = {}
    for source in sources:
        disturbance = disturbances.setdefault(source.position, Disturbance())
        if source.rounded_to:
            disturbance.rounded[source.tensor] = source.rounded_to
        else:
            disturbance.stand_in = source.stand_in
    at_outputs = disturbances.pop(end, Disturbance()).rounded
    changed = rerunner.changes(baseline, disturbances, end)
    return changed | {key: rounded_to(baseline[key], kind) for key, kind in at_outputs.items()}


def _relative_error(changed: Tensors, baseline: Tensors) -> float:
    total = 0.0
    for key, got in changed.items():
        wanted = baseline[key]
        if got.shape != wanted.shape:
            total += 1
        elif wanted.dtype.kind != "f":
            total += float(np.mean(got != wanted)) if wanted.size else 0
        else:
            total += _share(got.ravel(), wanted.ravel())
    return total


def _share(got: Array, wanted: Array) -> float:
    with np.errstate(all="ignore"):
        signal = float(wanted @ wanted)
        if not math.isfinite(signal):  # a mask
            is_usual = np.abs(wanted) < HUGE
            got, wanted = got[is_usual], wanted[is_usual]
            signal = float(wanted @ wanted)
        error = got - wanted
        share = float(error @ error) / (signal or 1)
    return share if share < _MOST_SHARE else _MOST_SHARE  # and so for NaN
