"""Counts how often each graph of a model runs."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from graphlib import TopologicalSorter

from delegate.graph.graph import Graph, Node
from delegate.graph.host.base import HostOp
from delegate.graph.host.control_flow import CallOnce, Loop, Scan, While
from delegate.ir.tensors import Operand
from delegate.ops.elementwise import Add
from delegate.ops.logic import Less, LessEqual, LogicalAnd
from delegate.ops.shapes import Reshape, Squeeze
from delegate.planner.placement import Schedule


@dataclass(frozen=True)
class Repetition:
    node: Node
    trips: int | None
    """None if only the data can tell."""
    graphs: tuple[int, ...]


def run_counts(
    schedules: Mapping[int, Schedule], entry: int
) -> tuple[Counter[int], list[Repetition]]:
    """For each graph that a run may reach, once the session has been initialized, and the loops.

    Each branch counts as taken, and a loop of unknown length as one iteration.
    """
    calls: dict[int, list[tuple[Node, HostOp]]] = {}
    pending = [entry]
    while pending:
        if (index := pending.pop()) not in calls:
            calls[index] = list(_callers(schedules[index]))
            pending += (
                g.index for _, op in calls[index] for g in op.callees if g.index in schedules
            )
    callees = {
        index: {g.index for _, op in own for g in op.callees} & calls.keys()
        for index, own in calls.items()
    }
    runs = Counter({entry: 1})
    loops = []
    for index in reversed([*TopologicalSorter(callees).static_order()]):
        for node, op in calls[index]:
            # A branch that its constant condition rules out has no schedule.
            graphs = tuple(g.index for g in op.callees if g.index in calls)
            trips = _trips(op, node, schedules[index], schedules) if op.repeats else 1
            for graph in graphs:
                runs[graph] += runs[index] * (1 if trips is None else trips)
            if op.repeats:
                loops.append(Repetition(node, trips, graphs))
    return runs, loops


def _callers(schedule: Schedule) -> Iterator[tuple[Node, HostOp]]:
    for node in schedule.assembler.nodes:
        op = node.operation.definition
        if isinstance(op, HostOp) and op.callees and not isinstance(op, CallOnce):
            yield node, op


def _trips(
    op: HostOp, node: Node, caller: Schedule, schedules: Mapping[int, Schedule]
) -> int | None:
    tensors = caller.inference.tensors
    inputs = [None if i is None else tensors[i] for i in node.operation.inputs]
    if isinstance(op, Scan) and (scanned := inputs[op.carried]):
        length = scanned.shape[op.reads[0][0]]
        return length if isinstance(length, int) else None
    if isinstance(op, Loop) and (most := _number(inputs[0])) is not None:
        return (
            max(int(most), 0)
            if _never_breaks(inputs[1], schedules.get(op.body.graph.index))
            else None
        )
    if isinstance(op, While) and {g.index for g in op.callees} <= schedules.keys():
        return _counted(inputs, schedules[op.condition.graph.index], schedules[op.body.graph.index])
    return None


def _never_breaks(condition: Operand | None, body: Schedule | None) -> bool:
    """Exporters write a `while` as a Loop with a vast count, which only its condition ends."""
    if condition is None:
        return True
    if body is None or condition.data is None or not condition.data.all():
        return False
    graph = body.inference.graph
    answer = body.inference.tensors[graph.outputs[0]].data
    is_passed_on = _source(graph, graph.outputs[0]) == graph.arguments[1]
    return is_passed_on or (answer is not None and bool(answer.all()))


def _counted(inputs: list[Operand | None], condition: Schedule, body: Schedule) -> int | None:
    """The trips of a loop that adds a constant to a counter while that is below a constant."""

    def constant(schedule: Schedule, index: int) -> float | None:
        graph = schedule.inference.graph
        if index not in graph.arguments:
            return _number(schedule.inference.tensors[index])
        place = graph.arguments.index(index)
        carried = body.inference.graph
        return (
            _number(inputs[place])
            if _source(carried, carried.outputs[place]) == carried.arguments[place]
            else None
        )

    test = condition.inference.graph
    step = body.inference.graph
    bounds = []
    for node in _joined_tests(test):
        reads = [_source(test, index) for index in node.operation.reads]
        if isinstance(node.operation.definition, Less | LessEqual) and reads[0] in test.arguments:
            place = test.arguments.index(reads[0])
            update = _writer(step, _source(step, step.outputs[place]))
            if not update or not isinstance(update.operation.definition, Add):
                continue
            terms = [i for i in update.operation.reads if _source(step, i) != step.arguments[place]]
            first = _number(inputs[place])
            limit = constant(condition, reads[1])
            stride = constant(body, terms[0]) if len(terms) == 1 else None
            if first is not None and limit is not None and stride and stride > 0:
                span = (limit - first) / stride
                is_strict = isinstance(node.operation.definition, Less)
                bounds.append(math.ceil(span) if is_strict else math.floor(span) + 1)
    return max(min(bounds), 0) if bounds else None


def _joined_tests(condition: Graph) -> Iterator[Node]:
    """The nodes whose answers must all be true. A converter may join several with LOGICAL_AND."""
    wanted = {_source(condition, index) for index in condition.outputs[:1]}
    for node in reversed(condition.nodes):
        if wanted.isdisjoint(node.operation.outputs):
            continue
        if isinstance(node.operation.definition, LogicalAnd):
            wanted.update(_source(condition, index) for index in node.operation.reads)
        else:
            yield node


def _writer(graph: Graph, index: int) -> Node | None:
    return next((node for node in graph.nodes if index in node.operation.outputs), None)


def _source(graph: Graph, index: int) -> int:
    """The tensor that this one is only a copy of."""
    while (node := _writer(graph, index)) and (
        isinstance(node.operation.definition, Reshape | Squeeze) or node.op == "Identity"
    ):
        index = node.operation.reads[0]
    return index


def _number(x: Operand | None) -> float | None:
    if (
        x is None
        or x.data is None
        or x.data.size != 1
        or x.is_quantized
        or x.dtype.kind not in "iuf"
    ):
        return None
    value = x.data.item()
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
