"""Control flow: ops that run other graphs, and the shapes that come back from those."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from delegate.device.protocol import Reason
from delegate.errors import OpError
from delegate.host.growth import Growth
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.ir.graph import Graph, Node
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Array, DType, Operand
from delegate.ops.base import MOST_TRACED, Inputs
from delegate.passes.host_ops import HostContext, HostOp, is_stateful
from delegate.passes.shape_inference import ShapeInference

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
    cause: Node | None = None
    """The unsupported node that hides its type, if one does."""


class RankVariesError(OpError):
    """A valid model, but every tensor here has one rank."""


class ControlFlow(HostOp):
    reason = Reason("control_flow", "control flow runs on the host; its graphs are placed apart")

    @property
    def has_effects(self) -> bool:
        return any(map(is_stateful, self.callees))

    def argument_shapes(self, inputs: Inputs) -> Sequence[Shape]:
        return [operand.shape for operand in inputs if operand]

    def refusal(self, inputs: Inputs, outputs: Sequence[Operand]) -> str | None:
        with suppress(OpError):  # any other is raised when the shape rule runs in earnest
            try:
                self.infer(ShapeEnv(), *inputs)
            except RankVariesError as error:
                return f"{error}; dims may vary, but not ranks"
        return None


class Call(ControlFlow):
    graph: Graph

    @property
    def callees(self) -> Sequence[Graph]:
        return (self.graph,)

    def infer(self, env: ShapeEnv, *inputs: Operand) -> list[Shape]:
        return _filled(env, _result_shapes(self.graph, self.argument_shapes(inputs)))

    def run(self, context: HostContext, *inputs: Array) -> list[Array]:
        return context.call(self.graph, inputs)


class CallOnce(Call):
    """Runs its graph the first time that it is reached, and again after a reset."""

    def run(self, context: HostContext, *inputs: Array) -> list[Array]:
        if (key := ("called", self.graph.index)) not in context.variables:
            context.variables[key] = True
            context.call(self.graph, ())
        return []


class If(ControlFlow):
    """Input 0 picks the graph that the other inputs go to."""

    then: Graph
    otherwise: Graph

    @property
    def callees(self) -> Sequence[Graph]:
        return self.then, self.otherwise

    def argument_shapes(self, inputs: Inputs) -> Sequence[Shape]:
        return super().argument_shapes(inputs[1:])

    def infer(self, env: ShapeEnv, *inputs: Operand) -> list[Shape]:
        one, other = (_result_shapes(graph, self.argument_shapes(inputs)) for graph in self.callees)
        return _filled(env, [common(*pair, "branch") for pair in zip(one, other, strict=True)])

    def run(self, context: HostContext, condition: Array, *inputs: Array) -> list[Array]:
        return context.call(self.then if is_true(condition) else self.otherwise, inputs)


class While(ControlFlow):
    repeats = True
    condition: Graph
    body: Graph

    @property
    def callees(self) -> Sequence[Graph]:
        return self.condition, self.body

    def argument_shapes(self, inputs: Inputs) -> Sequence[Shape]:
        try:
            return [named(shape, f"loop{i}") for i, shape in enumerate(self._invariant(inputs))]
        except RankVariesError:  # the loop is refused, and its graphs are only reported
            return super().argument_shapes(inputs)

    def infer(self, env: ShapeEnv, *inputs: Operand) -> list[Shape]:
        _result_shapes(self.condition, self.argument_shapes(inputs))
        return _filled(env, self._invariant(inputs))

    def run(self, context: HostContext, *inputs: Array) -> Sequence[Array]:
        values: Sequence[Array] = inputs
        growth = Growth(values)
        while is_true(context.call(self.condition, values)[0]):
            context.count_iteration()
            growth.check(values)
            values = context.call(self.body, values)
        return values

    def _invariant(self, inputs: Inputs) -> list[Partial]:
        """What holds of the shapes after any number of iterations."""
        known: list[Partial] = list(super().argument_shapes(inputs))
        while True:
            before = [named(shape, f"loop{i}") for i, shape in enumerate(known)]
            after = _result_shapes(self.body, before)
            kept = [common(*pair, "iteration") for pair in zip(known, after, strict=True)]
            if kept == known:
                return known
            known = kept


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
    if (results := graph.summaries.get(key)) is None:  # or nested calls would multiply the work
        inference = ShapeInference(graph, parameters)
        if len(graph.summaries) > _MOST_SUMMARIES:
            graph.summaries.clear()
        results = graph.summaries[key] = [_result(inference, index) for index in graph.results]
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
    return CallResult(tensor.dtype, tensor.shape, data, inference.blind.get(index))


def _result_shapes(graph: Graph, shapes: Sequence[Shape]) -> list[Partial]:
    return [result.shape for result in results_of(graph, shapes)]


def common(a: Partial, b: Partial, what: str) -> Partial:
    if len(a) != len(b):
        raise RankVariesError(
            f"a tensor has rank {len(a)} in one {what} and rank {len(b)} in another"
        )
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))


def named(shape: Partial, prefix: str) -> Shape:
    return tuple(dims.symbol(f"{prefix}_{i}") if d is None else d for i, d in enumerate(shape))


def _filled(env: ShapeEnv, shapes: Sequence[Partial]) -> list[Shape]:
    return [tuple(env.unknown() if dim is None else dim for dim in shape) for shape in shapes]


def is_true(condition: Array) -> bool:
    if condition.size != 1:
        raise OpError(f"the condition has {condition.size} elements, not 1")
    return bool(condition.item())
