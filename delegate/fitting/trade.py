"""The files that a fit measured, each with the flags that give one like it."""

import math
from collections.abc import Iterable, Iterator

from delegate.fitting.aims import MARGIN
from delegate.fitting.measured_file import MeasuredFile
from delegate.fitting.trials import BoardTrial, BoardTrials
from delegate.rules.quantization.quantizer import Recipe

_SHOWN_BITS = (1, 2, 3)
_ALIKE = 0.03
_ROOM = 1.005
"""A budget for a file like this one has so much room, as the search may take another way."""


def try_alternatives(trials: BoardTrials, chosen: Recipe, widest: Recipe) -> None:
    """Adds a faster file, a more accurate one and some smaller ones to the trials."""
    trials.of(trials.basis.tuned.recipe)
    trials.of(widest)
    whole = trials.of(chosen).footprint.flash_bytes
    for bits in _SHOWN_BITS:
        if (
            trials.levels.saving_for_a_bit
            and trials.of(chosen, bits).footprint.flash_bytes >= whole
        ):
            break


def measured_files(
    trials: BoardTrials, chosen: BoardTrial, unlimited: Recipe, widest: Recipe
) -> Iterator[MeasuredFile]:
    """From the fastest. `unlimited` is what a fit without a board's budgets gives."""
    plain = trials.basis.tuned.recipe
    for trial in sorted(_distinct(trials, chosen), key=lambda each: each.footprint.cycles or 0):
        activations = "mixed"
        if trial.precisions.has_the_precisions_of(plain):
            activations = plain.precision
        elif trial.precisions.has_the_precisions_of(widest):
            activations = plain.wide
        footprint = trial.footprint
        is_unlimited = not trial.bits and trial.precisions.has_the_precisions_of(unlimited)
        yield MeasuredFile(
            activations=activations,
            bits_cut=trial.bits,
            sqnr=trial.shortfall.sqnr,
            cycles=footprint.cycles,
            seconds=footprint.seconds,
            flash_bytes=footprint.flash_bytes,
            sram_bytes=footprint.sram_bytes,
            is_chosen=trial is chosen,
            is_within_budgets=trials.budget.load(footprint) <= 1,
            flags=" ".join(_flags(trials, trial, activations, is_unlimited)),
        )


def _distinct(trials: Iterable[BoardTrial], chosen: BoardTrial) -> list[BoardTrial]:
    """A search ends with several that are nearly alike."""
    kept = [chosen]
    for trial in sorted(trials, key=lambda each: each.bits):
        if not any(_are_alike(trial, other) for other in kept):
            kept.append(trial)
    return kept


def _are_alike(one: BoardTrial, other: BoardTrial) -> bool:
    first, second = one.footprint, other.footprint
    figures = (first.flash_bytes, second.flash_bytes), (first.cycles or 0, second.cycles or 0)
    is_as_large = all(math.isclose(*pair, rel_tol=_ALIKE) for pair in figures)
    return is_as_large and one.precisions.has_the_precisions_of(other.precisions)


def _flags(
    trials: BoardTrials, trial: BoardTrial, activations: str, is_unlimited: bool
) -> Iterator[str]:
    footprint = trial.footprint
    if activations != "mixed":
        yield f"--precision {activations}"
    elif is_unlimited:
        least = trials.aim.least_sqnr
        yield "--precision auto" if least is None else f"--min-sqnr {least - MARGIN:g}"
    elif trial.shortfall.noise < 1:  # budgets alone would stop at the aim
        yield f"--min-sqnr {math.floor(trial.shortfall.sqnr - MARGIN)}"
    if trial.bits:
        yield f"--flash {math.ceil(_ROOM * footprint.flash_bytes / 1024)}K"
    sets_its_time = activations == "mixed" and not is_unlimited
    if footprint.seconds and (sets_its_time or (trial.bits and trials.budget.max_latency)):
        yield f"--max-latency {math.ceil(_ROOM * footprint.seconds * 1e6)}us"
    if trials.budget.sram:
        yield f"--sram {math.ceil(footprint.sram_bytes / 1024)}K"
