"""Quantizes all the iterations of a loop alike, so that they share their weights and tables."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from delegate.graph.graph import Graph, Step
from delegate.graph.value import Value
from delegate.rules.quantization.statistics import Statistics, Summary
from delegate.rules.unrolling.unroller import role_of

_MOST_VALUES = 2**16


def pooled_over_iterations(statistics: Summary) -> Summary:
    """Each copy of a tensor gets what was seen of all its copies."""
    copies: dict[Hashable, list[Statistics]] = {}
    for key, seen in statistics.items():
        copies.setdefault((role_of(key), seen.lows.shape), []).append(seen)
    pooled = {role: _pooled(parts) for role, parts in copies.items()}
    return {key: pooled[role_of(key), seen.lows.shape] for key, seen in statistics.items()}


def _pooled(parts: list[Statistics]) -> Statistics:
    if len(parts) == 1:
        return parts[0]
    values = np.concatenate([part.values for part in parts])
    count = max(len(parts[0].values), _MOST_VALUES // values.shape[1])
    return replace(
        parts[0],
        lows=np.min([part.lows for part in parts], 0),
        highs=np.max([part.highs for part in parts], 0),
        values=np.random.default_rng(0).permutation(values)[:count],
        rows=sum(part.rows for part in parts),
        least_peak=min(part.least_peak for part in parts),
    )


def with_shared_constants(graph: Graph) -> Graph:
    """Where the copies of a step have equal constants, those become one tensor. A file holds equal
    values once in any case, but each tensor has its own scales."""
    firsts: dict[Hashable, Value] = {}

    def shared(step: Step, position: int, x: Value | None) -> Value | None:
        if x is None or x.data is None:
            return x
        first = firsts.setdefault((role_of(step.id), position, x.type), x)
        return first if first is x or np.array_equal(first.operand.value, x.data) else x

    return graph.with_steps(
        replace(step, inputs=tuple(shared(step, *each) for each in enumerate(step.inputs)))
        for step in graph.steps
    )
