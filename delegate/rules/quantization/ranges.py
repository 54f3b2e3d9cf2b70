"""Chooses each tensor's range, by the error that rounding and clipping cause."""

import math
from collections.abc import Hashable, Mapping

import numpy as np

from delegate.graph.graph import Graph, Step
from delegate.graph.value import Value
from delegate.ir.tensors import Array, DType, Quantization
from delegate.ops.normalization import Softmax
from delegate.rules.litert_operands import only_moves
from delegate.rules.quantization.masks import HUGE, mask_depth
from delegate.rules.quantization.statistics import Statistics

Range = tuple[float, float]
WIDE_HEADROOM = 2
"""A 16-bit tensor has room for so many times what was seen."""
_SHARES = np.geomspace(1, 0.2, 24)
_VISIBLE = {
    "LOGISTIC": (-7.0, 7.0),
    "TANH": (-3.5, 3.5),
    "HARD_SWISH": (-3.0, np.inf),
    "RELU": (0.0, np.inf),
    "RELU6": (0.0, 6.0),
    "RELU_0_TO_1": (0.0, 1.0),
    "GELU": (-4.0, np.inf),
}
"""Past these inputs, an op's 8-bit result no longer changes."""
_SOFTMAX_DEPTH = 7.0
"""A score this far below its row's best has less than a quarter of a step."""
_TAIL_SAMPLES = 5
_FEW_VALUES_TAILS = 2
_MOST_HEADROOM = 0.25
_MOST_HEADROOM_FOR_FEW = 1.0
"""Twice the range that was seen, which costs one bit."""


def choose_ranges(
    graph: Graph, statistics: Mapping[Hashable, Statistics], caution: float | None
) -> dict[Hashable, Range]:
    """`caution` weighs the error of clipping against that of rounding. With None, only what no
    reader can see is clipped."""
    return {
        x.key: _range(graph, x, statistics, caution) for x in graph.values if x.key in statistics
    }


def _range(
    graph: Graph, x: Value, statistics: Mapping[Hashable, Statistics], caution: float | None
) -> Range:
    seen = statistics[x.key]
    low, high = min(float(seen.lows.min()), 0), max(float(seen.highs.max()), 0)
    floor, ceiling = _visible(graph, x, statistics)
    if (floor, ceiling) != (-np.inf, np.inf):
        return max(low, floor), min(high, ceiling)
    _, is_output = _final_readers(graph, x)
    return _least_error(seen, low, high, caution) if caution and not is_output else (low, high)


def _visible(graph: Graph, x: Value, statistics: Mapping[Hashable, Statistics]) -> Range:
    """Outside this range, nothing that reads the tensor can tell values apart."""
    readers, is_output = _final_readers(graph, x)
    if is_output or not readers:
        return -np.inf, np.inf
    if all(isinstance(step.definition, Softmax) for step in readers):
        floors = (
            statistics[step.reads[0].key].least_peak
            - _SOFTMAX_DEPTH / abs(step.attributes["beta"] or 1)
            for step in readers
        )
        return min(*floors, 0), np.inf
    if statistics[x.key].lows.min() <= -HUGE and (
        depth := _depth_as_mask(graph, readers, statistics)
    ):
        return -depth, np.inf
    lows, highs = zip(*(_VISIBLE.get(step.op, (-np.inf, np.inf)) for step in readers), strict=True)
    return min(lows), max(highs)


def _depth_as_mask(
    graph: Graph, readers: list[Step], statistics: Mapping[Hashable, Statistics]
) -> float | None:
    """How deep a mask need be, if it is only added to scores for a softmax."""
    depths: list[float] = []
    for step in readers:
        after, is_output = _final_readers(graph, step.outputs[0])
        if step.op != "ADD" or is_output or not all(each.op == "SOFTMAX" for each in after):
            return None
        operands = (statistics[x.key] for x in step.reads if x.key in statistics)
        depths += (mask_depth(each) for each in operands if each.lows.min() > -HUGE)
    return max(depths, default=None)


