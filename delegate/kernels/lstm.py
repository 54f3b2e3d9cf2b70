"""An LSTM's weights, gate by gate, and its cell for float inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from delegate.ir.tensors import Array, Operand
from delegate.kernels.dynamic import Rule
from delegate.kernels.recurrence import (
    FUNCTIONS,
    CellActivation,
    FloatCell,
    clip,
    product,
    real_values,
    sigmoid,
)
from delegate.kernels.working import FLOAT

_NORM_EPSILON = 1e-8


@dataclass(frozen=True)
class Gate:
    name: str
    weights: Sequence[Operand]
    """A matrix for each input sequence."""
    recurrent: Operand
    bias: Operand
    peephole: Operand | None
    norm: Operand | None


@dataclass(frozen=True)
class LstmWeights:
    gates: Sequence[Gate]
    """The input, forget, cell and output gates. Without the first (CIFG), it is 1 - forget."""
    projection: Operand | None
    projection_bias: Operand | None


def columns(gates: Sequence[Gate]) -> list[slice]:
    """Where each gate lies in a product with the weights of all."""
    size = len(gates[0].bias.value)
    return [slice(i * size, (i + 1) * size) for i in range(len(gates))]


def early_bias(gates: Sequence[Gate]) -> Array:
    """The biases side by side. A gate that is normalized takes its bias after that."""
    return np.concatenate([np.zeros_like(g.bias.value) if g.norm else g.bias.value for g in gates])


class _FloatGate:
    def __init__(self, gate: Gate, place: slice) -> None:
        self._place, self._bias = place, real_values(gate.bias)
        self._peephole = real_values(gate.peephole) if gate.peephole else None
        self._norm = real_values(gate.norm) if gate.norm else None

    def __call__(self, sums: Array, cell: Array) -> Array:
        x = sums[:, self._place]
        if self._peephole is not None:
            x = x + self._peephole * cell
        if self._norm is not None:
            x = x - x.mean(1, keepdims=True)
            x = x / np.sqrt((x * x).mean(1, keepdims=True) + _NORM_EPSILON)
            x = x * self._norm + self._bias
        return x


class FloatLstmCell(FloatCell):
    """With no activation, LiteRT reads buffers that it has not written. Here it is the identity."""

    def __init__(
        self,
        weights: LstmWeights,
        activation: CellActivation,
        cell_clip: float,
        projection_clip: float,
        rule: Rule,
    ) -> None:
        gates = weights.gates
        by_input = list(zip(*(gate.weights for gate in gates), strict=True))
        super().__init__(by_input, early_bias(gates).astype(FLOAT), rule)
        self._recurrent = product([gate.recurrent for gate in gates], rule)
        self._gates = list(map(_FloatGate, gates, columns(gates)))
        self._activate = FUNCTIONS[activation]
        self._cell_clip, self._projection_clip = cell_clip, projection_clip
        self._project = product([weights.projection], rule) if weights.projection else None
        bias = weights.projection_bias
        self._projection_bias = real_values(bias) if bias else np.zeros((), FLOAT)

    def step(self, driven: Array, state: Sequence[Array]) -> Sequence[Array]:
        hidden, cell = state
        *input_gate, forget_gate, cell_gate, output_gate = self._gates
        sums = driven + self._recurrent(hidden)
        kept = sigmoid(forget_gate(sums, cell))
        admitted = sigmoid(input_gate[0](sums, cell)) if input_gate else 1 - kept
        cell = kept * cell + admitted * self._activate(cell_gate(sums, cell))
        if self._cell_clip:
            cell = clip(cell, -self._cell_clip, self._cell_clip)
        hidden = sigmoid(output_gate(sums, cell)) * self._activate(cell)
        if self._project:
            hidden = self._project(hidden) + self._projection_bias
            if self._projection_clip:
                hidden = clip(hidden, -self._projection_clip, self._projection_clip)
        return hidden, cell
