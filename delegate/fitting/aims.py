"""How accurate a file is to be when the user sets no budget.

Class scores are to keep 49 in 50 of the float model's answers, with 20 dB. Any other output is to
have 28 dB in its worst part. Where even 16 bits throughout cannot give that, the aim is to come
close to what they give, or to better that with residuals in no more cycles.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from delegate.data.classes import ScoredOutput
from delegate.data.fidelity import Fidelity, FidelityMeter
from delegate.data.parts import Meaning
from delegate.fitting.measuring import Measurer, SourceModel
from delegate.graph.graph import Graph, Model
from delegate.ir.tensors import Array
from delegate.progress import busy

MARGIN = 1.0
"""In decibels, above a budget. A search stops at the first file that passes, and fresh samples vary
about it."""
_SQNR = 28.0
_SCORES_SQNR = 20.0
_CHANGED_SHARE = 0.02
_NEAR_THE_BEST = 0.4
"""How much may be added to the least noise that the device can reach, up to the aim's own."""
_CLOSE_SHARE = 0.25
"""So many of the samples, those with the closest runners-up, tell how common close calls are."""
_RIVALS = 4
_LEAST_PROBABILITY = 0.02


@dataclass(frozen=True)
class Shortfall:
    """How far a candidate is from the aim."""

    noise: float
    """Its noise power over what the aim allows. 1 or less meets it."""
    sqnr: float
    changed_share: float | None
    """Of the answers, as it is expected on fresh samples."""


class Aim:
    def __init__(
        self,
        source: SourceModel,
        usual: Measurer,
        held_out: Measurer,
        least_sqnr: float | None,
        progress: bool,
    ) -> None:
        """`least_sqnr` replaces the aim, for all outputs."""
        self._source, self._held_out, self.least_sqnr = source, held_out, least_sqnr
        self._progress, self._numbers = progress, itertools.count(1)
        self._scored = source.reference.scored
        self._close_calls = 0.0
        self._is_probability = False
        if least_sqnr is None and self._scored and _holds_class_scores(source, self._scored, usual):
            scores = _rows(
                [outputs[self._scored.position] for outputs in usual.wanted], self._scored
            )
            self._is_probability = bool(
                scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=0.02)
            )
            self._close_calls = _density_of_close_calls(self._as_logits(scores))
        else:
            self._scored = None

    def shortfall(self, candidate: Graph | Model) -> Shortfall:
        meter = FidelityMeter(self._source.reference)
        scores = []
        measuring = busy(f"Measuring candidate {next(self._numbers)}", self._progress)
        with measuring, self._source.running(candidate) as run:
            for sample, wanted in zip(self._held_out.samples, self._held_out.wanted, strict=True):
                outputs = run(sample.inputs)
                meter.add(sample.facts, outputs, wanted)
                scores += [outputs[self._scored.position]] if self._scored else []
        fidelity = meter.result()
        changed = self._changed_share(scores) if self._scored else None
        # The share of answers that change grows with the error's size, and not with its power.
        noise = max(self._noise_over_limit(fidelity), ((changed or 0) / _CHANGED_SHARE) ** 2)
        return Shortfall(noise, fidelity.noise.sqnr, changed)

    @staticmethod
    def within_reach(best: Shortfall) -> float:
        """The most noise to settle for, given the widest candidate's."""
        return max(1, best.noise + _NEAR_THE_BEST * min(best.noise, 1))

    def _noise_over_limit(self, fidelity: Fidelity) -> float:
        worst = 0.0
        for position, noise in enumerate(fidelity.outputs):
            is_scored = self._scored and position == self._scored.position
            least = _SCORES_SQNR if is_scored or noise.worst.is_indices else _SQNR
            least = least if self.least_sqnr is None else self.least_sqnr
            worst = max(worst, noise.worst.share * 10 ** (least / 10))
        return worst

    def _changed_share(self, outputs: Sequence[Array]) -> float:
        """A few samples show too few changed answers to count. But an answer changes where the
        error in its lead is against it and larger than that lead, and both can be measured."""
        assert self._scored
        position = self._scored.position
        wanted = _rows([each[position] for each in self._held_out.wanted], self._scored)
        got = _rows(outputs, self._scored)
        if got.shape != wanted.shape or not np.isfinite(got).all():
            return 1
        best_first = np.argsort(-wanted, 1)[:, : _RIVALS + 1]
        errors = np.take_along_axis(self._as_logits(got) - self._as_logits(wanted), best_first, 1)
        lead_errors = np.abs(errors[:, 1:] - errors[:, :1])
        if self._is_probability:
            is_seen = np.take_along_axis(wanted, best_first[:, 1:], 1) >= _LEAST_PROBABILITY
            lead_errors = lead_errors[is_seen]
        lead_errors = lead_errors[np.isfinite(lead_errors)]
        return min(self._close_calls * float(lead_errors.mean()) / 2, 1) if lead_errors.size else 0

    def _as_logits(self, scores: Array) -> Array:
        return np.log(scores.clip(_LEAST_PROBABILITY / 8)) if self._is_probability else scores


def _holds_class_scores(source: SourceModel, scored: ScoredOutput, usual: Measurer) -> bool:
    """An embedding has the same shape, and which of its values is highest means nothing."""
    reference = source.reference
    tensor = list(reference.signature.outputs.values())[scored.position]
    parts = reference.parts.at(usual.samples[0].facts.shapes)[tensor]
    return scored.classes > 1 and all(part.source.meaning is not Meaning.FEATURES for part in parts)


def _rows(outputs: Sequence[Array], scored: ScoredOutput) -> Array:
    return np.concatenate([x.reshape(-1, scored.classes) for x in outputs]).astype(np.float64)


def _density_of_close_calls(logits: Array) -> float:
    """The share of the samples whose lead is below a small amount, over that amount."""
    top_two = np.sort(logits, 1)[:, -2:]
    lead = float(np.quantile(top_two[:, 1] - top_two[:, 0], _CLOSE_SHARE))
    return _CLOSE_SHARE / lead if 0 < lead < math.inf else 0
