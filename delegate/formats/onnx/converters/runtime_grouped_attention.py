"""ONNX Runtime's GroupQueryAttention, with its cache of keys and values."""

from delegate.errors import OpError
from delegate.formats.onnx.converters.runtime_attention import (
    join_heads,
    only_defaults,
    penalty,
    rotated,
    split_columns,
    split_heads,
)
from delegate.formats.onnx.converters.runtime_layers import runtime_op
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.dims import Dim
from delegate.ops import creation, elementwise, indexing, logic
from delegate.ops.transformer import Attention


@runtime_op("GroupQueryAttention")
def grouped_attention(
    emit: Builder,
    queries: Value,
    keys: Value | None,
    values: Value | None,
    past_keys: Value | None,
    past_values: Value | None,
    last: Value,
    total: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    positions: Value | None = None,
    bias: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    softcap: float = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
) -> list[Value]:
    """`last` is each sequence's final position, and `total` the length of the longest. A past may
    be a buffer with room to spare: the cache grows only if `total` is above its length."""
    only_defaults(softcap=softcap, smooth_softmax=smooth_softmax > 0, qk_output=qk_output)
    if local_window_size == 0:
        raise OpError("a local_window_size of 0 hides every key")
    counts = num_heads, kv_num_heads, kv_num_heads
    if not (keys and values):
        depth = queries.shape[-1] // sum(counts)
        queries, keys, values = split_columns(emit, queries, [count * depth for count in counts])
    queries, keys, values = (
        split_heads(emit, x, count)
        for x, count in zip((queries, keys, values), counts, strict=True)
    )
    batch, _, length, _ = queries.shape
    emit.env.same(keys.shape[2], length, "the numbers of new keys and queries")
    known_total = _known_total(total, bias)
    total = emit.reshape(total, ())

    ends = emit.reshape(last, (batch, 1)) + 1
    starts = emit(elementwise.Maximum(), ends - emit.ints(length), ends.like(0))
    places = starts + emit.counting(length)
    if do_rotary:
        if not (cosines and sines):
            raise OpError("do_rotary needs cos_cache and sin_cache")
        turns = _given_positions(emit, positions, places, total) if positions else places
        queries = rotated(emit, queries, turns, cosines, sines, rotary_interleaved)
        keys = rotated(emit, keys, turns, cosines, sines, rotary_interleaved)

    present = [keys, values]
    if past_keys and past_values:
        old = past_keys.shape[2]
        pairs = ((past_keys, keys), (past_values, values))
        size = old + length if known_total is None else dims.maximum(known_total, old)
        present = [_cache(emit, *pair, starts, emit.counting(size)) for pair in pairs]
        keys, values = present
        if known_total is None:  # the outputs' length depends on data, but the attention's need not
            slots = emit(creation.Range(), 0, emit(elementwise.Maximum(), total, emit.ints(old)), 1)
            present = [_cache(emit, *pair, starts, slots) for pair in pairs]

    allowed = _visible(emit, places, ends, keys.shape[2], local_window_size)
    mask = penalty(emit, allowed, queries)
    if bias:
        mask += _grouped_bias(emit, bias, kv_num_heads, keys.shape[2])
    y = _attended_in_groups(emit, queries, keys, values, mask, scale)
    if local_window_size > 0:  # a query whose window holds only padding gives zeros
        sees_a_key = emit(logic.Less(), places - local_window_size, ends - 1)
        y = emit(logic.SelectV2(), emit.unsqueeze(sees_a_key, [2]), y, y.like(0))
    return [y, *present]


def _known_total(total: Value, bias: Value | None) -> Dim | None:
    """The value of `total`, where it is a constant or follows from shapes."""
    if traced := total.values:
        known: Dim = traced[0]
        return known
    return bias.shape[3] if bias else None


def _given_positions(emit: Builder, positions: Value, places: Value, total: Value) -> Value:
    """For a prompt, which has no past, only the first position is read. The rest count from it."""
    emit.env.same_shape(positions.shape, places.shape, "the shapes of position_ids and the tokens")
    positions, length = emit.cast(positions, places.dtype), places.shape[1]
    first = emit.slice(emit.slice(positions, 0, 0, 1), 1, 0, 1)
    is_prompt = emit(logic.Equal(), total, emit.ints(length))
    return emit(logic.SelectV2(), is_prompt, first + emit.counting(length), positions)


def _cache(emit: Builder, past: Value, new: Value, starts: Value, slots: Value) -> Value:
    """Each sequence's own past, its new rows right after that, and then zeros."""
    batch, heads, length, depth = new.shape
    old = past.shape[2]
    zeros = emit.broadcast(new.like(0), (batch, heads, 1, depth))
    later = emit(elementwise.Minimum(), slots - starts + emit.ints(old), emit.ints(old + length))
    order = emit(logic.SelectV2(), emit(logic.Less(), slots, starts), slots, later)
    return emit(indexing.Gather(axis=2, batch_dims=1), emit.concat([past, new, zeros], 2), order)


def _visible(emit: Builder, places: Value, ends: Value, size: Dim, window: int) -> Value:
    """Which slots each query sees, as [batch, 1, 1, queries, slots]. No query sees padding."""
    slots = emit.counting(size)
    latest = emit(elementwise.Minimum(), places, ends - 1)
    allowed = emit(logic.LessEqual(), slots, emit.unsqueeze(latest, [1, 2, 4]))
    if window < 0:
        return allowed
    in_window = emit(logic.Greater(), slots, emit.unsqueeze(places - window, [1, 2, 4]))
    return emit(logic.LogicalAnd(), allowed, in_window)


def _grouped_bias(emit: Builder, bias: Value, groups: int, size: Dim) -> Value:
    """As [batch, groups, heads of a group, queries, slots], where the first three may be 1."""
    if bias.shape[3] != size:  # the spare room is hidden, so any column will do for it
        columns = emit(elementwise.Minimum(), emit.counting(size), emit.ints(bias.shape[3] - 1))
        bias = emit(indexing.Gather(axis=3), bias, columns)
    batch, heads, *rest = bias.shape
    if heads == 1:
        return emit.unsqueeze(bias, [1])
    return emit.reshape(bias, (batch, groups, heads // groups, *rest))


def _attended_in_groups(
    emit: Builder, queries: Value, keys: Value, values: Value, mask: Value, scale: float
) -> Value:
    batch, heads, length, depth = queries.shape
    groups = keys.shape[1]
    grouped = emit.reshape(queries, (batch, groups, heads // groups, length, depth))
    op = Attention(scale=scale or dims.static([depth])[0] ** -0.5)
    y = emit(op, grouped, emit.unsqueeze(keys, [2]), emit.unsqueeze(values, [2]), mask)
    return join_heads(emit, emit.reshape(y, queries.shape))
