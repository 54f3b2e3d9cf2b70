"""Puts images, filters and the sides of products in ONNX's layout, with few transposes."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from delegate.graph.fragment import Fragment
from delegate.graph.graph import Graph, Step
from delegate.graph.value import Value, constant
from delegate.ir.layout import Layout, arranged, inverse, own_order
from delegate.ir.model import Operation
from delegate.ops.base import Op
from delegate.ops.matmul import BatchMatMul
from delegate.ops.normalization import LocalResponseNormalization
from delegate.ops.rearranging import Transpose
from delegate.ops.shapes import ShapeOf, Squeeze
from delegate.rules.layout.propagation import Layouts
from delegate.rules.layout.transpose_sinking import moved, working_rank
from delegate.rules.registry import When
from delegate.rules.rewriter import rewritten

_FILTERS = {
    "CONV_2D": (0, 3, 1, 2),
    "DEPTHWISE_CONV_2D": (3, 0, 1, 2),
    "TRANSPOSE_CONV": (3, 0, 1, 2),
    "CONV_3D": (4, 3, 0, 1, 2),
}
_ON_IMAGES = {
    *_FILTERS,
    *("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH"),
    *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
}


class InOnnxLayout(Op):
    """An op whose operands are laid out as ONNX wants them."""

    op: Op

    @property
    def op_name(self) -> str:
        return self.op.op_name


class _LayoutAnchor(Op):
    """A copy that holds a tensor to its own layout."""

    name = "ANCHOR"


def in_onnx_layout(graph: Graph) -> Graph:
    """Wraps ops in transposes, and has the shared choice of layouts cancel all that it can.

    The graph's own transposes may stay in place or move. Each way is the better for some graphs.
    """
    if not any(map(_layouts_of, graph.steps)):
        return graph
    graph = _anchored(graph)
    in_place = _laid_out(graph)
    if not (_transposes(graph) and _transposes(in_place)):
        return in_place
    return min(in_place, _laid_out(_with_free_transposes(graph)), key=_transposes)


def _transposes(graph: Graph) -> int:
    return sum(isinstance(step.definition, Transpose) for step in graph.steps)


def _anchored(graph: Graph) -> Graph:
    """Where one reader needs a tensor in its own layout, the others share that, unless they lead
    to an op that wants another. Or a transformer's residual would keep the layout of the
    convolution before it, and be transposed again for each norm."""
    wanted_otherwise: set[Hashable] = set()
    leading: set[Hashable] = set()
    for step in reversed(graph.steps):
        passes_on = _takes_any_layout(step) and any(y.key in wanted_otherwise for y in step.outputs)
        if passes_on or step.op in _ON_IMAGES or isinstance(step.definition, Transpose):
            leading.add(step.id)
            wanted_otherwise.update(x.key for x in step.reads)
    anchors: dict[Hashable, Value] = {}
    steps = []
    for step in graph.steps:
        inputs = tuple(x and anchors.get(x.key, x) for x in step.inputs)
        steps.append(step if step.id in leading else replace(step, inputs=inputs))
        for y in step.outputs:
            readers = [reader for reader in graph.readers(y) if reader.id not in leading]
            if len(readers) > 1 and not all(map(_takes_any_layout, readers)):
                anchors[y.key] = Value(("anchored", y.key), y.operand)
                steps.append(Step(_LayoutAnchor(), (y,), (anchors[y.key],), origins=step.origins))
    return graph.with_steps(steps)


def _takes_any_layout(step: Step) -> bool:
    if isinstance(step.definition, ShapeOf):
        return True
    return moved(step, own_order(working_rank(step))) is not None


def _laid_out(graph: Graph) -> Graph:
    inputs = [Value(("input", i), x.operand) for i, x in enumerate(graph.input_values)]
    outputs = [Value(("output", i), x.operand) for i, x in enumerate(graph.output_values)]
    fragments = []
    for given, x in zip(inputs, graph.input_values, strict=True):
        origins = (graph.readers(x) or graph.steps)[0].origins
        fragments.append(Fragment(origins, (Operation(_LayoutAnchor(), (given,), (x,)),)))
    fragments += (Fragment(step.origins, tuple(with_transposes(step))) for step in graph.steps)
    for x, result in zip(graph.output_values, outputs, strict=True):
        origins = (graph.writer(x) or graph.steps[-1]).origins
        fragments.append(Fragment(origins, (Operation(_LayoutAnchor(), (x,), (result,)),)))
    steps = [
        Step.of(replace(step, definition=_as_a_copy(step.definition)), fragment.nodes)
        for fragment in Layouts(fragments).fragments
        for step in fragment.steps
    ]
    return rewritten(Graph.of(inputs, steps, outputs), When.TIDYING, When.FOLDING)


def _with_free_transposes(graph: Graph) -> Graph:
    """`Layouts` keeps an operation only for a transpose that writes a numbered tensor. The readers
    of one that may go take on its origins."""
    free: dict[Hashable, Value] = {}
    inherited: dict[Hashable, frozenset[int]] = {}
    steps = []
    for step in graph.steps:
        origins = step.origins.union(*(inherited.get(x.key, ()) for x in step.reads))
        steps.append(replace(step, origins=origins))
        if isinstance(step.definition, Transpose) and not step.reads[0].is_constant:
            (out,) = step.outputs
            inherited[out.key] = origins
            free[out.key] = Value(("free", out.key), out.operand)
    return graph.with_steps(steps).substituted(free)


def with_transposes(step: Operation[Value]) -> list[Operation[Value]]:
    """The step on operands in ONNX's layout, between the transposes that lead there and back."""
    if (layouts := _layouts_of(step)) is None:
        return [step]
    wanted, result = layouts
    steps = []
    inputs = list(step.inputs)
    for position, (x, order) in enumerate(zip(step.reads, wanted, strict=False)):
        if order != own_order(x.rank):
            inputs[position] = given = _arranged(x, order)
            if not x.is_constant:
                steps.append(_transposing(x, order, given))
    (out,) = step.outputs
    op = InOnnxLayout(op=step.definition)
    if result == own_order(out.rank):
        return [*steps, Operation(op, tuple(inputs), (out,))]
    y = Value(("computed", out.key), arranged(out.operand, result))
    return [*steps, Operation(op, tuple(inputs), (y,)), _transposing(y, inverse(result), out)]


