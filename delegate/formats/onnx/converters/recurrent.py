"""RNN, GRU and LSTM. Ordinary RNNs and LSTMs become the ops that TFLite's do."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from delegate.errors import OpError, UnsupportedError
from delegate.formats.onnx.registry import converts
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.kernels.recurrence import CellActivation
from delegate.ops import lstm, recurrent
from delegate.ops.rearranging import Reverse
from delegate.ops.sequences import GeneralLstm, GeneralRnn, Gru, Sequential
from delegate.text import quoted

_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ALPHAS = {
    "affine": 1.0,
    "leakyrelu": 0.01,
    "thresholdedrelu": 1.0,
    "scaledtanh": 1.0,
    "hardsigmoid": 0.2,
    "elu": 1.0,
}
_BETAS = {"affine": 0.0, "scaledtanh": 1.0, "hardsigmoid": 0.5}
_FUSED: dict[str, CellActivation] = {"tanh": "TANH", "relu": "RELU"}
_TFLITE_GATES = (0, 2, 3, 1)
"""Where ONNX keeps the input, forget, cell and output gates."""


@converts("RNN")
def rnn(emit: Builder, *inputs: Any, **attributes: Any) -> list[Value]:
    return _layer(emit, GeneralRnn, {}, *inputs, **attributes)


@converts("GRU")
def gru(
    emit: Builder, *inputs: Any, linear_before_reset: int = 0, **attributes: Any
) -> list[Value]:
    own = {"linear_before_reset": bool(linear_before_reset)}
    return _layer(emit, Gru, own, *inputs, **attributes)


@converts("LSTM")
def long_short_term_memory(
    emit: Builder, *inputs: Any, input_forget: int = 0, **attributes: Any
) -> list[Value]:
    return _layer(emit, GeneralLstm, {"coupled": bool(input_forget)}, *inputs, **attributes)


def _layer(
    emit: Builder,
    kind: type[Sequential],
    own: dict[str, Any],
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Value]:
    if direction not in _BACKWARD or layout not in (0, 1):
        raise UnsupportedError(f"the direction {quoted(direction)} or the layout is not supported")
    if (x.rank, w.rank, r.rank) != (3, 3, 3):
        raise OpError(f"{x.type}, {w.type} and {r.type} must all have rank 3")
    ways = _BACKWARD[direction]
    each = len(kind.usual_activations)
    names = tuple(name.lower() for name in activations or kind.usual_activations * len(ways))
    alphas = _per_activation(names, activation_alpha, _ALPHAS)
    betas = _per_activation(names, activation_beta, _BETAS)
    size = r.shape[2]
    if hidden_size is not None:
        size = emit.env.same(size, hidden_size, "the weights' width and the hidden_size")
    states = [initial_h, initial_c][: kind.states]
    if layout:
        x = emit.move_axis(x, 0, 1)
        states = [emit.move_axis(state, 0, 1) if state else None for state in states]
    if lengths and lengths.values and set(lengths.values) == {x.shape[0]}:
        lengths = None  # every sequence has the full length

    def part(stacked: Value | None, way: int, *shape: Any) -> Value:
        """One direction's share of an input, which is zeros if it is omitted."""
        if stacked is None:
            return emit.broadcast(x.like(0), shape)
        emit.env.same_shape(stacked.shape, (len(ways), *shape), "a shape and the one needed")
        return emit.reshape(emit.slice(stacked, 0, way, way + 1), shape)

    rows = kind.gates * size
    results = []
    for way, backward in enumerate(ways):
        mine = slice(way * each, (way + 1) * each)
        op = kind(
            activations=names[mine],
            alphas=alphas[mine],
            betas=betas[mine],
            clip=clip,
            backward=backward,
            **own,
        )
        matrices = part(w, way, rows, x.shape[2]), part(r, way, rows, size)
        biases = _cut(emit, part(b, way, 2 * rows), 2)
        rest = [part(state, way, x.shape[1], size) for state in states]
        if kind is GeneralLstm and (peepholes or lengths or not _is_ordinary(op, x)):
            rest.append(emit.reshape(part(peepholes, way, 3 * size), (3, size)))
        if lengths is None and _is_ordinary(op, x):
            results.append(_ordinary(emit, op, x, *matrices, biases[0] + biases[1], *rest))
        else:
            results.append(emit.several(op, x, *matrices, *biases, lengths, *rest))
    outputs = [
        emit.concat([emit.unsqueeze(one, [-3]) for one in both], -3)
        for both in zip(*results, strict=True)
    ]
    return [emit.move_axis(y, -2, 0) for y in outputs] if layout else outputs


def _per_activation(
    names: Sequence[str], given: Sequence[float], defaults: dict[str, float]
) -> tuple[float, ...]:
    """The values go in turn to the activations that take one."""
    values = iter(given)
    return tuple(next(values, defaults[name]) if name in defaults else 0.0 for name in names)


def _cut(emit: Builder, stacked: Value, count: int) -> list[Value]:
    size = stacked.shape[0] // count
    return [emit.slice(stacked, 0, i * size, (i + 1) * size) for i in range(count)]


def _is_ordinary(op: Sequential, x: Value) -> bool:
    if op.clip is not None or x.dtype == np.float64:
        return False
    if isinstance(op, GeneralLstm):
        return not op.coupled and op.activations in [("sigmoid", name, name) for name in _FUSED]
    return isinstance(op, GeneralRnn) and op.activations in [(name,) for name in _FUSED]


def _ordinary(
    emit: Builder, op: Sequential, x: Value, w: Value, r: Value, bias: Value, *rest: Value
) -> tuple[Value, ...]:
    if op.backward:
        forward = replace(op, backward=False)
        y, *last = _ordinary(emit, forward, emit(Reverse(), x, [0]), w, r, bias, *rest)
        return emit(Reverse(), y, [0]), *last
    activation = _FUSED[op.activations[-1]]
    if isinstance(op, GeneralRnn):
        cell = recurrent.SequenceRnn(activation=activation, time_major=True)
        return emit.several(cell, x, w, r, bias, *rest)

    def by_gate(stacked: Value) -> list[Value]:
        gates = _cut(emit, stacked, 4)
        return [gates[i] for i in _TFLITE_GATES]

    weights, recurrents, biases = by_gate(w), by_gate(r), by_gate(bias)
    peepholes: list[Value | None] = [None] * 3
    if len(rest) == 3:
        peepholes = [emit.without_axis(emit.slice(rest[2], 0, i, i + 1), 0) for i in (0, 2, 1)]
    inputs = (*weights, *recurrents, *peepholes, *biases, None, None, *rest[:2])
    return emit.several(lstm.SequenceLstm(activation=activation, time_major=True), x, *inputs)
