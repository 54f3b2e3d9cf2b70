"""Makes norms, roots and quotients fit for 16 bits, by the ranges that their operands have.

A chip's RSQRT interpolates a table of 512 entries, so it is poor far below its largest input. And a
norm's squares span twice the bits that its input does.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import partial

from delegate.graph.builder import Builder
from delegate.graph.graph import Graph, Step
from delegate.graph.value import Value
from delegate.ops.elementwise import Add, Div, Maximum, Mul
from delegate.ops.reduction import Mean, ReduceMax, Sum
from delegate.ops.unary import Abs, Rsqrt, Sqrt
from delegate.rules.quantization.splicing import Replacement, spliced
from delegate.rules.quantization.statistics import Statistics

_PLAIN_SPAN = 16
"""RSQRT is right to a thousandth where its largest input is at most so many times its least."""
_REFINED_SPAN = 200
"""Up to this, one step of Newton's method mends it."""
_SQUARES_SPAN = 2000
"""A mean of squares is good if the largest square is at most so many times the least mean."""

_Seen = Mapping[Hashable, Statistics]


def with_inverse_roots(graph: Graph, seen: _Seen) -> Graph:
    """Each DIV and SQRT by way of RSQRT, if the divisor or the radicand stays well above 0."""

    def replacement(step: Step) -> Replacement | None:
        op = step.definition
        if not isinstance(op, Div | Sqrt) or step.reads[-1].key not in seen:
            return None
        if _span(seen[step.reads[-1].key]) > _REFINED_SPAN:
            return None
        formula = partial(_quotient, op.activation) if isinstance(op, Div) else _root
        return Replacement(step.reads, formula)

    return spliced(graph, replacement)


def _quotient(activation: str, emit: Builder, x: Value, divisor: Value) -> Value:
    inverse_root = emit(Rsqrt(), divisor)
    return emit(Mul(activation=activation), x, inverse_root * inverse_root)  # type: ignore[arg-type]


def _root(emit: Builder, x: Value) -> Value:
    return x * emit(Rsqrt(), emit(Maximum(), x, x.like(1e-30)))


def with_refined_roots(graph: Graph, seen: _Seen) -> Graph:
    def replacement(step: Step) -> Replacement | None:
        if not isinstance(step.definition, Rsqrt) or step.reads[0].key not in seen:
            return None
        is_needed = _PLAIN_SPAN < _span(seen[step.reads[0].key]) <= _REFINED_SPAN
        if not is_needed or _only_sets_a_scale(graph, step):
            return None
        return Replacement(step.reads, _refined_inverse_root)

    return spliced(graph, replacement)


def _refined_inverse_root(emit: Builder, x: Value) -> Value:
    rough = emit(Rsqrt(), x)
    nearly_one = x * rough * rough
    return rough * (nearly_one * -0.5 + 1.5)


def _only_sets_a_scale(graph: Graph, root: Step) -> bool:
    """Whether it is the first of a norm in two stages, whose error the second undoes."""
    floored = graph.writer(root.reads[0])
    peak = floored and floored.reads and graph.writer(floored.reads[0])
    return bool(peak and isinstance(peak.definition, ReduceMax))


@dataclass(frozen=True)
class _NormSteps:
    """x * RSQRT(floor(reduction(x * x), epsilon))."""

    x: Value
    squares: Step
    reduction: Step
    floor: Step
    root: Step


def with_norms_in_two_stages(graph: Graph, seen: _Seen) -> Graph:
    """Where rows differ much in size, each is first divided by its peak.

    That changes nothing but the ranges, as a norm's result does not depend on its input's scale.
    """

    def replacement(step: Step) -> Replacement | None:
        norm = _norm_ending_at(graph, step)
        if norm is None or not _is_strained(norm, seen):
            return None
        parts = (norm.squares, norm.reduction, norm.floor, norm.root)
        return Replacement(
            [norm.x, norm.reduction.reads[1], norm.floor.reads[1]],
            partial(_in_two_stages, norm, step),
            frozenset().union(*(part.origins for part in parts)),
        )

    return spliced(graph, replacement)


def _in_two_stages(
    norm: _NormSteps, product: Step, emit: Builder, x: Value, axes: Value, epsilon: Value
) -> Value:
    least_peak = emit(Sqrt(), epsilon) + 1e-18
    peak = emit(ReduceMax(keep_dims=True), emit(Abs(), x), axes) + least_peak
    inverse_root = emit(Rsqrt(), peak)
    scale = inverse_root * inverse_root
    unit = x * scale
    energy = emit(norm.reduction.definition, unit * unit, axes)
    scaled_least = scale * emit(Sqrt(), epsilon)
    floored = emit(norm.floor.definition, energy, scaled_least * scaled_least)
    return emit(product.definition, unit, emit(Rsqrt(), floored))


def _norm_ending_at(graph: Graph, product: Step) -> _NormSteps | None:
    if not isinstance(product.definition, Mul):
        return None
    for x, factor in (product.reads, product.reads[::-1]):
        root = _writer(graph, factor, Rsqrt)
        floor = root and _writer(graph, root.reads[0], Add, Maximum)
        reduction = floor and _writer(graph, floor.reads[0], Mean, Sum)
        squares = reduction and _writer(graph, reduction.reads[0], Mul)
        if not (root and floor and reduction and squares):
            continue
        epsilon = floor.reads[1].data
        is_plain = epsilon is not None and epsilon.size == 1 and epsilon.item() >= 0
        squares_x = all(y.key == x.key for y in squares.reads)
        if is_plain and squares_x and reduction.attributes["keep_dims"]:
            return _NormSteps(x, squares, reduction, floor, root)
    return None


def _writer(graph: Graph, x: Value, *kinds: type) -> Step | None:
    step = graph.writer(x)
    if not (step and isinstance(step.definition, kinds)):
        return None
    return step if step.attributes.get("activation", "NONE") == "NONE" else None


def _is_strained(norm: _NormSteps, seen: _Seen) -> bool:
    energies = seen[norm.root.reads[0].key]
    least_mean = float(energies.lows.min())
    if isinstance(norm.reduction.definition, Sum):
        least_mean *= norm.root.reads[0].operand.expected_size / norm.x.operand.expected_size
    largest_square = float(seen[norm.squares.outputs[0].key].highs.max())
    return _span(energies) > _REFINED_SPAN or largest_square > _SQUARES_SPAN * least_mean


def _span(seen: Statistics) -> float:
    """The largest value over the least. It is infinite unless all are above 0."""
    least = float(seen.lows.min())
    return float(seen.highs.max()) / least if least > 0 else float("inf")
