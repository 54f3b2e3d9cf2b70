"""Settles the shapes that each graph of a model is planned at."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from graphlib import TopologicalSorter

from delegate.errors import InputError, ModelError, OpError, TooLargeError
from delegate.graph.graph import Graph, Model
from delegate.graph.host.base import HostOp, callees_of
from delegate.graph.host.calls import parameter_shapes
from delegate.graph.liveness import live_nodes
from delegate.graph.shape_inference import ShapeInference
from delegate.ir import dims
from delegate.ir.dims import Shape
from delegate.ir.tensors import format_shape
from delegate.text import quoted

Shapes = Mapping[int, tuple[int, ...]]
"""By the index of an input tensor."""


@dataclass(frozen=True)
class Shaping:
    """The user's `input_shapes` and `max_shapes` for one graph."""

    fixed: Mapping[int, Shape] = field(default_factory=dict)
    largest: Shapes = field(default_factory=dict)


def infer_shapes(graph: Graph, shaping: Shaping, model_name: str) -> ShapeInference:
    """The graph on symbolic dims, with memory planned for the largest or the stored shapes."""
    try:
        inference = ShapeInference.solved(graph, shaping.fixed)
    except OpError as error:
        if shaping.fixed:
            raise InputError(
                f"{model_name} cannot take {_listed(graph, shaping.fixed)}: {error}"
            ) from None
        raise ModelError(f"{model_name}: {error}") from None
    sizes = _sizes(inference, {i: graph.tensors[i].expected_shape for i in graph.inputs})
    if shaping.largest:
        for index, shape in shaping.largest.items():
            tensor = inference.tensors[index]
            if any(
                isinstance(d, int) and d != dim for d, dim in zip(tensor.shape, shape, strict=True)
            ):
                raise InputError(
                    f"max_shapes: {quoted(tensor.name)} is {tensor.type}, so it cannot be"
                    f" {format_shape(shape)};"
                    " input_shapes resizes a static input"
                )
        sizes = _covering(inference, sizes | _sizes(inference, shaping.largest))
    inference.plan_for(sizes)
    return inference


def at_shapes(graph: Graph, shapes: Shapes, *, fold: bool = True) -> ShapeInference:
    """The graph for inputs of exactly these shapes."""
    try:
        return ShapeInference.of(graph, shapes, fold=fold)
    except OpError as error:
        raise InputError(f"the model cannot take {_listed(graph, shapes)}: {error}") from None


def at_stored_shapes(symbolic: ShapeInference) -> ShapeInference:
    """The graph at the shapes that its file stores.

    Converters store 1 for an unknown dim, which a model with windows or fixed reshapes may be
    unable to take. Then the unknown dims are rounded up and doubled until it can, and if
    possible until its windows leave no tensor empty.
    """
    graph = symbolic.graph
    if all(dims.is_static(symbolic.tensors[index].shape) for index in graph.inputs):
        return symbolic
    stored = _sizes(symbolic, {i: graph.tensors[i].expected_shape for i in graph.inputs})
    errors = []
    emptied: ShapeInference | None = None
    for doublings in range(11):
        sizes = {name: max(size, 2**doublings) for name, size in stored.items()}
        for candidate in (sizes, _rounded_up(symbolic, sizes)):
            try:
                inference = at_shapes(graph, symbolic.input_shapes(candidate))
            except InputError as error:
                errors.append(error)
                continue
            if not _has_emptied(inference, symbolic):
                return _with_stored_batch(inference, symbolic, candidate, stored)
            emptied = emptied or inference
    if emptied:
        return emptied
    raise InputError(f"{errors[0]}; give shapes that it can take with input_shapes")


def _has_emptied(inference: ShapeInference, symbolic: ShapeInference) -> bool:
    pairs = zip(inference.tensors, symbolic.tensors, strict=True)
    return any(0 in sized.shape and 0 not in free.shape for sized, free in pairs)


def _with_stored_batch(
    grown: ShapeInference, symbolic: ShapeInference, sizes: dict[str, int], stored: dict[str, int]
) -> ShapeInference:
    """Windows need larger images, but seldom more of them."""
    leading = (dim for i in symbolic.graph.inputs for dim in symbolic.tensors[i].shape[:1])
    batches = {name for dim in leading for name in dims.symbols(dim)}
    smaller = sizes | {name: size for name, size in stored.items() if name in batches}
    if smaller != sizes:
        with suppress(InputError):
            inference = at_shapes(symbolic.graph, symbolic.input_shapes(smaller))
            if not _has_emptied(inference, symbolic):
                return inference
    return grown


