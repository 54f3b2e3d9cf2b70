"""The tensors that the builder works with."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, final

import numpy as np
import numpy.typing as npt

from delegate.errors import UnsupportedError
from delegate.ir.dims import Shape
from delegate.ir.layout import Layout
from delegate.ir.tensors import Array, DType, Operand, Quantization, TensorType
from delegate.ops import elementwise, unary

if TYPE_CHECKING:
    from delegate.graph.builder import Builder


@final
class Value:
    """A tensor. Values with equal keys are the same tensor; that of a graph's tensor is its index.

    On a builder's values, `+ - * /` emit ops, and a number takes the tensor's type.
    """

    __slots__ = ("_builder", "_compute", "key", "operand", "stable")
    _builder: Builder

    def __init__(
        self,
        key: Hashable,
        operand: Operand,
        builder: Builder | None = None,
        *,
        stable: bool = False,
        compute: Callable[[], Array] | None = None,
    ) -> None:
        self.key = key
        self._compute = compute
        self.operand = operand
        """What shape rules see: the type, and the values if they are computed or traced."""
        self.stable = stable
        """Whether it is a constant whose key says what it holds, whatever the graph's shapes."""
        if builder:
            self._builder = builder

    @property
    def type(self) -> TensorType:
        return self.operand.type

    @property
    def shape(self) -> Shape:
        return self.operand.shape

    @property
    def rank(self) -> int:
        return self.operand.rank

    @property
    def dtype(self) -> DType:
        return self.operand.dtype

    @property
    def is_constant(self) -> bool:
        data = self.operand.data
        return self._compute is not None or (data is not None and data.dtype != object)

    @property
    def data(self) -> Array | None:
        """The values of a constant. One that the builder folds is computed when first needed."""
        if self._compute:
            self.operand = replace(self.operand, data=self._compute())
            self._compute = None
        return self.operand.data if self.is_constant else None

    @property
    def values(self) -> list[Any] | None:
        """The flat values, if constant or traced from shapes. Traced ones may be symbolic."""
        data = self.data if self.is_constant else self.operand.data
        return None if data is None else list(data.ravel().tolist())

    def need(self, what: str) -> Array:
        """The values of a tensor that is supported only as a constant."""
        if (data := self.data) is None:
            raise UnsupportedError(f"{what} must be a constant")
        return data

    def like(self, value: Value | float) -> Value:
        """A number as a scalar of this tensor's element type."""
        return value if isinstance(value, Value) else self._builder.constant(value, self.dtype)

    def __add__(self, other: Value | float) -> Value:
        return self._builder(elementwise.Add(), self, self.like(other))

    def __sub__(self, other: Value | float) -> Value:
        return self._builder(elementwise.Sub(), self, self.like(other))

    def __mul__(self, other: Value | float) -> Value:
        return self._builder(elementwise.Mul(), self, self.like(other))

    def __truediv__(self, other: Value | float) -> Value:
        return self._builder(elementwise.Div(), self, self.like(other))

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self._builder(unary.Neg(), self)

    __radd__ = __add__
    __rmul__ = __mul__


@dataclass(frozen=True, slots=True)
class Padded:
    """The key of a value with leading axes of 1. The linker reshapes only where two forms meet."""

    key: Hashable
    rank: int


@dataclass(frozen=True, slots=True)
class Reordered:
    """The key of a value with its axes in another order."""

    key: Hashable
    layout: Layout


def constant(
    data: npt.ArrayLike, dtype: npt.DTypeLike, quantization: Quantization | None = None
) -> Value:
    """Equal constants in a model are one operand."""
    array = np.array(data, dtype)
    array.flags.writeable = False
    key = (array.dtype, array.shape, array.tobytes(), quantization)
    return Value(key, Operand.constant(array, quantization), stable=True)


def reshape_target(shape: Shape) -> Value | None:
    """The constant that makes a RESHAPE give this shape, if a single -1 can say what is unknown."""
    sizes = [dim if isinstance(dim, int) else -1 for dim in shape]
    is_clear = -1 not in sizes or (sizes.count(-1) == 1 and 0 not in sizes)
    return constant(sizes, np.int32) if is_clear else None


def relabelled(operand: Operand, quantization: Quantization | None) -> Operand:
    """The same stored values, with that quantization."""
    if operand.type.quantization == quantization:
        return operand
    return replace(operand, type=replace(operand.type, quantization=quantization))
