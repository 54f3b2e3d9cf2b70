"""The LSTM ops. Inputs are in TFLite's order. The state is the last output, then the cells."""

import math
from typing import ClassVar

import numpy as np

from delegate.errors import OpError
from delegate.ir.dims import Shape
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Operand, Quantization
from delegate.kernels.context import BindContext, Kernel, PrepareContext
from delegate.kernels.integer_lstm import (
    CELL_EXPONENTS,
    GATE_SCALE,
    IntegerLstmCell,
    LstmScales,
    RoundedLstmCell,
)
from delegate.kernels.lstm import FloatLstmCell, Gate, LstmWeights
from delegate.kernels.recurrence import Cell
from delegate.kernels.tables import power_of_two
from delegate.kernels.through_float import to_steps
from delegate.ops.base import Inputs
from delegate.ops.recurrent_base import (
    Bidirectional,
    Direction,
    OverTime,
    Recurrent,
    float_signatures,
    matrix_shape,
    need_shape,
    optional,
    required,
    zero_point_problem,
)
from delegate.ops.signatures import Signatures

_GATES = ("input", "forget", "cell", "output")
# One direction's weights: four input matrices, four recurrent ones, three peepholes, four biases,
# and the projection with its bias. These are offsets from the first.
_RECURRENT, _BIASES, _PROJECTION, _PROJECTION_BIAS = 4, 11, 15, 16
_PEEPHOLES = {"input": 8, "forget": 9, "output": 10}
_QUANTIZABLE = (*range(_BIASES), _PROJECTION)
_WEIGHTS = "W? W W W W? W W W W? W? W? T? T T T W? T?"


class _LstmBase(Recurrent):
    cell_clip: float = 0.0
    """The largest magnitude of the cell state. 0 is no limit."""
    projection_clip: float = 0.0

    def first_norm(self, way: Direction) -> int:
        """The position of the first of four gates' layer normalization weights."""
        raise NotImplementedError

    def sizes(self, env: ShapeEnv, inputs: Inputs, way: Direction, depths: Shape) -> Shape:
        if not (self.cell_clip >= 0 and self.projection_clip >= 0):
            raise OpError(
                f"clips must be 0 or more, but are {self.cell_clip} and {self.projection_clip}"
            )
        weights = self.weights(inputs, way)
        cells, _ = matrix_shape(weights.gates[-1].weights[0], "the output gate's weights")
        outputs = cells
        if weights.projection:
            outputs, _ = matrix_shape(weights.projection, "the projection weights")
            need_shape(env, weights.projection, "the projection weights", outputs, cells)
            need_shape(env, weights.projection_bias, "the projection bias", outputs)
        for gate in weights.gates:
            its = f"the {gate.name} gate's"
            for matrix, depth in zip(gate.weights, depths, strict=True):
                need_shape(env, matrix, f"{its} weights", cells, depth)
            if gate.recurrent.rank == 1:
                env.same(outputs, cells, "with diagonal weights, the numbers of outputs and cells")
            shape = (cells,) if gate.recurrent.rank == 1 else (cells, outputs)
            need_shape(env, gate.recurrent, f"{its} recurrent weights", *shape)
            need_shape(env, gate.bias, f"{its} bias", cells)
            need_shape(env, gate.peephole, f"{its} peephole weights", cells)
            need_shape(env, gate.norm, f"{its} normalization weights", cells)
        return outputs, cells

    def cell(self, prep: PrepareContext, way: Direction) -> Cell:
        weights = self.weights(prep.inputs, way)
        return FloatLstmCell(
            weights, self.activation, self.cell_clip, self.projection_clip, self.rule
        )

    def weights(self, inputs: Inputs, way: Direction) -> LstmWeights:
        first = way.weights
        has_input_gate = optional(inputs, first) or optional(inputs, first + _RECURRENT)
        gates = [self._gate(inputs, way, i) for i in range(0 if has_input_gate else 1, 4)]
        if len({gate.peephole is None for gate in gates if gate.name in _PEEPHOLES}) > 1:
            raise OpError("only some of its gates have peephole weights")
        if len({gate.norm is None for gate in gates}) > 1:
            raise OpError("only some of its gates have normalization weights")
        projection, bias = (optional(inputs, first + i) for i in (_PROJECTION, _PROJECTION_BIAS))
        if bias and not projection:
            raise OpError("it has a projection bias, but no projection weights")
        return LstmWeights(gates, projection, bias)

    def _gate(self, inputs: Inputs, way: Direction, index: int) -> Gate:
        name, first = _GATES[index], way.weights + index
        its = f"the {name} gate's"
        weights = [required(inputs, first, f"{its} weights")]
        if way.auxiliary_weights and len(way.sequences) > 1:
            weights += [required(inputs, way.auxiliary_weights + index, f"{its} auxiliary weights")]
        return Gate(
            name,
            weights,
            required(inputs, first + _RECURRENT, f"{its} recurrent weights"),
            required(inputs, first + _BIASES, f"{its} bias"),
            optional(inputs, way.weights + _PEEPHOLES[name]) if name in _PEEPHOLES else None,
            optional(inputs, self.first_norm(way) + index),
        )


