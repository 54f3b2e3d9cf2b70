"""The builder, through which converters, decompositions and lowerings emit operations."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias, cast

import numpy as np
import numpy.typing as npt

from delegate.errors import OpError, UnsupportedError
from delegate.graph.fragment import Fragment
from delegate.graph.matching import Matcher
from delegate.graph.shape_materializer import ShapeMaterializer
from delegate.graph.value import Padded, Value, constant, reshape_target
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.ir.insertion import Insertion, Purpose
from delegate.ir.model import Operation
from delegate.ir.shape_env import ShapeEnv, resolve_axis
from delegate.ir.tensors import Array, Operand, Quantization, TensorType, format_shape
from delegate.ops import creation, rearranging, shapes, unary
from delegate.ops.base import MOST_TRACED, Op
from delegate.ops.joining import Concatenation
from delegate.ops.quantization import Dequantize
from delegate.ops.slicing import StridedSlice
from delegate.runtime import evaluate
from delegate.runtime.budget import expected_bytes

if TYPE_CHECKING:  # Python 3.11's own TypeVar has no default
    from typing_extensions import TypeVar

    _Source = TypeVar("_Source", bound=Op, default=Op, covariant=True)
else:
    from typing import TypeVar

    _Source = TypeVar("_Source", bound=Op, covariant=True)

FAR = 2**31 - 1
"""As an index of a slice, past the end of any axis."""
_MOST_SHARED = 4096
"""Equal constants of at most this many elements are one operand."""

Given: TypeAlias = Value | Dim | Sequence[Dim] | None
"""An op's input. A dim or a list of them stands for an int32 tensor."""
Like: TypeAlias = TensorType | npt.DTypeLike


