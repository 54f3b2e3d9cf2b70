"""Control flow: the ops that call other graphs.

A called graph takes its own arguments first, and then the tensors that it captures from its caller.
ONNX need not give their types, so the caller says them when its shapes are first inferred.
"""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Self

import numpy as np

from delegate.device.protocol import Reason
from delegate.errors import OpError, TooLargeError, UnsupportedError
from delegate.graph.graph import Graph
from delegate.graph.host.base import HostContext, HostOp, RankInDoubtError, is_stateful
from delegate.graph.host.calls import CallResult, Partial, results_of
from delegate.graph.host.growth import Growth
from delegate.graph.memo import memo
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.ir.shape_env import ShapeEnv, resolve_axis
from delegate.ir.tensors import (
    MAX_TENSOR_BYTES,
    Array,
    Operand,
    TensorType,
    check_shape,
    format_shape,
)
from delegate.ops.base import Inputs

_INT64 = np.dtype(np.int64)
_BOOL = np.dtype(bool)


@dataclass(frozen=True, eq=False)
class Body:
    graph: Graph
    captures: tuple[int, ...] = ()
    """The positions, among the caller's inputs, of the tensors that it captures."""

    def introduce(self, own: Sequence[TensorType], inputs: Inputs, pure: Collection[int]) -> None:
        """Gives the graph's arguments their types, and their values if those never change."""
        graph = self.graph
        captured = [
            replace(x, data=x.data if position in pure else None)
            for position in self.captures
            if (x := inputs[position])
        ]
        for index, given in zip(graph.arguments, [*map(Operand, own), *captured], strict=True):
            if index in graph.undeclared:
                name = graph.tensors[index].name
                memo(graph).arguments.setdefault(index, replace(given, name=name))

    def shapes(self, own: Sequence[Shape], inputs: Sequence[Operand | Array | None]) -> list[Shape]:
        return [*own, *(x.shape for i in self.captures if (x := inputs[i]) is not None)]

    def results(
        self, own: Sequence[Shape], inputs: Sequence[Operand | Array | None]
    ) -> list[CallResult]:
        results = results_of(self.graph, self.shapes(own, inputs))
        if cause := next((result.cause for result in results if result.cause), None):
            raise UnsupportedError(f"its results come from {cause}, which is unsupported")
        return results

    def call(
        self, context: HostContext, own: Sequence[Array], inputs: Sequence[Array]
    ) -> list[Array]:
        return context.call(self.graph, [*own, *(inputs[i] for i in self.captures)])


class RankVariesError(OpError):
    """A valid model, but every tensor here has one rank."""


class ControlFlow(HostOp):
    reason = Reason("control_flow", "control flow runs on the host; its graphs are placed apart")

    @property
    def has_effects(self) -> bool:
        return any(map(is_stateful, self.callees))

    def with_callees(self, change: Callable[[Graph], Graph]) -> Self:
        bodies: dict[str, Any] = {
            name: replace(body, graph=change(body.graph))
            for name, body in vars(self).items()
            if isinstance(body, Body)
        }
        return replace(self, **bodies)


class Call(ControlFlow):
    body: Body

    @property
    def callees(self) -> Sequence[Graph]:
        return (self.body.graph,)

    def calls(self, inputs: Inputs) -> Sequence[tuple[Graph, Sequence[Shape]]]:
        return [(self.body.graph, self.body.shapes((), inputs))]

    def results(self, env: ShapeEnv, inputs: Inputs, declared: Sequence[Operand]) -> list[Operand]:
        return _operands(env, self.body.results((), inputs), declared)

    def run(self, context: HostContext, *inputs: Array) -> list[Array]:
        return self.body.call(context, (), inputs)


class CallOnce(Call):
    """Runs its graph the first time that it is reached, and again after a reset."""

    def run(self, context: HostContext, *inputs: Array) -> list[Array]:
        if (key := ("called", self.body.graph.index)) not in context.variables:
            context.variables[key] = True
            super().run(context)
        return []


