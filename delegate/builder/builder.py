"""What the decomposition of a composite op works with: tensors, and an emitter of vocabulary ops."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeAlias, final

import numpy as np
import numpy.typing as npt

from delegate.builder.shape_materializer import ShapeMaterializer
from delegate.errors import OpError, UnsupportedError
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.ir.shape_env import ShapeEnv, resolve_axis
from delegate.ir.tensors import Array, DType, Operand, Quantization, TensorType, format_shape
from delegate.ops import creation, elementwise, rearranging, shapes, unary
from delegate.ops.base import MOST_TRACED, Op
from delegate.ops.joining import Concatenation
from delegate.ops.quantization import Dequantize
from delegate.ops.slicing import StridedSlice
from delegate.runtime import evaluate
from delegate.runtime.budget import expected_bytes

FAR = 2**31 - 1
"""As an index of a slice, past the end of any axis."""


@final
class Tensor:
    """A tensor in a decomposition. `+ - * /` emit ops, and a number takes the tensor's type."""

    __slots__ = ("_compute", "_emit", "key", "known", "stable")

    def __init__(
        self,
        emit: Emit,
        key: Hashable,
        known: Operand,
        *,
        stable: bool = False,
        compute: Callable[[], Array] | None = None,
    ) -> None:
        self._emit, self.key, self._compute = emit, key, compute
        self.known = known
        """What shape rules see: the type, and the values if they are computed or traced."""
        self.stable = stable
        """Whether it is a constant whose key says what it holds, whatever the graph's shapes."""

    @property
    def type(self) -> TensorType:
        return self.known.type

    @property
    def shape(self) -> Shape:
        return self.known.shape

    @property
    def rank(self) -> int:
        return self.known.rank

    @property
    def dtype(self) -> DType:
        return self.known.dtype

    @property
    def is_constant(self) -> bool:
        data = self.known.data
        return self._compute is not None or (data is not None and data.dtype != object)

    @property
    def data(self) -> Array | None:
        """The values of a constant. One that the decomposition derives is computed when first needed."""
        if self._compute:
            self.known, self._compute = replace(self.known, data=self._compute()), None
        return self.known.data if self.is_constant else None

    @property
    def values(self) -> list[Any] | None:
        """The flat values, if constant or traced from shapes. Traced ones may be symbolic."""
        data = self.data if self.is_constant else self.known.data
        return None if data is None else list(data.ravel().tolist())

    def need(self, what: str) -> Array:
        """The values of a tensor that is supported only as a constant."""
        if (data := self.data) is None:
            raise UnsupportedError(f"{what} must be a constant")
        return data

    def like(self, value: Tensor | float) -> Tensor:
        """A number as a scalar of this tensor's element type."""
        return value if isinstance(value, Tensor) else self._emit.constant(value, self.dtype)

    def __add__(self, other: Tensor | float) -> Tensor:
        return self._emit(elementwise.Add(), self, self.like(other))

    def __sub__(self, other: Tensor | float) -> Tensor:
        return self._emit(elementwise.Sub(), self, self.like(other))

    def __mul__(self, other: Tensor | float) -> Tensor:
        return self._emit(elementwise.Mul(), self, self.like(other))

    def __truediv__(self, other: Tensor | float) -> Tensor:
        return self._emit(elementwise.Div(), self, self.like(other))

    def __rsub__(self, other: float) -> Tensor:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Tensor:
        return self.like(other) / self

    def __neg__(self) -> Tensor:
        return self._emit(unary.Neg(), self)

    __radd__, __rmul__ = __add__, __mul__


Given: TypeAlias = Tensor | Dim | Sequence[Dim] | None
"""An op's input. A dim or a list of them stands for an int32 tensor."""
Like: TypeAlias = TensorType | npt.DTypeLike


@dataclass(frozen=True, slots=True)
class Emitted:
    op: Op
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]


