"""Finds the quantized graph for a device, and the file that its compiler takes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

from delegate.device.protocol import Reason
from delegate.errors import ConfigError
from delegate.fitting.aims import MARGIN, Aim
from delegate.fitting.assessment import Assessment, Criteria
from delegate.fitting.board import BoardBudget, NotCompiledError, OptionChooser
from delegate.fitting.board_search import BoardSearch
from delegate.fitting.calibration import SampleWorkers, calibrate
from delegate.fitting.candidates import Basis, Candidate
from delegate.fitting.confirmation import Confirmation
from delegate.fitting.corrections import Corrections
from delegate.fitting.precision_search import PrecisionSearch
from delegate.fitting.precisions import FixedPrecisions
from delegate.fitting.preparing import GraphPreparer
from delegate.fitting.step_costs import cycles_by_step
from delegate.fitting.trade import measured_files, try_alternatives
from delegate.fitting.trials import BoardTrial, BoardTrials
from delegate.fitting.tuning import Tuned, tune
from delegate.fitting.widening import expansions_for_16_bits
from delegate.fitting.written import WrittenFile
from delegate.graph.graph import Graph, SramChoice
from delegate.planner.target import Target
from delegate.planner.writing import acceptance
from delegate.planner.writing.fittable import Fittable
from delegate.progress import busy
from delegate.rules.quantization.edges import with_integer_edges
from delegate.rules.quantization.expansions import expanded
from delegate.rules.quantization.narrowing import with_int32_indices
from delegate.rules.quantization.quantizer import Recipe, quantize
from delegate.rules.quantization.schemes import INTEGERS, Precision
from delegate.rules.quantization.uneven_outputs import uneven_joins
from delegate.rules.quantization.unsigned import with_unsigned_tensors
from delegate.rules.unrolling.sharing import pooled_over_iterations

_MOST_SEARCHES = 3
"""What the compiler refuses may make another precision the better one."""
_MOST_COMPILES = 16
_FLOAT: Precision = "float32"


@dataclass(frozen=True)
class FitSearch:
    fittable: Fittable
    corrections: Corrections
    criteria: Criteria
    precisions: FixedPrecisions
    float_io: bool
    workers: SampleWorkers
    board: BoardBudget
    tries_alternatives: bool
    _bases: list[tuple[Recipe, Basis]] = field(default_factory=list)

    @property
    def target(self) -> Target:
        return self.corrections.target

    def run(self) -> Candidate:
        """The file to write, whether or not it passes."""
        for _ in range(_MOST_SEARCHES):
            known = self.corrections.count
            candidate = self._as_quantized() if self.fittable.is_quantized else self._search()
            self._refuse_what_is_miscomputed(candidate.assessment)
            if self.corrections.count == known:
                break
        return candidate

    def _as_quantized(self) -> Candidate:
        graph = self.fittable.graph
        graph = graph if self.float_io else with_integer_edges(graph)
        return Candidate(None, self._in_the_better_signedness(graph))

    def _in_the_better_signedness(self, graph: Graph) -> Assessment:
        """For a model that is quantized already. Only ONNX has both for each operation."""

        def misfit(assessment: Assessment) -> tuple[int, float]:
            answer = acceptance.ask(assessment.file.graph, self.target)
            return assessment.file.nodes_off_the_device, 1 - acceptance.as_it_stands(answer).share

        plain = self._assess_with_options(graph)
        if self.fittable.file_format != "onnx" or not any(misfit(plain)):
            return plain
        if not (unsigned := with_unsigned_tensors(graph)):
            return plain
        return min(plain, self._assess_with_options(unsigned), key=misfit)

    def _refuse_what_is_miscomputed(self, assessment: Assessment) -> None:
        device = self.criteria.device
        if not device or assessment.shortfall() or not assessment.device_shortfall():
            return
        if step := device.miscomputed_step(assessment.file):
            self.corrections.refuse(step, Reason("runtime", "the device computes it wrongly"))

    def _search(self) -> Candidate:
        keeps_inputs = self.float_io and self.fittable.file_format == "onnx"
        graph = with_int32_indices(self.fittable.graph, keeps_inputs=keeps_inputs)
        recipe = self._recipe(graph)
        if recipe.precision not in INTEGERS:
            graph = self.fittable.graph
            raised = {**recipe.raised, **self.precisions.by_step(graph)}
            if any(each in INTEGERS for each in raised.values()):
                raise ConfigError(f"set: a node cannot be integer in a file of {recipe.precision}")
            tuned = Tuned(graph, replace(recipe, raised=raised))
            return Candidate(tuned, self._assess_with_options(quantize(graph, tuned.recipe)))
        basis = next((basis for same, basis in self._bases if same == recipe), None)
        if basis is None:
            basis = self._calibrated(graph, recipe)
            self._bases.append((recipe, basis))
        search = PrecisionSearch(basis.tuned, basis.fixed, lambda: basis.noises, self.corrections)
        if self.precisions.default:
            unlimited = self._candidate(basis, basis.tuned.recipe)
        elif self.criteria.budget.is_set:
            unlimited = self._within_budget(basis, search)
            unlimited = self._within_budget_on_the_device(basis, search, unlimited)
        else:
            unlimited = self._at_the_aim(basis, search)
        if self.target.info.compiler and (self.board.is_set or self.tries_alternatives):
            with suppress(NotCompiledError):
                return self._on_the_board(basis, search, unlimited)
        return unlimited

    def _on_the_board(
        self, basis: Basis, search: PrecisionSearch, unlimited: Candidate
    ) -> Candidate:
        assert unlimited.tuned
        recipe = unlimited.tuned.recipe
        trials = BoardTrials(basis, self.fittable, self.corrections, self._aim, self.board)
        on_the_board = BoardSearch(trials, None if self.precisions.default else search)

        @cache
        def candidate_for(trial: BoardTrial) -> Candidate:
            if trial.recipe is recipe and trial.footprint.choice == SramChoice():
                return unlimited
            return self._candidate(basis, trial.recipe, trial.footprint.choice)

        def is_sound(trial: BoardTrial) -> bool:
            return candidate_for(trial).assessment.shortfall() is None

        chosen = on_the_board.best(recipe)
        if not (chosen and is_sound(chosen)):
            nearest = on_the_board.nearest(recipe, is_sound)
            chosen = nearest if is_sound(nearest) or not chosen else chosen
        widest = search.widest()
        if self.tries_alternatives:
            try_alternatives(trials, chosen.precisions, widest)
        measured = tuple(measured_files(trials, chosen, recipe, widest))
        return replace(candidate_for(chosen), measured=measured, bits_cut=chosen.bits)

    @cached_property
    def _aim(self) -> Aim:
        criteria, least = self.criteria, self.criteria.budget.min_sqnr
        assert criteria.usual
        assert criteria.held_out
        aimed_sqnr = None if least is None else least + MARGIN
        return Aim(
            criteria.source, criteria.usual, criteria.held_out, aimed_sqnr, self.workers.progress
        )

    def _at_the_aim(self, basis: Basis, search: PrecisionSearch) -> Candidate:
        recipe = search.for_aim(self._aim)
        if recipe is not basis.tuned.recipe:
            widest = search.widest()
            # Conversions can cost more than the estimates say, and then nothing is saved.
            if self.cycles(basis, widest) < self.cycles(basis, recipe):
                recipe = widest
        candidate = self._candidate(basis, recipe)
        # The verdict sees more samples and faults than the aim, and the device's rewrites too.
        if candidate.assessment.shortfall() and (
            safe := search.on_device(partial(self._passes, 0))
        ):
            return self._candidate(basis, safe)
        return candidate

    def _within_budget(self, basis: Basis, search: PrecisionSearch) -> Candidate:
        plain = self._candidate(basis, basis.tuned.recipe)
        if plain.assessment.shortfall() is None:
            return plain
        for margin in (MARGIN, 0) if self.criteria.budget.min_sqnr is not None else (0,):
            if recipe := search.for_budget(partial(self._passes, margin)):
                return self._candidate(basis, recipe)
        return self._candidate(basis, search.widest())

    def _within_budget_on_the_device(
        self, basis: Basis, search: PrecisionSearch, first: Candidate
    ) -> Candidate:
        """Leaves room for the noise that the device's own arithmetic adds."""
        assessment = first.assessment
        if assessment.shortfall() or not assessment.device_shortfall():
            return first
        confirmation, usual = assessment.confirmation, assessment.on_usual
        if not (isinstance(confirmation, Confirmation) and usual):
            return first
        loss = usual.noise.sqnr - confirmation.sqnr_beside(usual)
        recipe = search.on_device(partial(self._passes, MARGIN + 2 * loss))
        return self._candidate(basis, recipe) if recipe else first

    def cycles(self, basis: Basis, recipe: Recipe, choice: SramChoice | None = None) -> int:
        """0 if the device has no figures."""
        cycles = cycles_by_step(quantize(basis.tuned.graph, recipe), self.corrections, choice)
        return cycles.total() if cycles else 0

    def _calibrated(self, graph: Graph, recipe: Recipe) -> Basis:
        source, samples, held_out = (
            self.criteria.source,
            self.criteria.samples,
            self.criteria.held_out,
        )
        assert samples
        assert held_out
        prepared = GraphPreparer(self.target, recipe, source, samples, self.workers).prepared(graph)
        if prepared is not graph:
            graph = prepared
            recipe, _ = self._choose(graph, [recipe.precision], recipe.wide)
        expansions = expansions_for_16_bits(graph, recipe, self.target)
        calibration = calibrate(
            expanded(graph, expansions),
            source,
            samples.for_calibration,
            self.workers,
            for_rounding=True,
        )
        calibration = replace(
            calibration, statistics=pooled_over_iterations(calibration.statistics)
        )
        joins = [step.id for step in uneven_joins(graph, calibration.statistics)]
        fixed = dict.fromkeys(joins, _FLOAT)
        fixed |= self.precisions.with_wide(recipe.wide).by_step(graph)
        recipe = replace(
            recipe, float_io=self.float_io, expansions=expansions, raised={**recipe.raised, **fixed}
        )
        tuned, rounder = tune(graph, recipe, calibration, held_out, self.workers.progress)
        return Basis(
            tuned, rounder, frozenset(fixed), frozenset(joins), source, samples, self.workers
        )

    def _recipe(self, graph: Graph) -> Recipe:
        scheme = self.fittable.conversion.scheme
        wide = acceptance.wide_precision(graph, self.target, scheme, self.precisions.wide)
        wanted = self.precisions.with_wide(wide).default
        candidates = [wanted] if wanted else acceptance.precisions_for(self.target, wide)
        recipe, answer = self._choose(graph, candidates, wide)
        if recipe.precision in INTEGERS and not self.criteria.samples:
            floats = [each for each in candidates if each not in INTEGERS]
            if floats:
                recipe, answer = self._choose(graph, floats, wide)
            if not floats or answer.share < 0.5:
                what = wanted or f"{self.target.info.name} needs the model in integers, and that"
                raise ConfigError(f"{what} needs typical inputs; give --calibration")
        return replace(recipe, float_io=self.float_io)

    def _choose(
        self, graph: Graph, candidates: Sequence[Precision], wide: Precision
    ) -> tuple[Recipe, acceptance.Answer]:
        scheme, weights = self.fittable.conversion.scheme, self.precisions.weights
        return acceptance.choose(
            graph, self.target, candidates, scheme=scheme, wide=wide, weights=weights
        )

    def _candidate(
        self, basis: Basis, recipe: Recipe, choice: SramChoice | None = None
    ) -> Candidate:
        tuned = replace(basis.tuned, recipe=recipe)
        return Candidate(tuned, self._assess(quantize(tuned.graph, recipe), choice), basis)

    def _assess_with_options(self, graph: Graph) -> Assessment:
        """For a graph in which nothing can be traded, but for the compiler's options."""
        write = partial(WrittenFile, graph, self.fittable, self.corrections, is_trial=False)
        plain = self._assess(graph)
        if self.board.sram:
            with suppress(NotCompiledError):
                taken = OptionChooser(self.board.sram).footprint(lambda c: write(choice=c).placed)
                return self._assess(graph, taken.choice)
        return plain

    def _assess(self, graph: Graph, choice: SramChoice | None = None) -> Assessment:
        """Writes the file again for as long as its compiler refuses something new."""
        for _ in range(_MOST_COMPILES):
            file = WrittenFile(
                graph, self.fittable, self.corrections, is_trial=False, choice=choice
            )
            with busy("Compiling the file", self.workers.progress):
                compiled = file.placed.compiled
                if not (compiled and self.corrections.learn(compiled)):
                    break
        return Assessment(file, self.criteria)

    def _passes(self, margin: float, graph: Graph) -> bool:
        trial = WrittenFile(graph, self.fittable, self.corrections, is_trial=True)
        with busy("Measuring a candidate", self.workers.progress):
            return Assessment(trial, self.criteria).shortfall(margin) is None
