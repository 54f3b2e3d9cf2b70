"""Ops that read or update single elements or slices. Their negative indices count from the end."""

import math
from typing import Any, Literal

import numpy as np

from delegate.errors import OpError
from delegate.ir.dims import Shape
from delegate.ir.shape_env import ShapeEnv, need_rank, resolve_axis
from delegate.ir.tensors import MAX_RANK, Array, Operand
from delegate.ops.base import Op
from delegate.ops.elementwise import INTEGERS
from delegate.ops.indexing import need_within, row_numbers
from delegate.ops.signatures import Signatures

Combine = Literal["none", "add", "mul", "max", "min"]

_COMBINE: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


class GatherElements(Op, name="GATHER_ELEMENTS"):
    """Each index replaces its own coordinate on one axis."""

    index_inputs = (1,)
    signatures = Signatures("T index -> T", T="any")

    axis: int = 0

    def infer(self, env: ShapeEnv, x: Operand, indices: Operand) -> Shape:
        _check_elements(x, indices, self.axis)
        return indices.shape

    def compute(self, x: Array, indices: Array) -> Any:
        return x[_coordinates(x, indices, self.axis)]


class _Updating(Op):
    signatures = Signatures("T index T -> T", T=f"float|float64|bool|{INTEGERS}")

    combine: Combine = "none"

    def _update(self, out: Array, where: Any, updates: Array) -> None:
        if self.combine == "none":
            out[where] = updates
        else:
            _COMBINE[self.combine].at(out, where, updates)


class ScatterElements(_Updating, name="SCATTER_ELEMENTS"):
    """Replaces, or combines with, the elements that GATHER_ELEMENTS would read."""

    axis: int = 0

    def infer(self, env: ShapeEnv, x: Operand, indices: Operand, updates: Operand) -> Shape:
        _check_elements(x, indices, self.axis)
        env.same_shape(indices.shape, updates.shape, "the shapes of the indices and the updates")
        return x.shape

    def compute(self, x: Array, indices: Array, updates: Array) -> Array:
        self._update(out := x.copy(), _coordinates(x, indices, self.axis), updates)
        return out


class ScatterNdUpdate(_Updating, name="SCATTER_ND_UPDATE"):
    """Replaces, or combines with, the slices that GATHER_ND would read."""

    def infer(self, env: ShapeEnv, x: Operand, indices: Operand, updates: Operand) -> Shape:
        need_rank(indices, "the indices", 1, MAX_RANK)
        outer = indices.shape[:-1]
        if not 0 <= (depth := x.rank + len(outer) - updates.rank) <= x.rank:
            raise OpError(f"updates of {updates.type} do not fit {x.type}")
        env.same(indices.shape[-1], depth, "the numbers of coordinates given and needed")
        what = "the shape of the updates and the shape needed"
        env.same_shape(updates.shape, outer + x.shape[depth:], what)
        return x.shape

    def compute(self, x: Array, indices: Array, updates: Array) -> Array:
        depth = indices.shape[-1]
        rows = x.copy().reshape(math.prod(x.shape[:depth]), *x.shape[depth:])
        self._update(rows, row_numbers(indices, x.shape, from_end=True), updates)
        return rows.reshape(x.shape)


def _check_elements(x: Operand, indices: Operand, axis: int) -> None:
    need_rank(indices, "the indices", x.rank)
    along = resolve_axis(axis, x.rank)
    for position, (dim, count) in enumerate(zip(x.shape, indices.shape, strict=True)):
        if position != along and isinstance(spare := dim - count, int) and spare < 0:
            raise OpError(f"indices of {indices.type} reach outside {x.type} on axis {position}")


def _coordinates(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    need_within(indices, x.shape[axis], from_end=True)
    grid: list[Array] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = indices
    return tuple(grid)
