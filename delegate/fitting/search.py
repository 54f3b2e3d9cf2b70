"""Finds the quantized graph for a device, and raises its precision until it meets a budget."""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import partial

from delegate.errors import ConfigError
from delegate.fitting import mixed
from delegate.fitting.assessment import Assessment, Criteria
from delegate.fitting.blame import largest_loss
from delegate.fitting.corrections import Corrections
from delegate.fitting.tuning import Tuned, calibrate, tune
from delegate.fitting.written import WrittenFile
from delegate.graph.graph import Graph
from delegate.planner.target import Target
from delegate.planner.writing import acceptance
from delegate.planner.writing.fittable import Fittable
from delegate.rules.quantization.edges import with_integer_edges
from delegate.rules.quantization.narrowing import with_int32_indices
from delegate.rules.quantization.quantizer import INTEGERS, Recipe, quantize
from delegate.rules.unrolling.sharing import pooled_over_iterations
from delegate.text import listed

_MARGIN = 1.0
"""In decibels. A search stops at the first file that passes, and fresh samples vary about it."""
_MOST_SEARCHES = 3
"""What the compiler refuses may make another precision the better one."""
_MOST_COMPILES = 16
_NOTICEABLE = 1.0
_EXACT = 100.0
"""In decibels. Above this, only float32's own rounding is left."""


@dataclass(frozen=True)
class Candidate:
    tuned: Tuned | None
    """None if the model was quantized already."""
    assessment: Assessment


@dataclass(frozen=True)
class FitSearch:
    fittable: Fittable
    corrections: Corrections
    criteria: Criteria
    float_io: bool
    executor: Executor | None
    progress: bool

    _tunings: list[tuple[Recipe, Tuned]] = field(default_factory=list)

    @property
    def target(self) -> Target:
        return self.corrections.target

    def run(self) -> Candidate:
        """The file to write, whether or not it passes."""
        for _ in range(_MOST_SEARCHES):
            known = self.corrections.count
            candidate = self._search()
            if self.corrections.count == known or self.fittable.is_quantized:
                break
        return candidate

    def _search(self) -> Candidate:
        if self.fittable.is_quantized:
            graph = self.fittable.graph
            if not self.float_io:
                graph = with_integer_edges(graph)
            return Candidate(None, self._assess(graph))
        tuned = self._tuned()
        plain = self._candidate(tuned)
        held_out = self.criteria.held_out
        if not (self.criteria.budget.is_set and held_out and tuned.recipe.precision in INTEGERS):
            return plain
        if plain.assessment.shortfall() is None:
            return plain
        sources = list(mixed.error_sources(tuned, held_out, self.target, self.progress))
        for margin in (_MARGIN, 0) if self.criteria.budget.min_sqnr is not None else (0,):
            recipe = mixed.raise_precision(tuned, sources, partial(self._passes, margin))
            if recipe:
                return self._candidate(replace(tuned, recipe=recipe))
        return plain

    def causes(self, failed: Candidate) -> Iterator[str]:
        """Sentences on where a file's accuracy goes."""
        tuned, held_out, measured = (
            failed.tuned,
            self.criteria.held_out,
            failed.assessment.on_held_out,
        )
        if not (tuned and held_out and measured):
            return
        plain_sqnr = held_out.measure(quantize(tuned.graph, tuned.recipe)).noise.sqnr
        if plain_sqnr - measured.noise.sqnr > _NOTICEABLE:
            yield self._cost_of_the_device(failed.assessment.file, plain_sqnr - measured.noise.sqnr)
        if loss := largest_loss(tuned, held_out):
            nodes = listed(map(str, self.fittable.conversion.originals(sorted(loss.nodes))), "and")
            fall = f"to {loss.after:.1f} dB"
            if loss.before < _EXACT:
                fall = f"from {loss.before:.1f} dB {fall}"
            yield f"Most is lost at {nodes}, where quantizing takes the SQNR {fall}."

    def _cost_of_the_device(self, file: WrittenFile, decibels: float) -> str:
        if file.runs_in_float16:
            return (
                f"The device's float16 arithmetic costs {decibels:.1f} dB; `delegate compare` names"
                " the node."
            )
        inexact = (o for node in file.rewrites.nodes if not node.exact for o in node.originals)
        ops = listed(sorted({original.op for original in inexact}) or ["its ops"], "and")
        return f"Rewriting {ops} for the device costs {decibels:.1f} dB."

    def _tuned(self) -> Tuned:
        samples, held_out = self.criteria.samples, self.criteria.held_out
        graph = with_int32_indices(self.fittable.graph)
        recipe = replace(self._recipe(graph), float_io=self.float_io)
        if not (samples and held_out and recipe.precision in INTEGERS):
            return Tuned(self.fittable.graph, recipe)
        if earlier := next((tuned for same, tuned in self._tunings if same == recipe), None):
            return earlier
        statistics = calibrate(
            graph, self.criteria.source, samples.for_calibration, self.executor, self.progress
        )
        tuned = tune(graph, recipe, pooled_over_iterations(statistics), held_out)
        self._tunings.append((recipe, tuned))
        return tuned

    def _recipe(self, graph: Graph) -> Recipe:
        recipe, _ = acceptance.choose(graph, self.target, calibrated=True)
        if self.criteria.samples or recipe.precision not in INTEGERS:
            return recipe
        recipe, answer = acceptance.choose(graph, self.target, calibrated=False)
        if answer.share < 0.5:
            raise ConfigError(
                f"{self.target.info.name} needs the model in integers, and that needs typical"
                " inputs; give --calibration"
            )
        return recipe

    def _candidate(self, tuned: Tuned) -> Candidate:
        return Candidate(tuned, self._assess(quantize(tuned.graph, tuned.recipe)))

    def _assess(self, graph: Graph) -> Assessment:
        """Writes the file again for as long as its compiler refuses something new."""
        for _ in range(_MOST_COMPILES):
            file = WrittenFile(graph, self.fittable, self.corrections, is_trial=False)
            compiled = file.placed.compiled
            if not (compiled and self.corrections.learn(compiled)):
                break
        return Assessment(file, self.criteria)

    def _passes(self, margin: float, graph: Graph) -> bool:
        trial = WrittenFile(graph, self.fittable, self.corrections, is_trial=True)
        return Assessment(trial, self.criteria).shortfall(margin) is None
