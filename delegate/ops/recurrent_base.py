"""What recurrent ops share.

An op takes its state as inputs, and gives the new state as outputs after its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from delegate.errors import OpError
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.ir.shape_env import ShapeEnv, need_rank
from delegate.ir.tensors import Operand, TensorType
from delegate.kernels.context import BindContext, Kernel, PrepareContext
from delegate.kernels.dynamic import Rule
from delegate.kernels.recurrence import Cell, CellActivation, Sweep, hybrid_rule
from delegate.ops.base import Inputs, Op
from delegate.ops.signatures import Signatures


def float_signatures(row: str) -> Signatures:
    """T is a float type. W is weights of that type or, where it is float32, quantized ones."""
    return Signatures(row.replace("W", "T"), T="float") + Signatures(
        row.replace("W", "float32|q8"), T="float32"
    )


def optional(inputs: Inputs, position: int) -> Operand | None:
    return inputs[position] if position < len(inputs) else None


def required(inputs: Inputs, position: int, what: str) -> Operand:
    if (operand := optional(inputs, position)) is None:
        raise OpError(f"it lacks {what}, input {position}")
    return operand


def need_shape(env: ShapeEnv, operand: Operand | None, what: str, *shape: Dim) -> None:
    if operand:
        env.same_shape(operand.shape, shape, f"the shape of {what} and the one needed")


def need_state(env: ShapeEnv, state: Operand, size: Dim) -> None:
    """As in LiteRT, a state may have any shape of the right size."""
    env.same(dims.product(state.shape), size, "the size of the state and the one needed")


def matrix_shape(weights: Operand, what: str) -> Shape:
    need_rank(weights, what, 2)
    if weights.shape[0] == 0:
        raise OpError(f"{what} must have at least one row, but are {weights.type}")
    return weights.shape


def zero_point_problem(operands: Sequence[Operand | None]) -> str | None:
    if any(o and o.is_quantized and o.quantization.zero_point for o in operands):
        return "weights and 16-bit state must have a zero point of 0"
    return None


@dataclass(frozen=True)
class Direction:
    """Where one pass over the sequence finds its operands among the inputs."""

    sequences: tuple[int, ...]
    weights: int
    """The first of its weights."""
    state: tuple[int, ...]
    auxiliary_weights: int | None = None
    """The first of its weights for a second sequence."""
    backward: bool = False


class Recurrent(Op):
    """Runs a cell over a sequence, in one direction or in both."""

    multiplies = True
    input_rank: ClassVar[int] = 3

    activation: CellActivation = "TANH"
    asymmetric_inputs: bool = False
    """How rows are quantized for a product with quantized weights."""

    def directions(self, inputs: Inputs) -> list[Direction]:
        raise NotImplementedError

    def sizes(self, env: ShapeEnv, inputs: Inputs, way: Direction, depths: Shape) -> Shape:
        """Checks the weights. Gives each state's row size, of which the first is the output's."""
        raise NotImplementedError

    def cell(self, prep: PrepareContext, way: Direction) -> Cell:
        raise NotImplementedError

    @property
    def is_time_major(self) -> bool:
        return False

    @property
    def output_count(self) -> int:
        """How many outputs it has, not counting the new state."""
        return 1

    @property
    def rule(self) -> Rule:
        return hybrid_rule(self.asymmetric_inputs)

    def infer(self, env: ShapeEnv, *inputs: Operand | None) -> list[Shape]:
        x = required(inputs, 0, "its input")
        need_rank(x, "the input", self.input_rank)
        outer = x.shape[:-1]
        batch = outer[1] if self.is_time_major else outer[0]
        widths = []
        states = []
        for way in self.directions(inputs):
            sequences = [required(inputs, i, "the auxiliary input") for i in way.sequences]
            for sequence in sequences:
                env.same_shape(sequence.shape[:-1], outer, "the inputs' steps and batches")
            sizes = self.sizes(env, inputs, way, tuple(s.shape[-1] for s in sequences))
            widths.append(sizes[0])
            for position, size in zip(way.state, sizes, strict=True):
                state = required(inputs, position, "its state")
                need_state(env, state, batch * size)
                states.append(state.shape)
        if len(widths) > self.output_count:
            widths = [widths[0] + widths[1]]
        return [(*outer, width) for width in widths] + states

    def output_types(self, *inputs: Operand | None) -> list[TensorType]:
        states = [required(inputs, i, "its state").type for i in self._state(inputs)]
        return states[:1] * self.output_count + states

    def limitation(self, prep: PrepareContext) -> str | None:
        states = [prep.inputs[position] for position in self._state(prep.inputs)]
        return state_problem(states, prep.outputs[self.output_count :])

    def work(self, prep: PrepareContext) -> int:
        weights = [optional(prep.inputs, position) for position in self.weight_inputs]
        rows = prep.out.expected_size // max(prep.out.expected_shape[-1], 1)
        return rows * sum(w.expected_size for w in weights if w)

    def prepare(self, prep: PrepareContext, *inputs: Operand | None) -> Kernel:
        states = self._state(inputs)
        sweeps = [
            Sweep(
                self.cell(prep, way),
                way.sequences,
                way.state,
                [self.output_count + states.index(position) for position in way.state],
                self.output_count - 1 if way.backward else 0,
                self.is_time_major,
                way.backward,
            )
            for way in self.directions(inputs)
        ]

        def bind(ctx: BindContext) -> None:
            for sweep in sweeps:
                sweep.bind(ctx)

        return bind

    def _state(self, inputs: Inputs) -> list[int]:
        return [position for way in self.directions(inputs) for position in way.state]


def state_problem(old: Inputs, new: Sequence[Operand]) -> str | None:
    before = [state.type.quantization if state else None for state in old]
    after = [state.type.quantization for state in new]
    return None if before == after else "each state needs an output that is quantized as it is"


class OverTime(Recurrent):
    time_major: bool = False
    """Whether sequences are [step, batch, depth], and not [batch, step, depth]."""

    @property
    def is_time_major(self) -> bool:
        return self.time_major


class Bidirectional(OverTime):
    """An auxiliary input with weights feeds both directions. One without weights takes the place of
    the input in the backward direction.

    LiteRT's RNN misreads the first kind unless it is as deep as the input, and ignores the second
    kind unless it is time-major. With quantized weights it repeats a time-major sequence. Its LSTM
    overruns its state when it merges batch-major outputs. None of those faults is copied.
    """

    merge_outputs: bool = False

    @property
    def output_count(self) -> int:
        return 1 if self.merge_outputs else 2

    @staticmethod
    def sequences(inputs: Inputs, auxiliary: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """What each direction reads. The auxiliary input's weights are the inputs after it."""
        if any(inputs[auxiliary + 1 :]):
            return (0, auxiliary), (0, auxiliary)
        return (0,), (auxiliary if optional(inputs, auxiliary) else 0,)
