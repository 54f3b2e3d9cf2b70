"""Finds the channels of a tensor whose error a figure for the whole tensor would hide.

A channel is one index along any one axis. Those that are far quieter than the loudest are judged in
bands of like loudness, and so are those with far more error than the rest.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from delegate.ir.tensors import Array

SILENT = 1e-6
"""Beside the loudest, a channel below this is float32's own rounding, and holds no signal."""
_QUIET = 1 / 4
_GAP = 1 / 8
_BAND_WIDTH = 2
"""The channels of one band differ by at most this factor, or 6 dB."""
_SELDOM = 1 / 4
"""A channel that is nonzero this much less often than the loudest is a feature that seldom fires,
and not one with a smaller range."""
_CHANCE = 0.002
"""Channels are called quiet only if equal ones would look so less often than this."""
_NOISY = 16
"""A channel with this many times the others' power of error is judged on its own."""
_LEAST_VALUES = 8
"""Fewer values cannot show that a channel is noisy."""

COUNT, NONZERO, TOTAL, SIGNAL, ERROR = range(5)
"""The rows of a table of sums, which has a column for each channel. TOTAL adds up the reference's
values, SIGNAL their squares, and ERROR the squares of the differences."""


@dataclass(frozen=True)
class ChannelBand:
    channels: tuple[int, ...]
    signal: float
    error: float


def hidden_bands(sums: Array) -> Iterator[ChannelBand]:
    """From a table of sums."""
    (present,) = sums[COUNT].nonzero()
    sums = sums[:, present]
    if len(present) < 2 or not sums[SIGNAL].any():
        return
    levels = _quiet_levels(sums)
    for members in _bands(levels):
        signal, error = sums[SIGNAL, members].sum(), sums[ERROR, members].sum()
        yield ChannelBand(tuple(sorted(present[members].tolist())), float(signal), float(error))
    (usual,) = np.isnan(levels).nonzero()
    yield from _noisy(sums[:, usual], present[usual])


def variation(sums: Array) -> Array:
    """For each channel of a table of sums, the squares of its values about their mean, added up."""
    return np.asarray((sums[SIGNAL] - np.square(sums[TOTAL]) / sums[COUNT].clip(1)).clip(0))


def _quiet_levels(sums: Array) -> Array:
    """Each quiet channel's size, as a share of the loudest's. NaN for the other channels."""
    count = sums[COUNT]
    power = sums[SIGNAL] / count
    size = np.sqrt(power / power.max())
    activity = sums[NONZERO] / count
    may_be_quiet = (size > SILENT) & (activity >= _SELDOM * activity[power.argmax()])

    # A channel with a range of its own also varies less than the others. One that varies as much
    # only has a mean near 0, as some of a classifier's logits do, and that is one chance draw.
    spread = np.sqrt(variation(sums) / count)
    has_varied = spread.max() > SILENT * math.sqrt(power.max())
    level = np.maximum(size, spread / spread.max() if has_varied else 1)
    by_range = _beyond_chance(level, may_be_quiet, float(count.min()))
    by_mean = _below_a_gap(size, may_be_quiet)
    return np.where(by_mean, size, np.where(by_range, level, np.nan))


def _beyond_chance(levels: Array, candidates: Array, draws: float) -> Array:
    """Which candidates are too quiet for channels of one range, after `draws` values of each."""
    total = len(levels)
    ascending = np.sort(levels[candidates & (levels <= _QUIET)])
    counts = np.arange(1, len(ascending) + 1)
    log_choices = np.cumsum(np.log((total - counts + 1) / counts))
    # A normal value is below x times the largest of many with a chance of about 2.5 x.
    log_chance = log_choices + counts * draws * np.log(2.5 * ascending)
    (unlikely,) = (log_chance < math.log(_CHANCE)).nonzero()
    limit = ascending[unlikely[-1]] if unlikely.size else -1.0
    return np.asarray(candidates & (levels <= limit))


def _below_a_gap(levels: Array, candidates: Array) -> Array:
    """Which candidates lie too far below all the others for one draw of each to explain."""
    ascending = np.sort(levels[candidates])
    ratios = ascending[:-1] / ascending[1:]
    # The k smallest of many values are all below x times the next with a chance of about x^k.
    chances = ratios ** np.arange(1, len(ascending))
    gaps = np.flatnonzero((ratios <= _GAP) & (chances < _CHANCE))
    limit = ascending[gaps[-1]] if gaps.size else -1.0
    return np.asarray(candidates & (levels <= limit))


def _bands(levels: Array) -> Iterator[Array]:
    waiting = np.argsort(levels)[: np.count_nonzero(~np.isnan(levels))]
    while waiting.size:
        is_near = levels[waiting] <= _BAND_WIDTH * levels[waiting[0]]
        yield waiting[is_near]
        waiting = waiting[~is_near]


def _noisy(sums: Array, channels: Array) -> Iterator[ChannelBand]:
    """The channel with the most error, if it stands out. Its signal counts as at least the mean."""
    count = sums[COUNT]
    if len(channels) < 2 or count.min() < _LEAST_VALUES:
        return
    error_power = sums[ERROR] / count
    worst = int(error_power.argmax())
    if error_power[worst] > _NOISY * np.delete(error_power, worst).mean():
        mean_signal = np.mean(sums[SIGNAL] / count) * count[worst]
        signal = max(sums[SIGNAL, worst], mean_signal)
        yield ChannelBand((int(channels[worst]),), float(signal), float(sums[ERROR, worst]))
