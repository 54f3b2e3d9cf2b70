"""Opens up x * gate(x), so that equalization can pass a factor for each channel through it.

The gate gets x by way of a product with a constant, which then takes the factors off again.
"""

from collections.abc import Hashable, Mapping

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.graph import Graph, Step
from delegate.graph.value import Value
from delegate.ops.activations import HardSwish, Logistic
from delegate.ops.elementwise import Mul
from delegate.rules.quantization.layer_inputs import is_layer
from delegate.rules.quantization.splicing import Replacement, spliced
from delegate.rules.quantization.statistics import Statistics

_UNEVEN = 256
"""The tensor's peak over the spread of its quieter channels. Then those get under a step of 8 bits,
and even 16 are few. Opening a gate costs one more pass over the tensor, so others stay shut."""


def with_open_gates(graph: Graph, seen: Mapping[Hashable, Statistics]) -> Graph:
    def replacement(step: Step) -> Replacement | None:
        x = step.reads[0] if step.reads else None
        writer = x and graph.writer(x)
        if not (x and writer and is_layer(writer) and _is_uneven(seen[x.key])):
            return None
        if isinstance(step.definition, HardSwish):
            return Replacement([x], _hard_swish)
        gate = graph.writer(step.reads[-1])
        is_silu = isinstance(step.definition, Mul) and step.definition.activation == "NONE"
        if is_silu and gate and isinstance(gate.definition, Logistic) and gate.reads == [x]:
            return Replacement([x], _silu, gate.origins)
        return None

    return spliced(graph, replacement)


def _is_uneven(seen: Statistics) -> bool:
    if seen.rows < 16:  # too few for a channel's spread, and cheap to widen
        return False
    spreads = seen.values.std(0)
    quiet = np.quantile(spreads[spreads > 0], 0.25) if spreads.any() else np.inf
    return bool(seen.highs.max() > _UNEVEN * quiet)


def _hard_swish(emit: Builder, x: Value) -> Value:
    third = emit(Mul(activation="RELU_N1_TO_1"), x, x.like(1 / 3))
    return x * (third * 0.5 + 0.5)


def _silu(emit: Builder, x: Value) -> Value:
    return x * emit(Logistic(), emit(Mul(), x, x.like(1)))
