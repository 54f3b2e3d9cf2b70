"""Lowerings of the ops that stack, unstack and split tensors."""

from itertools import accumulate

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.value import Value, reshape_target
from delegate.ir.dims import Dim, static
from delegate.ir.shape_env import known_ints
from delegate.ops.joining import Concatenation, Pack
from delegate.ops.slicing import Slice, StridedSlice
from delegate.ops.splitting import Split, SplitV, Unpack
from delegate.rules.registry import lowers

_END = 2**31 - 1


@lowers(Pack, name="pack", storable=True)
def concatenate_and_reshape(emit: Builder[Pack], *parts: Value) -> Value | None:
    out = emit.outputs[0].type
    # PACK moves stored values, where CONCATENATION would rescale them.
    if any(p.type.quantization != out.quantization for p in parts):
        return None
    axis = emit.source.axis % len(out.shape)
    if axis < parts[0].operand.rank:
        return emit.reshape(emit(Concatenation(axis=axis), *parts), out.shape)
    return emit(Concatenation(axis=axis), *(emit.reshape(p, (*out.shape[:-1], 1)) for p in parts))


@lowers(Unpack, name="unpack", storable=True)
def reshape_and_split(emit: Builder[Unpack], x: Value) -> tuple[Value, ...] | None:
    types = [out.type for out in emit.outputs]
    axis = emit.source.axis % x.operand.rank
    split = Split(count=len(types))
    along = emit.constant(axis, np.int32)
    part = types[0].shape
    if axis < len(part):
        merged = (*part[:axis], len(types) * part[axis], *part[axis + 1 :])
        if reshape_target(merged):
            return emit.several(split, emit.reshape(x, merged), along, like=types)
    return tuple(emit.reshape(p, part) for p in emit.several(split, x, along, like=types))


@lowers(SplitV, name="split_v", storable=True)
def slice_each_part(emit: Builder, x: Value, sizes: Value, axis: Value) -> tuple[Value, ...] | None:
    if (given := known_ints(axis.operand)) is None or sizes.operand.data is None:
        return None
    along = given[0] % x.operand.rank
    ends = list(accumulate(out.type.shape[along] for out in emit.outputs))
    bounds = zip(emit.outputs, [0, *ends], ends, strict=False)
    return tuple(_part(emit, x, out, along, start, end) for out, start, end in bounds)


def _part(emit: Builder, x: Value, out: Value, axis: int, start: Dim, end: Dim) -> Value:
    rank = x.operand.rank
    dim = x.type.shape[axis]

    def on_axis(value: Dim, others: int) -> Value:
        return emit.constant(static(value if i == axis else others for i in range(rank)), np.int32)

    def position(index: Dim) -> Dim:
        """What follows a part of unknown length is counted from the end."""
        return index if isinstance(index, int) else index - dim or _END

    if isinstance(start, int) and (isinstance(end, int) or end == dim):
        size = emit.constant([d if isinstance(d, int) else -1 for d in out.type.shape], np.int32)
        return emit(Slice(), x, on_axis(start, 0), size, like=out.type)
    limits = on_axis(position(start), 0), on_axis(position(end), _END), on_axis(1, 1)
    return emit(StridedSlice(), x, *limits, like=out.type)
