"""Outputs whose parts differ so much in size that no one scale holds them all.

The parts are computed in integers, each with its own scale, and put together in float by the host.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.graph import Graph, Step
from delegate.graph.value import Value, constant
from delegate.ir.tensors import Array
from delegate.ops.base import Op
from delegate.ops.elementwise import Mul
from delegate.ops.joining import Concatenation
from delegate.ops.layers import Weighted
from delegate.ops.rearranging import Transpose
from delegate.rules.quantization.layer_inputs import is_layer
from delegate.rules.quantization.schemes import is_float32
from delegate.rules.quantization.splicing import Replacement, spliced
from delegate.rules.quantization.statistics import Statistics

_UNEVEN_PARTS = 8
"""Beside a part so many times its size, one keeps 5 of 8 bits."""
_UNEVEN_CHANNELS = 128
"""Channels are split only where even 16 bits would be few."""

_Seen = Mapping[Hashable, Statistics]


def with_joins_last(graph: Graph, seen: _Seen) -> Graph:
    """Moves an output's transpose before its join, where the device can do it.

    A last layer with uneven channels gives even ones, and a product then restores their sizes.
    """

    def replacement(last: Step) -> Replacement | None:
        if not (last.outputs and graph.is_output(last.outputs[0]) and last.outputs[0].key in seen):
            return None
        step, order = _before_the_transpose(graph, last)
        op = step.definition
        if isinstance(op, Concatenation) and step is not last and _joins_uneven_parts(step, seen):
            axis = order.index(op.axis % len(order))
            return Replacement(step.reads, partial(_joined, order, axis), step.origins)
        if _scales_unevenly(step) and step is not last:
            factors = step.reads[1].operand.value
            return Replacement(step.reads[:1], partial(_scaled, order, factors), step.origins)
        if is_layer(step) and step.attributes["activation"] == "NONE":
            sizes = np.sqrt(np.square(seen[step.outputs[0].key].values).mean(0))
            if sizes.shape == step.outputs[0].shape[-1:] and _span(sizes) > _UNEVEN_CHANNELS:
                return _even_layer(step, order, np.where(sizes > 0, sizes, 1))
        return None

    return spliced(graph, replacement)


def _before_the_transpose(graph: Graph, last: Step) -> tuple[Step, list[int]]:
    if isinstance(last.definition, Transpose) and (order := last.reads[1].values):
        x = last.reads[0]
        writer = graph.writer(x)
        if writer and len(graph.readers(x)) == 1 and not graph.is_output(x):
            return writer, [axis % x.rank for axis in order]
    return last, list(range(last.outputs[0].rank))


def _joined(order: Sequence[int], axis: int, emit: Builder, *parts: Value) -> Value:
    return emit.concat([emit.transpose(part, order) for part in parts], axis)


def _scaled(order: Sequence[int], factors: Array, emit: Builder, x: Value) -> Value:
    full_rank = factors.reshape((1,) * (len(order) - factors.ndim) + factors.shape)
    return emit.transpose(x, order) * constant(full_rank.transpose(order).copy(), np.float32)


def _even_layer(step: Step, order: Sequence[int], sizes: Array) -> Replacement:
    op: Op = step.definition
    assert isinstance(op, Weighted)
    x, weights, *bias = step.reads
    along = [-1 if axis == op.channel_axis % weights.rank else 1 for axis in range(weights.rank)]
    inputs = [x, constant(weights.operand.value / sizes.reshape(along), np.float32)]
    inputs += (constant(each.operand.value / sizes, np.float32) for each in bias)
    return Replacement(
        inputs, lambda emit, *own: _scaled(order, sizes, emit, emit(op, *own)), step.origins
    )


def uneven_joins(graph: Graph, seen: _Seen) -> list[Step]:
    """The steps to leave in float: from each that makes a tensor uneven, to its output."""
    joins: dict[Hashable, Step] = {}
    for x in graph.output_values[: len(graph.results)]:
        joins.update((step.id, step) for path in _paths(graph, x, seen) for step in path)
    return list(joins.values())


def _paths(graph: Graph, x: Value, seen: _Seen) -> Iterator[list[Step]]:
    step = graph.writer(x)
    if not (step and is_float32(x)):
        return
    is_join = step.op in ("CONCATENATION", "PACK")
    if _scales_unevenly(step) or (is_join and _joins_uneven_parts(step, seen)):
        yield [step]
    if is_join or step.definition.moves_data:
        for part in {y.key: y for y in step.reads if y.key in seen}.values():
            yield from ([step, *path] for path in _paths(graph, part, seen))


def _joins_uneven_parts(step: Step, seen: _Seen) -> bool:
    parts = (seen[x.key] for x in step.reads if x.key in seen)
    peaks = np.array([max(part.highs.max(), -part.lows.min()) for part in parts])
    return _span(peaks) > _UNEVEN_PARTS


def _scales_unevenly(step: Step) -> bool:
    if not isinstance(step.definition, Mul) or step.definition.activation != "NONE":
        return False
    x, factors = step.reads
    if factors.data is None or x.shape != step.outputs[0].shape:
        return False
    # A window or a gain that fades to nothing has no parts: its small values count for little.
    is_by_channel = sum(size > 1 for size in factors.data.shape) == 1
    levels = np.unique(np.abs(factors.data))
    has_a_gap = bool((levels[1:] > _UNEVEN_PARTS * levels[:-1])[levels[:-1] > 0].any())
    return is_by_channel and has_a_gap and _span(levels) > _UNEVEN_CHANNELS


def _span(sizes: Array) -> float:
    """The largest over the smallest that is not 0."""
    positive = sizes[sizes > 0]
    return float(positive.max() / positive.min()) if positive.size else 1
