"""Finds the operation at which a quantized graph loses its accuracy."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from delegate.data.noise import decibels
from delegate.fitting.candidates import Candidate
from delegate.fitting.measuring import Measurer
from delegate.fitting.tuning import Tuned
from delegate.fitting.written import WrittenFile
from delegate.planner.writing.conversion import ModelConversion
from delegate.rules.quantization.quantizer import quantize
from delegate.rules.quantization.schemes import INTEGERS
from delegate.text import listed

_NOTICEABLE = 1.0
_EXACT = 100.0
"""In decibels. Above this, only float32's own rounding is left."""


def causes(
    failed: Candidate, held_out: Measurer | None, conversion: ModelConversion
) -> Iterator[str]:
    """Sentences on where a file's accuracy goes."""
    tuned, measured = failed.tuned, failed.assessment.on_held_out
    if not (tuned and held_out and measured):
        return
    plain_sqnr = held_out.measure(quantize(tuned.graph, tuned.recipe)).noise.sqnr
    if plain_sqnr - measured.noise.sqnr > _NOTICEABLE:
        yield _cost_of_the_device(failed.assessment.file, plain_sqnr - measured.noise.sqnr)
    if loss := largest_loss(tuned, held_out):
        nodes = listed(map(str, conversion.originals(sorted(loss.nodes))), "and")
        fall = f"to {loss.after:.1f} dB"
        if loss.before < _EXACT:
            fall = f"from {loss.before:.1f} dB {fall}"
        yield f"Most is lost at {nodes}, where quantizing takes the SQNR {fall}."


def _cost_of_the_device(file: WrittenFile, decibels: float) -> str:
    if file.runs_in_float16:
        return (
            f"The device's float16 arithmetic costs {decibels:.1f} dB; `delegate compare` names"
            " the node."
        )
    inexact = (o for node in file.rewrites.nodes if not node.exact for o in node.originals)
    ops = listed(sorted({original.op for original in inexact}) or ["its ops"], "and")
    return f"Rewriting {ops} for the device costs {decibels:.1f} dB."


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
