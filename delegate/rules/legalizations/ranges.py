"""Rewrites that depend on the values that a tensor can have, as traced from its producers.

LiteRT's ADD and its reductions turn an infinity into the largest float, so a mask of -inf would be
lost. And it divides no int64, although a graph computes its shapes in that type.
"""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from delegate.errors import UnsupportedError
from delegate.graph.builder import Builder
from delegate.graph.graph import Graph, Step
from delegate.graph.rewriting import Patch, Rewrite, rewrite
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.ops import elementwise, logic, reduction, unary
from delegate.ops.joining import Concatenation
from delegate.ops.shapes import ShapeOf

_KEEP_INFINITIES = (elementwise.Add, unary.Cast, logic.SelectV2, Concatenation)
_WITHOUT_INT64 = (elementwise.Div, elementwise.FloorDiv, elementwise.Pow)


def with_known_ranges(graph: Graph) -> Graph:
    infinite: set[Hashable] = set()  # tensors that may contain an infinity
    sizes: set[Hashable] = set()  # tensors computed from shapes, which fit int32
    steps: list[Step] = []
    for step in graph.steps:
        op = step.definition
        rule = None
        masks = [i for i, x in enumerate(step.reads) if x.key in infinite or _has_infinity(x)]
        if masks and (op.moves_data or isinstance(op, _KEEP_INFINITIES)):
            infinite.update(x.key for x in step.outputs)
            rule = _keeping_infinities(step, masks)
        elif isinstance(op, ShapeOf) or all(x.key in sizes or _is_small(x) for x in step.reads):
            sizes.update(x.key for x in step.outputs if step.reads)
            if isinstance(op, _WITHOUT_INT64) and step.reads[0].dtype == np.int64:
                rule = _in_int32
        steps += _rewritten(step, rule) if rule else [step]
    return graph.with_steps(steps)


def _rewritten(step: Step, rule: Rewrite) -> list[Step]:
    with suppress(UnsupportedError):
        if isinstance(patch := rewrite(step.origins, step, rule), Patch):
            return [Step.of(new, step.origins) for new in patch.steps]
    return [step]


def _has_infinity(x: Value) -> bool:
    return x.data is not None and x.dtype.kind == "f" and bool(np.isinf(x.data).any())


def _is_small(x: Value) -> bool:
    return x.data is not None and x.dtype.kind == "i" and np.abs(x.data).max(initial=0) < 2**31


def _in_int32(emit: Builder, *inputs: Value) -> Value:
    return emit.cast(emit(emit.source, *(emit.cast(x, np.int32) for x in inputs)), np.int64)


def _keeping_infinities(step: Operation[Value], masks: Sequence[int]) -> Rewrite | None:
    if step.outputs[0].dtype.kind != "f":
        return None
    if step.definition == elementwise.Add():
        return partial(_sum, masks)
    return _extreme if isinstance(step.definition, reduction.ReduceExtreme) else None


def _sum(masks: Sequence[int], emit: Builder, *inputs: Value) -> Value:
    total = inputs[0] + inputs[1]
    for x in (inputs[position] for position in masks):
        is_infinite = emit(logic.Equal(), emit(unary.Abs(), x), x.like(np.inf), like=bool)
        total = emit(logic.SelectV2(), is_infinite, x, total)
    return total


def _extreme(emit: Builder[reduction.ReduceExtreme], x: Value, axes: Value) -> Value:
    op = emit.source
    end = x.like(-np.inf if isinstance(op, reduction.ReduceMax) else np.inf)
    at_the_end = emit(logic.Equal(), x, end, like=bool)
    is_end = emit(reduction.ReduceAll(keep_dims=op.keep_dims), at_the_end, axes)
    return emit(logic.SelectV2(), is_end, end, emit(op, x, axes))
