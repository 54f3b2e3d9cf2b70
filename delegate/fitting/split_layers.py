"""Splits a dense layer whose result is only cut into parts, as an attention's fused one is.

Each part then gets a scale of its own, and the transpose of all of them at once goes, which is
slow on a chip.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.graph import Graph, Step
from delegate.graph.value import Value, constant
from delegate.ir import dims
from delegate.ir.tensors import Array
from delegate.ops.indexing import Gather
from delegate.ops.layers import FullyConnected
from delegate.ops.rearranging import Transpose
from delegate.ops.shapes import Reshape
from delegate.ops.slicing import Slice, StridedSlice
from delegate.ops.splitting import Split, SplitV, Unpack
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
    if not _is_cut(cut) or not all(map(_is_cut, graph.readers(cut.reads[0]))):
        return None
    *moves, layer = _way_back(graph, cut.reads[0])
    if not (layer and isinstance(layer.definition, FullyConnected) and is_layer(layer)):
        return None
    whole = layer.outputs[0].operand
    if not dims.is_static(whole.shape) or not 0 < whole.expected_size <= _MOST_ELEMENTS:
        return None

    # Each element is labelled with its place in the layer's result, and moved as the graph would.
    labels = [np.arange(whole.expected_size, dtype=np.float32).reshape(whole.expected_shape)]
    for step in filter(None, (*reversed(moves), cut)):
        labels, _ = Program(alone(step)).run(labels)
    all_parts = (y for reader in graph.readers(cut.reads[0]) for y in reader.outputs)
    if sum(y.operand.expected_size for y in all_parts) > whole.expected_size:
        return None
    parts = [part for each in labels if (part := _part(each, whole.expected_shape))]
    if len(parts) < len(labels):
        return None
    return Replacement(layer.reads[:1], partial(_computed, layer, parts), layer.origins)


@dataclass(frozen=True)
class _LayerPart:
    channels: Array
    """Of the layer's result."""
    shape: Sequence[int]
    order: Sequence[int]
    """Of its longer axes, as the layer writes them."""


def _part(labels: Array, whole_shape: Sequence[int]) -> _LayerPart | None:
    """None unless it has all the rows of some channels."""
    rows, channels = np.divmod(labels.astype(np.int64), whole_shape[-1])
    taken = np.unique(channels)
    order = _axes_order(rows * len(taken) + np.searchsorted(taken, channels))
    has_all_rows = labels.size == math.prod(whole_shape[:-1]) * len(taken)
    return _LayerPart(taken, labels.shape, order) if has_all_rows and order is not None else None


def _is_cut(step: Step) -> bool:
    takes_a_part = isinstance(
        step.definition, Slice | StridedSlice | Gather | Split | SplitV | Unpack
    )
    return takes_a_part and all(x.is_constant for x in step.reads[1:])


def _way_back(graph: Graph, x: Value) -> Iterator[Step | None]:
    """The reshapes and transposes that lead to x and nowhere else, and last what they start at."""
    while not graph.is_output(x):
        step = graph.writer(x)
        yield step
        if not (step and isinstance(step.definition, Reshape | Transpose)):
            return
        x = step.reads[0]
        if len(graph.readers(x)) > 1 or not all(y.is_constant for y in step.reads[1:]):
            break
    yield None


def _axes_order(places: Array) -> list[int] | None:
    """The order in which its longer axes count 0, 1, 2 and so on, if there is one."""
    places = places.squeeze()
    strides = [places.take(1, axis).flat[0] for axis in range(places.ndim)]
    order = sorted(range(places.ndim), key=lambda axis: -strides[axis])
    is_counting = np.array_equal(places.transpose(order).ravel(), np.arange(places.size))
    return order if places.size > 1 and is_counting else None


def _computed(layer: Step, parts: Sequence[_LayerPart], emit: Builder, x: Value) -> list[Value]:
    results = []
    for part in parts:
        own = (constant(each.operand.value[part.channels], np.float32) for each in layer.reads[1:3])
        longer = [size for size in part.shape if size != 1]
        in_order = emit.reshape(emit(layer.definition, x, *own), [longer[a] for a in part.order])
        moved = emit.transpose(in_order, np.argsort(part.order).tolist())
        results.append(emit.reshape(moved, part.shape))
    return results