def _layouts_of(step: Operation[Value]) -> tuple[list[Layout], Layout] | None:
    """ONNX's layouts of the leading inputs and of the output, if any differs from ours."""
    op = step.definition
    if isinstance(op, BatchMatMul) and (op.transpose_a or op.transpose_b):
        sides = zip(step.reads, (op.transpose_a, op.transpose_b), strict=False)
        orders = [
            _with_last_two_swapped(x.rank) if swap else own_order(x.rank) for x, swap in sides
        ]
        return orders, own_order(step.outputs[0].rank)
    if isinstance(op, LocalResponseNormalization) and step.reads[0].rank > 1:
        image = _with_channels_second(step.reads[0].rank, op.axis)
        return [image], image
    if step.op not in _ON_IMAGES:
        return None
    image = _with_channels_second(step.reads[0].rank, -1)
    return [image, _FILTERS[step.op]] if step.op in _FILTERS else [image], image


def _with_last_two_swapped(rank: int) -> Layout:
    return (*range(rank - 2), rank - 1, rank - 2)


def _with_channels_second(rank: int, axis: int) -> Layout:
    first, *rest = (other for other in range(rank) if other != axis % rank)
    return (first, axis % rank, *rest)


def _arranged(x: Value, order: Layout) -> Value:
    return Value(("arranged", x.key, order), arranged(replace(x.operand, data=x.data), order))


def _transposing(x: Value, order: Layout, result: Value) -> Operation[Value]:
    return Operation(Transpose(), (x, constant(order, np.int32)), (result,))


def _as_a_copy(op: Op) -> Op:
    return Squeeze(axes=()) if isinstance(op, _LayoutAnchor) else op
