"""Ops that reshape, reorder, join, cut and pad."""

from typing import Any

import numpy as np

from delegate.errors import UnsupportedError
from delegate.formats.onnx.writing.emitter import DraftTensor, Emitter
from delegate.formats.onnx.writing.forms.elementwise import where
from delegate.formats.onnx.writing.forms.registry import writes
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.tensors import Array
from delegate.ops.base import Op
from delegate.ops.joining import Concatenation, Pack
from delegate.ops.padding import MirrorPad
from delegate.ops.rearranging import ReverseSequence
from delegate.ops.shapes import Squeeze
from delegate.ops.slicing import StridedSlice
from delegate.ops.splitting import Split, SplitV, Unpack

_FAR = 2**62
"""As an index of a slice, past the end of any axis. Adding a start to it cannot overflow."""


@writes("SHAPE")
def shape(onnx: Emitter, op: Op, x: Value) -> DraftTensor:
    return onnx.cast(onnx.shape(x), onnx.out.dtype)


@writes("RESHAPE")
def reshape(onnx: Emitter, op: Op, x: Value, target: Value) -> DraftTensor:
    if target.data is not None and target.data.all():
        return onnx("Reshape", x, onnx.int_list(target))
    return onnx("Reshape", x, onnx.int_list(target), allowzero=1)


@writes("EXPAND_DIMS")
def expand_dims(onnx: Emitter, op: Op, x: Value, axis: Value) -> DraftTensor:
    return onnx("Unsqueeze", x, onnx.int_list(axis))


@writes("SQUEEZE")
def squeeze(onnx: Emitter, op: Squeeze, x: Value) -> DraftTensor:
    axes = [axis for axis, dim in enumerate(x.shape) if dim == 1] if op.axes is None else op.axes
    if not axes:
        return onnx.real(x)
    return onnx("Squeeze", x, onnx.ints(sorted({axis % x.rank for axis in axes})))


@writes("TRANSPOSE")
def transpose(onnx: Emitter, op: Op, x: Value, order: Value) -> DraftTensor:
    axes = order.need("ONNX's order of axes").tolist()
    return onnx("Transpose", x, perm=[axis % x.rank for axis in axes]) if axes else onnx.real(x)


@writes("BROADCAST_TO", "FILL")
def broadcast(onnx: Emitter, op: Op, x: Value, target: Value) -> DraftTensor:
    return onnx("Expand", x, onnx.ints(target))


@writes("BROADCAST_ARGS")
def broadcast_shape(onnx: Emitter, op: Op, a: Value, b: Value) -> DraftTensor:
    if not dims.is_static((*a.shape, *b.shape)):
        raise UnsupportedError("ONNX cannot broadcast shapes of an unknown rank")
    (rank,) = dims.static(onnx.out.shape)
    first, second = (
        onnx("Concat", onnx.constant(np.ones(rank - dims.static(x.shape)[0]), x.dtype), x, axis=0)
        for x in (a, b)
    )
    return where(onnx, onnx("Equal", first, onnx.constant(1, a.dtype), gives=bool), second, first)


@writes("TILE")
def tile(onnx: Emitter, op: Op, x: Value, repeats: Value) -> DraftTensor:
    return onnx("Tile", x, onnx.ints(repeats))


@writes("REVERSE_V2")
def reverse(onnx: Emitter, op: Op, x: Value, axes: Value) -> DraftTensor:
    (count,) = dims.static([dims.product(axes.shape)])
    if not count:
        return onnx.real(x)
    last = onnx.ints([-1] * count)
    return onnx("Slice", x, last, onnx.ints([-_FAR] * count), onnx.int_list(axes), last)


