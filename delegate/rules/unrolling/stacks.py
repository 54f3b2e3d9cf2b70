"""Joins the iterations' results straight into the tensors that are read.

A model stacks a result for each iteration, and may then reverse the stack, interleave it with
another, or take only its last row. Each element is numbered and followed through those moves. A
tensor that proves to consist of whole results is made from them, so that the moves go, and with
them the iterations that nothing needs.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from operator import mul

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.graph import Graph, Step
from delegate.graph.rewriting import compose
from delegate.graph.value import Value, constant
from delegate.ir import dims
from delegate.ir.tensors import Array, Operand, TensorType
from delegate.ops.joining import Pack
from delegate.ops.shapes import Reshape, View
from delegate.rules.unrolling.unroller import Repeated
from delegate.runtime import evaluate

_MOST_JOINED = 10
"""TFLite Micro concatenates no more tensors at once."""
_MOVES = (
    *("CONCATENATION", "DYNAMIC_UPDATE_SLICE", "GATHER", "PACK", "REVERSE_V2", "SLICE", "SPLIT"),
    *("SPLIT_V", "STRIDED_SLICE", "TRANSPOSE", "UNPACK"),
)
_NUMBERS = np.dtype(np.int64)


@dataclass(frozen=True)
class _ResultStack:
    """A tensor that is these results side by side, when it and they have that many rows."""

    results: tuple[Value, ...]
    rows: int


def with_direct_stacks(graph: Graph) -> Graph:
    tracer = _ElementTracer(graph)
    for step in graph.steps:
        tracer.follow(step)
    joined: dict[Hashable, Value] = {}
    steps: list[Step] = []
    for step in _needed(graph, tracer.stacks):
        if step.outputs and step.outputs[0].key in tracer.stacks:
            for y in step.outputs:
                steps += _stacking(y, tracer.stacks[y.key], tracer.origins[y.key], joined)
        else:
            steps.append(step)
    return graph.with_steps(steps)


def _needed(graph: Graph, stacks: dict[Hashable, _ResultStack]) -> list[Step]:
    """All the steps but those that write a stack which only other stacks are made from."""
    read = {x.key for x in graph.output_values}
    steps = []
    for step in reversed(graph.steps):
        if not _is_move(step):
            read.update(x.key for x in step.reads)
        elif read.isdisjoint(y.key for y in step.outputs):
            continue
        elif step.outputs[0].key in stacks:
            read.update(x.key for y in step.outputs for x in stacks[y.key].results)
        else:
            read.update(x.key for x in step.reads)
        steps.append(step)
    return steps[::-1]


def _is_move(step: Step) -> bool:
    if not (isinstance(step.definition, View) or step.op in _MOVES):
        return False
    return (
        step.attributes.get("activation", "NONE") == "NONE"
        and step.outputs[0].dtype == np.float32
        and all(x.dtype == np.float32 or x.is_constant for x in step.reads)
        and all(dims.is_static(x.shape) for x in (*step.reads, *step.outputs))
    )


class _ElementTracer:
    def __init__(self, graph: Graph) -> None:
        self.stacks: dict[Hashable, _ResultStack] = {}
        """By key, the tensors to make anew. A step has all its outputs here, or none."""
        self.origins: dict[Hashable, frozenset[int]] = {}
        """Of the moves that lead to each tensor."""
        self._numbers: dict[Hashable, Array] = {}
        """The number of each element. It is 0 for one that is from no iteration's result."""
        self._results: dict[int, Value] = {}
        """By the number of their first elements."""
        self._next = 1
        self._reads = Counter(x.key for step in graph.steps for x in step.reads)

    def follow(self, step: Step) -> None:
        if _is_move(step) and any(x.key in self._numbers for x in step.reads):
            self._follow_move(step)
        else:
            for y in step.outputs:
                self._number(y)
        for x in step.reads:
            self._reads[x.key] -= 1
            if not self._reads[x.key]:
                self._numbers.pop(x.key, None)

    def _number(self, y: Value) -> None:
        """Starts to follow a tensor, if it is an iteration's result."""
        if isinstance(y.key, Repeated) and y.dtype == np.float32 and dims.is_static(y.shape):
            size = y.operand.expected_size
            numbers = np.arange(self._next, self._next + size, dtype=_NUMBERS)
            self._numbers[y.key] = numbers.reshape(dims.static(y.shape))
            self._results[self._next] = y
            self._next += size

    def _follow_move(self, step: Step) -> None:
        is_of_results = not any(x.key in self.origins for x in step.reads)
        size = step.outputs[0].operand.expected_size
        if is_of_results and size < step.reads[0].operand.expected_size:
            for y in step.outputs:  # a part of a result is a result of its own
                self._number(y)
            return
        inputs = [x and self._numbered(x) for x in step.inputs]
        declared = [Operand(TensorType(_NUMBERS, y.shape)) for y in step.outputs]
        origins = step.origins.union(*(self.origins.get(x.key, ()) for x in step.reads))
        found = {}
        for y, numbers in zip(
            step.outputs, evaluate(step.definition, inputs, declared), strict=True
        ):
            self._numbers[y.key], self.origins[y.key] = numbers, origins
            if stack := self._stack(numbers):
                found[y.key] = stack
        is_direct = is_of_results and len(step.reads) <= _MOST_JOINED
        if len(found) == len(step.outputs) and not is_direct:
            self.stacks |= found

    def _numbered(self, x: Value) -> Operand:
        if x.dtype != np.float32:
            return x.operand
        if x.key in self._numbers:
            return Operand.constant(self._numbers[x.key])
        return Operand.constant(np.zeros(dims.static(x.shape), _NUMBERS))

    def _stack(self, numbers: Array) -> _ResultStack | None:
        if not (numbers.size and numbers.all()):
            return None
        for rows in dict.fromkeys(accumulate(numbers.shape[:-1], mul, initial=1)):
            if results := self._side_by_side(numbers.reshape(rows, -1)):
                return _ResultStack(tuple(results), rows)
        return None

    def _side_by_side(self, table: Array) -> list[Value] | None:
        results, column = [], 0
        while column < table.shape[1]:
            first = int(table[0, column])
            if (result := self._results.get(first)) is None:
                return None
            size = result.operand.expected_size
            part = table[:, column : column + size // len(table)]
            if not np.array_equal(part.ravel(), np.arange(first, first + size)):
                return None
            results.append(result)
            column += part.shape[1]
        return results


def _stacking(
    y: Value, stack: _ResultStack, origins: frozenset[int], joined: dict[Hashable, Value]
) -> list[Step]:
    """The steps that write `y`. `joined` has the stacks that have been made so far."""
    steps: list[Step] = []
    identity = stack.rows, *(x.key for x in stack.results)
    if len(stack.results) == 1:
        joined[identity] = stack.results[0]
    elif identity not in joined:
        fragment, (joined[identity],) = compose(origins, stack.results, partial(_join, stack.rows))
        steps += fragment.graph_steps
    shape = constant(dims.static(y.shape), np.int32)
    return [*steps, Step(Reshape(), (joined[identity], shape), (y,), origins=origins)]


def _join(rows: int, emit: Builder, *results: Value) -> list[Value]:
    parts = [emit.reshape(x, (rows, x.operand.expected_size // rows)) for x in results]
    if len({x.shape for x in parts}) == 1:  # a new axis keeps each dim short
        parts = [emit(Pack(axis=1), *group) for group in _groups(parts)]
    while len(parts) > 1:
        parts = [emit.concat(group, 1) for group in _groups(parts)]
    return parts


def _groups(parts: Sequence[Value]) -> list[Sequence[Value]]:
    return [parts[at : at + _MOST_JOINED] for at in range(0, len(parts), _MOST_JOINED)]
