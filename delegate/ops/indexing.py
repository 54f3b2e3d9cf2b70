"""Ops that read or write the elements that a tensor of indices names."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from delegate.errors import OpError
from delegate.ir import dims
from delegate.ir.dims import Shape
from delegate.ir.shape_env import ShapeEnv, need_rank, resolve_axis
from delegate.ir.tensors import MAX_RANK, Array, Operand, TensorType
from delegate.kernels import plain
from delegate.kernels.context import BindContext, Kernel, PrepareContext
from delegate.kernels.linear import is_signed_in_disguise
from delegate.kernels.working import to_declared
from delegate.ops.base import MOST_TRACED, Movement, Op
from delegate.ops.copying import listed_shape, need_one
from delegate.ops.signatures import Signatures


class _Reading(Movement):
    """An op that reads no more of input 0 than it writes."""

    traces = False

    def work(self, prep: PrepareContext) -> int:
        return prep.out.expected_size


class Gather(_Reading, name="GATHER"):
    """Takes indices along an axis. The first `batch_dims` axes of both inputs go together."""

    moves_data = True
    signatures = Signatures("T index|int16 -> T", T="any")

    index_inputs = (1,)

    axis: int = 0
    batch_dims: int = 0
    from_end: bool = False
    """Whether a negative index counts from the end. Otherwise it is an error."""

    def infer(self, env: ShapeEnv, x: Operand, indices: Operand) -> Shape:
        axis, shared = self._axes(x.rank, indices.rank)
        batch = env.same_shape(x.shape[:shared], indices.shape[:shared], "the batch dims")
        known = indices.data
        if known is not None and known.dtype != object and isinstance(n := x.shape[axis], int):
            need_within(known, n, self.from_end)
        return (*batch, *x.shape[shared:axis], *indices.shape[shared:], *x.shape[axis + 1 :])

    def trace(self, *inputs: Any) -> list[Array] | None:
        x, indices = (operand.data for operand in inputs)
        if x is None or indices is None or indices.dtype == object:
            return None
        if not 0 < x.size <= MOST_TRACED:  # an empty tensor's other dims may be vast
            return None
        return [self.compute(x.astype(object), indices)]

    def compute(self, x: Array, indices: Array) -> Array:
        axis, shared = self._axes(x.ndim, indices.ndim)
        need_within(indices, x.shape[axis], self.from_end)
        batch, outer, inner = x.shape[:shared], x.shape[shared:axis], x.shape[axis + 1 :]
        count, between = math.prod(batch), math.prod(outer)
        table = x.reshape(count, between, x.shape[axis], math.prod(inner))
        rows = indices.reshape(count, 1, math.prod(indices.shape[shared:]))
        taken = table[np.arange(count)[:, None, None], np.arange(between)[:, None], rows]
        return taken.reshape((*batch, *outer, *indices.shape[shared:], *inner))

    def prepare(self, prep: PrepareContext, x: Operand, indices: Operand) -> Kernel:
        axis, shared = self._axes(x.rank, indices.rank)
        if shared:
            return super().prepare(prep)
        return lambda ctx: _take(ctx, ctx.input(), indices, axis, ctx.output(), self.from_end)

    def _axes(self, rank: int, index_rank: int) -> tuple[int, int]:
        axis = resolve_axis(self.axis, rank)
        shared = self.batch_dims + index_rank * (self.batch_dims < 0)
        if not 0 <= shared <= min(axis, index_rank):
            raise OpError(
                f"batch_dims {self.batch_dims} does not suit axis {axis}"
                f" and indices of rank {index_rank}"
            )
        return axis, shared

    def permuted(self, order: Sequence[int], *inputs: Operand | None) -> Op | None:
        if self.batch_dims or not inputs[1] or inputs[1].rank > 1:
            return None
        return replace(self, axis=order.index(self.axis % len(order)))


class EmbeddingLookup(_Reading, name="EMBEDDING_LOOKUP"):
    """Takes rows of input 0. If that is quantized and the output is float, they are dequantized."""

    signatures = Signatures(
        "T index -> T", "weights8|quint8|quint8/channel index -> float", T="any"
    )

    def limitation(self, prep: PrepareContext) -> str | None:
        table = prep.inputs[0]
        if table and table.is_quantized and table.quantization.axis:
            return "the table must have one scale, or one for each row"
        return None

    def output_types(self, table: Operand, ids: Operand) -> list[TensorType]:
        per_row = table.is_quantized and table.quantization.axis is not None
        return [TensorType(np.dtype(np.float32), ()) if per_row else table.type]

    def infer(self, env: ShapeEnv, table: Operand, ids: Operand) -> Shape:
        need_rank(table, "the table", 2, MAX_RANK)
        need_rank(ids, "the ids", 1)
        return Gather().infer(env, table, ids)

    def prepare(self, prep: PrepareContext, table: Operand, ids: Operand) -> Kernel:
        if table.dtype == prep.out.dtype:
            return Gather().prepare(prep, table, ids)
        quantization = table.quantization
        column = (-1,) + (1,) * (table.rank - 1)
        scales = np.array(quantization.scales, np.float32).reshape(column)
        zero_points = np.array(quantization.zero_points, np.float32).reshape(column)
        stored = np.int8 if is_signed_in_disguise(table.type) else table.dtype

        def dequantize(rows: Array, taken: Array, out: Array) -> None:
            if rows.dtype != table.dtype:
                rows = to_declared(table.type, rows)
            np.subtract(rows.view(stored), zero_points.take(taken, 0, mode="clip"), out)
            out *= scales.take(taken, 0, mode="clip")  # clipping serves a single scale

        def bind(ctx: BindContext) -> None:
            # A constant table is read as it is stored: its working form is four times the size.
            source = ctx.input() if table.data is None else table.data
            rows = ctx.scratch(ctx.output().shape, source.dtype)
            _take(ctx, source, ids, 0, rows)
            ctx.call(dequantize, rows, ctx.input(1), ctx.output())

        return bind


class GatherNd(_Reading, name="GATHER_ND"):
    """The last axis of the indices holds coordinates on the first axes of input 0."""

    moves_data = True
    index_inputs = (1,)
    signatures = Signatures("T index|int16 -> T", T="any")

    from_end: bool = False
    """Whether a negative coordinate counts from the end. Otherwise it is an error."""

    def infer(self, env: ShapeEnv, x: Operand, indices: Operand) -> Shape:
        need_rank(indices, "the indices", 1, MAX_RANK)
        if not isinstance(depth := indices.shape[-1], int):
            return env.unknown_shape()
        if depth > x.rank:
            raise OpError(f"{depth} coordinates are too many for {x.type}")
        return indices.shape[:-1] + x.shape[depth:]

    def compute(self, x: Array, indices: Array) -> Array:
        return np.asarray(
            _as_rows(x, indices).take(row_numbers(indices, x.shape, self.from_end), 0)
        )


class ScatterNd(Op, name="SCATTER_ND"):
    """Adds the values of input 0 into zeros, at the coordinates that input 1 gives."""

    signatures = Signatures("T index index -> T", T="any")
    shape_inputs = (2,)

    def infer(self, env: ShapeEnv, updates: Operand, indices: Operand, shape: Operand) -> Shape:
        target = listed_shape(env, shape)
        need_rank(indices, "the indices", 1, updates.rank + 1)
        outer = indices.shape[:-1]
        if (depth := len(target) + len(outer) - updates.rank) < 0:
            raise OpError(f"updates of {updates.type} do not fit an output of rank {len(target)}")
        env.same(indices.shape[-1], depth, "the numbers of coordinates given and needed")
        env.same_shape(
            updates.shape, outer + target[depth:], "the shape of the updates and the shape needed"
        )
        return target

    def compute(self, updates: Array, indices: Array, shape: Array) -> Array:
        out = np.zeros(shape.tolist(), updates.dtype)
        np.add.at(_as_rows(out, indices), row_numbers(indices, out.shape), updates)
        return out

    def prepare(self, prep: PrepareContext, *inputs: Operand) -> Kernel:
        return plain.on_centred(prep, self.compute)


class SparseToDense(Movement, name="SPARSE_TO_DENSE"):
    """Its inputs are the values, their coordinates, the shape, and the value for the rest."""

    signatures = Signatures("T index index T -> T", T="any")
    shape_inputs = (2,)
    traces = False

    def infer(
        self, env: ShapeEnv, values: Operand, indices: Operand, shape: Operand, default: Operand
    ) -> Shape:
        target = listed_shape(env, shape)
        need_rank(indices, "the indices", 0, 2)
        need_one(env, default, "the default")
        count = indices.shape[0] if indices.rank > 0 else 1
        depth = indices.shape[1] if indices.rank > 1 else 1
        env.same(depth, len(target), "the number of coordinates and the rank")
        if values.rank:
            env.same(dims.product(values.shape), count, "the numbers of values and indices")
        return target

    def compute(self, values: Array, indices: Array, shape: Array, default: Array) -> Array:
        out = np.full(shape.tolist(), default.reshape(()))
        points = indices if indices.ndim == 2 else indices.reshape(-1, 1)
        out.put(row_numbers(points, out.shape), values)
        return out


class OneHot(Movement, name="ONE_HOT"):
    """An index that is not below the depth, or is negative, gives only the off value."""

    signatures = Signatures("index index T T -> T", T="any")
    shape_inputs = (1,)
    traces = False

    axis: int = -1

    def output_types(
        self, indices: Operand, depth: Operand, on: Operand, off: Operand
    ) -> list[TensorType]:
        return [on.type]

    def infer(
        self, env: ShapeEnv, indices: Operand, depth: Operand, on: Operand, off: Operand
    ) -> Shape:
        for operand, what in ((depth, "the depth"), (on, "the on value"), (off, "the off value")):
            need_one(env, operand, what)
        axis = resolve_axis(self.axis, indices.rank + 1)
        classes = env.unknown() if depth.data is None else depth.data.item()
        return (*indices.shape[:axis], classes, *indices.shape[axis:])

    def compute(self, indices: Array, depth: Array, on: Array, off: Array) -> Array:
        axis, classes = self.axis % (indices.ndim + 1), depth.item()
        outer, inner = indices.shape[:axis], indices.shape[axis:]
        grid = indices.reshape(math.prod(outer), math.prod(inner))
        out = np.full((len(grid), classes, grid.shape[1]), off.reshape(()))
        rows, columns = np.nonzero((grid >= 0) & (grid < classes))
        out[rows, grid[rows, columns], columns] = on.reshape(())
        return out.reshape(*outer, classes, *inner)


def _take(
    ctx: BindContext, table: Array, indices: Operand, axis: int, out: Array, from_end: bool = False
) -> None:
    if indices.data is None:  # the shape rule has checked constant ones
        ctx.call(need_within, ctx.input(1), table.shape[axis], from_end)
    mode = "wrap" if from_end else "clip"  # "raise" would buffer the output
    ctx.call(table.take, ctx.input(1), axis, out, mode)


def need_within(indices: Array, dim: int, from_end: bool = False) -> None:
    least = -dim if from_end else 0
    if indices.size and (indices.min() < least or indices.max() >= dim):
        bad = indices[(indices < least) | (indices >= dim)]
        raise OpError(f"index {bad[0]} is outside a dim of {dim}")


def _as_rows(x: Array, indices: Array) -> Array:
    """`x` with the axes that the coordinates apply to merged into one."""
    depth = indices.shape[-1]
    return x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:])


def row_numbers(indices: Array, shape: tuple[int, ...], from_end: bool = False) -> Array:
    """Where the coordinates along the last axis of `indices` lead, in `_as_rows`."""
    numbers = np.zeros(indices.shape[:-1], np.intp)
    for axis, dim in enumerate(shape[: indices.shape[-1]]):
        column = indices[..., axis]
        need_within(column, dim, from_end)
        numbers *= dim
        numbers += column.astype(np.intp) % dim if from_end else column
    return numbers
