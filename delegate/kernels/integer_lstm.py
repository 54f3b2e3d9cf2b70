"""LiteRT's integer LSTM: 8-bit inputs and weights, with 16-bit gates and cell state.

Factors are worked out in float32, as LiteRT does: their last bits decide roundings.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from delegate.ir.numerics import ETHOS_U, Rounding
from delegate.ir.tensors import Array, Operand, Quantization
from delegate.kernels import gate_tables
from delegate.kernels.fixed_point import Multiplier, rescaler, shift_right
from delegate.kernels.gate_tables import ONE
from delegate.kernels.lstm import FloatLstmCell, Gate, LstmWeights, columns, early_bias
from delegate.kernels.norms import inverse_root
from delegate.kernels.recurrence import (
    Cell,
    CellActivation,
    Function,
    clip,
    exact_matrix,
    per_row,
    real_values,
)

GATE_SCALE = 2.0**-12
"""The scale at which a gate's value enters its sigmoid or tanh."""
CELL_EXPONENTS = range(-15, -8)

_INT16 = (-(2**15), 2**15 - 1)


@dataclass(frozen=True)
class LstmScales:
    x: float
    gates: Sequence[float]
    """Of each gate's sum, before any normalization."""
    cell: float
    hidden: Quantization
    """Of the output gate's product with the cell, before any projection. Else the state's."""
    state: Quantization


def rescaled_product(
    weights: Sequence[Operand],
    scale: float,
    targets: Sequence[float],
    rounding: Rounding,
    bias: Array | int = 0,
) -> Function:
    """Multiplies centred rows of that `scale` by each matrix, and rescales to its target scale."""
    matrix = exact_matrix(weights)
    scales = per_row(weights, [w.quantization.scale for w in weights])
    rescale = rescaler(scales * np.float32(scale) / per_row(weights, targets), rounding)
    return lambda x: rescale(
        np.dot(x.astype(matrix.dtype, copy=False), matrix).astype(np.int64) + bias
    )


class IntegerLstmCell(Cell):
    dtype = np.dtype(np.int64)

    def __init__(
        self,
        weights: LstmWeights,
        scales: LstmScales,
        cell_clip: float,
        projection_clip: float,
        rounding: Rounding,
    ) -> None:
        gates = weights.gates
        exponent = round(math.log2(scales.cell))
        bias = early_bias(gates)
        self.width = len(bias)
        self._input = rescaled_product(
            [g.weights[0] for g in gates], scales.x, scales.gates, rounding, bias
        )
        self._recurrent = rescaled_product(
            [g.recurrent for g in gates], scales.state.scale, scales.gates, rounding
        )
        self._saturates_recurrent = rounding == ETHOS_U  # the chip stores that product in 16 bits
        self._gates = [
            _IntegerGate(gate, place, 2.0**exponent, scale, rounding)
            for gate, place, scale in zip(gates, columns(gates), scales.gates, strict=True)
        ]
        self._kept_to_cell = _shifter(15, rounding)
        self._admitted_to_cell = _shifter(30 + exponent, rounding)
        self._tanh = _tanh_table(15 + exponent, rounding)
        self._cell_bounds = _clip_bounds(cell_clip, scales.cell, _INT16)
        self._to_hidden = rescaler(np.float32(2.0**-30 / scales.hidden.scale), rounding)
        self._output = _output(weights, scales, projection_clip, rounding)

    def drive(self, *inputs: Array) -> Array:
        return clip(self._input(*inputs), *_INT16)

    def step(self, driven: Array, state: Sequence[Array]) -> Sequence[Array]:
        hidden, cell = state
        *input_gate, forget_gate, cell_gate, output_gate = self._gates
        recurrent = self._recurrent(hidden)
        if self._saturates_recurrent:
            recurrent = clip(recurrent, *_INT16)
        sums = clip(driven + recurrent, *_INT16)
        kept = forget_gate(sums, cell)
        admitted = input_gate[0](sums, cell) if input_gate else ONE - kept
        added = self._admitted_to_cell(admitted * cell_gate(sums, cell))
        cell = clip(self._kept_to_cell(kept * cell) + added, *self._cell_bounds)
        return self._output(self._to_hidden(output_gate(sums, cell) * self._tanh[cell])), cell


class _IntegerGate:
    def __init__(
        self, gate: Gate, place: slice, cell_scale: float, scale: float, rounding: Rounding
    ) -> None:
        self._place = place
        self._table = _tanh_table(3, rounding) if gate.name == "cell" else _sigmoid_table(rounding)
        self._normalize = _layer_norm(gate.norm, gate.bias, rounding) if gate.norm else None
        self._peephole = None
        if gate.peephole:
            factor = np.float32(cell_scale * gate.peephole.quantization.scale / scale)
            self._peephole = gate.peephole.value, rescaler(factor, rounding)

    def __call__(self, sums: Array, cell: Array) -> Array:
        x = sums[:, self._place]
        if self._peephole:
            # LiteRT takes a row of cells to be as long as a row of outputs, which a projection
            # makes untrue. Here every cell has its own weight.
            weights, rescale = self._peephole
            x = clip(x + rescale(weights * cell), *_INT16)
        return self._table[self._normalize(x) if self._normalize else x]