def with_headroom(
    graph: Graph, ranges: Mapping[Hashable, Range], statistics: Mapping[Hashable, Statistics]
) -> dict[Hashable, Range]:
    """Widens the ranges for the extremes of fresh samples, as far as their readers see those."""
    widened = dict(ranges)
    for x in graph.values:
        if x.key not in ranges:
            continue
        seen = statistics[x.key]
        (low, high) = ranges[x.key]
        lowest = -_extended_end(-low, -seen.lows.min(1), high - low, seen)
        highest = _extended_end(high, seen.highs.max(1), high - low, seen)
        floor, ceiling = _visible(graph, x, statistics)
        widened[x.key] = min(max(lowest, floor), low), max(min(highest, ceiling), high)
    return widened


def _extended_end(end: float, extremes: Array, span: float, seen: Statistics) -> float:
    """A further end for a range, from each sample's extreme at that end.

    The highest few extremes are taken for an exponential tail. A new record passes the old one by
    their mean excess. Where few values were seen, each that is clipped weighs more, and the end
    moves on until clipping and rounding cost alike.
    """
    highest = np.sort(extremes)[-_TAIL_SAMPLES - 1 :]
    if end <= 0 or len(highest) < 2 or highest[-1] == highest[0]:
        return end
    record = float(highest[-1])
    excess = float(np.mean(highest[1:] - highest[0]))
    # The highest few may lie close by chance, so the tail is at least as long as a normal one.
    tail = max(excess, float(seen.values.var(dtype=np.float64)) / record)
    odds = 12 * 255**2 * (len(highest) - 1) * tail / (seen.rows * seen.lows.size * span)
    balanced = float(highest[0]) + tail * math.log(odds)
    if balanced > record + _FEW_VALUES_TAILS * tail:
        return min(balanced, (1 + _MOST_HEADROOM_FOR_FEW) * record)
    return end + min(excess, _MOST_HEADROOM * end) if end >= record else end


def _final_readers(graph: Graph, x: Value) -> tuple[list[Step], bool]:
    """The steps that compute with a tensor, looking through those that only move it, and whether
    it reaches an output that way."""
    readers = []
    tensors = [x]
    for tensor in tensors:
        for step in graph.readers(tensor):
            if only_moves(step):
                tensors += [y for y in step.outputs if y not in tensors]
            else:
                readers.append(step)
    return readers, any(map(graph.is_output, tensors))


def _least_error(seen: Statistics, low: float, high: float, caution: float) -> Range:
    values = seen.values[seen.values != 0].astype(np.float64)
    if not values.size:
        return low, high
    step = (high - low) / 255
    if (
        np.abs(values / step - np.rint(values / step)).mean() < 0.1
    ):  # already on the grid, like pixels
        return low, high
    nonzero_share = values.size / seen.values.size
    total = seen.rows * seen.lows.size

    def clipped(ends: Array, extremes: Array, limits: Array) -> Array:
        """The mean square of what lies past each limit. The extremes show a tail that the values
        miss."""
        tails = (x[x > limits[-1]][:, np.newaxis] for x in (ends, extremes.ravel()))
        some, rare = (np.square((tail - limits).clip(0)).sum(0) for tail in tails)
        return np.asarray(np.maximum(some / seen.values.size, rare / total))

    lows = low * _SHARES
    highs = high * _SHARES
    below = clipped(-values, -seen.lows, -lows)
    above = clipped(values, seen.highs, highs)
    clipping = below[:, np.newaxis] + above  # a row for each low, a column for each high
    rounding = nonzero_share * np.square((highs - lows[:, np.newaxis]) / 255) / 12
    i, j = np.unravel_index(np.argmin(rounding + caution * clipping), rounding.shape)
    return float(lows[i]), float(highs[j])


def quantization_for(span: Range, dtype: DType) -> Quantization:
    """8-bit types span the range. 16 bits have headroom, and int16 is symmetric."""
    low, high = min(span[0], 0), max(span[1], 0)
    if high - low < 1e-20:
        high = 1.0
    if dtype == np.uint16:
        scale = stored_scale(WIDE_HEADROOM * (high - low) / 65535)
        return Quantization((scale,), (min(round(-WIDE_HEADROOM * low / scale), 65535),))
    if dtype == np.int16:
        return Quantization((stored_scale(WIDE_HEADROOM * max(-low, high) / 32767),), (0,))
    scale = stored_scale((high - low) / 255)
    return Quantization((scale,), (int(np.iinfo(dtype).min) + min(round(-low / scale), 255),))


def stored_scale(scale: float) -> float:
    return float(np.float32(min(max(scale, 1e-30), 1e36)))