class If(ControlFlow):
    """Input 0 picks a graph. One that cannot take the shapes at hand fails only if it is picked."""

    then: Body
    otherwise: Body

    @property
    def callees(self) -> Sequence[Graph]:
        return self.then.graph, self.otherwise.graph

    def introduce(self, inputs: Inputs, pure: Collection[int]) -> None:
        for body in (self.then, self.otherwise):
            body.introduce((), inputs, pure)

    def calls(self, inputs: Inputs) -> Sequence[tuple[Graph, Sequence[Shape]]]:
        calls = []
        for body in self._possible(inputs):
            with suppress(OpError):
                results_of(body.graph, shapes := body.shapes((), inputs))
                calls.append((body.graph, shapes))
        return calls

    def results(self, env: ShapeEnv, inputs: Inputs, declared: Sequence[Operand]) -> list[Operand]:
        outcomes = []
        errors = []
        for body in self._possible(inputs):
            try:
                outcomes.append(body.results((), inputs))
            except OpError as error:
                errors.append(error)
        if not outcomes:
            raise errors[0]
        if len(outcomes) == 1:
            return _operands(env, outcomes[0], declared, certain=not errors)
        try:
            return _operands(
                env, [_either(a, b, "branch") for a, b in zip(*outcomes, strict=True)], declared
            )
        except RankVariesError as error:
            raise RankInDoubtError(
                f"{error}; if the condition follows from shapes, fix them with input_shapes",
                [_operands(env, outcome, declared) for outcome in outcomes],
            ) from None

    def run(self, context: HostContext, *inputs: Array) -> list[Array]:
        body = self.then if is_true(inputs[0]) else self.otherwise
        body.results((), inputs)  # a graph that fits no shapes has not been prepared
        return body.call(context, (), inputs)

    def _possible(self, inputs: Inputs) -> list[Body]:
        condition = inputs[0]
        if condition and condition.data is not None:
            return [self.then if is_true(condition.data) else self.otherwise]
        return [self.then, self.otherwise]


class _Repeating(ControlFlow):
    """Its graph gives the values that it carries on, and then those that are stacked."""

    repeats = True
    body: Body
    carried: int

    @property
    def callees(self) -> Sequence[Graph]:
        return (self.body.graph,)

    def arguments(self, inputs: Inputs) -> tuple[list[TensorType], slice]:
        """The graph's own arguments in the first iteration, and which of them are carried."""
        raise NotImplementedError

    def step(
        self, shapes: Sequence[Shape], inputs: Sequence[Operand | Array | None]
    ) -> list[CallResult]:
        return self.body.results(shapes, inputs)

    def introduce(self, inputs: Inputs, pure: Collection[int]) -> None:
        self.body.introduce(self.arguments(inputs)[0], inputs, pure)

    def calls(self, inputs: Inputs) -> Sequence[tuple[Graph, Sequence[Shape]]]:
        shapes = [tensor.shape for tensor in self.arguments(inputs)[0]]
        with suppress(UnsupportedError):  # the node is refused, and its graph is only reported
            shapes = self._settled(inputs)[0]
        return [(self.body.graph, self.body.shapes(shapes, inputs))]

    def _settled(self, inputs: Inputs) -> tuple[list[Shape], list[CallResult]]:
        """Shapes that cover the arguments of every iteration, and what holds of the results."""
        types, carried = self.arguments(inputs)
        shapes = [tensor.shape for tensor in types]
        known = [CallResult(tensor.dtype, tensor.shape) for tensor in types[carried]]
        own = f"loop{self.body.graph.index}"
        while True:
            shapes[carried] = [_named(r.shape, f"{own}_{i}") for i, r in enumerate(known)]
            after = self.step(shapes, inputs)
            try:
                kept = [_either(*pair, "iteration") for pair in zip(known, after, strict=False)]
            except RankVariesError as error:
                raise UnsupportedError(f"{error}; dims may vary, but not ranks") from None
            if kept == known:
                stacked = [replace(r, shape=_without(own, r.shape)) for r in after[len(kept) :]]
                return shapes, kept + stacked
            known = kept

    def _stacked(
        self, rows: Sequence[Sequence[Array]], shapes: Sequence[Shape], inputs: Sequence[Array]
    ) -> list[Array]:
        """What each iteration gave. If there was none, the shape rules tell the shapes."""
        if not rows:
            results = self.step(shapes, inputs)[self.carried :]
            return [np.zeros((0, *dims.static(d or 0 for d in r.shape)), r.dtype) for r in results]
        columns = list(zip(*rows, strict=True))
        for first, *others in columns:
            if other := next((x.shape for x in others if x.shape != first.shape), None):
                raise OpError(
                    f"one iteration gives {format_shape(first.shape)} and another"
                    f" {format_shape(other)}, which cannot be stacked"
                )
        return [np.stack(column) for column in columns]

    def _keep(self, rows: list[Sequence[Array]], row: Sequence[Array]) -> None:
        rows.append(row)
        for x in row:
            check_shape((len(rows), *x.shape), x.dtype)
        if len(rows) * sum(x.nbytes for x in row) > MAX_TENSOR_BYTES:
            raise TooLargeError(
                f"the tensors that it stacks are above the limit of {MAX_TENSOR_BYTES:,} bytes"
                " for all together"
            )


