"""Runs a float graph on samples, and keeps what quantizing needs to know of its tensors."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from delegate.data.feeds import Feed, adapted
from delegate.data.parallel import mapped
from delegate.fitting.measuring import SourceModel
from delegate.fitting.samples import CalibrationSample
from delegate.graph.graph import Graph, Model
from delegate.graph.linking import model_of
from delegate.ir.dims import is_static
from delegate.ir.tensors import Array
from delegate.ops.normalization import Softmax
from delegate.progress import tracked
from delegate.rules.quantization.layer_inputs import (
    Moments,
    MomentsByLayer,
    Unfolding,
    is_layer,
    moments_key,
)
from delegate.rules.quantization.schemes import is_float32
from delegate.rules.quantization.statistics import Summary, joined, summarized
from delegate.session.session import Session

_ROWS_FOR_A_LAYER = 8000
"""Of its input, over all the samples."""


@dataclass(frozen=True)
class SampleWorkers:
    """Where work on samples is done, and whether it is shown."""

    executor: Executor | None
    progress: bool


@dataclass(frozen=True)
class Calibration:
    statistics: Summary
    """By the key of each float tensor."""
    moments: dict[Hashable, Moments]
    """By each layer's `moments_key`."""


class _LayerProbe(NamedTuple):
    """Tensors go by their positions among the outputs, since a worker has none of our keys."""

    unfolding: Unfolding
    input: int
    output: int


_SampleResult = tuple[Summary, list[Array]]


@contextmanager
def _summarizer(
    exposed: Model, softened: frozenset[int], probes: Sequence[_LayerProbe], most_rows: int
) -> Iterator[Callable[[Iterable[tuple[int, Feed]]], Iterable[_SampleResult]]]:
    with Session(exposed) as session:

        def summarize(numbered: tuple[int, Feed]) -> _SampleResult:
            seed, sample = numbered
            tensors = list(session.run(adapted(sample, session.inputs)).values())
            rows = [
                each.unfolding.rows(
                    tensors[each.input], tensors[each.output].shape, most_rows, seed
                )
                for each in probes
            ]
            return summarized(dict(enumerate(tensors)), softened, seed), rows

        yield partial(map, summarize)


def calibrate(
    graph: Graph,
    source: SourceModel,
    samples: Sequence[CalibrationSample],
    workers: SampleWorkers,
    *,
    for_rounding: bool,
) -> Calibration:
    """The layers' moments are gathered only `for_rounding`."""
    written = (y for step in graph.steps for y in step.outputs)
    tensors = [x for x in (*graph.input_values, *written) if is_float32(x)]
    positions = {x.key: position for position, x in enumerate(tensors)}
    softmaxes = (step for step in graph.steps if isinstance(step.definition, Softmax))
    softened = frozenset(positions[x.key] for s in softmaxes for x in s.reads if x.key in positions)
    layers = [
        step
        for step in graph.steps
        if for_rounding and is_layer(step) and step.reads[0].key in positions
        if is_static(step.reads[0].shape[-1:]) and step.reads[1].operand.expected_size
    ]
    probes = [
        _LayerProbe(
            Unfolding.of(step), positions[step.reads[0].key], positions[step.outputs[0].key]
        )
        for step in layers
    ]
    exposed = model_of(graph.with_results(tensors))
    most_rows = math.ceil(_ROWS_FOR_A_LAYER / len(samples))
    summaries = []
    moments = MomentsByLayer()
    with source.opened(model_of(graph)) as (_, bridge):
        results = mapped(
            partial(_summarizer, exposed, softened, probes, most_rows),
            ((sample.number, bridge.inputs(sample.inputs)) for sample in samples),
            workers.executor,
            lambda numbered: sum(x.nbytes for x in numbered[1].values()),
        )
        is_shown = workers.progress and for_rounding
        for summary, rows in tracked(results, "Calibrating", len(samples), is_shown):
            summaries.append(summary)
            moments.add(zip(map(moments_key, layers), rows, strict=True))
    by_position = joined(summaries)
    return Calibration({x.key: by_position[positions[x.key]] for x in tensors}, moments.result())
