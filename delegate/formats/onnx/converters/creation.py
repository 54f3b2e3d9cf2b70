"""Constants, ranges, and tensors made from ranges."""

from collections.abc import Sequence

import numpy as np

from delegate.errors import OpError
from delegate.formats.onnx.registry import converts
from delegate.formats.onnx.tensors import element_type
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.dims import Dim
from delegate.ir.shape_env import need_rank
from delegate.ir.tensors import MAX_RANK, Array
from delegate.ops import creation, elementwise, indexing, logic


@converts("Constant")
def constant(
    emit: Builder,
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Value:
    forms = [
        (value, None),
        (sparse_value, None),
        (value_float, "float32"),
        (value_floats, "float32"),
        (value_int, "int64"),
        (value_ints, "int64"),
    ]
    given = [(data, dtype) for data, dtype in forms if data is not None]
    if len(given) != 1:
        raise OpError(f"it must have one value, but has {len(given)}")
    return emit.constant(*given[0])


@converts("ConstantOfShape")
def constant_of_shape(emit: Builder, shape: Value, *, value: Array | None = None) -> Value:
    fill = np.float32(0) if value is None else value.reshape(())
    return emit(creation.Fill(), emit.constant(fill), shape)


@converts("Range")
def count(emit: Builder, start: Value, limit: Value, step: Value, *, stash_type: int = 1) -> Value:
    """A step that leads away from the limit gives nothing, where RANGE would fail."""
    dtype = start.dtype
    wide = {"int16": np.dtype(np.int32), "float16": element_type(stash_type)}.get(dtype.name, dtype)
    start, limit, step = (emit.cast(emit.reshape(x, ()), wide) for x in (start, limit, step))
    up, down = (emit(op, start, limit) for op in (elementwise.Maximum(), elementwise.Minimum()))
    if (known := step.data) is None:
        limit = emit(logic.SelectV2(), emit(logic.Greater(), step, step.like(0)), up, down)
    else:
        bounded = up if known > 0 else down
        if bounded.values is None or bounded.values != limit.values:
            limit = bounded
    return emit.cast(emit(creation.Range(), start, limit, step), dtype)


def positions(emit: Builder, length: Dim) -> Value:
    """0, 1, ... up to a dim, as int64."""
    return emit(creation.Range(), *(emit.ints(dim, np.int64) for dim in (0, length, 1)))


def _diagonals(emit: Builder, x: Value) -> Value:
    """For each element of the last two axes, how far above the main diagonal it is."""
    rows, columns = (positions(emit, dim) for dim in x.shape[-2:])
    return columns - emit.unsqueeze(rows, [1])


@converts("EyeLike")
def eye_like(emit: Builder, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    need_rank(x.operand, "the input", 2)
    ones = emit(logic.Equal(), _diagonals(emit, x), emit.constant(k, np.int64))
    return emit.cast(ones, x.dtype if dtype is None else element_type(dtype))


@converts("Trilu")
def trilu(emit: Builder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    need_rank(x.operand, "the input", 2, MAX_RANK)
    edge = emit.reshape(k, ()) if k else emit.constant(0, np.int64)
    kept = emit(logic.GreaterEqual() if upper else logic.LessEqual(), _diagonals(emit, x), edge)
    return emit(logic.SelectV2(), kept, x, x.like(0))


@converts("OneHot")
def one_hot(
    emit: Builder, indices: Value, depth: Value, values: Value, *, axis: int = -1, opset: int
) -> Value:
    indices, depth = emit.cast(indices, np.int64), emit.cast(emit.reshape(depth, ()), np.int64)
    if opset >= 11:
        is_negative = emit(logic.Less(), indices, indices.like(0))
        indices = emit(logic.SelectV2(), is_negative, indices + depth, indices)
    emit.env.same(dims.product(values.shape), 2, "the number of values and 2")
    off, on = (emit(indexing.Gather(), values, position) for position in (0, 1))
    return emit(indexing.OneHot(axis=axis), indices, depth, on, off)