class Builder(Generic[_Source]):
    """Emits the operations that replace one `source` operation of some source `nodes`.

    A rule for one kind of op says so, as in `Builder[Gather]`, and gets `source` typed.

    An op on constants is folded, and one without a kernel raises UnsupportedError. `finish` drops
    the operations that no output needs, and names the nodes as the origin of the rest.

    A decomposition runs again at each shape. It passes the same `scope` each time, so that its keys
    repeat, and the constants that it has `computed` before. `spend` is told the bytes of each
    constant before it is folded.
    """

    def __init__(
        self,
        nodes: Iterable[int],
        source: Operation[Value],
        env: ShapeEnv,
        *,
        scope: Hashable = None,
        computed: Mapping[Hashable, Array] | None = None,
        spend: Callable[[int], None] | None = None,
        match: Matcher | None = None,
    ) -> None:
        self.nodes = frozenset(nodes)
        self._scope = object() if scope is None else scope
        self._computed = computed or {}
        self._spend = spend
        self._count = 0
        self._steps: list[Operation[Value]] = []
        self._materializer = ShapeMaterializer(self)
        self.env = env
        self.source = cast(_Source, source.definition)
        self.inserted = source.inserted
        """Why the source operation was added, if it is not a node's own work."""
        self.match = match or Matcher({}, {})
        """Finds the operations that write the inputs, for a rule that is given a whole graph."""
        self.inputs = tuple(x and self._own(x.key, x.operand, x.stable) for x in source.inputs)
        self.outputs = source.outputs
        self.dequantized: list[TensorType] = []
        """The types of the constants whose DEQUANTIZE was folded."""
        self.note: str | None = None
        self.unmet: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Breaks the cycle with its values, which would keep weights alive until a collection."""
        del self._materializer, self._steps, self.inputs

    def __call__(self, op: Op, *inputs: Given, like: Like | None = None) -> Value:
        """Emits an op with one output. Its type, shape aside, is `like` or the op's default."""
        (output,) = self.several(op, *inputs, like=() if like is None else (like,))
        return output

    def several(self, op: Op, *inputs: Given, like: Sequence[Like] = ()) -> tuple[Value, ...]:
        """Emits an op with an output for each of the types in `like`."""
        given = tuple(x if x is None or isinstance(x, Value) else self.ints(x) for x in inputs)
        results = self._inferred(op, given, like)
        traced = [self._traced(result) for result in results]
        if all(traced):
            return tuple(filter(None, traced))
        if op.folds and all(x.is_constant for x in given if x):
            if isinstance(op, Dequantize):
                self.dequantized += (x.type for x in given if x)
            return self._folded(op, given, results)
        outputs = tuple(self._own(self._new_key(), result) for result in results)
        self._steps.append(Operation(op, given, outputs))
        return tuple(known or x for known, x in zip(traced, outputs, strict=True))

    def insert(
        self,
        why: Purpose,
        op: Op,
        *inputs: Value,
        like: TensorType | None = None,
        details: tuple[object, ...] = (),
    ) -> tuple[Value, ...]:
        """Emits a conversion, even of a constant. Equal ones in a model are made once, and belong
        to all the nodes that asked."""
        key = (op, like, *(x.key for x in inputs))
        results = enumerate(self._inferred(op, inputs, (like,) if like else ()))
        outputs = tuple(self._own((key, i), Operand(result.type)) for i, result in results)
        self._steps.append(Operation(op, inputs, outputs, Insertion(why, details)))
        return outputs

    def control(
        self, op: Op, inputs: Sequence[Value], types: Sequence[TensorType]
    ) -> tuple[Value, ...]:
        """Emits an op that calls graphs, and whose results are known to have these types."""
        outputs = tuple(self._own(self._new_key(), Operand(kind)) for kind in types)
        self._steps.append(Operation(op, tuple(inputs), outputs, Insertion(Purpose.CONTROL_FLOW)))
        return outputs

    def in_place(self, op: Op, *inputs: Value | None) -> tuple[Value, ...]:
        """Emits an op that writes the source's own outputs."""
        self._steps.append(Operation(op, inputs, self.outputs))
        return self.outputs

    def writes(self, x: Value) -> bool:
        """Whether an operation that was emitted here writes it."""
        return any(y.key == x.key for step in self._steps for y in step.outputs)

    def source_on(
        self, *inputs: Value | None, outputs: tuple[Value, ...] | None = None
    ) -> tuple[Value, ...]:
        """Emits the source op on other inputs. It writes its own outputs, or forms of them."""
        self._steps.append(Operation(self.source, inputs, outputs or self.outputs))
        return self.outputs

    def inexact(self, note: str) -> None:
        """Says that the result can differ from the CPU path's, and by how much."""
        self.note = note

    def needs(self, what: str) -> None:
        """Says what the model would need for this lowering. Call it before returning None."""
        self.unmet = what

    def distinct(self, results: Iterable[Value]) -> list[Value]:
        """The results, with a copy in place of any that is an input or comes twice."""
        taken = {x.key for x in self.inputs if x}
        listed = []
        for x in results:
            listed.append(self.copy(x) if x.key in taken and not x.is_constant else x)
            taken.add(x.key)
        return listed

    def finish(self, results: Sequence[Value]) -> Fragment:
        """The operations that compute these `distinct` results, as the source's outputs."""
        pairs = zip(results, self.outputs, strict=True)
        keys = {x.key: out.key for x, out in pairs if not x.is_constant}
        needed = set(keys)
        steps = []
        for step in reversed(self._steps):
            if any(_unpadded(x) in needed for x in step.outputs):
                steps.append(step)
                needed.update(map(_unpadded, step.reads))

        def detached(x: Value) -> Value:
            if x.data is not None:
                return Value(x.key, x.operand, stable=x.stable)
            return Value(keys.get(x.key, x.key), Operand(x.type, None, x.operand.name))

        notes = (self.note,) if self.note else ()
        return Fragment(self.nodes, tuple(steps[::-1]), (), notes).with_values(detached)

    def discard(self, x: Value) -> None:
        """Keeps dims from being read off `x` at run time, so that its op can be dropped."""
        self._materializer.sources = [y for y in self._materializer.sources if y is not x]

    def constant(
        self,
        data: npt.ArrayLike,
        dtype: npt.DTypeLike | None = None,
        quantization: Quantization | None = None,
    ) -> Value:
        with np.errstate(over="ignore"):
            array = np.asarray(data, dtype)
        if array.size > _MOST_SHARED:
            return Value(self._new_key(), Operand.constant(array, quantization), self)
        shared = constant(array, array.dtype, quantization)
        return Value(shared.key, shared.operand, self, stable=True)

    def ints(self, values: Dim | Sequence[Dim], dtype: npt.DTypeLike = np.int32) -> Value:
        """A scalar or a list. Symbolic dims are computed from the shapes of nearby tensors."""
        if dims.is_static(values if isinstance(values, Sequence) else [values]):
            return self.constant(np.array(values, dtype))
        if isinstance(values, Sequence):
            return self.cast(self.concat([self._materializer.list_of(v) for v in values], 0), dtype)
        return self.reshape(self.ints([values], dtype), ())

    def counting(self, dim: Dim) -> Value:
        """0 to dim - 1, as int32."""
        return self(creation.Range(), 0, dim, 1)

    def cast(self, x: Value, dtype: npt.DTypeLike) -> Value:
        return x if x.dtype == dtype else self(unary.Cast(), x, like=dtype)

    def relabel(self, x: Value, quantization: Quantization | None) -> Value:
        """The same stored values, with another quantization or none. It is not an operation."""
        known = Operand(replace(x.type, quantization=quantization), x.data)
        key = (x.key, quantization) if x.is_constant else x.key
        return Value(key, known, self, stable=x.stable)

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        """Dims may be symbolic, and one may be -1."""
        shape = tuple(shape)
        if shape == x.shape:
            return x
        unknown = [axis for axis, d in enumerate(shape) if d == -1 or not isinstance(d, int)]
        if len(unknown) == 1 and 0 not in shape:
            target = [-1 if axis in unknown else d for axis, d in enumerate(shape)]
            if -1 in shape or dims.product(shape) == dims.product(x.shape):
                return self._shaped(self(shapes.Reshape(), x, target), shape)
        if unknown and [d for d in shape if d != 1] == [d for d in x.shape if d != 1]:
            x = self.squeeze(x, [axis for axis, d in enumerate(x.shape) if d == 1])
            for axis in (axis for axis, d in enumerate(shape) if d == 1):
                x = self(shapes.ExpandDims(), x, axis)
            return x
        return self(shapes.Reshape(), x, shape)

    def inserted_reshape(self, why: Purpose, x: Value, shape: Shape) -> Value:
        if x.shape == shape:
            return x
        return self.insert(why, shapes.Reshape(), x, reshape_target(shape) or self.ints(shape))[0]

    def squeeze(self, x: Value, axes: Sequence[int]) -> Value:
        return self(shapes.Squeeze(axes=tuple(axes)), x) if axes else x

    def without_axis(self, x: Value, axis: int) -> Value:
        """Drops an axis of dim 1."""
        return self.reshape(x, x.shape[:axis] + x.shape[axis + 1 :])

    def unsqueeze(self, x: Value, axes: Sequence[int]) -> Value:
        """The axes are positions in the result."""
        shape = list(x.shape)
        rank = x.rank + len(axes)
        if len(resolved := {resolve_axis(axis, rank) for axis in axes}) < len(axes):
            raise OpError(f"the axes {format_shape(axes)} name one axis twice")
        for axis in sorted(resolved):
            shape.insert(axis, 1)
        return self.reshape(x, shape)

    def transpose(self, x: Value, permutation: Sequence[int]) -> Value:
        if list(permutation) == list(range(x.rank)):
            return x
        return self(rearranging.Transpose(), x, permutation)

    def move_axis(self, x: Value, source: int, target: int) -> Value:
        """`move_axis(x, 1, -1)` puts the channels last, and `move_axis(x, -1, 1)` back."""
        order = list(range(x.rank))
        order.insert(resolve_axis(target, x.rank), order.pop(resolve_axis(source, x.rank)))
        return self.transpose(x, order)

    def broadcast(self, x: Value, shape: Sequence[Dim]) -> Value:
        return x if tuple(shape) == x.shape else self(rearranging.BroadcastTo(), x, shape)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        axis = resolve_axis(axis, parts[0].rank)
        return parts[0] if len(parts) == 1 else self(Concatenation(axis=axis), *parts)

    def slice(self, x: Value, axis: int, start: Dim = 0, stop: Dim = FAR, step: int = 1) -> Value:
        """Python's slicing, on one axis."""
        axis = resolve_axis(axis, x.rank)
        if start == 0 and step == 1 and stop in (FAR, x.shape[axis]):
            return x
        begin = [start if i == axis else 0 for i in range(x.rank)]
        end = [stop if i == axis else 0 for i in range(x.rank)]
        strides = [step if i == axis else 1 for i in range(x.rank)]
        others = 2**x.rank - 1 - 2**axis
        return self(StridedSlice(begin_mask=others, end_mask=others), x, begin, end, strides)

    def copy(self, x: Value) -> Value:
        """A tensor of its own that is a view of `x`."""
        if target := reshape_target(x.shape):
            return self._shaped(self(shapes.Reshape(), x, target), x.shape)
        return self(shapes.Squeeze(axes=()), x)

    @staticmethod
    def _shaped(x: Value, shape: Shape) -> Value:
        """Keeps the decomposition's own expression for a dim that was sent as -1."""
        if -1 not in shape and not x.is_constant:
            x.operand = replace(x.operand, type=x.type.with_shape(shape))
        return x

    def _own(self, key: Hashable, operand: Operand, stable: bool = False) -> Value:
        value = Value(key, operand, self, stable=stable)
        self._materializer.sources.append(value)
        return value

    def _new_key(self) -> Hashable:
        self._count += 1
        return "inner", self._scope, self._count

    def _inferred(
        self, op: Op, inputs: Sequence[Value | None], like: Sequence[Like]
    ) -> list[Operand]:
        steering = (*op.shape_inputs, *op.parameters)
        for position, x in enumerate(inputs):
            if x and x.is_constant and (position in steering or _is_small(x.shape)):
                x.need("it")  # computes a lazy constant, so that the shape rule sees its values
            if x and position in op.shape_inputs and not dims.is_static(x.shape):
                raise UnsupportedError(f"the rank of a {op.name} would depend on data")
        operands = [x and x.operand for x in inputs]
        types = list(map(_type, like)) or op.output_types(*operands)
        declared = [Operand(kind) for kind in types]
        if refusal := op.refusal(operands, declared):
            raise UnsupportedError(refusal)
        self.env.declare(declared)
        return op.results(self.env, operands, declared)

    def _traced(self, result: Operand) -> Value | None:
        if result.data is None or result.data.dtype == object:
            return None
        return self.constant(result.data, None, result.type.quantization)

    def _folded(
        self, op: Op, inputs: Sequence[Value | None], results: Sequence[Operand]
    ) -> tuple[Value, ...]:
        """The outputs of an op on constants. Each is computed lazily, unless it is `computed`."""
        stable = all(x.stable for x in inputs if x)
        source = (op, *(x and x.key for x in inputs)) if stable else self._new_key()
        if self._spend and not isinstance(op, rearranging.Transpose | shapes.View):
            self._spend(expected_bytes(results))

        @cache
        def compute() -> list[Array]:
            operands = [x and replace(x.operand, data=x.data) for x in inputs]
            return _evaluate(op, operands, results)

        def output(position: int, result: Operand) -> Value:
            key = (source, position, result.dtype, result.type.quantization)
            data = self._computed.get(key) if stable else None
            if data is None and not dims.is_static(result.shape):
                data = compute()[position]
            if data is not None:
                known = Operand.constant(data, result.type.quantization)
                return Value(key, known, self, stable=stable)
            return Value(key, result, self, stable=stable, compute=lambda: compute()[position])

        return tuple(output(*numbered) for numbered in enumerate(results))


def _evaluate(op: Op, inputs: Sequence[Any], results: Sequence[Operand]) -> list[Array]:
    """A transposed or reshaped constant is a view where it can be, so weights are not copied."""
    if isinstance(op, rearranging.Transpose):
        return [inputs[0].value.transpose(inputs[1].value.tolist())]
    if isinstance(op, shapes.View):
        return [inputs[0].value.reshape(results[0].shape)]
    arrays = evaluate(op, inputs, results)
    for array in arrays:
        array.flags.writeable = False
    return arrays


def _type(like: Like) -> TensorType:
    return like if isinstance(like, TensorType) else TensorType(np.dtype(like), ())


def _is_small(shape: Shape) -> bool:
    size = dims.product(shape)
    return isinstance(size, int) and size <= MOST_TRACED


def _unpadded(x: Value) -> Hashable:
    return x.key.key if isinstance(x.key, Padded) else x.key