def _shifter(bits: int, rounding: Rounding) -> Function:
    """Divides by 2**bits. An Ethos-U does that with a multiplier, and so rounds twice."""
    if rounding == ETHOS_U:
        return rescaler(2.0**-bits, rounding)
    return partial(shift_right, bits=bits)


def _sigmoid_table(rounding: Rounding) -> Array:
    if rounding == ETHOS_U:
        return gate_tables.interpolated_sigmoid_table()
    return gate_tables.sigmoid_table()


def _tanh_table(integer_bits: int, rounding: Rounding) -> Array:
    if rounding == ETHOS_U:
        return gate_tables.interpolated_tanh_table(integer_bits)
    return gate_tables.tanh_table(integer_bits)


def _layer_norm(weights: Operand, bias: Operand, rounding: Rounding) -> Function:
    """Means and normalized values have 10 fractional bits. The result is in Q3.12."""
    scale = np.float32(weights.quantization.scale)
    significand, exponent = Multiplier.of(scale)
    rule = Multiplier(significand, exponent + 12)
    least_variance = int(np.clip(10000 * scale, 1, 2**30))

    def normalize(x: Array) -> Array:
        total, count = x.sum(1, keepdims=True), x.shape[1]
        mean = np.sign(total) * (abs(total) * 2**10 // count)
        variance = ((x * x).sum(1, keepdims=True) * (2**20 // count) - mean * mean) >> 20
        inverse = inverse_root(np.where(variance < 1, least_variance, variance))
        weighted = inverse.apply((x << 10) - mean, rounding) * weights.value + bias.value
        return clip(rule.apply(shift_right(weighted, 10), rounding), *_INT16)

    return normalize


def _output(
    weights: LstmWeights, scales: LstmScales, projection_clip: float, rounding: Rounding
) -> Function:
    """From the centred hidden value, not yet saturated, to the centred output state."""
    hidden = _int8_range(scales.hidden)
    if not weights.projection:
        return lambda x: clip(x, *hidden)
    bias = weights.projection_bias.value if weights.projection_bias else 0
    project = rescaled_product(
        [weights.projection], scales.hidden.scale, [scales.state.scale], rounding, bias
    )
    bounds = _clip_bounds(projection_clip, scales.state.scale, _int8_range(scales.state))
    return lambda x: clip(project(clip(x, *hidden)), *bounds)


def _int8_range(quantization: Quantization) -> tuple[int, int]:
    return -128 - quantization.zero_point, 127 - quantization.zero_point


def _clip_bounds(limit: float, scale: float, whole: tuple[int, int]) -> tuple[int, int]:
    """Centred bounds within `whole`. As in LiteRT, any clip leaves out the lowest stored value."""
    if not limit:
        return whole
    steps = int(min(float(np.float32(limit) / np.float32(scale)), 2**16))
    return max(-steps, min(whole[0] + 1, 0)), min(steps, whole[1])


class RoundedLstmCell(Cell):
    """An integer LSTM whose activation is not tanh, which the 16-bit gates cannot hold. A step is
    computed on real values, and the state is rounded after it."""

    def __init__(
        self,
        weights: LstmWeights,
        scales: LstmScales,
        activation: CellActivation,
        cell_clip: float,
        projection_clip: float,
    ) -> None:
        real = _real_weights(weights, scales)
        self._cell = FloatLstmCell(real, activation, cell_clip, projection_clip, "symmetric")
        self.width, self._input_scale = self._cell.width, scales.x
        self._scales = scales.state.scale, scales.cell
        self._ranges = _int8_range(scales.state), _INT16

    def drive(self, *inputs: Array) -> Array:
        return self._cell.drive(*(x * self._input_scale for x in inputs))

    def step(self, driven: Array, state: Sequence[Array]) -> Sequence[Array]:
        before = [x * scale for x, scale in zip(state, self._scales, strict=True)]
        after = zip(self._cell.step(driven, before), self._scales, self._ranges, strict=True)
        return [clip(np.rint(x / scale), *bounds) for x, scale, bounds in after]


def _real_weights(weights: LstmWeights, scales: LstmScales) -> LstmWeights:
    """A bias has the scale of the product that it is added to."""

    def real(operand: Operand, scale: float = 1) -> Operand:
        return Operand.constant(real_values(operand) * scale)

    def gate(g: Gate) -> Gate:
        (matrix,) = g.weights
        unit = g.norm.quantization.scale / 2**10 if g.norm else matrix.quantization.scale * scales.x
        peephole, norm = (x and real(x) for x in (g.peephole, g.norm))
        return Gate(g.name, [real(matrix)], real(g.recurrent), real(g.bias, unit), peephole, norm)

    gates, bias = list(map(gate, weights.gates)), weights.projection_bias
    if not (projection := weights.projection):
        return LstmWeights(gates, None, None)
    unit = projection.quantization.scale * scales.hidden.scale
    return LstmWeights(gates, real(projection), bias and real(bias, unit))
