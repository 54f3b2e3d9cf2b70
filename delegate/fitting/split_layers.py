"""Splits a dense layer whose result is only cut into equal parts, as an attention's fused one is.

Each part then gets a scale of its own, and the transpose of all of them at once goes, which is of
rank 5 and slow on a chip.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.graph import Graph, Step
from delegate.graph.value import Value, constant
from delegate.ir import dims
from delegate.ops.base import Op
from delegate.ops.layers import FullyConnected
from delegate.ops.rearranging import Transpose
from delegate.ops.shapes import Reshape
from delegate.ops.slicing import Slice, StridedSlice
from delegate.planner.linker import alone
from delegate.rules.quantization.layer_inputs import is_layer
from delegate.rules.quantization.splicing import Replacement, spliced
from delegate.rules.registry import When
from delegate.rules.rewriter import rewritten
from delegate.runtime import Program

_MOST_ELEMENTS = 2**24
"""float32 counts so many exactly."""


def with_split_layers(graph: Graph) -> Graph:
    split = spliced(graph, partial(_replacement, graph))
    return graph if split is graph else rewritten(split, When.TIDYING)


def _replacement(graph: Graph, cut: Step) -> Replacement | None:
    if not isinstance(cut.definition, Slice | StridedSlice):
        return None
    transpose = _only_for_slices(graph, cut.reads[0])
    reshape = transpose and _private_writer(graph, transpose.reads[0], Reshape)
    layer = reshape and _private_writer(graph, reshape.reads[0], FullyConnected)
    if not (transpose and reshape and layer and is_layer(layer)):
        return None
    order = transpose.reads[1].values
    if order is None or not dims.is_static(reshape.outputs[0].shape):
        return None
    shape, channels = reshape.outputs[0].operand.expected_shape, layer.outputs[0].shape[-1]
    axis = next(
        (k for k, _ in enumerate(shape) if math.prod(shape[k:]) == channels and shape[k] > 1), None
    )
    if axis is None or (index := _index_taken(cut, order.index(axis))) is None:
        return None
    parts = [np.split(x.operand.value, shape[axis])[index] for x in layer.reads[1:3]]
    part_shape = shape[:axis] + shape[axis + 1 :]
    part_order = [each - (each > axis) for each in order if each != axis]
    return Replacement(
        [layer.reads[0], *(constant(part, np.float32) for part in parts)],
        partial(_part, layer.definition, part_shape, part_order, cut.outputs[0].shape),
        layer.origins,
    )


def _part(
    layer: Op,
    shape: Sequence[int],
    order: Sequence[int],
    result_shape: dims.Shape,
    emit: Builder,
    *inputs: Value,
) -> Value:
    return emit.reshape(
        emit.transpose(emit.reshape(emit(layer, *inputs), shape), order), result_shape
    )


def _only_for_slices(graph: Graph, x: Value) -> Step | None:
    """The TRANSPOSE that writes x, if only slices read it."""
    step = graph.writer(x)
    readers = (reader.definition for reader in graph.readers(x))
    if graph.is_output(x) or not all(isinstance(op, Slice | StridedSlice) for op in readers):
        return None
    return step if step and isinstance(step.definition, Transpose) else None


def _private_writer(graph: Graph, x: Value, kind: type[Op]) -> Step | None:
    step = graph.writer(x)
    is_private = len(graph.readers(x)) == 1 and not graph.is_output(x)
    return step if step and is_private and isinstance(step.definition, kind) else None


def _index_taken(cut: Step, axis: int) -> int | None:
    """The one place on that axis that the slice takes, if it takes all of the other axes."""
    x = cut.reads[0].operand
    if x.expected_size > _MOST_ELEMENTS or not all(y.is_constant for y in cut.reads[1:]):
        return None
    labels = np.arange(x.expected_size, dtype=np.float32).reshape(x.expected_shape)
    (taken,), _ = Program(alone(cut)).run([labels])
    places = range(labels.shape[axis])
    return next(
        (i for i in places if np.array_equal(labels.take(i, axis).ravel(), taken.ravel())), None
    )