class While(_Repeating):
    """All its inputs are carried. A graph of its own decides before each iteration."""

    condition: Body

    @property
    def callees(self) -> Sequence[Graph]:
        return self.condition.graph, self.body.graph

    def arguments(self, inputs: Inputs) -> tuple[list[TensorType], slice]:
        return [x.type for x in inputs if x], slice(None)

    def calls(self, inputs: Inputs) -> Sequence[tuple[Graph, Sequence[Shape]]]:
        ((_, shapes),) = super().calls(inputs)
        return [(graph, shapes) for graph in self.callees]

    def results(self, env: ShapeEnv, inputs: Inputs, declared: Sequence[Operand]) -> list[Operand]:
        shapes, results = self._settled(inputs)
        self.condition.results(shapes, inputs)
        return _operands(env, results, declared)

    def run(self, context: HostContext, *inputs: Array) -> Sequence[Array]:
        values: Sequence[Array] = inputs
        growth = Growth(values)
        while is_true(self.condition.call(context, values, ())[0]):
            context.count_iteration()
            growth.check(values)
            values = self.body.call(context, values, ())
        return values


class Loop(_Repeating):
    """Its inputs are a count and a condition, either of which may be omitted, and the values."""

    counter_shapes: tuple[Shape, Shape]
    """How the graph takes the iteration's number and the condition: as scalars or as lists."""

    def arguments(self, inputs: Inputs) -> tuple[list[TensorType], slice]:
        counters = map(TensorType, (_INT64, _BOOL), self.counter_shapes)
        return [*counters, *(x.type for x in inputs[2 : 2 + self.carried] if x)], slice(2, None)

    def step(
        self, shapes: Sequence[Shape], inputs: Sequence[Operand | Array | None]
    ) -> list[CallResult]:
        return super().step(shapes, inputs)[1:]

    def results(self, env: ShapeEnv, inputs: Inputs, declared: Sequence[Operand]) -> list[Operand]:
        most, condition = inputs[:2]
        if most and most.dtype != _INT64:
            raise OpError(f"the count must be int64, but is {most.type}")
        results = self._settled(inputs)[1]
        length = env.unknown()
        if not condition and most and most.data is not None and most.data.size == 1:
            length = dims.maximum(most.data.item(), 0)
        stacked = (replace(r, shape=(length, *r.shape)) for r in results[self.carried :])
        return _operands(env, [*results[: self.carried], *stacked], declared)

    def run(self, context: HostContext, *inputs: Array) -> list[Array]:
        most, condition = inputs[:2]
        if most is not None and most.size != 1:
            raise OpError(f"the count has {most.size} elements, not 1")
        values = list(inputs[2 : 2 + self.carried])
        rows = list[Sequence[Array]]()
        number_shape, condition_shape = map(dims.static, self.counter_shapes)
        growth = Growth(values)
        length = math.inf if most is None else most.item()
        numbers = count() if most is None else range(most.item())
        for number in numbers:
            if inputs[1] is not None and not is_true(condition):
                break
            context.count_iteration()
            growth.check(values, length - number)
            counters = np.full(number_shape, number, _INT64), np.ones(condition_shape, _BOOL)
            condition, *results = self.body.call(context, [*counters, *values], inputs)
            values = results[: self.carried]
            self._keep(rows, results[self.carried :])
        shapes = [*self.counter_shapes, *(x.shape for x in values)]
        return values + self._stacked(rows, shapes, inputs)