@writes("REVERSE_SEQUENCE")
def reverse_sequence(onnx: Emitter, op: ReverseSequence, x: Value, lengths: Value) -> DraftTensor:
    leading = [op.batch_axis % x.rank, op.sequence_axis % x.rank]
    if sorted(leading) == [0, 1]:
        axes = {"batch_axis": leading[0], "time_axis": leading[1]}
        return onnx.several("ReverseSequence", [x, onnx.ints(lengths)], [None], **axes)[0]
    order = leading + [axis for axis in range(x.rank) if axis not in leading]
    moved = onnx("Transpose", x, perm=order)
    y = onnx("ReverseSequence", moved, onnx.ints(lengths), batch_axis=0, time_axis=1)
    return onnx("Transpose", y, perm=np.argsort(order).tolist())


@writes("CONCATENATION")
def concatenate(onnx: Emitter, op: Concatenation, *parts: Value) -> DraftTensor:
    return onnx("Concat", *parts, axis=op.axis)


@writes("PACK")
def pack(onnx: Emitter, op: Pack, *parts: Value) -> DraftTensor:
    rows = [onnx.rounded(onnx.unsqueezed(x, op.axis)) for x in parts]
    return onnx("Concat", *rows, axis=op.axis)


@writes("SPLIT")
def split(onnx: Emitter, op: Split, x: Value, axis: Value) -> list[DraftTensor]:
    along = axis.need("ONNX's axis").item()
    return onnx.several("Split", [x], [None] * op.count, axis=along, num_outputs=op.count)


@writes("SPLIT_V")
def split_by_sizes(
    onnx: Emitter, op: SplitV, x: Value, sizes: Value, axis: Value
) -> list[DraftTensor]:
    along = axis.need("ONNX's axis").item()
    known = [y.shape[along] for y in onnx.outputs]
    if dims.is_static(known):
        lengths = onnx.ints(dims.static(known))
    else:
        given = onnx.ints(sizes)
        whole = onnx("Gather", onnx.shape(x), onnx.ints([along]))
        rest = onnx("Sub", whole, onnx("ReduceSum", onnx("Max", given, onnx.ints(0))))
        lengths = where(onnx, onnx("Less", given, onnx.ints(0), gives=bool), rest, given)
    return onnx.several("Split", [x, lengths], [None] * op.count, axis=along)


@writes("UNPACK")
def unpack(onnx: Emitter, op: Unpack, x: Value) -> list[DraftTensor]:
    return [onnx("Gather", x, onnx.ints(index), axis=op.axis) for index in range(op.count)]


@writes("SLICE")
def slice_by_size(onnx: Emitter, op: Op, x: Value, begin: Value, size: Value) -> DraftTensor:
    if not x.rank:
        return onnx.real(x)
    starts = onnx.ints(begin)
    if begin.data is not None and size.data is not None:
        first, counts = begin.data.astype(np.int64), size.data.astype(np.int64)
        return onnx("Slice", x, starts, onnx.ints(np.where(counts < 0, _FAR, first + counts)))
    sizes = onnx.ints(size)
    takes_all = onnx("Less", sizes, onnx.ints(0), gives=bool)
    return onnx(
        "Slice", x, starts, where(onnx, takes_all, onnx.ints(_FAR), onnx("Add", starts, sizes))
    )


