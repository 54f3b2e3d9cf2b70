"""Finds the operation at which a quantized graph loses its accuracy."""

from dataclasses import dataclass, replace
from functools import cache

from delegate.data.noise import decibels
from delegate.fitting.measuring import Measurer
from delegate.fitting.tuning import Tuned
from delegate.rules.quantization.quantizer import INTEGERS, quantize


@dataclass(frozen=True)
class Loss:
    nodes: frozenset[int]
    before: float
    """The SQNR with the operations before it quantized, and the rest in float."""
    after: float
    """The SQNR with it quantized too."""


def largest_loss(tuned: Tuned, measurer: Measurer) -> Loss | None:
    """Quantizes ever more of the graph from its start, and bisects for the largest rise in noise.

    None if no operation is in integers.
    """
    graph, recipe = tuned.graph, tuned.recipe
    steps = [step for step in graph.steps if recipe.precision_of(step) in INTEGERS]

    @cache
    def noise(count: int) -> float:
        """With the first `count` of those operations quantized."""
        in_float = dict.fromkeys((step.id for step in steps[count:]), "float32")
        partly = replace(recipe, raised={**recipe.raised, **in_float})  # type: ignore[dict-item]
        return measurer.measure(quantize(graph, partly)).noise.worst.share

    def rise(start: int, end: int) -> float:
        # Once the noise is as large as the signal, there is nothing more to lose.
        return min(noise(end), 1) - min(noise(start), 1)

    if not steps:
        return None
    start, end = 0, len(steps)
    while end - start > 1:
        middle = (start + end) // 2
        if rise(start, middle) >= rise(middle, end):
            end = middle
        else:
            start = middle
    return Loss(steps[start].origins, decibels(noise(start)), decibels(noise(end)))
