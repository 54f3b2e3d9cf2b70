"""Compiles and measures the candidates that trade accuracy for flash, SRAM and time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from delegate.fitting.aims import Aim, Shortfall
from delegate.fitting.board import BoardBudget, BoardUse, OptionChooser
from delegate.fitting.candidates import Basis
from delegate.fitting.corrections import Corrections
from delegate.fitting.four_bits import FourBitLayers
from delegate.fitting.levels import WeightLevels, with_probed_levels
from delegate.fitting.written import WrittenFile
from delegate.graph.graph import Graph, SramChoice
from delegate.planner.writing.fittable import Fittable
from delegate.progress import busy
from delegate.rules.quantization.quantizer import Recipe, quantize

_COMPRESSED = 0.95


@dataclass(frozen=True, eq=False)
class BoardTrial:
    precisions: Recipe
    """Before its weights lost any bits."""
    bits: float
    recipe: Recipe
    footprint: BoardUse
    measure: Callable[[], Shortfall]

    @cached_property
    def shortfall(self) -> Shortfall:
        return self.measure()


class BoardTrials:
    def __init__(
        self,
        basis: Basis,
        fittable: Fittable,
        corrections: Corrections,
        aim: Aim,
        budget: BoardBudget,
    ) -> None:
        self.basis, self.aim, self.budget = basis, aim, budget
        self._fittable, self.corrections = fittable, corrections
        self._options = OptionChooser(budget.sram)
        self._made: list[BoardTrial] = []

    def __iter__(self) -> Iterator[BoardTrial]:
        return iter(self._made)

    def of(self, precisions: Recipe, bits: float = 0) -> BoardTrial:
        """With the weights cut by so many bits, on average."""
        for made in self._made:
            if made.bits == bits and made.precisions.has_the_precisions_of(precisions):
                return made
        recipe = self.levels.applied(precisions, bits) if bits else precisions
        graph = self.quantized(recipe)
        with busy(f"Compiling candidate {len(self._made) + 1}", self.basis.workers.progress):
            footprint = self._options.footprint(lambda choice: self._file(graph, choice).placed)
        trial = BoardTrial(
            precisions, bits, recipe, footprint, lambda: self.aim.shortfall(self.quantized(recipe))
        )
        self._made.append(trial)
        return trial

    def quantized(self, recipe: Recipe) -> Graph:
        return quantize(self.basis.tuned.graph, recipe)

    def _file(self, graph: Graph, choice: SramChoice) -> WrittenFile:
        return WrittenFile(graph, self._fittable, self.corrections, is_trial=False, choice=choice)

    @cached_property
    def levels(self) -> WeightLevels | FourBitLayers:
        """Bits are taken where they save what a budget limits, or else flash."""
        budget, timing = self.budget, self.corrections.real.info.timing
        plain = self.of(self.basis.tuned.recipe).footprint
        flash_bytes = budget.flash
        if flash_bytes and budget.max_latency and plain.flash_bytes < flash_bytes:
            flash_bytes = None
        if not (flash_bytes or budget.max_latency):
            flash_bytes = plain.flash_bytes
        if flash_bytes and not budget.max_latency:
            four_bits = FourBitLayers(self.basis, self.corrections.target, flash_bytes)
            if four_bits.saving_for_a_bit and not self._compresses(plain):
                return four_bits
        cycles = budget.max_latency * timing.clock_hz if budget.max_latency and timing else None
        return WeightLevels(self.basis, self.corrections, flash_bytes=flash_bytes, cycles=cycles)

    def _compresses(self, plain: BoardUse) -> bool:
        """Whether the compiler stores weights of fewer levels in fewer bytes."""
        graph = self.quantized(with_probed_levels(self.basis))
        coarse = self._options.footprint(lambda choice: self._file(graph, choice).placed)
        return coarse.flash_bytes < _COMPRESSED * plain.flash_bytes
