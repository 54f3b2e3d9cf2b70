"""Exact lowerings of the ops that only copy values, to slices, pads and concatenations."""

from collections.abc import Sequence

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.shape_env import known_ints
from delegate.ops.blocks import DepthToSpace, SpaceToDepth
from delegate.ops.elementwise import Maximum, Minimum
from delegate.ops.indexing import Gather
from delegate.ops.padding import Pad, PadV2
from delegate.ops.rearranging import BroadcastTo, Reverse, Tile
from delegate.ops.slicing import StridedSlice
from delegate.rules.lowerings.pieces import (
    MOST_PIECES,
    around,
    has_fixed_shapes,
    region,
    to_depth,
    to_space,
)
from delegate.rules.registry import When, lowers


def taken(emit: Builder, x: Value, axis: int, indices: Sequence[int]) -> Value | None:
    """A slice for each run of consecutive indices, joined. None if there are too many."""
    runs: list[range] = []
    for index in indices:
        if runs and runs[-1].stop == index:
            runs[-1] = range(runs[-1].start, index + 1)
        else:
            runs.append(range(index, index + 1))
    if len(runs) > MOST_PIECES:
        return None
    slices = {run: emit.slice(x, axis, run.start, run.stop) for run in dict.fromkeys(runs)}
    return emit.concat([slices[run] for run in runs], axis)


def _only_copies(emit: Builder, x: Value) -> bool:
    """CONCATENATION would rescale the values that these ops move as they are."""
    quantization = x.type.quantization
    if quantization and quantization.axis is not None:
        return False
    is_alike = quantization == emit.outputs[0].type.quantization
    return is_alike and has_fixed_shapes(emit) and not x.is_constant


@lowers(Gather, name="copies", storable=True, when=When.NAMED)
def slice_at_constant_indices(emit: Builder[Gather], x: Value, indices: Value) -> Value | None:
    op = emit.source
    if op.batch_dims or indices.data is None or not _only_copies(emit, x):
        return None
    axis = op.axis % x.rank
    positions = indices.data.ravel().astype(np.int64) % dims.static(x.shape)[axis]
    y = taken(emit, x, axis, positions.tolist())
    return y and emit.reshape(y, emit.outputs[0].shape)


@lowers(Reverse, name="copies", storable=True, when=When.NAMED)
def slice_backwards(emit: Builder, x: Value, axes: Value) -> Value | None:
    if (listed := known_ints(axes.operand)) is None or not _only_copies(emit, x):
        return None
    for axis in {axis % x.rank for axis in listed}:
        backwards = range(dims.static(x.shape)[axis])[::-1]
        if (y := taken(emit, x, axis, backwards)) is None:
            return None
        x = y
    return x


@lowers(StridedSlice, name="copies", storable=True, when=When.NAMED)
def slice_without_steps(
    emit: Builder[StridedSlice], x: Value, begin: Value, end: Value, strides: Value
) -> Value | None:
    op = emit.source
    if op.ellipsis_mask or op.new_axis_mask or op.shrink_axis_mask or not _only_copies(emit, x):
        return None
    starts, steps = known_ints(begin.operand), known_ints(strides.operand)
    if starts is None or steps is None or set(steps) <= {1}:
        return None
    counts = dims.static(emit.outputs[0].shape)
    for axis, (start, step) in enumerate(zip(starts, steps, strict=True)):
        given = None if op.begin_mask >> axis & 1 else start
        first, _, _ = slice(given, None, step).indices(dims.static(x.shape)[axis])
        positions = range(first, first + counts[axis] * step, step)
        if step > 1 and len(positions) > 1:
            x = _first_of_each_group(emit, x, axis, positions)
        elif (y := taken(emit, x, axis, positions)) is None:
            return None
        else:
            x = y
    return x


def _first_of_each_group(emit: Builder, x: Value, axis: int, positions: range) -> Value:
    before, _, after = around(x, axis)
    whole = region(emit, x, {axis: range(positions.start, positions.stop)})
    groups = emit.reshape(whole, (1, before, len(positions), positions.step * after))
    shape = (*x.shape[:axis], len(positions), *x.shape[axis + 1 :])
    return emit.reshape(emit.slice(groups, 3, 0, after), shape)


@lowers(Tile, BroadcastTo, name="copies", storable=True, when=When.NAMED)
def join_copies(emit: Builder, x: Value, counts: Value) -> Value | None:
    if not _only_copies(emit, x):
        return None
    wanted = dims.static(emit.outputs[0].shape)
    x = emit.reshape(x, (1,) * (len(wanted) - x.rank) + x.shape)
    for axis in reversed(range(x.rank)):
        while (size := dims.static(x.shape)[axis]) < wanted[axis]:
            times, rest = divmod(wanted[axis], size)
            parts = [x] * min(times, MOST_PIECES)
            if rest and times <= MOST_PIECES:
                parts.append(emit.slice(x, axis, 0, rest))
            x = emit.concat(parts, axis)
    return x


@lowers(DepthToSpace, name="copies", storable=True, when=When.NAMED)
def rows_of_blocks(emit: Builder[DepthToSpace], x: Value) -> Value | None:
    size = emit.source.block_size
    if size > MOST_PIECES or not _only_copies(emit, x):
        return None
    depth = x.shape[3] // size
    rows = [emit.slice(x, 3, i * depth, (i + 1) * depth) for i in range(size)]
    return to_space(emit, rows, size)


@lowers(SpaceToDepth, name="copies", storable=True, when=When.NAMED)
def blocks_by_rows(emit: Builder[SpaceToDepth], x: Value) -> Value | None:
    size = emit.source.block_size
    if size > MOST_PIECES or not _only_copies(emit, x):
        return None
    return to_depth(emit, x, (size, size))


@lowers(PadV2, name="pad_value", storable=True, when=When.NAMED)
def pad_then_clamp_the_border(
    emit: Builder, x: Value, paddings: Value, value: Value | None = None
) -> Value | None:
    """Pads with zeros. A MINIMUM or MAXIMUM then moves those to the value, and nothing else."""
    if paddings.data is None or not (x.operand.is_quantized and _only_copies(emit, x)):
        return None
    quantization = x.operand.quantization
    if value and (value.data is None or value.type.quantization != quantization):
        return None
    fill = value.operand.value.item() if value else quantization.zero_point
    padded = emit(Pad(), x, paddings)
    if fill == quantization.zero_point:
        return padded
    is_below = fill < quantization.zero_point
    limits = np.iinfo(x.dtype)
    shape = np.where(paddings.data.any(1), dims.static(x.shape), 1)
    no_bound = np.full(shape, limits.max if is_below else limits.min)
    bounds = np.pad(no_bound, paddings.data, constant_values=fill)
    op = Minimum() if is_below else Maximum()
    return emit(op, padded, emit.constant(bounds, x.dtype, quantization))
