"""Ops that take or replace a part of a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from delegate.errors import OpError
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.ir.shape_env import ShapeEnv, known_dims, need_rank
from delegate.ir.tensors import Array, Operand
from delegate.kernels.context import PrepareContext
from delegate.ops.base import Op
from delegate.ops.copying import Copies, Copying, listed, need_counts, part
from delegate.ops.signatures import Signatures

_FAR = 2**31 - 1
"""No dim is this long, so an index from here on means "to the end"."""


@dataclass(frozen=True)
class _Cut:
    """What happens to one axis: entry `entry` of the indices applies to it, or none does."""

    entry: int | None = None
    new: bool = False


class StridedSlice(Copying, name="STRIDED_SLICE"):
    """Python's slicing. Bit i of each mask applies to entry i of begin, end and strides."""

    per_axis_inputs = (1, 2, 3)
    moves_data = True
    signatures = Signatures("T index index index -> T", T="any")
    shape_inputs = selectors = (1, 2, 3)

    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0
    offset: bool = False
    """Whether `end` counts from `begin`."""

    def limitation(self, prep: PrepareContext) -> str | None:
        if not all(o and dims.is_static(o.shape) for o in prep.inputs[1:]):
            return "the number of indices must be known"
        return None

    def infer(
        self, env: ShapeEnv, x: Operand, begin: Operand, end: Operand, strides: Operand
    ) -> Shape:
        for indices in (begin, end, strides):
            need_rank(indices, "each list of indices", 1)
            env.same(begin.shape[0], indices.shape[0], "the lengths of begin, end and strides")
        (count,) = dims.static(begin.shape)
        cuts = self.cuts(x.rank, count)
        unknown: list[Any] = [None] * count
        starts, stops, steps = (known_dims(indices) or unknown for indices in (begin, end, strides))
        shape: list[Dim] = []
        sizes = iter(x.shape)
        for cut in cuts:
            dim = 1 if cut.new else next(sizes)
            if (i := cut.entry) is None:
                shape.append(dim)
            elif self.shrink_axis_mask >> i & 1:
                self._picked(i, starts[i], steps[i], dim)
            else:
                length = self._length(i, starts[i], stops[i], steps[i], dim)
                shape.append(env.unknown() if length is None else length)
        return tuple(shape)

    def copies(
        self, outputs: Sequence[Array], x: Array, begin: Array, end: Array, strides: Array
    ) -> Copies:
        starts, stops, steps = begin.tolist(), end.tolist(), strides.tolist()
        index: list[Any] = []
        sizes = iter(x.shape)
        for cut in self.cuts(x.ndim, len(starts)):
            dim = 1 if cut.new else next(sizes)
            if (i := cut.entry) is None:
                index.append(np.newaxis if cut.new else slice(None))
            elif self.shrink_axis_mask >> i & 1:
                index.append(self._picked(i, starts[i], steps[i], dim))
            else:
                start = None if self.begin_mask >> i & 1 else starts[i]
                first = slice(start, None, steps[i]).indices(dim)[0]
                origin = first if self.offset else 0
                stop = None if self.end_mask >> i & 1 else stops[i] + origin
                index.append(slice(start, stop, steps[i]))
        yield outputs[0], x[*index, ...]

    def cuts(self, rank: int, count: int) -> Sequence[_Cut]:
        if count > 31:
            raise OpError(f"{count} indices are more than the masks can describe")
        cuts: list[_Cut] = []
        gap = None
        for i in range(count):
            if self.ellipsis_mask >> i & 1:
                if gap is not None:
                    raise OpError("there is more than one ellipsis")
                gap = len(cuts)
            else:
                cuts.append(_Cut(new=True) if self.new_axis_mask >> i & 1 else _Cut(i))
        if (spare := rank - sum(not cut.new for cut in cuts)) < 0:
            raise OpError(f"{count} indices are too many for rank {rank}")
        gap = len(cuts) if gap is None else gap
        return [*cuts[:gap], *[_Cut()] * spare, *cuts[gap:]]

    def _picked(self, i: int, start: Dim | None, step: Dim | None, dim: Dim) -> Dim | None:
        """The one index that is taken from an axis that is dropped."""
        if self.begin_mask >> i & 1:
            start = -1 if isinstance(step, int) and step < 0 else 0
        if isinstance(start, int) and isinstance(dim, int) and not -dim <= start < dim:
            raise OpError(f"index {start} is outside a dim of {dim}")
        return start

    def _length(
        self, i: int, start: Dim | None, stop: Dim | None, step: Dim | None, dim: Dim
    ) -> Dim | None:
        if step == 0:
            raise OpError("a stride is 0")
        if not isinstance(step, int):
            return None
        low, high = (0, dim) if step > 0 else (-1, dim - 1)
        whole_first, whole_last = (low, high) if step > 0 else (high, low)
        first = whole_first if self.begin_mask >> i & 1 else _clamped(start, dim, low, high)
        if self.offset and stop is not None:
            stop = None if first is None else first + stop
        last = whole_last if self.end_mask >> i & 1 else _clamped(stop, dim, low, high)
        if first is None or last is None:
            return None
        span = dims.maximum(last - first if step > 0 else first - last, 0)
        return (span + abs(step) - 1) // abs(step)

    def permuted(self, order: Sequence[int], *inputs: Operand | None) -> Op | None:
        if self.ellipsis_mask or self.new_axis_mask or self.shrink_axis_mask:
            return None
        begin, end = (
            sum((mask >> axis & 1) << i for i, axis in enumerate(order))
            for mask in (self.begin_mask, self.end_mask)
        )
        return replace(self, begin_mask=begin, end_mask=end)