Walk = tuple[int, bool]
"""An axis, and whether it is walked from its end."""


class Scan(_Repeating):
    """Its inputs are the carried values, and then tensors of which each iteration gets a slice."""

    reads: tuple[Walk, ...]
    writes: tuple[Walk, ...]

    def arguments(self, inputs: Inputs) -> tuple[list[TensorType], slice]:
        types = [x.type for x in inputs[: self.carried + len(self.reads)] if x]
        for position, (axis, _) in enumerate(self.reads, self.carried):
            shape = list(types[position].shape)
            del shape[resolve_axis(axis, len(shape))]
            types[position] = types[position].with_shape(shape)
        return types, slice(self.carried)

    def results(self, env: ShapeEnv, inputs: Inputs, declared: Sequence[Operand]) -> list[Operand]:
        results = self._settled(inputs)[1]
        pairs = zip(inputs[self.carried :], self.reads, strict=False)
        length, *others = (x.shape[axis] for x, (axis, _) in pairs if x)
        for other in others:
            length = env.same(length, other, "the lengths of the scanned inputs")
        for position, (axis, _) in enumerate(self.writes, self.carried):
            shape: list[Dim | None] = list(results[position].shape)
            shape.insert(resolve_axis(axis, len(shape) + 1), length)
            results[position] = replace(results[position], shape=tuple(shape))
        return _operands(env, results, declared)

    def run(self, context: HostContext, *inputs: Array) -> list[Array]:
        values = list(inputs[: self.carried])
        rows = list[Sequence[Array]]()
        scanned = [
            np.moveaxis(x, axis, 0)[:: -1 if backwards else 1]
            for x, (axis, backwards) in zip(inputs[self.carried :], self.reads, strict=False)
        ]
        if len({len(x) for x in scanned}) > 1:
            raise OpError("the scanned inputs differ in length")
        growth = Growth(values)
        length = len(scanned[0])
        for number in range(length):
            context.count_iteration()
            growth.check(values, length - number)
            results = self.body.call(context, [*values, *(x[number, ...] for x in scanned)], inputs)
            values = results[: self.carried]
            self._keep(rows, results[self.carried :])
        shapes = [*(x.shape for x in values), *(x.shape[1:] for x in scanned)]
        return values + [
            np.moveaxis(x[:: -1 if backwards else 1], 0, axis)
            for x, (axis, backwards) in zip(
                self._stacked(rows, shapes, inputs), self.writes, strict=True
            )
        ]


def _either(a: CallResult, b: CallResult, what: str) -> CallResult:
    if a.dtype != b.dtype:
        raise OpError(f"a tensor is {a.dtype} in one {what} and {b.dtype} in another")
    if len(a.shape) != len(b.shape):
        raise RankVariesError(
            f"a tensor has rank {len(a.shape)} in one {what} and rank {len(b.shape)} in another"
        )
    shape = (x if x == y else None for x, y in zip(a.shape, b.shape, strict=True))
    return CallResult(a.dtype, tuple(shape))


def _named(shape: Partial, prefix: str) -> Shape:
    return tuple(dims.symbol(f"{prefix}_{i}") if d is None else d for i, d in enumerate(shape))


def is_true(condition: Array) -> bool:
    if condition.size != 1:
        raise OpError(f"the condition has {condition.size} elements, not 1")
    return bool(condition.item())


def _without(prefix: str, shape: Partial) -> Partial:
    """The shape without the dims that change from one iteration to the next."""
    return tuple(
        None if d is None or any(s.startswith(f"{prefix}_") for s in dims.symbols(d)) else d
        for d in shape
    )


def _operands(
    env: ShapeEnv, results: Sequence[CallResult], declared: Sequence[Operand], certain: bool = False
) -> list[Operand]:
    return [
        Operand(
            TensorType(
                r.dtype,
                tuple(env.unknown() if d is None else d for d in r.shape),
                operand.type.quantization,
            ),
            r.data if certain else None,
            operand.name,
        )
        for r, operand in zip(results, declared, strict=True)
    ]
