"""ONNX Runtime's attention ops and its rotary embedding, on our ATTENTION."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from delegate.errors import UnsupportedError
from delegate.formats.onnx.converters.products import mat_mul
from delegate.formats.onnx.converters.runtime_layers import runtime_op, scaled_product
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.dims import Dim
from delegate.ops import indexing, logic
from delegate.ops.joining import Pack
from delegate.ops.transformer import Attention

_LOWEST = -1e30
"""Hides a key. A row that is all hidden stays finite."""


def only_defaults(**given: object) -> None:
    if names := [name for name, value in given.items() if value]:
        raise UnsupportedError(f"{names[0]} is not supported")


def split_heads(emit: Builder, x: Value, count: int) -> Value:
    """From [batch, length, heads * depth] to [batch, heads, length, depth]."""
    if x.rank == 4:
        return x
    batch, length, width = x.shape
    return emit.transpose(emit.reshape(x, (batch, length, count, width // count)), (0, 2, 1, 3))


def join_heads(emit: Builder, y: Value) -> Value:
    batch, heads, length, depth = y.shape
    return emit.reshape(emit.transpose(y, (0, 2, 1, 3)), (batch, length, heads * depth))


def penalty(emit: Builder, allowed: Value, like: Value, value: float = _LOWEST) -> Value:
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
    return penalty(emit, allowed, keys, value)


def _causal(emit: Builder, queries: Value, keys: Value, past_length: Dim) -> Value:
    """Query i sees the past and the new keys up to i. In ONNX Runtime, the last sees all."""
    length, total = queries.shape[2], keys.shape[2]
    last_seen = emit.counting(length) + emit.ints(past_length)
    if total != past_length + length:
        is_last = emit(logic.Equal(), emit.counting(length), emit.ints(length - 1))
        last_seen = emit(logic.SelectV2(), is_last, emit.ints(total), last_seen)
    allowed = emit(logic.LessEqual(), emit.counting(total), emit.unsqueeze(last_seen, [1]))
    return penalty(emit, allowed, keys)


def _attended(
    emit: Builder,
    parts: Sequence[Value],
    mask: Value | None,
    bias: Value | None,
    *,
    past_length: Dim,
    scale: float,
    causal: int,
    hidden: float,
) -> Value:
    queries, keys, values = parts
    terms = []
    if mask:
        terms.append(_padding(emit, mask, keys, hidden))
    if bias:
        terms.append(bias)
    if causal:
        terms.append(_causal(emit, queries, keys, past_length))
    op = Attention(scale=scale or dims.static(queries.shape[3:])[0] ** -0.5)
    added_to_scores = sum(terms[1:], terms[0]) if terms else None
    return join_heads(emit, emit(op, queries, keys, values, added_to_scores))


def split_columns(emit: Builder, x: Value, sizes: Sequence[Dim]) -> list[Value]:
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
    only_defaults(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    widths: Sequence[Dim] = qkv_hidden_sizes or [projected.shape[-1] // 3] * 3
    parts = [split_heads(emit, x, num_heads) for x in split_columns(emit, projected, widths)]
    if past:
        earlier = (emit.without_axis(emit.slice(past, 0, i, i + 1), 0) for i in (0, 1))
        parts[1:] = [emit.concat(pair, 2) for pair in zip(earlier, parts[1:], strict=True)]
    y = _attended(
        emit,
        parts,
        mask,
        bias,
        past_length=past.shape[3] if past else 0,
        scale=scale,
        causal=unidirectional,
        hidden=mask_filter_value,
    )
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
    outputs: int,
) -> list[Value]:
    if past_keys and outputs < 3:
        raise UnsupportedError("a past needs the present outputs, or ONNX Runtime ignores it")
    parts = [queries, keys, values]
    if bias:
        widths = [x.shape[-1] * num_heads if x.rank == 4 else x.shape[-1] for x in parts]
        shifts = split_columns(emit, bias, widths)
        parts = [x if x.rank == 4 else x + shift for x, shift in zip(parts, shifts, strict=True)]
    parts = [split_heads(emit, x, num_heads) for x in parts]
    if past_keys and past_values:
        parts[1] = emit.concat([past_keys, parts[1]], 2)
        parts[2] = emit.concat([past_values, parts[2]], 2)
    y = _attended(
        emit,
        parts,
        mask,
        attention_bias,
        past_length=past_keys.shape[2] if past_keys else 0,
        scale=scale,
        causal=unidirectional,
        hidden=mask_filter_value,
    )
    return [y, *parts[1:]]


def rotated(
    emit: Builder, x: Value, places: Value, cosines: Value, sines: Value, interleaved: int
) -> Value:
    """`x` is [batch, heads, length, depth], and `places` is [batch or 1, length]."""
    half = cosines.shape[-1]
    cos, sin = (
        emit.unsqueeze(emit(indexing.Gather(), table, places), [1]) for table in (cosines, sines)
    )
    if interleaved:
        a, b = (emit.slice(x, 3, start, 2 * half, 2) for start in (0, 1))
        pairs = emit(Pack(axis=4), a * cos - b * sin, b * cos + a * sin)
        parts = [emit.reshape(pairs, (*x.shape[:3], 2 * half))]
    else:
        a, b = split_columns(emit, x, [half, half])
        parts = [a * cos - b * sin, b * cos + a * sin]
    if x.shape[3] != 2 * half:  # the rest of the depth is not rotated
        parts.append(emit.slice(x, 3, 2 * half))
    return emit.concat(parts, 3)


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
    only_defaults(scale=scale != 1, is_packed_batching=is_packed_batching)
    if rotary_embedding_dim:
        # ONNX Runtime takes a wider cache, but then reads each position from the wrong row.
        what = "the width of the cache and half of rotary_embedding_dim"
        emit.env.same(cosines.shape[1], rotary_embedding_dim // 2, what)
    if not num_heads:
        (num_heads,) = dims.static([x.shape[-1] // (2 * cosines.shape[1])])
    heads = split_heads(emit, x, num_heads)
    if places.rank < 2:  # only the first position is given
        first = emit.cast(emit.reshape(places, ()), np.int32)
        places = emit.unsqueeze(first + emit.counting(heads.shape[2]), [0])
    emit.env.same(places.shape[1], heads.shape[2], "the numbers of positions and tokens")
    y = rotated(emit, heads, places, cosines, sines, interleaved)
    return y if x.rank == 4 else join_heads(emit, y)
