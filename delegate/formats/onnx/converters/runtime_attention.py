"""ONNX Runtime's attention ops and its rotary embedding, on our ATTENTION."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from delegate.builder.builder import Builder
from delegate.builder.value import Value
from delegate.errors import UnsupportedError
from delegate.formats.onnx.converters.products import mat_mul
from delegate.formats.onnx.converters.runtime_layers import runtime_op, scaled_product
from delegate.ir import dims
from delegate.ir.dims import Dim
from delegate.ops import elementwise, indexing, logic
from delegate.ops.joining import Pack
from delegate.ops.transformer import Attention

_LOWEST = -1e30
"""Hides a key. A row that is all hidden stays finite."""


def _only_defaults(**given: object) -> None:
    if names := [name for name, value in given.items() if value]:
        raise UnsupportedError(f"{names[0]} is not supported")


def _heads(emit: Builder, x: Value, count: int) -> Value:
    """From [batch, length, heads * depth] to [batch, heads, length, depth]."""
    if x.rank == 4:
        return x
    batch, length, width = x.shape
    return emit.transpose(emit.reshape(x, (batch, length, count, width // count)), (0, 2, 1, 3))


def _joined(emit: Builder, y: Value) -> Value:
    batch, heads, length, depth = y.shape
    return emit.reshape(emit.transpose(y, (0, 2, 1, 3)), (batch, length, heads * depth))


def _penalty(emit: Builder, allowed: Value, like: Value, value: float = _LOWEST) -> Value:
    least = max(value, float(np.finfo(like.dtype).min) / 2)
    return emit(logic.SelectV2(), allowed, like.like(0), like.like(least))


def _padding(emit: Builder, mask: Value, keys: Value, value: float) -> Value:
    """The mask has each sequence's length, or a flag for each key, or for each query and key."""
    if mask.rank == 1:
        emit.env.same(mask.shape[0], keys.shape[0], "the numbers of lengths and sequences")
        allowed = emit(logic.Less(), emit.counting(keys.shape[2]), emit.unsqueeze(mask, [1, 2, 3]))
    elif mask.rank in (2, 3):
        allowed = emit.unsqueeze(emit(logic.Greater(), mask, mask.like(0)), range(1, 5 - mask.rank))
    else:
        raise UnsupportedError(f"a mask of rank {mask.rank} is not supported")
    return _penalty(emit, allowed, keys, value)


def _attended(
    emit: Builder,
    parts: Sequence[Value],
    mask: Value | None,
    bias: Value | None,
    scale: float,
    causal: int,
    hidden: float,
) -> Value:
    queries, keys, values = parts
    terms = [x for x in (mask and _padding(emit, mask, keys, hidden), bias) if x]
    if causal:
        length, total = queries.shape[2], keys.shape[2]
        places = emit.unsqueeze(emit.counting(length) + emit.ints(total - length), [1])
        terms.append(_penalty(emit, emit(logic.LessEqual(), emit.counting(total), places), keys))
    op = Attention(scale=scale or dims.static(queries.shape[3:])[0] ** -0.5)
    return _joined(
        emit, emit(op, queries, keys, values, sum(terms[1:], terms[0]) if terms else None)
    )


def _split(emit: Builder, x: Value, sizes: Sequence[Dim]) -> list[Value]:
    ends = list(accumulate(sizes))
    return [emit.slice(x, -1, end - size, end) for size, end in zip(sizes, ends, strict=True)]


