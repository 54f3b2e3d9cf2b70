"""Ops that put a tensor's elements in another order, or repeat them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from delegate.errors import OpError
from delegate.ir.dims import Shape
from delegate.ir.shape_env import ShapeEnv, known_ints, need_rank, resolve_axis
from delegate.ir.tensors import Array, Operand, format_shape
from delegate.ops.base import Movement
from delegate.ops.copying import (
    Copies,
    Copying,
    listed,
    listed_shape,
    need_counts,
    need_short,
    part,
)
from delegate.ops.signatures import Signatures


class Transpose(Copying, name="TRANSPOSE"):
    moves_data = True
    signatures = Signatures("T index -> T", T="any")
    shape_inputs = selectors = (1,)

    def keeps_rows(self, *inputs: Any) -> bool:
        return bool(inputs[1] and inputs[1].data is not None and inputs[1].data[0] == 0)

    def infer(self, env: ShapeEnv, x: Operand, permutation: Operand) -> Shape:
        listed(env, permutation, "the permutation", x.rank)
        if (axes := known_ints(permutation)) is None:
            return env.unknown_shape(x.rank)
        return tuple(x.shape[axis] for axis in _distinct(axes, x.rank))

    def copies(self, outputs: Sequence[Array], x: Array, permutation: Array) -> Copies:
        yield outputs[0], x.transpose(permutation.tolist())


class Reverse(Copying, name="REVERSE_V2"):
    axis_input = 1
    moves_data = True
    signatures = Signatures("T index -> T", T="any")
    selectors = (1,)

    def infer(self, env: ShapeEnv, x: Operand, axes: Operand) -> Shape:
        need_short(axes, "the list of axes")
        _distinct(known_ints(axes) or [], x.rank)
        return x.shape

    def copies(self, outputs: Sequence[Array], x: Array, axes: Array) -> Copies:
        flipped = _distinct(axes.tolist(), x.ndim)
        steps = [-1 if axis in flipped else 1 for axis in range(x.ndim)]
        yield outputs[0], part(x, [slice(None, None, step) for step in steps])


class ReverseSequence(Movement, name="REVERSE_SEQUENCE"):
    """Reverses the start of each sequence, up to the length that input 1 gives for it."""

    signatures = Signatures("T index -> T", T="any")
    traces = False

    sequence_axis: int = 1
    batch_axis: int = 0

    def infer(self, env: ShapeEnv, x: Operand, lengths: Operand) -> Shape:
        batch, _ = _distinct([self.batch_axis, self.sequence_axis], x.rank)
        need_rank(lengths, "the lengths", 1)
        env.same(x.shape[batch], lengths.shape[0], "the numbers of sequences and lengths")
        return x.shape

    def compute(self, x: Array, lengths: Array) -> Array:
        axes = (self.batch_axis, self.sequence_axis)
        rows = np.moveaxis(x, axes, (0, 1))
        count, longest = rows.shape[:2]
        if (bad := lengths[(lengths < 0) | (lengths > longest)]).size:
            raise OpError(f"a length must be from 0 to {longest}, but is {bad[0]}")
        steps, ends = np.arange(longest), lengths[:, None]
        sources = np.where(steps < ends, ends - 1 - steps, steps)
        return np.moveaxis(rows[np.arange(count)[:, None], sources], (0, 1), axes)


class Tile(Copying, name="TILE"):
    per_axis_inputs = (1,)
    moves_data = True
    signatures = Signatures("T index -> T", T="any")
    shape_inputs = selectors = (1,)

    def infer(self, env: ShapeEnv, x: Operand, multiples: Operand) -> Shape:
        if (counts := listed(env, multiples, "the multiples", x.rank)) is None:
            return env.unknown_shape(x.rank)
        need_counts(counts, "multiples")
        return tuple(dim * count for dim, count in zip(x.shape, counts, strict=True))

    def copies(self, outputs: Sequence[Array], x: Array, multiples: Array) -> Copies:
        if x.size:
            tiles = [n for pair in zip(multiples.tolist(), x.shape, strict=True) for n in pair]
            yield outputs[0].reshape(tiles), np.expand_dims(x, tuple(range(0, 2 * x.ndim, 2)))


class BroadcastTo(Copying, name="BROADCAST_TO"):
    moves_data = True
    signatures = Signatures("T index -> T", T="any")
    shape_inputs = (1,)

    def infer(self, env: ShapeEnv, x: Operand, shape: Operand) -> Shape:
        target = listed_shape(env, shape)
        problem = OpError(f"{x.type} does not broadcast to {format_shape(target)}")
        if x.rank > len(target):
            raise problem
        result = list(target)
        for axis, dim in enumerate(x.shape, len(target) - x.rank):
            if isinstance(dim, int) and dim != 1:
                if isinstance(target[axis], int) and target[axis] != dim:
                    raise problem
                result[axis] = env.same(dim, target[axis], "a dim and its target")
        return tuple(result)

    def copies(self, outputs: Sequence[Array], x: Array, shape: Array) -> Copies:
        yield outputs[0], x


def _distinct(axes: Sequence[int], rank: int) -> list[int]:
    resolved = [resolve_axis(axis, rank) for axis in axes]
    if len(set(resolved)) < len(resolved):
        raise OpError(f"the axes {format_shape(axes)} name one axis twice")
    return resolved
