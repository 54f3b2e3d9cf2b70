"""Chooses each tensor's range, by the error that rounding and clipping cause."""

from collections.abc import Hashable, Mapping

import numpy as np

from delegate.graph.network import Network
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.ir.tensors import Array, DType, Quantization
from delegate.rules.litert_operands import keeps_quantization
from delegate.rules.quantization.statistics import Statistics

Range = tuple[float, float]
_SHARES = np.geomspace(1, 0.2, 24)
_SATURATION = {"LOGISTIC": (-7.0, 7.0), "TANH": (-3.5, 3.5), "HARD_SWISH": (-3.0, np.inf)}
"""Past these inputs, an 8-bit result no longer changes."""
_CLAMPS = {"RELU": (0.0, np.inf), "RELU6": (0.0, 6.0), "RELU_0_TO_1": (0.0, 1.0)}
_SOFTMAX_DEPTH = 7.0
"""A score this far below its row's best has less than a quarter of a step."""
_TAIL_SAMPLES = 5
_MOST_HEADROOM = 0.25


def choose_ranges(
    network: Network, statistics: Mapping[Hashable, Statistics], caution: float | None
) -> dict[Hashable, Range]:
    """`caution` weighs the error of clipping against that of rounding. With None, only what no
    reader can see is clipped."""
    readers, ranges = network.readers(), {}
    for key, seen in statistics.items():
        low, high = min(float(seen.lows.min()), 0), max(float(seen.highs.max()), 0)
        last = _final_readers(key, readers)
        if last and all(step and step.op == "SOFTMAX" for step in last):
            peaks = (
                statistics[s.reads[0].key].least_peak
                - _SOFTMAX_DEPTH / abs(s.attributes["beta"] or 1)
                for s in last
                if s
            )
            low = max(low, min(*peaks, 0))
        elif last and all(step and step.op in _SATURATION | _CLAMPS for step in last):
            limits = [(_SATURATION | _CLAMPS)[step.op] for step in last if step]
            low, high = max(low, min(a for a, _ in limits)), min(high, max(b for _, b in limits))
        elif caution and None not in last:
            low, high = _least_error(seen, low, high, caution)
        ranges[key] = low, high
    return ranges


def with_headroom(
    ranges: Mapping[Hashable, Range], statistics: Mapping[Hashable, Statistics]
) -> dict[Hashable, Range]:
    """Widens each end that lies at the extreme seen, by as much as a fresh sample may pass it."""
    widened = {}
    for key, (low, high) in ranges.items():
        seen = statistics[key]
        widened[key] = -_past(-low, -seen.lows.min(1)), _past(high, seen.highs.max(1))
    return widened


def _past(end: float, extremes: Array) -> float:
    """In an exponential tail, a new record passes the old by the mean excess of the highest few."""
    highest = np.sort(extremes)[-_TAIL_SAMPLES - 1 :]
    if end <= 0 or end < highest[-1] or len(highest) < 2:
        return end
    excess = float(np.mean(highest[1:] - highest[0]))
    return end + min(excess, _MOST_HEADROOM * end)


def _final_readers(
    key: Hashable, readers: Mapping[Hashable, list[Operation[Value] | None]]
) -> list[Operation[Value] | None]:
    """Those that compute with a tensor, once the ops that only move it are passed."""
    found, waiting = [], [key]
    for each in waiting:
        for step in readers.get(each, ()):
            if step and keeps_quantization(step) and step.op != "AVERAGE_POOL_2D":
                waiting += (x.key for x in step.outputs if x.key not in waiting)
            else:
                found.append(step)
    return found


def _least_error(seen: Statistics, low: float, high: float, caution: float) -> Range:
    values = seen.values[seen.values != 0].astype(np.float64)
    if not values.size:
        return low, high
    step = (high - low) / 255
    if np.abs(values / step - np.rint(values / step)).mean() < 0.1:  # as pixels are
        return low, high
    busy, total = values.size / seen.values.size, seen.rows * seen.lows.size

    def clipped(ends: Array, extremes: Array, limits: Array) -> Array:
        """The mean square of what lies past each limit. The extremes show a tail that the values
        miss."""
        tails = (x[x > limits[-1]][:, np.newaxis] for x in (ends, extremes.ravel()))
        some, rare = (np.square((tail - limits).clip(0)).sum(0) for tail in tails)
        return np.asarray(np.maximum(some / seen.values.size, rare / total))

    lows, highs = low * _SHARES, high * _SHARES
    clipping = clipped(-values, -seen.lows, -lows)[:, np.newaxis] + clipped(
        values, seen.highs, highs
    )
    rounding = busy * np.square((highs - lows[:, np.newaxis]) / 255) / 12
    i, j = np.unravel_index(np.argmin(rounding + caution * clipping), rounding.shape)
    return float(lows[i]), float(highs[j])


def quantization_for(span: Range, dtype: DType) -> Quantization:
    """8-bit types span the range. int16 is symmetric, with room for twice what was seen."""
    low, high = min(span[0], 0), max(span[1], 0)
    if high - low < 1e-20:
        high = 1.0
    if dtype.itemsize == 2:
        return Quantization((stored_scale(2 * max(-low, high) / 32767),), (0,))
    scale = stored_scale((high - low) / 255)
    return Quantization((scale,), (int(np.iinfo(dtype).min) + min(round(-low / scale), 255),))


def stored_scale(scale: float) -> float:
    return float(np.float32(min(max(scale, 1e-30), 1e36)))
