"""The operations emitted for a source node. There is no way to emit one without an origin."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import final

import numpy as np
import numpy.typing as npt

from delegate.ir.dims import Shape
from delegate.ir.graph import Node
from delegate.ir.layout import Layout
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Operand, Quantization, TensorType
from delegate.ops import Op
from delegate.passes.shape_inference import ShapeInference
from delegate.runtime import evaluate


@final
@dataclass(frozen=True, slots=True)
class Value:
    """A tensor during lowering. Values with equal keys are one; a graph's tensor has its index."""

    key: Hashable
    operand: Operand

    @property
    def type(self) -> TensorType:
        return self.operand.type


@dataclass(frozen=True, slots=True)
class Padded:
    """The key of a value with leading axes of 1. The builder reshapes only where two forms meet."""

    key: Hashable
    rank: int


@dataclass(frozen=True, slots=True)
class Reordered:
    """The key of a value with its axes in another order."""

    key: Hashable
    layout: Layout


@dataclass(frozen=True, slots=True)
class Step:
    op: Op
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...]
    inserted: str | None = None
    """Why the operation was added, if it is not the source node's own work."""


@dataclass(frozen=True, slots=True)
class Fragment:
    """One way to run some source nodes, usually one."""

    nodes: frozenset[int]
    steps: tuple[Step, ...]
    lowerings: tuple[str, ...] = ()
    """The names of those that made it, in the order that they were applied."""
    notes: tuple[str, ...] = ()
    """How its results can differ from the CPU path's. There are none if it is exact."""

    def __post_init__(self) -> None:
        if not self.nodes:
            raise ValueError("an operation must come from at least one source node")


def constant(
    data: npt.ArrayLike, dtype: npt.DTypeLike, quantization: Quantization | None = None
) -> Value:
    """Equal constants in a model are one operand."""
    array = np.array(data, dtype)
    array.flags.writeable = False
    key = (array.dtype, array.shape, array.tobytes(), quantization)
    return Value(key, Operand.constant(array, quantization))


def spelled(shape: Shape) -> Value | None:
    """The constant that makes a RESHAPE give this shape, if a single -1 can say what is unknown."""
    sizes = [dim if isinstance(dim, int) else -1 for dim in shape]
    is_clear = -1 not in sizes or (sizes.count(-1) == 1 and 0 not in sizes)
    return constant(sizes, np.int32) if is_clear else None


def relabelled(operand: Operand, quantization: Quantization | None) -> Operand:
    """The same stored values, with that quantization."""
    if operand.type.quantization == quantization:
        return operand
    return replace(operand, type=replace(operand.type, quantization=quantization))


def as_it_is(inference: ShapeInference, node: Node) -> Fragment:
    """The node's own op on its own tensors, or the ops that its decomposition gives."""
    operation, tensors = node.operation, inference.tensors

    def value(keyed: tuple[Hashable, Operand]) -> Value:
        key, operand = keyed
        if isinstance(key, int):
            return Value(key, relabelled(tensors[key], operand.type.quantization))
        return Value(key, inference.planned(operand))

    if node.id in inference.parts:
        steps = (
            Step(p.op, tuple(x and value(x) for x in p.inputs), tuple(map(value, p.outputs)))
            for p in inference.parts[node.id]
        )
        return Fragment(frozenset([node.id]), tuple(steps))
    inputs = tuple(None if i is None else Value(i, tensors[i]) for i in operation.inputs)
    outputs = tuple(Value(i, tensors[i]) for i in operation.outputs)
    return Fragment(frozenset([node.id]), (Step(operation.definition, inputs, outputs),))


class Emitter:
    """What a lowering rule emits through. It is bound to the step that the rule replaces, which is
    a source node's own or one that an earlier rule emitted for it."""

    def __init__(self, inference: ShapeInference, fragment: Fragment, step: Step) -> None:
        self._inference, self._position = inference, min(fragment.nodes)
        self._steps: list[Step] = []
        self._traced: dict[Hashable, Operand] = {}
        self.source, self.inputs, self.outputs = step.op, step.inputs, step.outputs
        self.note: str | None = None
        self.unmet: str | None = None

    def __call__(self, op: Op, *inputs: Value | None, like: TensorType | None = None) -> Value:
        """Emits an op with one output. Its type, shape aside, is `like` or the op's default."""
        (output,) = self._emit(op, inputs, (like,) if like else (), None)
        return output

    def several(self, op: Op, *inputs: Value, like: Sequence[TensorType]) -> tuple[Value, ...]:
        """Emits an op with an output for each of the types in `like`."""
        return self._emit(op, inputs, tuple(like), None)

    def source_on(
        self, *inputs: Value | None, outputs: tuple[Value, ...] | None = None
    ) -> tuple[Value, ...]:
        """Emits the source op on other inputs. It writes its own outputs, or forms of them."""
        self._steps.append(Step(self.source, inputs, outputs or self.outputs))
        return self.outputs

    def inexact(self, note: str) -> None:
        """Says that this use of the rule can differ from the CPU path, and by how much."""
        self.note = note

    def needs(self, what: str) -> None:
        """Says what the rule misses, before it returns None, where a change to the model helps."""
        self.unmet = what

    def insert(
        self, why: str, op: Op, *inputs: Value, like: TensorType | None = None
    ) -> tuple[Value, ...]:
        """Emits a conversion. Equal ones in a model are made once, and belong to all who asked."""
        return self._emit(op, inputs, (like,) if like else (), why)

    constant = staticmethod(constant)

    def fold(self, op: Op, x: Value, like: TensorType) -> Value:
        """Computes an op on a constant now, in place of emitting it."""
        (data,) = evaluate(op, [x.operand], [Operand(like)])
        return Value((op, x.key, like), Operand.constant(data, like.quantization, x.operand.name))

    def finish(self, results: Sequence[Value]) -> tuple[Step, ...]:
        """The steps, with `results`, which they must write, as the source's outputs."""
        renamed = {result.key: own for result, own in zip(results, self.outputs, strict=True)}
        return tuple(
            replace(
                step,
                inputs=tuple(value and renamed.get(value.key, value) for value in step.inputs),
                outputs=tuple(renamed.get(value.key, value) for value in step.outputs),
            )
            for step in self._steps
        )

    def _emit(
        self,
        op: Op,
        inputs: tuple[Value | None, ...],
        like: tuple[TensorType, ...],
        why: str | None,
    ) -> tuple[Value, ...]:
        operands = [value and self._traced.get(value.key, value.operand) for value in inputs]
        declared = [Operand(tensor) for tensor in like or op.output_types(*operands)]
        env = ShapeEnv()
        env.enter(self._position, declared)
        key = (op, like, *(value and value.key for value in inputs)) if why else object()
        outputs = []
        for position, result in enumerate(op.results(env, operands, declared)):
            outputs.append(Value((key, position), self._inference.planned(Operand(result.type))))
            self._traced[key, position] = result
        self._steps.append(Step(op, inputs, tuple(outputs), why))
        return tuple(outputs)
