"""Ops that read shapes, change them, or put elements in another order."""

from collections.abc import Sequence

import numpy as np

from delegate.errors import OpError, UnsupportedError
from delegate.formats.onnx.registry import converts, one_of
from delegate.graph.builder import FAR, Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.shape_env import need_rank, resolve_axis
from delegate.ir.tensors import MAX_RANK, check_shape
from delegate.ops import blocks, logic, rearranging, reduction, shapes
from delegate.ops.copying import divided, need_short
from delegate.ops.indexing import Gather
from delegate.ops.sorting import TopK


def length_of(listed: Value, what: str) -> int:
    """How many entries a list of axes or dims has. Ranks follow from that."""
    if not isinstance(length := dims.product(listed.shape), int):
        raise UnsupportedError(f"the length of {what} is not fixed")
    return length


@converts("Shape")
def shape(emit: Builder, x: Value, *, start: int = 0, end: int = FAR) -> Value:
    first, last, _ = slice(start, end).indices(x.rank)
    return emit.slice(emit(shapes.ShapeOf(), x, like=np.int64), 0, first, last)


@converts("Size")
def size(emit: Builder, x: Value) -> Value:
    return emit.ints(dims.product(x.shape), np.int64)


@converts("Reshape")
def reshape(emit: Builder, x: Value, new: Value, *, allowzero: int = 0) -> Value:
    need_short(new.operand, "the shape")
    if (sizes := new.values) is None:
        if not allowzero:
            length = length_of(new, "the shape")
            copied = [x.shape[axis] if axis < x.rank else 0 for axis in range(length)]
            old = emit.ints(copied, new.dtype)
            new = emit(logic.SelectV2(), emit(logic.Equal(), new, new.like(0)), old, new)
        return emit(shapes.Reshape(), x, new)
    if 0 in sizes and not allowzero:
        if 0 in sizes[x.rank :]:
            raise OpError(f"a 0 in the shape copies a dim that {x.type} lacks")
        return emit.reshape(x, [x.shape[i] if d == 0 else d for i, d in enumerate(sizes)])
    if sum(d == -1 or not isinstance(d, int) for d in sizes) > 1:
        return emit(shapes.Reshape(), x, new)
    return emit.reshape(x, sizes)


@converts("Flatten")
def flatten(emit: Builder, x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else resolve_axis(axis, x.rank)
    return emit.reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


@converts("Squeeze")
def squeeze_by_attribute(emit: Builder, x: Value, *, axes: Sequence[int] = ()) -> Value:
    if not axes and not dims.is_static(x.shape):
        raise UnsupportedError(
            f"without axes, its rank depends on which dims of {x.type} are 1;"
            " fix them with input_shapes"
        )
    return emit.squeeze(x, axes or [axis for axis, d in enumerate(x.shape) if d == 1])


@converts("Squeeze", since=13)
def squeeze(emit: Builder, x: Value, axes: Value | None = None) -> Value:
    if axes is None or axes.is_constant:
        return squeeze_by_attribute(emit, x, axes=(axes and axes.values) or ())
    rank = x.rank - length_of(axes, "the axes")
    _, kept = emit.several(TopK(), _unnamed(emit, axes, x.rank), rank)
    return emit(shapes.Reshape(), x, emit(Gather(), emit.ints(x.shape), kept))


@converts("Unsqueeze")
def unsqueeze_by_attribute(emit: Builder, x: Value, *, axes: Sequence[int]) -> Value:
    return emit.unsqueeze(x, axes)


@converts("Unsqueeze", since=13)
def unsqueeze(emit: Builder, x: Value, axes: Value) -> Value:
    if axes.is_constant:
        return emit.unsqueeze(x, axes.values or ())
    is_old = _unnamed(emit, axes, x.rank + length_of(axes, "the axes"))
    places = emit(reduction.Cumsum(), is_old, 0) * is_old
    return emit(shapes.Reshape(), x, emit(Gather(), emit.ints((1, *x.shape)), places))


def _unnamed(emit: Builder, axes: Value, rank: int) -> Value:
    """For each axis of that rank, 1 if it is not in a list that only a run will give."""
    check_shape((1,) * min(rank, MAX_RANK + 1), axes.dtype)
    every = emit.constant(np.arange(rank), np.int32)
    named = emit(Gather(from_end=True), every, emit.reshape(axes, (-1, 1)))
    differs = emit(logic.NotEqual(), named, every)
    return emit.cast(emit(reduction.ReduceAll(), differs, [0]), np.int32)


@converts("Transpose")
def transpose(emit: Builder, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return emit.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@converts("Expand")
def expand(emit: Builder, x: Value, wanted: Value) -> Value:
    need_short(wanted.operand, "the shape")
    whole = emit(shapes.BroadcastArgs(), shape(emit, x), emit.cast(wanted, np.int64))
    if (sizes := whole.values) is not None:
        if tuple(sizes) == x.shape:
            return x
        whole = wanted if sizes == wanted.values else whole
    return emit(rearranging.BroadcastTo(), x, whole)


@converts("Tile")
def tile(emit: Builder, x: Value, repeats: Value) -> Value:
    return emit(rearranging.Tile(), x, repeats)


@converts("Concat")
def concat(emit: Builder, *parts: Value, axis: int) -> Value:
    # Exporters join an empty list to a tensor of any rank, and ONNX Runtime lets them.
    return emit.concat([x for x in parts if x.shape != (0,)] or parts[:1], axis)


@converts("ReverseSequence")
def reverse_sequence(
    emit: Builder, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    op = rearranging.ReverseSequence(sequence_axis=time_axis, batch_axis=batch_axis)
    return emit(op, x, lengths)


@converts("DepthToSpace")
def depth_to_space(emit: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    need_rank(x.operand, "the input", 4)
    x = emit.move_axis(x, 1, -1)
    if one_of("mode", mode, "DCR", "CRD") == "CRD":
        depth = divided(x.shape[3], blocksize**2, "the number of channels")
        x = _regrouped(emit, x, depth, blocksize**2)
    return emit.move_axis(emit(blocks.DepthToSpace(block_size=blocksize), x), -1, 1)


@converts("SpaceToDepth")
def space_to_depth(emit: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    need_rank(x.operand, "the input", 4)
    y = emit(blocks.SpaceToDepth(block_size=blocksize), emit.move_axis(x, 1, -1))
    if one_of("mode", mode, "DCR", "CRD") == "CRD":
        y = _regrouped(emit, y, blocksize**2, x.shape[1])
    return emit.move_axis(y, -1, 1)


def _regrouped(emit: Builder, x: Value, rows: dims.Dim, columns: dims.Dim) -> Value:
    """With the channels, which are last, read as a matrix and transposed."""
    matrices = emit.reshape(x, (dims.product(x.shape[:3]), rows, columns))
    return emit.reshape(emit.transpose(matrices, (0, 2, 1)), x.shape)
