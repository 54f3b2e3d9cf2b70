"""Puts host ops in TFLite's terms: IF, WHILE, resource variables, and calls that are inlined."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from delegate.errors import UnsupportedError
from delegate.graph.builder import Builder
from delegate.graph.graph import Graph, Step
from delegate.graph.host import control_flow, resources, state
from delegate.graph.host.control_flow import Body
from delegate.graph.rewriting import Patch, compose, rewrite
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.insertion import Insertion, Purpose
from delegate.ir.tensors import Operand, TensorType
from delegate.ops import logic
from delegate.ops.creation import Where
from delegate.ops.indexing import Gather
from delegate.ops.rearranging import Reverse
from delegate.ops.shapes import Reshape, ShapeOf, Squeeze

_HANDLE = Operand(TensorType(np.dtype(np.int32), ()))
Iteration = Callable[
    [Builder, Value, Sequence[Value], Sequence[Value]],
    tuple[Value | None, Sequence[Value], Sequence[Value]],
]
"""Takes the iteration's number, the carried values and the fixed ones. Gives whether to go on, the
new carried values, and a row for each stacked result."""


def _graph(
    nodes: frozenset[int], like: Sequence[Value], rule: Callable[..., Sequence[Value]]
) -> Graph:
    """A graph of what the rule emits, for inputs that have the types of `like`."""
    inputs = tuple(Value(object(), Operand(x.type)) for x in like)
    fragment, outputs = compose(nodes, inputs, rule)
    return Graph.of(inputs, fragment.graph_steps, outputs)


def loop(
    emit: Builder,
    count: Value,
    going: Value | None,
    carried: Sequence[Value],
    fixed: Sequence[Value],
    iteration: Iteration,
) -> tuple[Sequence[Value], list[Value]]:
    """Emits a WHILE. Gives the last carried values, and the stacked rows."""
    # The WHILE carries the number, the count, whether to go on, `carried`, `fixed` and the stacks.
    number = emit.constant(0, count.dtype)
    carried_end = 3 + len(carried)
    start = [number, count, going or emit.constant(True), *carried, *fixed]

    def rows(inner: Builder, *values: Value) -> Sequence[Value]:
        return iteration(inner, values[0], values[3:carried_end], values[carried_end:])[2]

    # Rows are stacked flat, beside their shape, which may be known only in the run. Each stack
    # begins with a zero, since a file cannot hold an empty constant.
    first = _graph(emit.nodes, start, rows).output_values
    stacks = [emit.constant([0], row.dtype) for row in first]
    shapes = [emit.ints([0, *dims.static(row.shape)]) for row in first]

    def body(inner: Builder, *values: Value) -> list[Value]:
        same = values[carried_end : len(start)]
        stacked = values[len(start) :]
        go, new, added = iteration(inner, values[0], values[3:carried_end], same)
        pairs = zip(stacked, added, strict=False)
        grown = [inner.concat([stack, inner.reshape(row, [-1])], 0) for stack, row in pairs]
        length = inner.reshape(inner.cast(values[0], np.int32) + 1, [1])
        measured = [
            inner.concat([length, inner(ShapeOf(), x)], 0) if x.rank else length for x in added
        ]
        go = inner.reshape(go, ()) if go and going else values[2]
        return [values[0] + 1, values[1], go, *new, *same, *grown, *measured]

    def condition(inner: Builder, *values: Value) -> list[Value]:
        is_early = inner(logic.Less(), values[0], values[1], like=bool)
        return [inner(logic.LogicalAnd(), is_early, values[2])]

    open_stacks = [_with_unknown_dims(emit, x, [0]) for x in stacks] + shapes
    test, step = (_graph(emit.nodes, start + open_stacks, rule) for rule in (condition, body))
    changes = zip(start + open_stacks, step.output_values, strict=True)
    types = [_carried_type(emit, before, after) for before, after in changes]
    op = control_flow.While(carried=len(types), condition=Body(test), body=Body(step))
    results = emit.control(op, [*start, *stacks, *shapes], types)
    stacked = []
    for at, row in enumerate(first, len(start)):
        is_known = dims.is_static(row.shape) and 0 not in row.shape
        shape = (-1, *row.shape) if is_known else results[at + len(first)]
        stacked.append(emit(Reshape(), emit.slice(results[at], 0, 1), shape))
    return results[3:carried_end], stacked


def _carried_type(emit: Builder, before: Value, after: Value) -> TensorType:
    """The type of a carried value. Any dim that an iteration changes is unknown."""
    changed = [i for i, dim in enumerate(before.shape) if after.shape[i : i + 1] != (dim,)]
    return _with_unknown_dims(emit, before, changed).type


def _with_unknown_dims(emit: Builder, x: Value, axes: Sequence[int]) -> Value:
    shape = (emit.env.unknown() if axis in axes else dim for axis, dim in enumerate(x.shape))
    return Value(object(), Operand(x.type.with_shape(shape)))


class HostTranslator:
    """Leaves only the host ops that TFLite has, and calls, which `inlined` removes."""

    def __init__(self, flat_graph: Callable[[Graph], Graph]) -> None:
        """`flat_graph` gives the translation of a graph that is called."""
        self._flat_graph = flat_graph
        self._variables: dict[str, int] = {}
        """The number of each variable that has a first value."""

    def translated(self, graph: Graph) -> Graph:
        steps = [new for step in graph.steps for new in self._steps(step)]
        recalls = [step for step in graph.steps if isinstance(step.definition, state.Recall)]
        if recalls:
            first_values = Graph.of(
                (), (new for step in recalls for new in self._initial_assignment(step)), ()
            )
            once = control_flow.CallOnce(body=Body(first_values))
            steps.insert(0, Step(once, (), (), origins=recalls[0].origins))
        return graph.with_steps(steps)

    def _steps(self, step: Step) -> Iterator[Step]:
        op = step.definition
        if isinstance(op, control_flow.Call | control_flow.While):
            yield replace(step, definition=op.with_callees(self._flat_graph))
        elif isinstance(op, state.Recall):
            handle = self._handle(step, op.variable)
            yield handle
            read = resources.ReadVariable(declared=op.initial.shape, candidates=())
            yield replace(step, definition=read, inputs=handle.outputs)
        elif isinstance(op, state.Update):
            yield from self._assignment(step, op.variable, step.reads[0])
            yield replace(step, definition=Squeeze(axes=()))
        elif isinstance(op, control_flow.ControlFlow):
            yield from self._lowered(step)
        else:
            yield step

    def _lowered(self, step: Step) -> list[Step]:
        with suppress(UnsupportedError):
            if isinstance(patch := rewrite(step.origins, step, self._control_flow), Patch):
                return [Step.of(new, step.origins) for new in patch.steps]
        return [step]

    def _handle(self, access: Step, name: str) -> Step:
        number = self._variables.setdefault(name, len(self._variables))
        op = resources.VarHandle(number=number, label=name)
        return Step(op, (), (Value(object(), _HANDLE),), origins=access.origins)

    def _assignment(self, access: Step, name: str, x: Value) -> list[Step]:
        handle = self._handle(access, name)
        assign = Step(resources.AssignVariable(), (*handle.outputs, x), (), origins=access.origins)
        return [handle, assign]

    def _initial_assignment(self, recall: Step) -> list[Step]:
        name, initial = (recall.attributes[key] for key in ("variable", "initial"))
        return self._assignment(recall, name, Value(object(), Operand.constant(initial)))

    def _call(
        self, body: Body, emit: Builder, own: Sequence[Value], inputs: Sequence[Value | None]
    ) -> tuple[Value, ...]:
        captured = filter(None, (inputs[position] for position in body.captures))
        arguments = [*own, *captured]
        graph = self._flat_graph(body.graph)
        op = control_flow.Call(body=Body(graph, tuple(range(len(arguments)))))
        return emit.control(op, arguments, [x.type for x in graph.output_values])

    def _control_flow(self, emit: Builder, *inputs: Value | None) -> Sequence[Value] | None:
        op = emit.source
        given = [x for x in inputs if x]
        if isinstance(op, control_flow.If):
            results = self._branch(op, emit, given)
        elif isinstance(op, control_flow.Loop):
            results = self._loop(op, emit, inputs)
        elif isinstance(op, control_flow.Scan):
            results = self._scan(op, emit, given)
        else:
            return None
        # The source's own types are the ones that shape inference has proved.
        for x, out in zip(results, emit.outputs, strict=True):
            x.operand = replace(x.operand, type=out.type)
        return results

    def _branch(self, op: control_flow.If, emit: Builder, inputs: list[Value]) -> Sequence[Value]:
        possible = [graph for graph, _ in op.calls([x.operand for x in inputs])]
        bodies = [body for body in (op.then, op.otherwise) if body.graph in possible]
        ranks = [y.rank for y in emit.outputs]
        fitting = [
            b for b in bodies if [y.rank for y in self._flat_graph(b.graph).output_values] == ranks
        ]
        bodies = fitting or bodies
        if len(bodies) == 1:
            return self._call(bodies[0], emit, (), inputs)

        is_open = not all(dims.is_static(x.shape) for x in inputs)
        given = [emit.reshape(inputs[0], [1]), *inputs[1:]] if is_open else inputs[1:]

        def branch(body: Body) -> Body:
            def rule(inner: Builder, *values: Value) -> Sequence[Value]:
                return self._call(body, inner, (), [None, *values][-len(inputs) :])

            graph = _graph(emit.nodes, given, rule)
            graph = _prepared_late(emit.nodes, graph) if is_open else graph
            return Body(graph, tuple(range(1, len(given) + 1)))

        then, otherwise = map(branch, bodies)
        types = [x.type for x in emit.outputs]
        return emit.control(
            control_flow.If(then=then, otherwise=otherwise), [inputs[0], *given], types
        )

    def _loop(
        self, op: control_flow.Loop, emit: Builder, inputs: Sequence[Value | None]
    ) -> Sequence[Value]:
        most, going = inputs[:2]
        given = [x for x in inputs[2:] if x]
        shapes = self._flat_graph(op.body.graph).input_values

        def iteration(
            inner: Builder, number: Value, carried: Sequence[Value], fixed: Sequence[Value]
        ) -> tuple[Value, Sequence[Value], Sequence[Value]]:
            yes = inner.constant(np.ones(dims.static(shapes[1].shape), bool))
            own = [inner.reshape(number, shapes[0].shape), yes, *carried]
            go, *results = self._call(op.body, inner, own, [*own, *fixed])
            return go, results[: op.carried], results[op.carried :]

        count = emit.reshape(most, ()) if most else emit.constant(2**63 - 1, np.int64)
        going = going and emit.reshape(going, ())
        last, stacked = loop(
            emit, count, going, given[: op.carried], given[op.carried :], iteration
        )
        return [*last, *stacked]

    def _scan(self, op: control_flow.Scan, emit: Builder, inputs: list[Value]) -> Sequence[Value]:
        scanned = [
            _in_direction(emit, emit.move_axis(x, axis, 0), backwards)
            for x, (axis, backwards) in zip(inputs[op.carried :], op.reads, strict=False)
        ]

        def iteration(
            inner: Builder, number: Value, carried: Sequence[Value], fixed: Sequence[Value]
        ) -> tuple[None, Sequence[Value], Sequence[Value]]:
            own = [*carried, *(inner(Gather(), x, number) for x in fixed[: len(scanned)])]
            results = self._call(op.body, inner, own, [*carried, *fixed])
            return None, results[: op.carried], results[op.carried :]

        fixed = [*scanned, *inputs[op.carried + len(scanned) :]]
        count = emit.ints(scanned[0].shape[0])
        last, stacked = loop(emit, count, None, inputs[: op.carried], fixed, iteration)
        walks = zip(stacked, op.writes, strict=True)
        return [
            *last,
            *(emit.move_axis(_in_direction(emit, x, back), 0, axis) for x, (axis, back) in walks),
        ]


def _prepared_late(nodes: frozenset[int], branch: Graph) -> Graph:
    """LiteRT prepares both branches of an IF, although one may not fit the shapes at hand. It stops
    at an operator whose shape depends on data, so the branch begins with one, on the condition."""
    condition = branch.input_values[0]
    kind = TensorType(np.dtype(np.int64), (dims.symbol("hits"), condition.rank))
    hits = Value(object(), Operand(kind))
    why = Insertion(Purpose.LATE_PREPARATION)
    barrier = Step(Where(), (condition,), (hits,), why, origins=nodes)
    return branch.with_steps([barrier, *branch.steps])


def _in_direction(emit: Builder, x: Value, backwards: bool) -> Value:
    return emit(Reverse(), x, [0]) if backwards else x


def inlined(graph: Graph) -> Graph:
    """The graph with each call replaced by the operations of the graph that it calls."""
    if not any(type(step.definition) is control_flow.Call for step in graph.steps):
        return graph
    steps: list[Step] = []
    for step in graph.steps:
        op = step.definition
        if type(op) is not control_flow.Call:
            steps.append(step)
            continue
        callee = inlined(op.body.graph)
        scope = object()
        values = {x.key: Value((scope, x.key), x.operand) for x in callee.values}
        values.update(zip((x.key for x in callee.input_values), step.reads, strict=True))
        callee = callee.substituted(values)
        steps += (replace(inner, id=(scope, inner.id)) for inner in callee.steps)
        for x, out in zip(callee.output_values, step.outputs, strict=True):
            steps.append(Step(Squeeze(axes=()), (x,), (out,), origins=step.origins))
    return graph.with_steps(steps)
