"""The simpler recurrent ops: RNN and SVDF."""

from typing import ClassVar

from delegate.errors import OpError
from delegate.ir.dims import Shape
from delegate.ir.shape_env import ShapeEnv, need_rank
from delegate.ir.tensors import Operand, TensorType
from delegate.kernels import svdf
from delegate.kernels.context import Kernel, PrepareContext
from delegate.kernels.recurrence import Cell, CellActivation, RnnCell, hybrid_rule
from delegate.ops.base import Inputs, Op
from delegate.ops.recurrent_base import (
    Bidirectional,
    Direction,
    OverTime,
    Recurrent,
    float_signatures,
    matrix_shape,
    need_shape,
    need_state,
    required,
    state_problem,
    zero_point_problem,
)
from delegate.ops.signatures import Signatures


class _RnnBase(Recurrent):
    signatures = float_signatures("T W W T T -> T T")
    parameters: ClassVar[tuple[int, ...]] = (1, 2, 3)
    weight_inputs: ClassVar[tuple[int, ...]] = (1, 2)

    def directions(self, inputs: Inputs) -> list[Direction]:
        return [Direction((0,), 1, (4,))]

    def sizes(self, env: ShapeEnv, inputs: Inputs, way: Direction, depths: Shape) -> Shape:
        weights, recurrent, bias = self._weights(inputs, way)
        units, _ = matrix_shape(weights[0], "the weights")
        for matrix, depth in zip(weights, depths, strict=True):
            need_shape(env, matrix, "the weights", units, depth)
        need_shape(env, recurrent, "the recurrent weights", units, units)
        need_shape(env, bias, "the bias", units)
        return (units,)

    def cell(self, prep: PrepareContext, way: Direction) -> Cell:
        return RnnCell(*self._weights(prep.inputs, way), self.activation, self.rule)

    @staticmethod
    def _weights(inputs: Inputs, way: Direction) -> tuple[list[Operand], Operand, Operand]:
        weights = [required(inputs, way.weights, "the weights")]
        if way.auxiliary_weights and len(way.sequences) > 1:
            weights.append(required(inputs, way.auxiliary_weights, "the auxiliary weights"))
        recurrent = required(inputs, way.weights + 1, "the recurrent weights")
        return weights, recurrent, required(inputs, way.weights + 2, "the bias")


class Rnn(_RnnBase, name="RNN"):
    """One step, on [batch, depth]."""

    input_rank = 2


class SequenceRnn(_RnnBase, OverTime, name="UNIDIRECTIONAL_SEQUENCE_RNN"):
    pass


class BidirectionalRnn(_RnnBase, Bidirectional, name="BIDIRECTIONAL_SEQUENCE_RNN"):
    signatures = float_signatures("T W W T T W W T T T? W? W? -> T T T*")
    parameters = (1, 2, 3, 5, 6, 7, 10, 11)
    weight_inputs = (1, 2, 5, 6, 10, 11)

    def directions(self, inputs: Inputs) -> list[Direction]:
        forward, backward = self.sequences(inputs, 9)
        return [Direction(forward, 1, (4,), 10), Direction(backward, 5, (8,), 11, backward=True)]


class Svdf(Op, name="SVDF"):
    """With int8 inputs it has 16-bit state and time weights."""

    multiplies = True
    signatures = float_signatures("T W W T? T -> T T") + Signatures(
        "qint8 qint8 qint16 int32? qint16 -> qint8 qint16"
    )
    parameters = (1, 2, 3)
    weight_inputs = (1, 2)

    rank: int = 1
    """How many filters are summed for each output."""
    activation: CellActivation = "NONE"
    asymmetric_inputs: bool = False
    shift_after: bool = False
    """Whether the state moves along after a step, as in NNAPI, and not before, as in TFLite."""

    def infer(
        self,
        env: ShapeEnv,
        x: Operand,
        features: Operand,
        time: Operand,
        bias: Operand | None,
        state: Operand,
    ) -> list[Shape]:
        need_rank(x, "the input", 2)
        filters, _ = matrix_shape(features, "the feature weights")
        _, memory = matrix_shape(time, "the time weights")
        if self.rank < 1 or (isinstance(filters, int) and filters % self.rank):
            raise OpError(f"a rank of {self.rank} does not divide {filters} filters")
        if memory == 0:
            raise OpError("the time weights must span at least one step")
        batch, depth = x.shape
        need_shape(env, features, "the feature weights", filters, depth)
        need_shape(env, time, "the time weights", filters, memory)
        need_shape(env, bias, "the bias", filters // self.rank)
        need_state(env, state, batch * filters * memory)
        return [(batch, filters // self.rank), state.shape]

    def output_types(self, *inputs: Operand | None) -> list[TensorType]:
        return [required(inputs, 0, "its input").type, required(inputs, 4, "its state").type]

    def limitation(self, prep: PrepareContext) -> str | None:
        if not prep.out.is_quantized:
            return None
        return zero_point_problem(prep.inputs[1:]) or state_problem(
            prep.inputs[4:], prep.outputs[1:]
        )

    def work(self, prep: PrepareContext) -> int:
        return prep.out.expected_shape[0] * sum(w.expected_size for w in prep.inputs[1:3] if w)

    def prepare(
        self,
        prep: PrepareContext,
        x: Operand,
        features: Operand,
        time: Operand,
        bias: Operand | None,
        state: Operand,
    ) -> Kernel:
        filters = svdf.Filters(features, time, bias, self.rank, self.shift_after)
        if x.is_quantized:
            return filters.in_integers(x, state, prep.out, self.activation, prep.rounding)
        return filters.in_float(self.activation, hybrid_rule(self.asymmetric_inputs))
