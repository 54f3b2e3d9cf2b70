"""Replaces a graph's recurrent layers and WHILE loops by the operations of all their iterations."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from delegate.errors import OpError, UnsupportedError
from delegate.graph.graph import Graph, Step
from delegate.graph.host.base import HostOp
from delegate.graph.host.control_flow import While
from delegate.graph.host.resources import VarHandle
from delegate.graph.host.state import Recall, Update
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.tensors import Operand
from delegate.ops.recurrent import Svdf
from delegate.ops.recurrent_base import Recurrent
from delegate.ops.sequences import Sequential
from delegate.ops.shapes import Squeeze, View
from delegate.rules.legalizations.control_flow import HostTranslator
from delegate.rules.rewriter import rewritten
from delegate.rules.unrolling.layers import unroll_layer
from delegate.rules.unrolling.stacks import with_direct_stacks
from delegate.rules.unrolling.unroller import MOST_OPERATIONS, Repeated, Unroller, on_other_inputs


@dataclass(frozen=True)
class Unrolled:
    graph: Graph
    loops: Sequence[Step] = ()
    """Those that were unrolled."""
    left: Sequence[tuple[Step, str]] = ()
    """Those that could not be, each with the reason."""
    moved_state: bool = False
    """Whether some state has gone from variable tensors to resource variables."""


def is_loop(step: Step) -> bool:
    """Whether it is a WHILE, or a recurrent layer in float32."""
    if isinstance(step.definition, Sequential | Recurrent):
        return step.reads[0].dtype == np.float32
    return isinstance(step.definition, While)


def uses_variable_tensors(graph: Graph, step: Step) -> bool:
    variables = {x.key for x in graph.input_values[len(graph.arguments) :]}
    return any(x.key in variables for x in step.reads)


def unrolled(graph: Graph, is_wanted: Callable[[Step], bool]) -> Unrolled:
    """With those of its loops unrolled that are wanted and can be."""
    return _GraphUnrolling(graph).run(is_wanted)


class _GraphUnrolling:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._steps: list[Step] = []
        self._refined: dict[Hashable, Value] = {}
        """The tensors of which unrolling has shown more: their shapes, or their values."""
        self._first_values: dict[Hashable, Hashable] = {}
        self._room = MOST_OPERATIONS

    def run(self, is_wanted: Callable[[Step], bool]) -> Unrolled:
        loops, left = [], []
        for old in self._graph.steps:
            step = replace(old, inputs=tuple(x and self._refined.get(x.key, x) for x in old.inputs))
            if is_loop(step) and is_wanted(step):
                try:
                    self._unroll(step)
                except (UnsupportedError, OpError) as error:
                    left.append((step, str(error)))
                else:
                    loops.append(step)
                    continue
            self._keep(step)
        if not loops:
            return Unrolled(self._graph, left=left)
        outputs = (self._refined.get(y.key, y) for y in self._graph.output_values)
        graph = Graph.of(self._graph.input_values, self._steps, outputs, self._graph.variables)
        graph = self._with_state_in_its_roles(rewritten(with_direct_stacks(graph)))
        graph = _with_resource_variables(graph)
        return Unrolled(graph, loops, left, graph.variables < self._graph.variables)

    def _unroll(self, step: Step) -> None:
        graph = self._graph
        if uses_variable_tensors(graph, step) and any(
            isinstance(each.definition, VarHandle) for each in graph.steps
        ):
            raise UnsupportedError("the model has both variable tensors and resource variables")
        unroller = Unroller(step.origins, self._room)
        if isinstance(step.definition, While):
            results = unroller.while_loop(step.definition, step.reads)
        else:
            results = unroll_layer(unroller, graph, step)
        self._room = unroller.room
        self._first_values |= unroller.first_values
        self._steps += unroller.steps
        for x, old in zip(results, step.outputs, strict=True):
            y = self._in_place_of(old, x)
            if not y.is_constant:
                self._steps.append(Step(Squeeze(axes=()), (x,), (y,), origins=step.origins))

    def _keep(self, step: Step) -> None:
        if isinstance(step.definition, HostOp) or not any(
            x.key in self._refined for x in step.reads
        ):
            self._steps.append(step)
            return
        new, results = on_other_inputs(step, step.inputs)
        outputs = tuple(map(self._in_place_of, step.outputs, results))
        if new:
            self._steps.append(replace(new, outputs=outputs))

    def _in_place_of(self, old: Value, new: Value) -> Value:
        """`old` with what is known of `new`."""
        if new.data is None and (new.shape == old.shape or not dims.is_static(new.shape)):
            return old
        self._refined[old.key] = Value(old.key, Operand(new.type, new.data, old.operand.name))
        return self._refined[old.key]

    def _with_state_in_its_roles(self, graph: Graph) -> Graph:
        """A state that is given is then quantized as the one that is returned."""
        roles: dict[Hashable, Value] = {}
        for x in graph.values:
            if x.key in self._first_values and not x.is_constant:
                given = _before_views(graph, x)
                key = Repeated(self._first_values[x.key], -1 - len(roles))
                roles.setdefault(given.key, Value(key, given.operand))
        return graph.substituted(roles)


def _before_views(graph: Graph, x: Value) -> Value:
    while (writer := graph.writer(x)) and isinstance(writer.definition, View):
        x = writer.reads[0]
    return x


def _with_resource_variables(graph: Graph) -> Graph:
    """Only a recurrent op writes a variable tensor, so an unrolled one needs other variables."""
    inputs = list(graph.input_values[: len(graph.arguments)])
    outputs = list(graph.output_values[: len(graph.results)])
    recalls, updates = [], []
    pairs = zip(graph.input_values[len(inputs) :], graph.output_values[len(outputs) :], strict=True)
    for position, (old, new) in enumerate(pairs):
        writer = graph.writer(new)
        if writer is None or isinstance(writer.definition, Recurrent | Svdf):
            inputs.append(old)
            outputs.append(new)
            continue
        name, zeros = f"state_{position}", np.zeros(dims.static(old.shape), old.dtype)
        recall, update = Recall(variable=name, initial=zeros), Update(variable=name, initial=zeros)
        recalls.append(Step(recall, (), (old,), origins=writer.origins))
        unread = Value(object(), Operand(new.type))
        updates.append(Step(update, (new,), (unread,), origins=writer.origins))
    if not recalls:
        return graph
    steps = (*recalls, *graph.steps, *updates)
    graph = Graph.of(inputs, steps, outputs, graph.variables - len(recalls))
    return HostTranslator(lambda callee: callee).translated(graph)
