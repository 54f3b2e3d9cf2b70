"""Lowerings of gathers, and of the int64 indices that ONNX gives them."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from delegate.graph.builder import FAR, Builder
from delegate.graph.fragment import Fragment
from delegate.graph.value import Value, constant
from delegate.ir.model import Operation
from delegate.ops.indexing import Gather
from delegate.ops.rearranging import Transpose
from delegate.ops.shapes import View
from delegate.ops.slicing import Slice, StridedSlice
from delegate.ops.sorting import ArgExtreme
from delegate.rules.registry import When, lowers


def _position(emit: Builder[Gather], x: Value, indices: Value) -> tuple[int, int] | None:
    """The axis and the one place on it that a gather reads, if it reads no more."""
    op = emit.source
    if op.batch_dims or indices.data is None or indices.data.size != 1:
        return None
    axis = op.axis % x.rank
    index = int(indices.data.item())
    return (axis, index) if index >= 0 or op.from_end else None


@lowers(Gather, name="gather", storable=True, when=When.CONVERTED)
def slice_one(emit: Builder[Gather], x: Value, indices: Value) -> Value | None:
    if not (found := _position(emit, x, indices)):
        return None
    axis, index = found
    length = x.shape[axis]
    if not isinstance(length, int):
        return None
    begin = [index % length if i == axis else 0 for i in range(x.rank)]
    size = [dim if isinstance(dim, int) else -1 for dim in x.shape]
    size[axis] = 1
    return emit.reshape(emit(Slice(), x, begin, size), emit.outputs[0].shape)


@lowers(Gather, name="gather", storable=True, when=When.CONVERTED)
def step_to_one(emit: Builder[Gather], x: Value, indices: Value) -> Value | None:
    if not (found := _position(emit, x, indices)):
        return None
    axis, index = found
    begin = [index if i == axis else 0 for i in range(x.rank)]
    end = [index + 1 if i == axis else 0 for i in range(x.rank)]
    others = 2**x.rank - 1 - 2**axis
    op = StridedSlice(begin_mask=others, end_mask=others, shrink_axis_mask=2**axis)
    return emit.reshape(emit(op, x, begin, end, [1] * x.rank), emit.outputs[0].shape)


@lowers(Gather, name="gather", storable=True, when=When.CONVERTED)
def list_of_one(emit: Builder, x: Value, indices: Value) -> Value | None:
    """For a device that takes no rank 0."""
    if indices.rank or not indices.is_constant:
        return None
    return emit.reshape(emit(emit.source, x, emit.reshape(indices, (1,))), emit.outputs[0].shape)


def with_narrow_indices(fragment: Fragment) -> Fragment | None:
    """Retypes whole tensors, which no rule for one operation can. The host converts those that
    enter or leave a partition, and checks that they fit."""
    narrow = _index_tensors(fragment.steps)
    if not narrow:
        return None

    def narrowed(x: Value) -> Value:
        if x.key not in narrow:
            return x
        if x.data is not None:  # clipped, an index that is out of range stays so
            return constant(x.data.clip(-FAR, FAR), np.int32)
        return Value(x.key, replace(x.operand, type=replace(x.type, dtype=np.dtype(np.int32))))

    steps = []
    for step in fragment.with_values(narrowed).steps:
        op = step.definition
        if isinstance(op, ArgExtreme):
            op = replace(op, output_type="int32")
        if op.refusal([x and x.operand for x in step.inputs], [y.operand for y in step.outputs]):
            return None
        steps.append(replace(step, definition=op))
    return replace(fragment, steps=tuple(steps), lowerings=(*fragment.lowerings, "indices"))


def _index_tensors(steps: Sequence[Operation[Value]]) -> set[Hashable]:
    """The int64 tensors that are indices, or are moved from or to one."""
    found = set()
    for step in steps:
        op = step.definition
        own = (
            *(step.inputs[i] for i in op.index_inputs),
            *(step.outputs[i] for i in op.index_outputs),
        )
        found |= {x.key for x in own if x and x.dtype == np.int64}
    for step in (*steps, *reversed(steps)):
        linked = {step.reads[0].key, step.outputs[0].key} if step.reads else set()
        if isinstance(step.definition, View | Transpose) and linked & found:
            found |= linked
    return found