class Emit:
    """Bound to one source node. An op on constants is folded, and one without a kernel raises
    UnsupportedError. Ops that no output needs are dropped afterwards."""

    def __init__(
        self,
        node_id: int,
        env: ShapeEnv,
        declared: Sequence[TensorType],
        computed: Mapping[Hashable, Array],
        spend: Callable[[int], None],
    ) -> None:
        """`spend` is told the bytes of each constant that is folded, before it is computed."""
        self._spend = spend
        self.env = env
        self.declared = declared
        """The node's outputs as the file declares them. They may be placeholders."""
        self.emitted: list[Emitted] = []
        self.dequantized: list[TensorType] = []
        """The types of the constants whose DEQUANTIZE was folded."""
        self._node_id, self._computed, self._count = node_id, computed, 0
        self._materializer = ShapeMaterializer(self)

    def __call__(self, op: Op, *inputs: Given, like: Like | None = None) -> Tensor:
        """Emits an op with one output. Its type, shape aside, is `like` or the op's default."""
        (output,) = self.several(op, *inputs, like=() if like is None else (like,))
        return output

    def several(self, op: Op, *inputs: Given, like: Sequence[Like] = ()) -> tuple[Tensor, ...]:
        """Emits an op with an output for each of the types in `like`."""
        given = tuple(x if x is None or isinstance(x, Tensor) else self.ints(x) for x in inputs)
        steering = (*op.shape_inputs, *op.parameters)
        for position, x in enumerate(given):
            if x and x.is_constant and (position in steering or _is_small(x.shape)):
                x.need("it")
            if x and position in op.shape_inputs and not dims.is_static(x.shape):
                raise UnsupportedError(f"the rank of a {op.name} would depend on data")
        operands = [x and x.known for x in given]
        declared = [Operand(t) for t in list(map(_type, like)) or op.output_types(*operands)]
        if refusal := op.refusal(operands, declared):
            raise UnsupportedError(refusal)
        self.env.declare(declared)
        results = op.results(self.env, operands, declared)
        traced = [self._traced(result) for result in results]
        if all(traced):
            return tuple(filter(None, traced))
        if all(x.is_constant for x in given if x):
            if isinstance(op, Dequantize):
                self.dequantized += (x.type for x in given if x)
            return self._folded(op, given, results)
        outputs = tuple(self.tensor(self._new_key(), result) for result in results)
        self.emitted.append(Emitted(op, given, outputs))
        return tuple(constant or x for constant, x in zip(traced, outputs, strict=True))

    def tensor(self, key: Hashable, known: Operand, *, stable: bool = False) -> Tensor:
        """Takes in one of the node's inputs, or an op's result."""
        tensor = Tensor(self, key, known, stable=stable)
        self._materializer.sources.append(tensor)
        return tensor

    def close(self) -> None:
        """Its tensors refer back to it, and that cycle would keep weights for the collector."""
        del self._materializer, self.emitted

    def discard(self, x: Tensor) -> None:
        """For a result that only told its shape: measuring it would keep its op alive."""
        self._materializer.sources = [
            other for other in self._materializer.sources if other is not x
        ]

    def constant(
        self,
        data: npt.ArrayLike,
        dtype: npt.DTypeLike | None = None,
        quantization: Quantization | None = None,
    ) -> Tensor:
        with np.errstate(over="ignore"):
            array = np.asarray(data, dtype)
        operand = Operand.constant(array, quantization)
        if array.size > MOST_TRACED:
            return Tensor(self, self._new_key(), operand)
        key = (array.dtype, array.shape, array.tobytes(), quantization)
        return Tensor(self, key, operand, stable=True)

    def ints(self, values: Dim | Sequence[Dim], dtype: npt.DTypeLike = np.int32) -> Tensor:
        """A scalar or a list. Symbolic dims are computed from the shapes of nearby tensors."""
        if dims.is_static(values if isinstance(values, Sequence) else [values]):
            return self.constant(np.array(values, dtype))
        if isinstance(values, Sequence):
            return self.cast(self.concat([self._materializer.list_of(v) for v in values], 0), dtype)
        return self.reshape(self.ints([values], dtype), ())

    def counting(self, dim: Dim) -> Tensor:
        """0 to dim - 1, as int32."""
        return self(creation.Range(), 0, dim, 1)

    def cast(self, x: Tensor, dtype: npt.DTypeLike) -> Tensor:
        return x if x.dtype == dtype else self(unary.Cast(), x, like=dtype)

    def relabel(self, x: Tensor, quantization: Quantization | None) -> Tensor:
        """The same stored values, with another quantization or none. It is not an operation."""
        known = Operand(replace(x.type, quantization=quantization), x.data)
        key = (x.key, quantization) if x.is_constant else x.key
        return Tensor(self, key, known, stable=x.stable)

    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        """Dims may be symbolic, and one may be -1."""
        if (shape := tuple(shape)) == x.shape:
            return x
        unknown = [axis for axis, d in enumerate(shape) if d == -1 or not isinstance(d, int)]
        if len(unknown) == 1 and 0 not in shape:
            spelled = [-1 if axis in unknown else d for axis, d in enumerate(shape)]
            if -1 in shape or dims.product(shape) == dims.product(x.shape):
                return self._shaped(self(shapes.Reshape(), x, spelled), shape)
        if unknown and [d for d in shape if d != 1] == [d for d in x.shape if d != 1]:
            x = self.squeeze(x, [axis for axis, d in enumerate(x.shape) if d == 1])
            for axis in (axis for axis, d in enumerate(shape) if d == 1):
                x = self(shapes.ExpandDims(), x, axis)
            return x
        return self(shapes.Reshape(), x, shape)

    def squeeze(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return self(shapes.Squeeze(axes=tuple(axes)), x) if axes else x

    def without_axis(self, x: Tensor, axis: int) -> Tensor:
        """Drops an axis of dim 1."""
        return self.reshape(x, x.shape[:axis] + x.shape[axis + 1 :])

    def unsqueeze(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """The axes are positions in the result."""
        shape, rank = list(x.shape), x.rank + len(axes)
        if len(resolved := {resolve_axis(axis, rank) for axis in axes}) < len(axes):
            raise OpError(f"the axes {format_shape(axes)} name one axis twice")
        for axis in sorted(resolved):
            shape.insert(axis, 1)
        return self.reshape(x, shape)

    def transpose(self, x: Tensor, permutation: Sequence[int]) -> Tensor:
        if list(permutation) == list(range(x.rank)):
            return x
        return self(rearranging.Transpose(), x, permutation)

    def move_axis(self, x: Tensor, source: int, target: int) -> Tensor:
        """`move_axis(x, 1, -1)` puts the channels last, and `move_axis(x, -1, 1)` back."""
        order = list(range(x.rank))
        order.insert(resolve_axis(target, x.rank), order.pop(resolve_axis(source, x.rank)))
        return self.transpose(x, order)

    def broadcast(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        return x if tuple(shape) == x.shape else self(rearranging.BroadcastTo(), x, shape)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        axis = resolve_axis(axis, parts[0].rank)
        return parts[0] if len(parts) == 1 else self(Concatenation(axis=axis), *parts)

    def slice(self, x: Tensor, axis: int, start: Dim = 0, stop: Dim = FAR, step: int = 1) -> Tensor:
        """Python's slicing, on one axis."""
        axis = resolve_axis(axis, x.rank)
        if start == 0 and step == 1 and stop in (FAR, x.shape[axis]):
            return x
        begin, end, strides = (
            [own if i == axis else other for i in range(x.rank)]
            for own, other in ((start, 0), (stop, 0), (step, 1))
        )
        others = 2**x.rank - 1 - 2**axis
        return self(StridedSlice(begin_mask=others, end_mask=others), x, begin, end, strides)

    def copy(self, x: Tensor) -> Tensor:
        """A tensor of its own that is a view of `x`."""
        spelled = [d if isinstance(d, int) else -1 for d in x.shape]
        if -1 not in spelled or (spelled.count(-1) == 1 and 0 not in spelled):
            return self._shaped(self(shapes.Reshape(), x, spelled), x.shape)
        return self(shapes.Squeeze(axes=()), x)

    @staticmethod
    def _shaped(x: Tensor, shape: Shape) -> Tensor:
        """Keeps the decomposition's own expression for a dim that was sent as -1."""
        if -1 not in shape and not x.is_constant:
            x.known = replace(x.known, type=x.type.with_shape(shape))
        return x

    def _new_key(self) -> Hashable:
        self._count += 1
        return "inner", self._node_id, self._count

    def _traced(self, result: Operand) -> Tensor | None:
        if result.data is None or result.data.dtype == object:
            return None
        return self.constant(result.data, None, result.type.quantization)

    def _folded(
        self, op: Op, inputs: Sequence[Tensor | None], results: Sequence[Operand]
    ) -> tuple[Tensor, ...]:
        """Nothing is computed until it is needed, and nothing that the last expansion kept."""
        stable = all(x.stable for x in inputs if x)
        source = (op, *(x and x.key for x in inputs)) if stable else self._new_key()
        if not isinstance(op, rearranging.Transpose | shapes.View):
            self._spend(expected_bytes(results))

        @cache
        def compute() -> list[Array]:
            operands = [x and replace(x.known, data=x.data) for x in inputs]
            return _evaluate(op, operands, results)

        def output(position: int, result: Operand) -> Tensor:
            key = (source, position, result.dtype, result.type.quantization)
            data = self._computed.get(key) if stable else None
            if data is None and not dims.is_static(result.shape):
                data = compute()[position]
            if data is not None:
                known = Operand.constant(data, result.type.quantization)
                return Tensor(self, key, known, stable=stable)
            return Tensor(self, key, result, stable=stable, compute=lambda: compute()[position])

        return tuple(output(*numbered) for numbered in enumerate(results))


def _evaluate(op: Op, inputs: Sequence[Any], results: Sequence[Operand]) -> list[Array]:
    """A transposed or reshaped constant is a view where it can be, so weights are held once."""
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
