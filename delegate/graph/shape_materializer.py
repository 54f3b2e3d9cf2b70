"""Emits the ops that compute a symbolic dim, from tensors whose shapes or values hold it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from delegate.errors import UnsupportedError
from delegate.ir import dims
from delegate.ir.dims import Dim, Symbolic
from delegate.ops import elementwise
from delegate.ops.shapes import BroadcastArgs, ShapeOf

if TYPE_CHECKING:
    from delegate.graph.builder import Builder
    from delegate.graph.value import Value

_OPS: dict[Callable[..., Dim], type[elementwise.Pointwise]] = {
    operator.floordiv: elementwise.FloorDiv,
    dims.minimum: elementwise.Minimum,
    dims.maximum: elementwise.Maximum,
}


class ShapeMaterializer:
    def __init__(self, emit: Builder) -> None:
        self._emit = emit
        self.sources: list[Value] = []
        """The node's inputs, and then what has been emitted for it."""
        self._made: dict[Dim, Value] = {}
        self._shapes: dict[Value, Value] = {}

    def list_of(self, dim: Dim) -> Value:
        """An int32 list that holds this one dim."""
        if isinstance(dim, int):
            return self._emit.ints([dim])
        if dim not in self._made:
            self._made[dim] = self._found(dim) or self._computed(dim)
        return self._made[dim]

    def _places(self) -> Iterator[tuple[Dim, Value, int, bool]]:
        for x in self.sources:
            yield from ((dim, x, axis, True) for axis, dim in enumerate(x.shape))
            if not x.is_constant:
                yield from ((dim, x, i, False) for i, dim in enumerate(x.values or ()))

    def _found(self, dim: Dim) -> Value | None:
        """The dim, if one at hand is a whole multiple of it plus a constant."""
        options = [(fit, place) for own, *place in self._places() if (fit := dims.affine(own, dim))]
        if not options:
            return None
        (slope, offset), place = min(options, key=lambda option: option[0] != (1, 0))
        found = self._read(*place)  # type: ignore[arg-type]
        found = found - offset if offset else found
        return found if slope == 1 else self._emit(elementwise.FloorDiv(), found, [slope])

    def _read(self, x: Value, position: int, of_shape: bool) -> Value:
        emit = self._emit
        if of_shape and x not in self._shapes:
            self._shapes[x] = emit(ShapeOf(), x)
        listed = self._shapes[x] if of_shape else emit.cast(emit.reshape(x, [-1]), np.int32)
        return emit.slice(listed, 0, position, position + 1)

    def _computed(self, dim: Symbolic) -> Value:
        terms = dims.expanded(dim)
        if len(terms) > 1 or terms[0][0] != 1 or len(terms[0][1]) > 1:
            products = (
                reduce(operator.mul, map(self.list_of, [*factors, c] if c != 1 else factors or [1]))
                for c, factors in terms
            )
            total: Value = reduce(operator.add, products)
            return total
        function, arguments = dims.applied(dim)
        if function is None:
            raise UnsupportedError(f"the dim {dim} cannot be computed from the node's inputs")
        parts = map(self.list_of, arguments)
        if function in _OPS:
            return self._emit(_OPS[function](), *parts)
        return reduce(self._broadcast, parts)

    def _broadcast(self, a: Value, b: Value) -> Value:
        return self._emit(BroadcastArgs(), a, b)