class Slice(Copying, name="SLICE"):
    """Takes `size` elements from `begin` on each axis. A size of -1 takes all that remain."""

    per_axis_inputs = (1, 2)
    moves_data = True
    signatures = Signatures("T index index -> T", T="any")
    shape_inputs = (2,)  # `begin` matters only to a size of -1, which is then an unknown dim
    selectors = (1,)

    def infer(self, env: ShapeEnv, x: Operand, begin: Operand, size: Operand) -> Shape:
        starts = listed(env, begin, "begin", x.rank)
        if (sizes := listed(env, size, "size", x.rank)) is None:
            return env.unknown_shape(x.rank)
        for axis, dim in enumerate(x.shape):
            start = starts[axis] if starts else 0
            if sizes[axis] != -1:
                _need_inside(start, sizes[axis], dim)
            else:
                _need_inside(start, 0, dim)
                sizes[axis] = dim - start if starts else env.unknown()
        return tuple(sizes)

    def copies(self, outputs: Sequence[Array], x: Array, begin: Array, size: Array) -> Copies:
        (out,) = outputs
        starts = begin.tolist()
        for start, length, dim in zip(starts, out.shape, x.shape, strict=True):
            _need_inside(start, length, dim)
        yield out, _window(x, starts, out.shape)


class DynamicUpdateSlice(Copying, name="DYNAMIC_UPDATE_SLICE"):
    """Replaces a part of a tensor. The start is clamped so that the whole update fits."""

    signatures = Signatures("T T index -> T", T="any")
    selectors = (2,)
    storage = "in_place"

    def infer(self, env: ShapeEnv, x: Operand, update: Operand, start: Operand) -> Shape:
        listed(env, start, "the start", x.rank)
        need_rank(update, "the update", x.rank)
        for length, dim in zip(update.shape, x.shape, strict=True):
            _need_inside(0, length, dim)
        return x.shape

    def copies(self, outputs: Sequence[Array], x: Array, update: Array, start: Array) -> Copies:
        (out,) = outputs
        starts = np.clip(start, 0, np.array(x.shape, int) - np.array(update.shape, int)).tolist()
        if update.shape != x.shape:  # otherwise the output may be the update's own memory
            yield out, x
        yield _window(out, starts, update.shape), update


def _window(x: Array, starts: Sequence[int], shape: Sequence[int]) -> Array:
    return part(x, [slice(a, a + n) for a, n in zip(starts, shape, strict=True)])


def _need_inside(start: Dim, length: Dim, dim: Dim) -> None:
    need_counts((start, length), "a start or a size")
    if isinstance(spare := dim - start - length, int) and spare < 0:
        raise OpError(f"{length} elements from index {start} do not fit a dim of {dim}")


def _clamped(index: Dim | None, dim: Dim, low: Dim, high: Dim) -> Dim | None:
    """Where an index lands, or None if not even its sign is known."""
    if index is None:
        return None
    if isinstance(index, int) and abs(index) >= _FAR:
        return high if index > 0 else low
    if dims.never_negative(index):
        return dims.minimum(index, high)
    return dims.maximum(index + dim, low) if dims.never_negative(-1 - index) else None
