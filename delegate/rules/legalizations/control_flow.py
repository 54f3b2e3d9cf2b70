"""Puts host ops in TFLite's terms: IF, WHILE, resource variables, and calls that are inlined."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from delegate.errors import UnsupportedError
from delegate.graph.builder import Builder
from delegate.graph.fragment import Fragment
from delegate.graph.graph import Graph
from delegate.graph.host import control_flow, resources, state
from delegate.graph.host.base import HostOp
from delegate.graph.host.control_flow import Body
from delegate.graph.network import Control, Network, Traced
from delegate.graph.rewriting import compose, rewrite
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.model import Operation
from delegate.ir.tensors import Operand, TensorType
from delegate.ops import logic
from delegate.ops.indexing import Gather
from delegate.ops.rearranging import Reverse
from delegate.ops.shapes import Reshape, ShapeOf, Squeeze

_WHY = "control flow"
_HANDLE = Operand(TensorType(np.dtype(np.int32), ()))
Iteration = Callable[
    [Builder, Value, Sequence[Value], Sequence[Value]],
    tuple[Value | None, Sequence[Value], Sequence[Value]],
]
"""Takes the iteration's number, the carried values and the fixed ones. Gives whether to go on, the
new carried values, and a row for each stacked result."""


def call(emit: Builder, network: Network, arguments: Sequence[Value]) -> tuple[Value, ...]:
    types = tuple(x.type for x in network.outputs)
    op = Control(operator="CALL", types=types, graphs=(("", network),))
    return emit.insert(_WHY, op, *arguments)


def _network(
    nodes: frozenset[int], like: Sequence[Value], rule: Callable[..., Sequence[Value]]
) -> Network:
    inputs = tuple(Value(object(), Operand(x.type)) for x in like)
    fragment, outputs = compose(nodes, inputs, rule)
    return Network(inputs, outputs, (fragment,))


def loop(
    emit: Builder,
    count: Value,
    going: Value | None,
    carried: Sequence[Value],
    fixed: Sequence[Value],
    iteration: Iteration,
) -> tuple[Sequence[Value], list[Value]]:
    """Emits a WHILE. Gives the last carried values, and the stacked rows."""
    number, ends = emit.constant(0, count.dtype), 3 + len(carried)
    start = [number, count, going or emit.constant(True), *carried, *fixed]

    def rows(inner: Builder, *values: Value) -> Sequence[Value]:
        return iteration(inner, values[0], values[3:ends], values[ends:])[2]

    # Rows are stacked flat, beside their shape, which may be known only in the run. Each stack
    # begins with a zero, since a file cannot hold an empty constant.
    first = _network(emit.nodes, start, rows).outputs
    stacks = [emit.constant([0], row.dtype) for row in first]
    shapes = [emit.ints([0, *dims.static(row.shape)]) for row in first]

    def body(inner: Builder, *values: Value) -> list[Value]:
        same, stacked = values[ends : len(start)], values[len(start) :]
        go, new, added = iteration(inner, values[0], values[3:ends], same)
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

    open_stacks = [_open(emit, x, [0]) for x in stacks] + shapes
    graphs = {"condSubgraphIndex": condition, "bodySubgraphIndex": body}
    networks = tuple((f, _network(emit.nodes, start + open_stacks, r)) for f, r in graphs.items())
    changes = zip(start + open_stacks, networks[1][1].outputs, strict=True)
    types = tuple(
        _open(emit, x, [i for i, dim in enumerate(x.shape) if y.shape[i : i + 1] != (dim,)]).type
        for x, y in changes
    )
    op = Control(operator="WHILE", types=types, graphs=networks)
    results = emit.insert(_WHY, op, *start, *stacks, *shapes)
    stacked = []
    for at, row in enumerate(first, len(start)):
        is_known = dims.is_static(row.shape) and 0 not in row.shape
        shape = (-1, *row.shape) if is_known else results[at + len(first)]
        stacked.append(emit(Reshape(), emit.slice(results[at], 0, 1), shape))
    return results[3:ends], stacked


def _open(emit: Builder, x: Value, axes: Sequence[int]) -> Value:
    shape = (emit.env.unknown() if axis in axes else dim for axis, dim in enumerate(x.shape))
    return Value(object(), Operand(x.type.with_shape(shape)))


class HostTranslator:
    """`network_of` gives the network of a graph that is called."""

    def __init__(self, network_of: Callable[[Graph], Network]) -> None:
        self._network_of = network_of

    def translated(self, network: Network) -> Network:
        steps = [new for nodes, step in network for new in self._steps(nodes, step)]
        recalls = [(n, s) for n, s in network if isinstance(s.definition, state.Recall)]
        if recalls:  # these variables have first values
            first = Network((), (), ()).with_steps(
                assign for nodes, step in recalls for assign in _initialized(nodes, step)
            )
            op = Control(operator="CALL_ONCE", graphs=(("initSubgraphIndex", first),))
            steps.insert(0, (recalls[0][0], Operation(op, (), (Value(object(), _HANDLE),))))
        return network.with_steps(steps)

    def _steps(self, nodes: frozenset[int], step: Operation[Value]) -> Iterator[Traced]:
        op = step.definition
        if not isinstance(op, HostOp):
            yield nodes, step
        elif control := self._as_it_is(op):
            yield nodes, replace(step, definition=control)
        elif isinstance(op, state.Recall):
            yield (handle := _handle(nodes, op.variable))
            yield (
                nodes,
                Operation(Control(operator="READ_VARIABLE"), handle[1].outputs, step.outputs),
            )
        elif isinstance(op, state.Update):
            yield from _assigned(nodes, op.variable, step.reads[0])
            yield from self._rewritten(nodes, step, lambda emit, x: x)
        elif isinstance(op, control_flow.ControlFlow):
            yield from self._rewritten(nodes, step, self._control_flow)
        else:
            yield nodes, step

    @staticmethod
    def _rewritten(
        nodes: frozenset[int], step: Operation[Value], rule: Callable[..., Sequence[Value] | Value]
    ) -> Iterator[Traced]:
        try:
            fragment = rewrite(nodes, step, rule)
        except UnsupportedError:
            fragment = None
        steps = fragment.steps if isinstance(fragment, Fragment) else (step,)
        return ((nodes, new) for new in steps)

    def _as_it_is(self, op: HostOp) -> Control | None:
        if isinstance(op, resources.VarHandle):
            return Control(operator="VAR_HANDLE", variable=f"variable_{op.number}")
        if isinstance(op, resources.ReadVariable):
            return Control(operator="READ_VARIABLE")
        if isinstance(op, resources.AssignVariable):
            return Control(operator="ASSIGN_VARIABLE")
        if isinstance(op, control_flow.CallOnce):
            return self._calling("CALL_ONCE", initSubgraphIndex=op.body)
        if isinstance(op, control_flow.While):
            return self._calling("WHILE", condSubgraphIndex=op.condition, bodySubgraphIndex=op.body)
        if isinstance(op, control_flow.Call):
            return self._calling("CALL", body=op.body)
        return None

    def _calling(self, operator: str, **bodies: Body) -> Control:
        graphs = tuple((field, self._network_of(body.graph)) for field, body in bodies.items())
        return Control(operator=operator, graphs=graphs)

    def _call(
        self, body: Body, emit: Builder, own: Sequence[Value], inputs: Sequence[Value | None]
    ) -> tuple[Value, ...]:
        captured = filter(None, (inputs[position] for position in body.captures))
        return call(emit, self._network_of(body.graph), [*own, *captured])

    def _control_flow(self, emit: Builder, *inputs: Value | None) -> Sequence[Value]:
        op, given = emit.source, [x for x in inputs if x]
        if isinstance(op, control_flow.If):
            results = self._branch(op, emit, given)
        elif isinstance(op, control_flow.Loop):
            results = self._loop(op, emit, inputs)
        else:
            assert isinstance(op, control_flow.Scan)
            results = self._scan(op, emit, given)
        # The source's own types are the ones that shape inference has proved.
        for x, out in zip(results, emit.outputs, strict=True):
            x.operand = replace(x.operand, type=out.type)
        return results

    def _branch(self, op: control_flow.If, emit: Builder, inputs: list[Value]) -> Sequence[Value]:
        possible = [graph for graph, _ in op.calls([x.operand for x in inputs])]
        bodies = [body for body in (op.then, op.otherwise) if body.graph in possible]
        ranks = [y.rank for y in emit.outputs]
        fitting = [
            b for b in bodies if [y.rank for y in self._network_of(b.graph).outputs] == ranks
        ]
        if len(bodies := fitting or bodies) == 1:
            return self._call(bodies[0], emit, (), inputs)

        is_open = not all(dims.is_static(x.shape) for x in inputs)
        given = [emit.reshape(inputs[0], [1]), *inputs[1:]] if is_open else inputs[1:]

        def branch(body: Body) -> Network:
            def rule(inner: Builder, *values: Value) -> Sequence[Value]:
                return self._call(body, inner, (), [None, *values][-len(inputs) :])

            network = _network(emit.nodes, given, rule)
            return _prepared_late(emit.nodes, network) if is_open else network

        graphs = tuple(
            zip(("thenSubgraphIndex", "elseSubgraphIndex"), map(branch, bodies), strict=True)
        )
        types = tuple(x.type for x in emit.outputs)
        return emit.insert(
            _WHY, Control(operator="IF", types=types, graphs=graphs), inputs[0], *given
        )

    def _loop(
        self, op: control_flow.Loop, emit: Builder, inputs: Sequence[Value | None]
    ) -> Sequence[Value]:
        (most, going, *_), given = inputs, [x for x in inputs[2:] if x]
        shapes = self._network_of(op.body.graph).inputs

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
            _walked(emit, emit.move_axis(x, axis, 0), backwards)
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
            *(emit.move_axis(_walked(emit, x, back), 0, axis) for x, (axis, back) in walks),
        ]


def _prepared_late(nodes: frozenset[int], branch: Network) -> Network:
    """LiteRT prepares both branches of an IF, although one may not fit the shapes at hand. It stops
    at an operator whose shape depends on data, so the branch begins with one, on the condition."""
    condition = branch.inputs[0]
    kind = TensorType(np.dtype(np.int64), (dims.symbol("hits"), condition.rank))
    barrier = Operation(
        Control(operator="WHERE"), (condition,), (Value(object(), Operand(kind)),), _WHY
    )
    return branch.with_steps([(nodes, barrier), *branch])


def _walked(emit: Builder, x: Value, backwards: bool) -> Value:
    return emit(Reverse(), x, [0]) if backwards else x


def _handle(nodes: frozenset[int], name: str) -> Traced:
    op = Control(operator="VAR_HANDLE", variable=name)
    return nodes, Operation(op, (), (Value(object(), _HANDLE),))


def _assigned(nodes: frozenset[int], name: str, x: Value) -> list[Traced]:
    handle, done = _handle(nodes, name), Value(object(), _HANDLE)
    op = Control(operator="ASSIGN_VARIABLE")
    return [handle, (nodes, Operation(op, (*handle[1].outputs, x), (done,)))]


def _initialized(nodes: frozenset[int], step: Operation[Value]) -> list[Traced]:
    op = step.definition
    assert isinstance(op, state.Recall)
    return _assigned(nodes, op.variable, Value(object(), Operand.constant(op.initial)))


def inlined(network: Network) -> Network:
    """With each call replaced by the operations of the network that it calls."""
    steps: list[Traced] = []
    for nodes, step in network:
        op = step.definition
        if not (isinstance(op, Control) and op.operator == "CALL"):
            steps.append((nodes, step))
            continue
        callee, scope = inlined(op.graphs[0][1]), object()
        used = [x for _, inner in callee for x in (*inner.reads, *inner.outputs)]
        values = {x.key: Value((scope, x.key), x.operand) for x in (*used, *callee.outputs)}
        values.update(zip((x.key for x in callee.inputs), step.reads, strict=True))
        callee = callee.substituted(values)
        steps += callee
        for x, out in zip(callee.outputs, step.outputs, strict=True):
            steps.append((nodes, Operation(Squeeze(axes=()), (x,), (out,))))
    return network.with_steps(steps)