class _ForwardLstm(_LstmBase):
    signatures = float_signatures(f"T {_WEIGHTS} T T T? T? T? T? -> T T T") + Signatures(
        "A A? A A A A? A A A S? S? S? B? B B B A? B? A S S? S? S? S? -> A A S",
        A="qint8",
        S="qint16",
        B="int32",
    )
    parameters: ClassVar[tuple[int, ...]] = (*range(1, 18), *range(20, 24))
    weight_inputs: ClassVar[tuple[int, ...]] = tuple(1 + offset for offset in _QUANTIZABLE)

    gate_scales: tuple[float, ...] = ()
    """In integers with layer normalization: the scale of each gate's sum, for the gates it has."""
    hidden_scale: float = 0.0
    """In integers: the scale of the cell's output, if a projection follows."""
    hidden_zero_point: int = 0

    def directions(self, inputs: Inputs) -> list[Direction]:
        return [Direction((0,), 1, (18, 19))]

    def first_norm(self, way: Direction) -> int:
        return 20

    def limitation(self, prep: PrepareContext) -> str | None:
        if not prep.out.is_quantized:
            return None
        inputs = prep.inputs
        if any(weights and weights.rank == 1 for weights in inputs[5:9]):
            return "an integer LSTM cannot have diagonal recurrent weights"
        scale = required(inputs, 19, "its state").quantization.scale
        if power_of_two(scale) not in CELL_EXPONENTS:
            return (
                f"the cell state's scale must be a power of two from 2^{CELL_EXPONENTS[0]} to"
                f" 2^{CELL_EXPONENTS[-1]}, but is {scale:.6g}"
            )
        normalized = sum(norm is not None for norm in inputs[20:])
        if len(self.gate_scales) != normalized:
            return f"there are {len(self.gate_scales)} scales for {normalized} normalized gates"
        if not all(0 < scale < math.inf for scale in (self.hidden_scale, *self.gate_scales)):
            return "an intermediate scale is not a positive number"
        if not -128 <= self.hidden_zero_point <= 127:
            return f"the hidden zero point {self.hidden_zero_point} is outside the range of int8"
        return zero_point_problem([*inputs[1:18], *inputs[19:]]) or super().limitation(prep)

    def cell(self, prep: PrepareContext, way: Direction) -> Cell:
        if not prep.out.is_quantized:
            return super().cell(prep, way)
        weights = self.weights(prep.inputs, way)
        _, state, cell = (operand.quantization for operand in prep.outputs)
        hidden = Quantization((self.hidden_scale,), (self.hidden_zero_point,))
        scales = LstmScales(
            x=required(prep.inputs, 0, "its input").quantization.scale,
            gates=(self.gate_scales or [GATE_SCALE] * 4)[-len(weights.gates) :],
            cell=cell.scale,
            hidden=hidden if weights.projection else state,
            state=state,
        )
        clips = self.cell_clip, self.projection_clip
        if self.activation == "TANH":
            return IntegerLstmCell(weights, scales, *clips, prep.rounding)
        return RoundedLstmCell(weights, scales, self.activation, *clips)

    def prepare(self, prep: PrepareContext, *inputs: Operand | None) -> Kernel:
        kernel = super().prepare(prep, *inputs)
        out, state, _ = prep.outputs
        if not out.is_quantized or out.quantization == state.quantization:
            return kernel

        def bind(ctx: BindContext) -> None:
            kernel(ctx)  # it writes the output at the state's scale
            ctx.call(np.multiply, ctx.output(), state.quantization.scale, ctx.output())
            to_steps(ctx, ctx.output(), out)

        return bind


class Lstm(_ForwardLstm, name="LSTM"):
    """One step, on [batch, depth]. Of TFLite's kernels: FULL, with 16-bit gates if in integers."""

    input_rank = 2


class SequenceLstm(_ForwardLstm, OverTime, name="UNIDIRECTIONAL_SEQUENCE_LSTM"):
    """With CIFG, peepholes, projection, layer normalization and diagonal recurrent weights."""


class BidirectionalLstm(_LstmBase, Bidirectional, name="BIDIRECTIONAL_SEQUENCE_LSTM"):
    # After TFLite's 48 inputs come NNAPI's layer normalization weights, four for each direction.
    signatures = float_signatures(
        f"T {_WEIGHTS} {_WEIGHTS} T T T T T? {'W? ' * 8}{'T? ' * 8}-> T T T T T*"
    )
    parameters = (*range(1, 35), *range(40, 56))
    weight_inputs = (*(first + i for first in (1, 18) for i in _QUANTIZABLE), *range(40, 48))

    def directions(self, inputs: Inputs) -> list[Direction]:
        forward, backward = self.sequences(inputs[:48], 39)
        return [
            Direction(forward, 1, (35, 36), 40),
            Direction(backward, 18, (37, 38), 44, backward=True),
        ]

    def first_norm(self, way: Direction) -> int:
        return 52 if way.backward else 48