@writes("STRIDED_SLICE")
def strided_slice(
    onnx: Emitter, op: StridedSlice, x: Value, begin: Value, end: Value, strides: Value
) -> DraftTensor:
    """A Slice, a Gather for each axis that is dropped, and an Unsqueeze for the new ones."""
    if op.offset:
        raise UnsupportedError("ONNX's Slice cannot count its ends from its starts")
    if strides.data is None and (op.begin_mask or op.end_mask):
        raise UnsupportedError("ONNX's Slice needs constant strides where a bound is left out")
    (count,) = dims.static(begin.shape)
    steps = np.ones(count, int) if strides.data is None else strides.data
    starts = _masked(onnx, begin, op.begin_mask, np.where(steps > 0, 0, -1))
    ends = _masked(onnx, end, op.end_mask, np.where(steps > 0, _FAR, -_FAR))
    cuts = op.cuts(x.rank, count)
    sliced: dict[int, int] = {}  # by axis of the input, the entry that applies to it
    dropped: dict[int, int] = {}
    for axis, cut in enumerate(cut for cut in cuts if not cut.new):
        if (entry := cut.entry) is None:
            continue
        if op.shrink_axis_mask >> entry & 1:
            dropped[axis] = entry
        elif not ((op.begin_mask & op.end_mask) >> entry & 1 and steps[entry] == 1):
            sliced[axis] = entry
    kept = [cut for cut in cuts if cut.entry not in dropped.values()]
    added = [axis for axis, cut in enumerate(kept) if cut.new]

    y = onnx.real(x)
    stages: list[tuple[str, list[DraftTensor], dict[str, Any]]] = []
    if sliced:
        entries = list(sliced.values())
        first, last, by = (
            _entries(onnx, each, entries) for each in (starts, ends, onnx.ints(strides))
        )
        stages.append(("Slice", [first, last, onnx.ints(list(sliced)), by], {}))
    for axis, entry in reversed(dropped.items()):
        stages.append(("Gather", [_entries(onnx, starts, entry)], {"axis": axis}))
    if added:
        stages.append(("Unsqueeze", [onnx.ints(added)], {}))
    for number, (name, parameters, attributes) in enumerate(stages):
        y = onnx(name, onnx.rounded(y) if number else y, *parameters, **attributes)
    return y


def _masked(onnx: Emitter, indices: Value, mask: int, instead: Array) -> DraftTensor:
    is_masked = [bool(mask >> entry & 1) for entry in range(len(instead))]
    if indices.data is not None:
        return onnx.ints(np.where(is_masked, instead, indices.data))
    if not any(is_masked):
        return onnx.ints(indices)
    return where(onnx, onnx.constant(is_masked, bool), onnx.ints(instead), onnx.ints(indices))


def _entries(onnx: Emitter, indices: DraftTensor, entries: int | list[int]) -> DraftTensor:
    if indices.data is not None:
        return onnx.ints(indices.data[entries])
    return onnx("Gather", indices, onnx.ints(entries))


@writes("DYNAMIC_UPDATE_SLICE")
def update_slice(onnx: Emitter, op: Op, x: Value, update: Value, start: Value) -> DraftTensor:
    """The update is padded to the whole shape, and so is a mask of where it lies."""
    if not x.rank:
        return onnx.real(update)
    room = onnx("Sub", onnx.shape(x), onnx.shape(update))
    before = onnx("Min", onnx("Max", onnx.ints(start), onnx.ints(0)), room)
    pads = onnx("Concat", before, onnx("Sub", room, before), axis=0)
    mask = onnx("Pad", onnx("Expand", onnx.constant(True, bool), onnx.shape(update)), pads)
    return where(onnx, mask, onnx("Pad", update, pads), x)


@writes("PAD", "PADV2")
def pad(onnx: Emitter, op: Op, x: Value, amounts: Value, fill: Value | None = None) -> DraftTensor:
    if not x.rank:
        return onnx.real(x)
    return onnx("Pad", x, _pads(onnx, amounts), fill and onnx.scalar(fill))


@writes("MIRROR_PAD")
def mirror_pad(onnx: Emitter, op: MirrorPad, x: Value, amounts: Value) -> DraftTensor:
    if op.mode == "REFLECT":
        return onnx("Pad", x, _pads(onnx, amounts), mode="reflect")
    y = onnx.real(x)
    for axis, margins in enumerate(amounts.need("a symmetric padding").tolist()):
        if not any(margins):
            continue
        if not isinstance(dim := x.shape[axis], int):
            raise UnsupportedError("ONNX has no symmetric padding of an unknown dim")
        indices = np.pad(np.arange(dim), margins, "symmetric")
        y = onnx.rounded(onnx("Gather", y, onnx.ints(indices), axis=axis))
    return y


def _pads(onnx: Emitter, amounts: Value) -> DraftTensor:
    """ONNX lists all the amounts before, and then all those after."""
    if amounts.data is not None:
        return onnx.ints(amounts.data.T.ravel())
    sides = [onnx("Gather", onnx.ints(amounts), onnx.ints(side), axis=1) for side in (0, 1)]
    return onnx("Concat", *sides, axis=0)
