"""Recurrent layers whose state is given and returned, where TFLite's keep theirs in variables.

A short sequence is unrolled. A longer one, or one of unknown length, becomes a WHILE.
"""

from collections.abc import Callable, Sequence

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ops import (
    activations,
    indexing,
    layers,
    logic,
    lstm,
    rearranging,
    recurrent,
    sequences,
    splitting,
    unary,
)
from delegate.rules.legalizations.control_flow import loop
from delegate.rules.registry import legalizes

MOST_UNROLLED = 32
FUNCTIONS: dict[str, Callable[[Builder, Value, float, float], Value]] = {
    "none": lambda emit, x, a, b: x,
    "relu": lambda emit, x, a, b: emit(activations.Relu(), x),
    "relu6": lambda emit, x, a, b: emit(activations.Relu6(), x),
    "relu_n1_to_1": lambda emit, x, a, b: emit(activations.ReluN1To1(), x),
    "tanh": lambda emit, x, a, b: emit(activations.Tanh(), x),
    "sigmoid": lambda emit, x, a, b: emit(activations.Logistic(), x),
    "affine": lambda emit, x, a, b: x * a + b,
    "leakyrelu": lambda emit, x, a, b: emit(activations.LeakyRelu(alpha=a), x),
    "scaledtanh": lambda emit, x, a, b: emit(activations.Tanh(), x * b) * a,
    "hardsigmoid": lambda emit, x, a, b: emit(activations.Relu0To1(), x * a + b),
    "elu": lambda emit, x, a, b: emit(activations.Elu(alpha=a), x),
    "softsign": lambda emit, x, a, b: x / (1 + emit(unary.Abs(), x)),
    "softplus": lambda emit, x, a, b: emit(unary.Softplus(), x),
}


def _dense(emit: Builder, x: Value, weights: Value, bias: Value) -> Value:
    return emit(layers.FullyConnected(keep_dims=x.rank > 2), x, weights, bias)


def _gates(emit: Builder, sums: Value, count: int) -> tuple[Value, ...]:
    return emit.several(splitting.Split(count=count), sums, 1, like=[sums.type] * count)


@legalizes(sequences.Sequential)
def step_by_step(
    emit: Builder[sequences.Sequential],
    x: Value,
    weights: Value,
    matrix: Value,
    bias: Value,
    matrix_bias: Value,
    lengths: Value | None,
    *rest: Value,
) -> Sequence[Value] | None:
    op = emit.source
    if x.dtype != np.float32 or not FUNCTIONS.keys() >= set(op.activations):
        return None
    fed = _dense(emit, x, weights, bias)
    steps = x.shape[0]
    state: Sequence[Value] = rest[: op.states]
    fixed = [fed, matrix, matrix_bias, *rest[op.states :]]

    def iteration(
        inner: Builder, number: Value, old: Sequence[Value], given: Sequence[Value]
    ) -> tuple[None, Sequence[Value], Sequence[Value]]:
        given = list(given)
        last = given.pop()
        limit = given.pop() if lengths else None
        t = last - number if op.backward else number
        if t.data is None:
            row = inner(indexing.Gather(), given[0], t)
        else:
            row = inner.without_axis(inner.slice(given[0], 0, t.data.item(), t.data.item() + 1), 0)
        new = _cell(inner, op, row, old, *given[1:])
        if limit is None:
            return None, new, new[:1]
        live = inner.unsqueeze(inner(logic.Less(), t, limit, like=bool), [1])
        kept = [inner(logic.SelectV2(), live, *pair) for pair in zip(new, old, strict=True)]
        return None, kept, [inner(logic.SelectV2(), live, new[0], new[0].like(0))]

    if lengths:
        fixed.append(lengths)
    fixed.append(emit.ints(steps - 1))
    if isinstance(steps, int) and 0 < steps <= MOST_UNROLLED:
        rows = []
        for number in range(steps):
            _, state, (row,) = iteration(emit, emit.ints(number), state, fixed)
            rows.append(emit.unsqueeze(row, [0]))
        y = emit.concat(rows, 0)
    else:
        state, (y,) = loop(emit, emit.ints(steps), None, state, fixed, iteration)
    if lengths:
        began = emit.unsqueeze(emit(logic.Greater(), lengths, lengths.like(0), like=bool), [1])
        state = [emit(logic.SelectV2(), began, last, last.like(0)) for last in state]
    return [emit(rearranging.Reverse(), y, [0]) if op.backward else y, *state]


