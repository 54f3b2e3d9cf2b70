"""Makes a logarithm fit for a chip's table, which is poor far below its largest input.

With knees a < b, log x = log max(x, b) + log clamp(x / b, a / b, 1) + log min(x / a, 1). Each term
then spans a short range, and has a scale of its own.
"""

import math
from collections.abc import Hashable, Mapping
from functools import partial

from delegate.graph.builder import Builder
from delegate.graph.graph import Graph, Step
from delegate.graph.value import Value
from delegate.ops.elementwise import Maximum, Mul
from delegate.ops.unary import Log
from delegate.rules.quantization.splicing import Replacement, spliced
from delegate.rules.quantization.statistics import Statistics

_SPAN = 24
"""The largest input of a term over its least."""
_MOST_TERMS = 3
"""16 bits do not tell more apart."""


def with_logarithms_in_pieces(graph: Graph, seen: Mapping[Hashable, Statistics]) -> Graph:
    def replacement(step: Step) -> Replacement | None:
        if not isinstance(step.definition, Log) or step.reads[0].key not in seen:
            return None
        inputs = seen[step.reads[0].key]
        least, most = float(inputs.lows.min()), float(inputs.highs.max())
        if least <= 0 or most <= _SPAN * least:
            return None
        terms = min(math.ceil(math.log(most / least, _SPAN)), _MOST_TERMS)
        return Replacement(step.reads, partial(_in_pieces, least, most, terms))

    return spliced(graph, replacement)


def _in_pieces(least: float, most: float, terms: int, emit: Builder, x: Value) -> Value:
    span = min((most / least) ** (1 / terms), _SPAN)
    total = emit(Log(), emit(Maximum(), x, x.like(most / span)))
    for number in range(1, terms):
        top = most / span**number
        share = emit(Mul(activation="RELU_N1_TO_1"), x, x.like(1 / top))
        floor = least / top / 2 if number == terms - 1 else 1 / span
        total = total + emit(Log(), emit(Maximum(), share, x.like(floor)))
    return total