def _self_attention(
    emit: Builder,
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = -10000,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    rotary_embedding_dim: int = 0,
) -> list[Value]:
    _only_defaults(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    parts = [
        _heads(emit, x, num_heads)
        for x in _split(emit, projected, qkv_hidden_sizes or [projected.shape[-1] // 3] * 3)
    ]
    if past:
        earlier = (emit.without_axis(emit.slice(past, 0, i, i + 1), 0) for i in (0, 1))
        parts[1:] = [emit.concat(pair, 2) for pair in zip(earlier, parts[1:], strict=True)]
    y = _attended(emit, parts, mask, bias, scale, unidirectional, mask_filter_value)
    return [y] if len(emit.outputs) == 1 else [y, emit(Pack(axis=0), *parts[1:])]


@runtime_op("Attention")
def attention(
    emit: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    projected = mat_mul(emit, x, weights)
    return _self_attention(
        emit, projected + bias if bias else projected, mask, past, attention_bias, **attributes
    )


@runtime_op("QAttention")
def quantized_attention(
    emit: Builder,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    scale_of_weights: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    zero_of_weights: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    projected = scaled_product(
        emit, x, weights, x_scale, scale_of_weights, x_zero, zero_of_weights, bias
    )
    return _self_attention(emit, projected, mask, past, None, **attributes)


@runtime_op("MultiHeadAttention")
def multi_head_attention(
    emit: Builder,
    queries: Value,
    keys: Value,
    values: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = -10000,
) -> list[Value]:
    parts = [queries, keys, values]
    if bias:
        shifts = _split(
            emit, bias, [x.shape[-1] * (num_heads if x.rank == 4 else 1) for x in parts]
        )
        parts = [x if x.rank == 4 else x + shift for x, shift in zip(parts, shifts, strict=True)]
    parts = [_heads(emit, x, num_heads) for x in parts]
    if past_keys and past_values:
        parts[1:] = (
            emit.concat(pair, 2) for pair in zip((past_keys, past_values), parts[1:], strict=True)
        )
    return [
        _attended(emit, parts, mask, attention_bias, scale, unidirectional, mask_filter_value),
        *parts[1:],
    ]


def _rotated(
    emit: Builder, x: Value, places: Value, cosines: Value, sines: Value, interleaved: int
) -> Value:
    """`x` is [batch, heads, length, depth], and `places` is [batch or 1, length]."""
    half = cosines.shape[-1]
    cos, sin = (
        emit.unsqueeze(emit(indexing.Gather(), table, places), [1]) for table in (cosines, sines)
    )
    if interleaved:
        a, b = (emit.slice(x, 3, start, 2 * half, 2) for start in (0, 1))
        turned = [
            emit.reshape(
                emit(Pack(axis=4), a * cos - b * sin, b * cos + a * sin), (*x.shape[:3], 2 * half)
            )
        ]
    else:
        a, b = _split(emit, x, [half, half])
        turned = [a * cos - b * sin, b * cos + a * sin]
    return emit.concat(
        [*turned, *([] if x.shape[3] == 2 * half else [emit.slice(x, 3, 2 * half)])], 3
    )


@runtime_op("RotaryEmbedding")
def rotary_embedding(
    emit: Builder,
    x: Value,
    places: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
) -> Value:
    _only_defaults(scale=scale != 1, is_packed_batching=is_packed_batching)
    if rotary_embedding_dim:
        cosines, sines = (
            emit.slice(table, 1, 0, rotary_embedding_dim // 2) for table in (cosines, sines)
        )
    heads = _heads(emit, x, num_heads or dims.static([x.shape[-1] // (2 * cosines.shape[1])])[0])
    if places.rank < 2:  # the first position
        places = emit.unsqueeze(
            emit.cast(emit.reshape(places, ()), np.int32) + emit.counting(heads.shape[2]), [0]
        )
    y = _rotated(emit, heads, places, cosines, sines, interleaved)
    return y if x.rank == 4 else _joined(emit, y)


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
    """`last` is each sequence's final position. The cache grows by the new keys, so a past that
    is a buffer with room to spare keeps that room at its end."""
    _only_defaults(softcap=softcap, smooth_softmax=smooth_softmax > 0, qk_output=qk_output)
    counts = num_heads, kv_num_heads, kv_num_heads
    depth = queries.shape[-1] // (num_heads if keys else sum(counts))
    given = (
        [queries, keys, values]
        if keys and values
        else _split(emit, queries, [n * depth for n in counts])
    )
    parts = [_heads(emit, x, count) for x, count in zip(given, counts, strict=True)]
    batch, _, length, _ = parts[0].shape
    ends = emit.reshape(last, (batch, 1)) + 1
    starts = emit(elementwise.Maximum(), ends - emit.ints(length), ends.like(0))
    places = starts + emit.counting(length)
    if do_rotary and cosines and sines:
        parts[:2] = (
            _rotated(emit, x, positions or places, cosines, sines, rotary_interleaved)
            for x in parts[:2]
        )
    if past_keys and past_values:
        # A shorter sequence has its new keys right after its own, not after the longest's.
        old, slots = past_keys.shape[2], emit.counting(past_keys.shape[2] + length)
        moved = emit(
            elementwise.Minimum(), slots - starts + emit.ints(old), emit.ints(old + length - 1)
        )
        order = emit(logic.SelectV2(), emit(logic.Less(), slots, starts), slots, moved)
        both = (
            emit.concat(pair, 2) for pair in zip((past_keys, past_values), parts[1:], strict=True)
        )
        parts[1:] = (emit(indexing.Gather(axis=2, batch_dims=1), x, order) for x in both)
    slots, own = emit.counting(parts[1].shape[2]), emit.unsqueeze(places, [1, 2, 4])
    allowed = emit(logic.LessEqual(), slots, own)
    if local_window_size >= 0:
        allowed = emit(
            logic.LogicalAnd(), allowed, emit(logic.Greater(), slots, own - local_window_size)
        )
    mask, group = _penalty(emit, allowed, queries), num_heads // kv_num_heads
    if bias:
        mask += (
            emit.unsqueeze(bias, [1])
            if bias.shape[1] == 1
            else emit.reshape(bias, (bias.shape[0], kv_num_heads, group, *bias.shape[2:]))
        )
    grouped = emit.reshape(parts[0], (batch, kv_num_heads, group, length, depth))
    op = Attention(scale=scale or dims.static([depth])[0] ** -0.5)
    y = emit(op, grouped, *(emit.unsqueeze(x, [2]) for x in parts[1:]), mask)
    return [_joined(emit, emit.reshape(y, (batch, num_heads, length, depth))), *parts[1:]]
