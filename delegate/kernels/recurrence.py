"""What recurrent layers share: activations, products with weights, and the loop over time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from delegate.ir.tensors import Array, DType, Operand
from delegate.kernels.context import BindContext
from delegate.kernels.dynamic import Rule, quantize_rows
from delegate.kernels.linear import is_signed_in_disguise
from delegate.kernels.working import FLOAT

Function = Callable[[Array], Array]
CellActivation = Literal["NONE", "RELU", "RELU6", "RELU_N1_TO_1", "TANH", "SIGN_BIT", "SIGMOID"]

_VALUES_AT_ONCE = 2**18


def clip(x: Array, low: float, high: float) -> Array:
    """`np.clip` spends microseconds on its arguments, which a loop over time would multiply."""
    return np.asarray(np.minimum(np.maximum(x, low), high))


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


FUNCTIONS: dict[CellActivation, Function] = {
    "NONE": lambda x: x,
    "RELU": lambda x: np.maximum(x, 0),
    "RELU6": lambda x: clip(x, 0, 6),
    "RELU_N1_TO_1": lambda x: clip(x, -1, 1),
    "TANH": np.tanh,
    "SIGN_BIT": lambda x: np.signbit(x).astype(FLOAT),
    "SIGMOID": sigmoid,
}


def real_values(weights: Operand) -> Array:
    """The float32 values that a constant stands for."""
    if not weights.is_quantized:
        return weights.value.astype(FLOAT, copy=False)
    stored = weights.value.view(np.int8) if is_signed_in_disguise(weights.type) else weights.value
    return (stored.astype(FLOAT) - weights.quantization.zero_point) * weights.quantization.scale


def per_row(weights: Sequence[Operand], values: Sequence[float]) -> Array:
    """One value for each matrix, repeated for each of its rows."""
    return np.repeat(np.array(values, FLOAT), [len(w.value) for w in weights])


def exact_matrix(weights: Sequence[Operand]) -> Array:
    """Int8 matrices, stacked and transposed, in a float type that holds every partial sum of their
    product with centred 8-bit values."""
    matrix = np.concatenate([w.value.view(np.int8) for w in weights]).astype(FLOAT)
    reach = 255 * np.abs(matrix).sum(1, np.float64).max(initial=0)
    return matrix.T if reach <= 2**24 else matrix.T.astype(np.float64)


def product(weights: Sequence[Operand], rule: Rule) -> Function:
    """Multiplies float rows by each of `weights`, and lays the results side by side.

    Weights of rank 1 are a diagonal. For quantized ones, the rows are quantized by `rule`.
    """
    if all(w.rank == 2 and _is_int8(w) for w in weights):
        return _hybrid_product(weights, rule)
    if all(w.rank == 2 and not _is_int8(w) for w in weights):
        matrix = np.concatenate([real_values(w) for w in weights]).T
        return lambda x: np.dot(x, matrix)
    if len(weights) == 1:
        diagonal = real_values(weights[0])
        return lambda x: x * diagonal
    parts = [product([w], rule) for w in weights]
    return lambda x: np.concatenate([part(x) for part in parts], 1)


def hybrid_rule(asymmetric: bool) -> Rule:
    return "asymmetric" if asymmetric else "symmetric"


def _is_int8(weights: Operand) -> bool:
    return weights.dtype == np.int8 or is_signed_in_disguise(weights.type)


def _hybrid_product(weights: Sequence[Operand], rule: Rule) -> Function:
    matrix = exact_matrix(weights)
    weight_scales = per_row(weights, [w.quantization.scale for w in weights])

    def multiply(x: Array) -> Array:
        values, scales, zero_points = quantize_rows(x, (-1,), rule)
        sums: Array = np.dot(values - zero_points, matrix).astype(FLOAT, copy=False)
        sums *= scales * weight_scales
        return sums

    return multiply


class Cell:
    """One step of a recurrent layer. It never writes to the arrays that it is given."""

    dtype: DType = FLOAT
    """The type in which the state passes from step to step."""
    width: int
    """How many values `drive` gives for a row."""

    def drive(self, *inputs: Array) -> Array:
        """The share of the work that does not depend on the state, for rows of many steps."""
        raise NotImplementedError

    def step(self, driven: Array, state: Sequence[Array]) -> Sequence[Array]:
        """The next state. Its first array is also the step's output."""
        raise NotImplementedError


class FloatCell(Cell):
    """A cell that is driven by a bias plus a product for each of its input sequences."""

    def __init__(self, weights: Sequence[Sequence[Operand]], bias: Array, rule: Rule) -> None:
        self._products = [product(matrices, rule) for matrices in weights]
        self._bias, self.width = bias, len(bias)

    def drive(self, *inputs: Array) -> Array:
        total = self._bias
        for multiply, x in zip(self._products, inputs, strict=True):
            total = total + multiply(x)
        return total


class RnnCell(FloatCell):
    def __init__(
        self,
        weights: Sequence[Operand],
        recurrent: Operand,
        bias: Operand,
        activation: CellActivation,
        rule: Rule,
    ) -> None:
        super().__init__([[w] for w in weights], real_values(bias), rule)
        self._recurrent, self._activate = product([recurrent], rule), FUNCTIONS[activation]

    def step(self, driven: Array, state: Sequence[Array]) -> Sequence[Array]:
        return [self._activate(driven + self._recurrent(state[0]))]


@dataclass(frozen=True)
class Sweep:
    """A cell's pass over a sequence, with the positions of its operands."""

    cell: Cell
    inputs: Sequence[int]
    state: Sequence[int]
    new_state: Sequence[int]
    output: int
    time_major: bool
    backward: bool

    def bind(self, ctx: BindContext) -> None:
        inputs = [self._by_time(ctx.input(position)) for position in self.inputs]
        out = self._by_time(ctx.output(self.output))
        if batch := out.shape[1]:
            state = [ctx.input(position).reshape(batch, -1) for position in self.state]
            new_state = [ctx.output(position).reshape(batch, -1) for position in self.new_state]
            # Where two sweeps share an output, the backward one has the last columns.
            size = state[0].shape[1]
            out = out[..., -size:] if self.backward else out[..., :size]
            ctx.call(_sweep, self.cell, inputs, state, new_state, out)

    def _by_time(self, x: Array) -> Array:
        """A view as [step, batch, depth], with the steps in the order that they are taken."""
        if x.ndim == 2:
            return x[np.newaxis]
        by_step = x if self.time_major else x.swapaxes(0, 1)
        return by_step[::-1] if self.backward else by_step


def _sweep(
    cell: Cell,
    inputs: Sequence[Array],
    state: Sequence[Array],
    new_state: Sequence[Array],
    out: Array,
) -> None:
    steps, batch, _ = out.shape
    state = [values.astype(cell.dtype, copy=False) for values in state]
    # In blocks, since a projection can make the output far smaller than the gates of all steps.
    block = max(_VALUES_AT_ONCE // (batch * cell.width), 1)
    for start in range(0, steps, block):
        count = min(block, steps - start)
        rows = [x[start : start + count].reshape(count * batch, x.shape[2]) for x in inputs]
        for step, driven in enumerate(cell.drive(*rows).reshape(count, batch, -1), start):
            state = cell.step(driven, state)
            out[step] = state[0]
    for target, values in zip(new_state, state, strict=True):
        target[...] = values