def _covering(symbolic: ShapeInference, sizes: dict[str, int]) -> dict[str, int]:
    """Memory is planned at shapes that the model takes, so bounds that are not such are raised."""
    try:
        ShapeInference.of(symbolic.graph, symbolic.input_shapes(sizes), fold=False)
    except TooLargeError as error:
        raise InputError(f"max_shapes: {error}") from None
    except OpError:
        larger = _rounded_up(symbolic, sizes)
        with suppress(OpError):
            ShapeInference.of(symbolic.graph, symbolic.input_shapes(larger), fold=False)
            return larger
    return sizes


def _rounded_up(symbolic: ShapeInference, sizes: dict[str, int]) -> dict[str, int]:
    """Sizes at which every division is exact, and unknowns that broadcast together are equal."""
    lengths = dict.fromkeys(dim for tensor in symbolic.tensors for dim in tensor.shape)
    steps = dict.fromkeys(sizes, 1)
    sizes = dict(sizes)
    for dim in lengths:
        for top, bottom in dims.calls(dim, operator.floordiv):
            if isinstance(bottom, int) and bottom > 0:
                for name in dims.symbols(top) & steps.keys():
                    steps[name] = math.lcm(steps[name], bottom)
    for dim in lengths:
        for parts in dims.calls(dim, dims.broadcast):
            names = [name for name in map(str, parts) if name in sizes]
            sizes |= dict.fromkeys(names, max((sizes[name] for name in names), default=0))
            steps |= dict.fromkeys(names, math.lcm(*(steps[name] for name in names)))
    return {name: -(-size // steps[name]) * steps[name] for name, size in sizes.items()}


def _sizes(inference: ShapeInference, shapes: Shapes) -> dict[str, int]:
    """For each unknown, the largest value that it needs for the inputs to reach these shapes."""
    sizes: dict[str, int] = {}
    for index, shape in shapes.items():
        for dim, length in zip(inference.tensors[index].shape, shape, strict=False):
            for name in dims.symbols(dim):
                value = dims.solve(dim - length, name)
                sizes[name] = max(
                    sizes.get(name, 0), value if isinstance(value, int) and value > 0 else 1
                )
    return sizes


def _listed(graph: Graph, shapes: Mapping[int, Shape]) -> str:
    return ", ".join(
        f"{quoted(graph.tensors[i].name)} as {format_shape(s)}" for i, s in shapes.items()
    )


def infer_all(model: Model, chosen: int, shaping: Shaping) -> dict[int, ShapeInference]:
    """By graph, in file order. `shaping` is for the `chosen` entry point."""
    entries = {0, *(signature.graph for signature in model.signatures.values())}
    callees = {g: {c for node in g.nodes for c in callees_of(node)} for g in model.graphs}
    calls: dict[int, list[list[Shape]]] = {}
    inferences = {}
    for graph in reversed(list(TopologicalSorter(callees).static_order())):
        own = shaping if graph.index == chosen else Shaping()
        if given := calls.get(graph.index):
            if graph.index in entries:
                given.append([own.fixed.get(i, graph.tensors[i].shape) for i in graph.arguments])
            try:
                own = Shaping(parameter_shapes(graph, given))
            except OpError as error:
                raise ModelError(f"{model.name}: {error}") from None
        elif graph.index not in entries:
            continue
        inference = infer_shapes(graph, own, model.name)
        inferences[graph.index] = inference
        if callees[graph]:
            for callee, shapes in _calls_made(inference):
                calls.setdefault(callee.index, []).append(list(shapes))
    return dict(sorted(inferences.items()))


def _calls_made(inference: ShapeInference) -> Iterator[tuple[Graph, Sequence[Shape]]]:
    """Each graph that a live node calls, with the shapes of its arguments."""
    for node in live_nodes(inference):
        op = node.operation.definition
        if not isinstance(op, HostOp):
            continue
        if node.id in inference.untyped:  # only the file's own shapes are known
            for callee in op.callees:
                yield callee, [callee.tensors[i].shape for i in callee.arguments]
        else:
            inputs, _ = node.operation.operands(inference.tensors)
            yield from op.calls(inputs)
