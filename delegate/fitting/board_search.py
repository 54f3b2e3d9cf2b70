"""Finds the most accurate file within a board's flash, SRAM and latency.

Two things are traded: how many nodes have 16-bit activations, and how many bits the weights lose.
The compiler judges each candidate. Accuracy beyond the aim is not worth any cycles.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property

from delegate.fitting.levels import MOST_BITS
from delegate.fitting.precision_search import PrecisionSearch
from delegate.fitting.step_costs import least_sram_by_step
from delegate.fitting.trials import BoardTrial, BoardTrials
from delegate.graph.graph import Graph
from delegate.rules.quantization.quantizer import Recipe

_CLOSE = 0.008
"""A file that leaves less than this share of a budget unused is near enough."""
_MOST_CUTS = 6
_FURTHER_BITS = (0.75, 1.5)
"""Fewer bits in the weights may leave the time for more 16-bit nodes."""
_NEAREST_STEPS = 4
_WORTH_CUTTING = 0.98


class BoardSearch:
    def __init__(self, trials: BoardTrials, precisions: PrecisionSearch | None) -> None:
        """Without `precisions`, they stay as the user has fixed them."""
        self._trials, self._budget, self._precisions = trials, trials.budget, precisions
        self._plain = trials.basis.tuned.recipe

    def best(self, unlimited: Recipe) -> BoardTrial | None:
        """`unlimited` is what a fit without these budgets gives. None if no file meets them."""
        if self._fits(first := self._trials.of(unlimited)):
            return first
        narrow = self._least_cut(self._plain, 0) if self._may_fit(self._plain) else None
        if narrow and self._fits(narrow):
            self._widen(narrow)
        fitting = list(filter(self._fits, self._trials))
        if not fitting:
            return None
        least = min((trial.shortfall for trial in fitting), key=lambda each: each.noise)
        allowed = self._trials.aim.within_reach(least)
        good = (trial for trial in fitting if trial.shortfall.noise <= allowed)
        return min(good, key=lambda trial: (trial.footprint.cycles or 0, trial.shortfall.noise))

    def nearest(self, unlimited: Recipe, is_sound: Callable[[BoardTrial], bool]) -> BoardTrial:
        """The file that comes nearest to the budgets, of those that are accurate enough to pass."""
        trials = self._trials
        whole = trials.of(unlimited)
        if not is_sound(whole):
            return whole
        sound = trials.of(self._plain)
        if not is_sound(sound):
            ladder = [*self._ladder[1:], unlimited]
            position = bisect_left(ladder[:-1], True, key=lambda each: is_sound(trials.of(each)))
            sound = min(trials.of(ladder[position]), whole, key=self._load)
        enough = self._least_cut(sound.precisions, 0)
        if enough and is_sound(enough):
            return enough
        unsound = enough or trials.of(sound.precisions, MOST_BITS)
        for _ in range(_NEAREST_STEPS):
            if self._cuttable_load(unsound) > _WORTH_CUTTING * self._cuttable_load(sound):
                break
            trial = trials.of(sound.precisions, (sound.bits + unsound.bits) / 2)
            if is_sound(trial):
                sound = trial
            else:
                unsound = trial
        return sound

    def _may_fit(self, precisions: Recipe) -> bool:
        """False if it is over a budget that smaller weights cannot help."""
        trial = self._trials.of(precisions)
        in_sram = trial.footprint.compilation.constants_in_sram
        return in_sram or self._budget.sram_load(trial.footprint) <= 1

    def _widen(self, narrow: BoardTrial) -> None:
        """Tries the files with 16-bit nodes that may be better than this one."""
        if narrow.shortfall.noise <= 1:
            return
        ladder = self._within_time_and_sram(narrow.bits)
        self._least_cut(self._enough(ladder, narrow.bits), narrow.bits)
        if not self._budget.max_latency:
            return
        for further in _FURTHER_BITS:
            fitting = filter(self._fits, self._trials)
            if len(ladder) == len(self._ladder) or any(t.shortfall.noise <= 1 for t in fitting):
                return
            bits = min(narrow.bits + further, MOST_BITS)
            shorter, ladder = ladder, self._within_time_and_sram(bits)
            if len(ladder) > len(shorter):
                self._least_cut(self._enough(ladder, bits), bits)

    @cached_property
    def _ladder(self) -> list[Recipe]:
        """From the narrowest to the widest."""
        search = self._precisions
        if search is None:
            return [self._plain]
        if self._budget.sram:
            search = replace(search, fixed={*search.fixed, *self._too_large_in_16_bits(search)})
        return [self._plain, *search.recipes()]

    def _too_large_in_16_bits(self, search: PrecisionSearch) -> set[Hashable]:
        widest = self._trials.of(search.widest())
        footprint, sram = widest.footprint, self._budget.sram or 0
        if footprint.sram_bytes <= sram:
            return set()
        room = sram - (footprint.sram_bytes - footprint.compilation.sram_bytes)
        needs = least_sram_by_step(self._trials.quantized(widest.recipe), self._trials.corrections)
        parts = self._plain.expansions
        return {
            step.id
            for step in self._trials.basis.tuned.graph.steps
            if any(needs[each.id] > room for each in parts.get(step.id, [step]))
        }

    def _within_time_and_sram(self, bits: float) -> Sequence[Recipe]:
        """The start of the ladder. Wider activations hardly change the flash."""
        ladder, budget = self._ladder, self._budget

        def is_over(precisions: Recipe) -> bool:
            footprint = self._trials.of(precisions, bits).footprint
            return max(budget.time_load(footprint), budget.sram_load(footprint)) > 1

        if not (budget.sram or budget.max_latency) or not is_over(ladder[-1]):
            return ladder
        return ladder[: max(bisect_left(ladder[:-1], True, lo=1, key=is_over), 1)]

    def _enough(self, ladder: Sequence[Recipe], bits: float) -> Recipe:
        """The first that is about as accurate as the last, or meets the aim."""
        trials, aim = self._trials, self._trials.aim

        def quantized(precisions: Recipe) -> Graph:
            return trials.quantized(trials.levels.applied(precisions, bits) if bits else precisions)

        allowed = aim.within_reach(aim.shortfall(quantized(ladder[-1])))

        def is_enough(precisions: Recipe) -> bool:
            return aim.shortfall(quantized(precisions)).noise <= allowed

        return ladder[bisect_left(ladder[:-1], True, key=is_enough)]

    def _least_cut(self, precisions: Recipe, start: float) -> BoardTrial | None:
        """The file that loses the fewest bits, and meets the budgets that bits count against.

        Its load falls about in line with those bits.
        """
        trial = self._trials.of(precisions, start)
        over, within = None, None
        for _ in range(_MOST_CUTS):
            load = self._cuttable_load(trial)
            if load <= 1:
                within = trial
            else:
                over = trial
            is_close = load <= 1 and (not trial.bits or load > 1 - _CLOSE)
            is_hopeless = load > 1 and (trial.bits == MOST_BITS or math.isinf(load))
            if is_close or is_hopeless or not self._trials.levels.saving_for_a_bit:
                return within
            trial = self._trials.of(precisions, self._next_bits(over, within))
        if self._cuttable_load(trial) > 1:
            trial = within or self._trials.of(precisions, MOST_BITS)
        return trial if self._cuttable_load(trial) <= 1 else None

    def _next_bits(self, over: BoardTrial | None, within: BoardTrial | None) -> float:
        known = over or within
        assert known
        load = self._cuttable_load(known)
        others = (t for t in self._trials if t.precisions is known.precisions and t is not known)
        other = within if over and within else next(reversed(list(others)), None)
        slope = self._trials.levels.saving_for_a_bit
        if other and other.bits != known.bits:
            measured = (load - self._cuttable_load(other)) / (other.bits - known.bits)
            slope = max(measured, slope / 100)
        bits = known.bits + (load - 1 + _CLOSE / 2) / slope
        return min(max(round(bits, 3), 0), MOST_BITS)

    def _cuttable_load(self, trial: BoardTrial) -> float:
        """Of the budgets that the weights' size counts against."""
        footprint, budget = trial.footprint, self._budget
        in_sram = budget.sram_load(footprint) if footprint.compilation.constants_in_sram else 0
        return max(budget.flash_load(footprint), budget.time_load(footprint), in_sram)

    def _load(self, trial: BoardTrial) -> float:
        return self._budget.load(trial.footprint)

    def _fits(self, trial: BoardTrial) -> bool:
        return self._load(trial) <= 1
