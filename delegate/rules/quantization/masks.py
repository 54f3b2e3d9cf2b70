"""Gives masks a form, and values, that a quantized tensor can hold."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.graph import Graph, Step
from delegate.graph.value import Value, constant
from delegate.ops.elementwise import Add, Maximum, Minimum, Mul, Sub
from delegate.ops.indexing import Gather
from delegate.ops.logic import SelectV2
from delegate.ops.normalization import Softmax
from delegate.ops.unary import Cast
from delegate.rules.litert_operands import only_moves
from delegate.rules.quantization.splicing import Replacement, spliced
from delegate.rules.quantization.statistics import Statistics

HUGE = 1000.0
"""A score that is this far below 0 stands for minus infinity."""
_INVISIBLE = 16.0
"""A score this far below its row's best gets less than a step of a 16-bit probability."""
_MOST_LEVELS = 256

_Seen = Mapping[Hashable, Statistics]


def mask_depth(scores: Statistics, beta: float = 1) -> float:
    """What a mask must take off these scores, or set them below 0, for a softmax to ignore them."""
    peak = max(float(scores.highs.max()), -float(scores.lows.min()))
    return 2 * peak + _INVISIBLE / abs(beta or 1)


def with_shallow_masks(graph: Graph, seen: _Seen) -> Graph:
    """Clamps each constant that stands for minus infinity on its way to a softmax."""
    depths: dict[tuple[Hashable, int], float] = {}
    for softmax in (step for step in graph.steps if isinstance(step.definition, Softmax)):
        steps = list(_masking_steps(graph, softmax.reads[0], seen))
        scores = [x for step in steps for x in step.reads if _is_ordinary(x, seen)]
        beta = softmax.attributes["beta"]
        depth = max((mask_depth(seen[x.key], beta) for x in scores), default=_INVISIBLE)
        for step in steps:
            for position in _huge_constants(step, seen):
                depths[step.id, position] = max(depth, depths.get((step.id, position), 0))

    def clamped(step: Step) -> Step:
        inputs = list(step.inputs)
        for position, x in enumerate(inputs):
            if x and (depth := depths.get((step.id, position))):
                values = x.operand.value
                shallow = np.where(np.abs(values) >= HUGE, values.clip(-depth, depth), values)
                inputs[position] = constant(shallow, np.float32)
        return replace(step, inputs=tuple(inputs))

    return graph.with_steps(map(clamped, graph.steps)) if depths else graph


def _masking_steps(graph: Graph, scores: Value, seen: _Seen) -> Iterator[Step]:
    """Those that write the scores, and in turn any operand that holds a masked value."""
    tensors = [scores]
    for x in tensors:
        step = graph.writer(x)
        if step and (only_moves(step) or isinstance(step.definition, Add | Sub | Mul | SelectV2)):
            yield step
            masked = (y for y in step.reads if y.key in seen and not _is_ordinary(y, seen))
            tensors += [y for y in masked if y not in tensors]


def _is_ordinary(x: Value, seen: _Seen) -> bool:
    if x.key not in seen:
        return False
    own = seen[x.key]
    return own.is_finite and max(own.highs.max(), -own.lows.min()) < HUGE


def _huge_constants(step: Step, seen: _Seen) -> Iterator[int]:
    if isinstance(step.definition, Mul):  # a large factor on anything but a mask is a temperature
        others = [seen[x.key].values for x in step.reads if x.key in seen]
        if not all(np.isin(values, (-1, 0, 1)).all() for values in others):
            return
    for position, x in enumerate(step.inputs):
        if x and x.data is not None and x.dtype == np.float32 and (np.abs(x.data) >= HUGE).any():
            yield position


def with_casts_as_lookups(graph: Graph, seen: _Seen) -> Graph:
    """A CAST to float has no quantized form. For a mask or a small count, a table has."""

    def replacement(step: Step) -> Replacement | None:
        if not isinstance(step.definition, Cast) or step.outputs[0].key not in seen:
            return None
        x, values = step.reads[0], seen[step.outputs[0].key]
        if x.dtype == np.bool_:
            return Replacement([x], _one_or_zero)
        is_small = values.lows.min() >= 0 and values.highs.max() < _MOST_LEVELS
        if x.type.kind == "int32" and is_small:
            return Replacement([x], partial(_looked_up, max(int(values.highs.max()), 1)))
        return None

    return spliced(graph, replacement)


def _one_or_zero(emit: Builder, x: Value) -> Value:
    return emit(SelectV2(), x, constant([1], np.float32), constant([0], np.float32))


def _looked_up(most: int, emit: Builder, x: Value) -> Value:
    """Like any quantized tensor, it saturates past the range that calibration has seen."""
    within = emit(Minimum(), emit(Maximum(), x, x.like(0)), x.like(most))
    return emit(Gather(), constant(np.arange(most + 1), np.float32), within)
