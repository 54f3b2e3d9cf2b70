"""Calibrates a graph, and keeps each refinement that measures better on held-out samples.

The refinements are ranges that are chosen by the error that they cause, cross-layer equalization
and bias correction.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from delegate.data.feeds import Feed, adapted
from delegate.data.parallel import mapped
from delegate.fitting.measuring import Measurer, SourceModel
from delegate.fitting.samples import CalibrationSample
from delegate.graph.graph import Graph, Model
from delegate.graph.linking import model_of
from delegate.ir.tensors import Array
from delegate.ops.normalization import Softmax
from delegate.progress import tracked
from delegate.rules.quantization.equalization import equalized
from delegate.rules.quantization.quantizer import Recipe, is_float32, quantize
from delegate.rules.quantization.ranges import choose_ranges, with_headroom
from delegate.rules.quantization.statistics import Summary, joined, summarized
from delegate.session.session import Session

_CAUTION = 2.0
"""Clipping errors all have one sign, so they add up where rounding errors cancel."""
_STRENGTH = 0.8


@contextmanager
def _summarizer(
    exposed: Model, softened: frozenset[int]
) -> Iterator[Callable[[Iterable[tuple[int, Feed]]], Iterable[Summary]]]:
    """Runs in a worker, so tensors go by their positions among the outputs."""
    with Session(exposed) as session:

        def summarize(numbered: tuple[int, Feed]) -> Summary:
            seed, sample = numbered
            tensors = session.run(adapted(sample, session.inputs)).values()
            return summarized(dict(enumerate(tensors)), softened, seed)

        yield partial(map, summarize)


def calibrate(
    graph: Graph,
    source: SourceModel,
    samples: Sequence[CalibrationSample],
    executor: Executor | None,
    progress: bool,
) -> Summary:
    """The statistics of each float tensor."""
    written = (y for step in graph.steps for y in step.outputs)
    tensors = [x for x in (*graph.input_values, *written) if is_float32(x)]
    read = {step.reads[0].key for step in graph.steps if isinstance(step.definition, Softmax)}
    softened = frozenset(i for i, x in enumerate(tensors) if x.key in read)
    exposed = model_of(graph.with_results(tensors))
    with source.opened(model_of(graph)) as (_, bridge):
        summaries = mapped(
            partial(_summarizer, exposed, softened),
            ((sample.number, bridge.inputs(sample.inputs)) for sample in samples),
            executor,
            lambda numbered: sum(x.nbytes for x in numbered[1].values()),
        )
        by_position = joined(list(tracked(summaries, "Calibrating", len(samples), progress)))
    return {x.key: by_position[i] for i, x in enumerate(tensors)}


@dataclass(frozen=True)
class Tuned:
    graph: Graph
    """In float, and equalized if that helped."""
    recipe: Recipe
    steps: tuple[str, ...] = ()
    """The refinements that were kept."""


def tune(graph: Graph, recipe: Recipe, statistics: Summary, held_out: Measurer) -> Tuned:
    even, even_statistics = equalized(graph, statistics, _STRENGTH, per_channel=recipe.per_channel)

    def refined(steps: tuple[str, ...]) -> Tuned:
        own, seen = (even, even_statistics) if "equalization" in steps else (graph, statistics)
        ranges = choose_ranges(own, seen, _CAUTION if "clipping" in steps else None)
        means: dict[Hashable, Array] = {}
        if "bias correction" in steps:
            # A pool's padding is the lowest float, of which a float32 sum overflows.
            means = {key: each.values.mean(0, np.float64) for key, each in seen.items()}
        return Tuned(own, replace(recipe, ranges=ranges, means=means), steps)

    def noise_of(tuned: Tuned) -> float:
        return held_out.measure(quantize(tuned.graph, tuned.recipe)).noise.share

    refinements = ["bias correction"]
    if any(even_statistics[key] is not seen for key, seen in statistics.items()):
        refinements.insert(0, "equalization")
    if recipe.precision != "int16":  # 16 bits have room for the whole range
        refinements.append("clipping")
    best = refined(())
    least_noise = noise_of(best)
    for refinement in refinements:
        candidate = refined((*best.steps, refinement))
        if (noise := noise_of(candidate)) < least_noise:
            best, least_noise = candidate, noise
    # Headroom costs a little on any few samples, and spares fresh ones a rare but large error.
    seen = even_statistics if "equalization" in best.steps else statistics
    ranges = with_headroom(best.graph, best.recipe.ranges, seen)
    return replace(best, recipe=replace(best.recipe, ranges=ranges))