def _cell(
    emit: Builder,
    op: sequences.Sequential,
    fed: Value,
    state: Sequence[Value],
    matrix: Value,
    bias: Value,
    peepholes: Value | None = None,
) -> list[Value]:
    def activated(position: int, x: Value, *, is_sum: bool = True) -> Value:
        if op.clip is not None and is_sum:
            x = emit(activations.ReluN1To1(), x / op.clip) * op.clip
        function = FUNCTIONS[op.activations[position]]
        return function(emit, x, op.alphas[position], op.betas[position])

    def with_peephole(x: Value, position: int, cell: Value) -> Value:
        if peepholes is None or (peepholes.data is not None and not peepholes.data.any()):
            return x
        return x + emit.slice(peepholes, 0, position, position + 1) * cell

    h = state[0]
    size = matrix.shape[1]
    if isinstance(op, sequences.GeneralLstm):
        i, o, f, c = _gates(emit, fed + _dense(emit, h, matrix, bias), 4)
        i = activated(0, with_peephole(i, 0, state[1]))
        f = 1 - i if op.coupled else activated(0, with_peephole(f, 2, state[1]))
        cell = f * state[1] + i * activated(1, c)
        return [activated(0, with_peephole(o, 1, cell)) * activated(2, cell, is_sum=False), cell]
    if isinstance(op, sequences.Gru):
        (z, r, n) = _gates(emit, fed, 3)
        own = _gates(emit, _dense(emit, h, matrix, bias), 3)
        update = activated(0, z + own[0])
        reset = activated(0, r + own[1])
        if op.linear_before_reset:
            recalled = reset * own[2]
        else:
            last_matrix = emit.slice(matrix, 0, 2 * size)
            last_bias = emit.slice(bias, 0, 2 * size)
            recalled = _dense(emit, reset * h, last_matrix, last_bias)
        return [(1 - update) * activated(1, n + recalled) + update * h]
    return [activated(0, fed + _dense(emit, h, matrix, bias))]


def _general(kind: type[sequences.Sequential], *names: str) -> sequences.Sequential:
    zeros = (0.0,) * len(names)
    return kind(activations=tuple(map(str.lower, names)), alphas=zeros, betas=zeros)


@legalizes(recurrent.SequenceRnn)
def general_rnn(
    emit: Builder[recurrent.SequenceRnn], x: Value, *inputs: Value
) -> Sequence[Value] | None:
    op = emit.source
    (weights, matrix, bias, state) = inputs
    if weights.dtype != np.float32:
        return None
    general = _general(sequences.GeneralRnn, op.activation)
    zeros = emit(unary.ZerosLike(), bias)
    x = x if op.time_major else emit.move_axis(x, 0, 1)
    y, last = emit.several(general, x, weights, matrix, bias, zeros, None, state)
    return y if op.time_major else emit.move_axis(y, 0, 1), last


@legalizes(lstm.SequenceLstm)
def general_lstm(
    emit: Builder[lstm.SequenceLstm], x: Value, *inputs: Value
) -> Sequence[Value] | None:
    """Takes a float LSTM with all four gates, and no projection, normalization or clip."""
    op = emit.source
    extras = (*inputs[15:17], *inputs[19:], op.cell_clip)
    if any(extras) or not inputs[0] or inputs[0].dtype != np.float32 or inputs[4].rank != 2:
        return None
    order = (0, 3, 1, 2)  # ONNX has the output gate second
    weights, matrix, bias = (emit.concat([inputs[at + i] for i in order], 0) for at in (0, 4, 11))
    if inputs[9]:
        peepholes = emit.concat([emit.unsqueeze(inputs[8 + i], [0]) for i in (0, 2, 1)], 0)
    else:
        peepholes = emit.broadcast(x.like(0), (3, matrix.shape[1]))
    general = _general(sequences.GeneralLstm, "sigmoid", op.activation, op.activation)
    x = x if op.time_major else emit.move_axis(x, 0, 1)
    zeros = emit(unary.ZerosLike(), bias)
    y, *last = emit.several(
        general, x, weights, matrix, bias, zeros, None, *inputs[17:19], peepholes
    )
    return y if op.time_major else emit.move_axis(y, 0, 1), *last
