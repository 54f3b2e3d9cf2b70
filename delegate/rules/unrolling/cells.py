"""One step of an LSTM, a GRU or an RNN, in as few operations as a chip can run it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir.tensors import Array
from delegate.ops.activations import ReluN1To1
from delegate.ops.layers import FullyConnected
from delegate.ops.splitting import Split
from delegate.rules.legalizations.recurrent import FUNCTIONS


@dataclass(frozen=True)
class GateFunction:
    name: str
    """One of FUNCTIONS."""
    alpha: float = 0.0
    beta: float = 0.0
    clip: float | None = None
    """The largest magnitude of its input."""

    def __call__(self, emit: Builder, x: Value) -> Value:
        return FUNCTIONS[self.name](emit, _clipped(emit, x, self.clip), self.alpha, self.beta)


@dataclass(frozen=True, kw_only=True)
class UnrolledCell:
    """The matrices and the bias have the gates stacked."""

    weights: Array
    """For the input. They and the bias are applied to all frames at once."""
    bias: Array
    recurrent: Array
    activation: GateFunction

    def step(self, emit: Builder, fed: Value, *state: Value) -> Sequence[Value]:
        """The new state, which begins with the output. `fed` is the input's part of the sums."""
        return [self.activation(emit, fed + dense(emit, state[0], self.recurrent))]


@dataclass(frozen=True, kw_only=True)
class UnrolledGru(UnrolledCell):
    """Its gates are the update, the reset and the candidate."""

    gate: GateFunction
    candidate_bias: Array
    """That of the candidate's recurrent product, which the reset gate may scale."""
    linear_before_reset: bool

    def step(self, emit: Builder, fed: Value, *state: Value) -> Sequence[Value]:
        (h,) = state
        cut = 2 * len(self.candidate_bias)
        if self.linear_before_reset:
            sums = dense(emit, h, self.recurrent, np.pad(self.candidate_bias, (cut, 0)))
            update, reset = self._gates(emit, fed, emit.slice(sums, 1, 0, cut))
            recalled = reset * emit.slice(sums, 1, cut)
        else:
            update, reset = self._gates(emit, fed, dense(emit, h, self.recurrent[:cut]))
            recalled = dense(emit, reset * h, self.recurrent[cut:], self.candidate_bias)
        candidate = self.activation(emit, emit.slice(fed, 1, cut) + recalled)
        return [candidate + update * (h - candidate)]

    def _gates(self, emit: Builder, fed: Value, own: Value) -> tuple[Value, ...]:
        sums = emit.slice(fed, 1, 0, own.shape[1]) + own
        return _split(emit, self.gate(emit, sums), 2)


@dataclass(frozen=True, kw_only=True)
class UnrolledLstm(UnrolledCell):
    gates: Sequence[str]
    """The names of those before the cell gate, which is last. If the input gate or the forget gate
    is missing, it is 1 less the other."""
    gate: GateFunction
    output_activation: GateFunction
    peepholes: dict[str, Array] = field(default_factory=dict)
    cell_clip: float = 0.0
    projection: Array | None = None
    projection_bias: Array | None = None
    projection_clip: float = 0.0

    def step(self, emit: Builder, fed: Value, *state: Value) -> Sequence[Value]:
        h, cell = state
        sums = fed + dense(emit, h, self.recurrent)
        cut = len(self.gates) * cell.shape[1]
        candidate = self.activation(emit, emit.slice(sums, 1, cut))
        stacked = emit.slice(sums, 1, 0, cut)
        if not self.peepholes:  # one operation then serves all the gates
            stacked = self.gate(emit, stacked)
        parts = dict(zip(self.gates, _split(emit, stacked, len(self.gates)), strict=True))

        def gate(name: str, cell: Value) -> Value:
            if not self.peepholes:
                return parts[name]
            return self.gate(emit, parts[name] + cell * emit.constant(self.peepholes[name]))

        if "input" not in parts:
            cell = candidate + gate("forget", cell) * (cell - candidate)
        elif "forget" not in parts:
            cell = cell + gate("input", cell) * (candidate - cell)
        else:
            cell = gate("forget", cell) * cell + gate("input", cell) * candidate
        cell = _clipped(emit, cell, self.cell_clip)
        h = gate("output", cell) * self.output_activation(emit, cell)
        if self.projection is not None:
            h = dense(emit, h, self.projection, self.projection_bias)
            h = _clipped(emit, h, self.projection_clip)
        return [h, cell]


def dense(emit: Builder, x: Value, weights: Array, bias: Array | None = None) -> Value:
    added = None if bias is None else emit.constant(bias)
    return emit(FullyConnected(), x, emit.constant(weights), added)


def _split(emit: Builder, x: Value, count: int) -> tuple[Value, ...]:
    return emit.several(Split(count=count), x, 1, like=[x.type] * count)


def _clipped(emit: Builder, x: Value, limit: float | None) -> Value:
    """A MINIMUM would stretch the range of `x` to the limit, which it may never come near."""
    return emit(ReluN1To1(), x * (1 / limit)) * limit if limit else x
