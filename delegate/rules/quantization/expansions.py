"""Writes a float op as several that chips have in 8 and in 16 bits.

Calibration sees the tensors between them, so each gets a range of its own.
"""

import math
from collections.abc import Hashable, Mapping, Sequence

from delegate.graph.builder import Builder
from delegate.graph.graph import Graph, Step
from delegate.graph.rewriting import Patch
from delegate.graph.value import Value
from delegate.ops import activations, normalization, unary
from delegate.ops.elementwise import Add, Maximum, Minimum, Mul
from delegate.ops.reduction import ReduceMax, Sum
from delegate.ops.transformer import Norm
from delegate.rules.lowerings.decompositions import norm
from delegate.rules.registry import When, rule, rules_for

Expansions = Mapping[Hashable, Sequence[Step]]
"""By the id of a step, those that can take its place. They write its outputs."""

_GELU_LINEAR, _GELU_CUBIC = 1.6, 0.0695
"""The logistic of this polynomial, times x, is within 3e-4 of GELU."""
_TANH_GELU_LINEAR, _TANH_GELU_CUBIC = 1.5957691, 0.0713548


def expansions_of(steps: Sequence[Step]) -> dict[Hashable, Sequence[Step]]:
    found: dict[Hashable, Sequence[Step]] = {}
    for step in steps:
        if step.reads and step.reads[0].type.kind == "float32":
            patches = (each.patch(step.origins, step) for each in rules_for(When.EXPANDING))
            if patch := next((each for each in patches if isinstance(each, Patch)), None):
                found[step.id] = [Step.of(new, step.origins) for new in patch.steps]
    return found


def expanded(graph: Graph, expansions: Expansions) -> Graph:
    if not expansions:
        return graph
    return graph.with_steps(new for step in graph.steps for new in expansions.get(step.id, [step]))


@rule(When.EXPANDING, activations.HardSwish)
def gate_by_relu6(emit: Builder, x: Value) -> Value:
    return x * emit(Add(activation="RELU6"), x, x.like(3)) * (1 / 6)


@rule(When.EXPANDING, activations.Gelu)
def gate_by_a_logistic(emit: Builder[activations.Gelu], x: Value) -> Value:
    """The square is of a clamped x, or a few large values would leave the others no steps in it.
    Where the clamp sets in, the gate is 0 or 1 already."""
    linear, cubic = _GELU_LINEAR, _GELU_CUBIC
    if emit.source.approximate:
        linear, cubic = _TANH_GELU_LINEAR, _TANH_GELU_CUBIC
    unit = emit(Mul(activation="RELU_N1_TO_1"), x, x.like(math.sqrt(cubic)))
    return x * emit(activations.Logistic(), x * (unit * unit + linear))


@rule(When.EXPANDING, activations.Relu0To1)
def rectify_then_limit(emit: Builder, x: Value) -> Value:
    return emit(Minimum(), emit(activations.Relu(), x), x.like(1))


@rule(When.EXPANDING, activations.ReluN1To1)
def clamp_in_a_product(emit: Builder, x: Value) -> Value:
    return emit(Mul(activation="RELU_N1_TO_1"), x, x.like(1))


@rule(When.EXPANDING, activations.Prelu)
def slope_the_negative_part(emit: Builder, x: Value, slopes: Value) -> Value:
    return emit(Maximum(), x, x.like(0)) + emit(Minimum(), x, x.like(0)) * slopes


@rule(When.EXPANDING, activations.Elu)
def exponential_below_zero(emit: Builder[activations.Elu], x: Value) -> Value:
    below = emit(unary.Exp(), emit(Minimum(), x, x.like(0))) - 1
    if emit.source.alpha != 1:
        below = below * emit.source.alpha
    return emit(Maximum(), x, x.like(0)) + below


@rule(When.EXPANDING, normalization.LogSoftmax)
def subtract_the_log_of_the_sum(emit: Builder, x: Value) -> Value:
    last = [x.rank - 1]
    shifted = x - emit(ReduceMax(keep_dims=True), x, last)
    total = emit(Sum(keep_dims=True), emit(unary.Exp(), shifted), last)
    return shifted - emit(unary.Log(), total)


@rule(When.EXPANDING, normalization.L2Normalization)
def multiply_by_the_inverse_length(emit: Builder, x: Value) -> Value:
    energy = emit(Sum(keep_dims=True), x * x, [x.rank - 1])
    return x * emit(unary.Rsqrt(), emit(Maximum(), energy, x.like(1e-12)))


rule(When.EXPANDING, Norm)(norm)
