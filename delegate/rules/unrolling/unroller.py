"""Emits a loop's body once for each iteration, and folds what is constant in each."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from delegate.errors import UnsupportedError
from delegate.graph.builder import Builder
from delegate.graph.graph import Graph, Step
from delegate.graph.host.base import HostOp
from delegate.graph.host.control_flow import If, While, is_true
from delegate.graph.rewriting import compose
from delegate.graph.value import Value
from delegate.ir.tensors import Operand
from delegate.ops.elementwise import Add, Mul
from delegate.rules.legalizations.control_flow import inlined
from delegate.rules.registry import When
from delegate.rules.rewriter import rewritten

MOST_OPERATIONS = 20_000
"""In all of a model's unrolled loops, before folding. An LSTM takes 12 for each frame."""


@dataclass(frozen=True, slots=True)
class Repeated:
    """The key of a tensor, or the id of a step, that each iteration has its own copy of."""

    role: Hashable
    """The same in all the copies."""
    number: int


def role_of(key: Hashable) -> Hashable:
    return key.role if isinstance(key, Repeated) else key


class LoopBody:
    """A graph that is called repeatedly. All the calls share its constants."""

    def __init__(self, graph: Graph) -> None:
        scope = object()
        graph = rewritten(inlined(graph), When.TIDYING, When.FOLDING, When.BEFORE_QUANTIZING)
        own = {x.key: Value((scope, x.key), x.operand) for x in graph.values}
        self.graph = graph.substituted(own)


class Unroller:
    """Gathers the `steps` of one loop. Raises UnsupportedError if it cannot be unrolled."""

    def __init__(self, origins: frozenset[int], room: int) -> None:
        self.steps: list[Step] = []
        self.room = room
        """How many more operations may be unrolled."""
        self.first_values: dict[Hashable, Hashable] = {}
        """By the key of each state that the loop starts from, the role of the later states."""
        self._origins = origins
        self._numbers = count()
        self._results: dict[Hashable, Sequence[Value]] = {}
        self._bodies: dict[Graph, LoopBody] = {}

    def once(self, rule: Callable[..., Sequence[Value]], *inputs: Value) -> Sequence[Value]:
        """Emits operations that are outside the loop."""
        fragment, outputs = compose(self._origins, inputs, rule)
        self.steps += fragment.graph_steps
        return outputs

    def body(self, rule: Callable[..., Sequence[Value]], *like: Value) -> LoopBody:
        """What the rule emits, for inputs that have the types of `like`."""
        inputs = [Value(object(), Operand(x.type)) for x in like]
        fragment, outputs = compose(self._origins, inputs, rule)
        return LoopBody(Graph.of(inputs, fragment.graph_steps, outputs))

    def call(self, body: LoopBody, arguments: Sequence[Value]) -> list[Value]:
        graph = body.graph
        self.need_room(max(len(graph.steps), 1))
        self.room -= max(len(graph.steps), 1)
        values = {x.key: given for x, given in zip(graph.input_values, arguments, strict=True)}
        for step in graph.steps:
            inputs = [x and values.get(x.key, x) for x in step.inputs]
            # What no iteration changes is thus computed only once.
            use = (step.id, *(x and x.key for x in inputs))
            if use not in self._results:
                self._results[use] = self._iteration_of(step, inputs)
            values.update(zip((y.key for y in step.outputs), self._results[use], strict=True))
        return [values.get(x.key, x) for x in graph.output_values]

    def need_room(self, operations: int) -> None:
        if operations > self.room:
            raise UnsupportedError(
                f"the model's loops would pass the limit of {MOST_OPERATIONS:,} operations;"
                " give it fewer frames in each run, with the state as inputs and outputs"
            )

    def while_loop(self, op: While, values: Sequence[Value]) -> Sequence[Value]:
        condition, body = self._callee(op.condition.graph), self._callee(op.body.graph)
        while _decided(self.call(condition, values)[0], "how often it runs"):
            values = self.call(body, values)
        return values

    def _callee(self, graph: Graph) -> LoopBody:
        if graph not in self._bodies:
            self._bodies[graph] = LoopBody(graph)
        return self._bodies[graph]

    def _iteration_of(self, step: Step, inputs: Sequence[Value | None]) -> Sequence[Value]:
        op = step.definition
        reads = [x for x in inputs if x]
        if isinstance(op, While):
            return self.while_loop(op, reads)
        if isinstance(op, If):
            branch = op.then if _decided(reads[0], "a branch in it") else op.otherwise
            return self.call(self._callee(branch.graph), [reads[i] for i in branch.captures])
        if isinstance(op, HostOp):
            raise UnsupportedError("it has a node that only the host can run")
        if result := _with_zeros(step, reads):
            return [result]
        new, results = on_other_inputs(step, inputs)
        if new is None:
            return results
        number = next(self._numbers)
        own = {
            y.key: Value(Repeated(old.key, number), y.operand)
            for y, old in zip(results, step.outputs, strict=True)
        }
        outputs = tuple(own.get(y.key, y) for y in new.outputs)
        origins = step.origins | self._origins
        self.steps.append(
            replace(new, outputs=outputs, origins=origins, id=Repeated(step.outputs[0].key, number))
        )
        return [y if y.is_constant else own[y.key] for y in results]


def on_other_inputs(
    step: Step, inputs: Sequence[Value | None]
) -> tuple[Step | None, Sequence[Value]]:
    """The step with the shapes that those inputs give it, and its results. There is no step if
    all of them are constants."""
    types = [y.type.with_shape(()) for y in step.outputs]

    def rule(emit: Builder, *reads: Value) -> Sequence[Value]:
        given = iter(reads)
        return emit.several(step.definition, *(x and next(given) for x in inputs), like=types)

    fragment, results = compose(step.origins, [x for x in inputs if x], rule)
    if not fragment.steps:
        return None, [Value(object(), y.operand) for y in results]
    return replace(step, inputs=tuple(inputs), outputs=fragment.steps[-1].outputs), results


def _decided(condition: Value, what: str) -> bool:
    if condition.data is None:
        raise UnsupportedError(f"the data decides {what}")
    return is_true(condition.data)


def _with_zeros(step: Step, reads: Sequence[Value]) -> Value | None:
    """The result of adding zeros or multiplying by them, as where a state starts from 0."""
    op = step.definition
    if not isinstance(op, Add | Mul) or op.activation != "NONE":
        return None
    for zeros, other in (reads, reads[::-1]):
        if zeros.data is None or zeros.data.any() or other.dtype != np.float32:
            continue
        if zeros.type == other.type:
            return other if isinstance(op, Add) else zeros
    return None
