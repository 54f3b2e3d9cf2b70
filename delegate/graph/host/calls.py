"""The shapes that a called graph is planned for, and those that it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from delegate.errors import OpError
from delegate.graph.graph import Graph
from delegate.graph.memo import memo
from delegate.graph.shape_inference import ShapeInference
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.ir.tensors import Array, DType
from delegate.ops.base import MOST_TRACED

Partial = tuple[Dim | None, ...]
"""A shape with None for each dim that does not follow from the arguments' shapes."""

_MOST_SUMMARIES = 256


@dataclass(frozen=True)
class CallResult:
    """One of a called graph's results."""

    dtype: DType
    shape: Partial
    data: Array | None = None
    """Its value, if that is a small constant."""
    cause: str | None = None
    """The unsupported node that hides its type, if one does."""


def parameter_shapes(graph: Graph, calls: Sequence[Sequence[Shape]]) -> dict[int, Shape]:
    """Shapes for a graph's arguments that cover all these calls, keeping what they share."""
    names: dict[tuple[Dim, ...], Dim] = {}

    def covering(*sizes: Dim) -> Dim:
        if isinstance(sizes[0], int) and len(set(sizes)) == 1:
            return sizes[0]
        return names.setdefault(sizes, dims.symbol(f"g{graph.index}_{len(names)}"))

    shapes = {}
    for index, *given in zip(graph.arguments, *calls, strict=True):
        if len({len(shape) for shape in given}) > 1:
            raise OpError(f"subgraph {graph.index} is called with arguments of different ranks")
        shapes[index] = tuple(map(covering, *given))
    return shapes


def results_of(graph: Graph, shapes: Sequence[Shape]) -> list[CallResult]:
    """What a graph gives for arguments of these shapes, in the caller's terms."""
    parameters = parameter_shapes(graph, [shapes])
    key = tuple(parameters.values())
    known = memo(graph).results
    if (results := known.get(key)) is None:  # or nested calls would multiply the work
        inference = ShapeInference.of(graph, parameters)
        if len(known) > _MOST_SUMMARIES:
            known.clear()
        results = known[key] = [_result(inference, index) for index in graph.results]
    pairs = (
        pair
        for own, given in zip(key, shapes, strict=True)
        for pair in zip(own, given, strict=True)
    )
    actual = {str(own): given for own, given in pairs if not isinstance(own, int)}

    def translated(dim: Dim) -> Dim | None:
        return dims.substitute(dim, actual) if dims.symbols(dim) <= actual.keys() else None

    return [replace(result, shape=tuple(map(translated, result.shape))) for result in results]


def _result(inference: ShapeInference, index: int) -> CallResult:
    tensor = inference.tensors[index]
    data = tensor.data if tensor.expected_size <= MOST_TRACED else None
    return CallResult(tensor.dtype, tensor.shape, data, inference.unknown_types.get(index))
