"""What calibration keeps of each tensor."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from delegate.ir.tensors import Array

_VALUES_A_SAMPLE = 512
_MOST_CHANNELS = 8192


@dataclass(frozen=True)
class Statistics:
    """What was seen of one tensor. Each array has a column for each channel of the last axis."""

    lows: Array
    """The minima, with a row for each sample."""
    highs: Array
    """The maxima, likewise."""
    values: Array
    """Some rows of each sample."""
    rows: float
    """The number of rows that a sample has."""
    least_peak: float
    """The lowest of all rows' maxima, which tells what a softmax can ignore."""
    is_finite: bool = True
    """If it is not, the other fields have 0 for each infinity."""

    def scaled(self, factors: Array) -> "Statistics":
        return replace(
            self, lows=self.lows * factors, highs=self.highs * factors, values=self.values * factors
        )


Summary = dict[Hashable, Statistics]


def summarized(
    tensors: Mapping[Hashable, Array], softmax_inputs: Collection[Hashable], seed: int
) -> Summary:
    """The statistics of one sample's tensors."""
    rng = np.random.default_rng(seed)
    summary = {}
    for key, x in tensors.items():
        channels = x.shape[-1] if x.ndim and 0 < x.shape[-1] <= _MOST_CHANNELS else 1
        rows = x.reshape(-1, channels) if x.size else np.zeros((1, channels), np.float32)
        low, high = _extremes(rows)
        is_finite = bool(np.isfinite([low, high]).all())
        if not is_finite:  # a mask has infinities, which no range can cover
            rows = np.where(np.isfinite(rows), rows, 0)
            low, high = _extremes(rows)
        count = math.ceil(_VALUES_A_SAMPLE / channels)
        sampled = rows[rng.integers(len(rows), size=count)] if len(rows) > count else rows.copy()
        least_peak = float(rows.max(1).min()) if key in softmax_inputs else -np.inf
        summary[key] = Statistics(
            low[np.newaxis], high[np.newaxis], sampled, len(rows), least_peak, is_finite
        )
    return summary


def _extremes(rows: Array) -> tuple[Array, Array]:
    """Each column's minimum and maximum."""
    # NumPy reduces long rows faster, so several are first laid side by side.
    fold = next(n for n in (64, 49, 16, 7, 4, 1) if len(rows) % n == 0)
    wide = rows.reshape(len(rows) // fold, -1)
    return wide.min(0).reshape(fold, -1).min(0), wide.max(0).reshape(fold, -1).max(0)


def joined(summaries: Sequence[Summary]) -> Summary:
    """The statistics of all the samples together."""
    return {key: _joined([summary[key] for summary in summaries]) for key in summaries[0]}


def _joined(parts: Sequence[Statistics]) -> Statistics:
    widths = {part.lows.shape[1] for part in parts}
    width = widths.pop() if len(widths) == 1 else 1  # channels that vary count as one
    lows = [p.lows.min(keepdims=True) if width == 1 else p.lows for p in parts]
    highs = [p.highs.max(keepdims=True) if width == 1 else p.highs for p in parts]
    return Statistics(
        np.concatenate(lows),
        np.concatenate(highs),
        np.concatenate([part.values.reshape(-1, width) for part in parts]),
        float(np.mean([part.rows for part in parts])),
        min(part.least_peak for part in parts),
        all(part.is_finite for part in parts),
    )
