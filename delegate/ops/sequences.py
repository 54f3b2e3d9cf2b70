"""ONNX's recurrent layers, one direction at a time, where TFLite's have no equivalent."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

import numpy as np

from delegate.errors import OpError
from delegate.ir.dims import Shape
from delegate.ir.shape_env import ShapeEnv, need_rank
from delegate.ir.tensors import Array, Operand, TensorType
from delegate.kernels.context import PrepareContext
from delegate.ops.base import Op
from delegate.ops.recurrent_base import need_shape
from delegate.ops.signatures import Signatures

Function = Callable[[Array], Array]

_FUNCTIONS: dict[str, Callable[[float, float, Array], Array]] = {
    "relu": lambda a, b, x: np.maximum(x, 0),
    "tanh": lambda a, b, x: np.tanh(x),
    "sigmoid": lambda a, b, x: 1 / (1 + np.exp(-x)),
    "affine": lambda a, b, x: a * x + b,
    "leakyrelu": lambda a, b, x: np.where(x < 0, a * x, x),
    "thresholdedrelu": lambda a, b, x: np.where(x > a, x, 0),
    "scaledtanh": lambda a, b, x: a * np.tanh(b * x),
    "hardsigmoid": lambda a, b, x: (a * x + b).clip(0, 1),
    "elu": lambda a, b, x: np.where(x < 0, a * np.expm1(x), x),
    "softsign": lambda a, b, x: x / (1 + np.abs(x)),
    "softplus": lambda a, b, x: np.logaddexp(x, 0),
}


class Sequential(Op):
    """Takes [steps, batch, depth], two matrices and two biases with the gates stacked in ONNX's
    order, each sequence's length, and the state. Gives every step's output, and the last state.

    Outputs past a sequence's length are 0, and so is the last state of an empty sequence.
    """

    multiplies = True
    signatures = Signatures("T T T T T int32? T -> T T", T="float|float64")
    gates: ClassVar[int]
    states: ClassVar[int] = 1
    usual_activations: ClassVar[tuple[str, ...]]

    activations: tuple[str, ...]
    alphas: tuple[float, ...]
    betas: tuple[float, ...]
    clip: float | None = None
    """The largest magnitude of a gate's sum."""
    backward: bool = False

    def step(
        self, functions: list[Function], fed: Array, matrix: Array, bias: Array, *state: Array
    ) -> list[Array]:
        """The new state. `fed` is the input's part of the sums, and the rest are the state's."""
        raise NotImplementedError

    def limitation(self, prep: PrepareContext) -> str | None:
        unknown = [name for name in self.activations if name not in _FUNCTIONS]
        return f"there is no activation {unknown[0][:40]!r}" if unknown else None

    def output_types(self, x: Operand, *others: Operand | None) -> list[TensorType]:
        return [x.type] * (1 + self.states)

    def infer(
        self,
        env: ShapeEnv,
        x: Operand,
        weights: Operand,
        recurrent: Operand,
        bias: Operand,
        recurrent_bias: Operand,
        lengths: Operand | None,
        *rest: Operand | None,
    ) -> list[Shape]:
        wanted = len(self.usual_activations)
        if {len(self.activations), len(self.alphas), len(self.betas)} != {wanted}:
            raise OpError(f"it needs {wanted} activations, each with an alpha and a beta")
        if self.clip is not None and not self.clip > 0:
            raise OpError(f"the clip must be positive, but is {self.clip}")
        need_rank(x, "the input", 3)
        need_rank(recurrent, "the recurrent weights", 2)
        steps, batch, depth = x.shape
        size = recurrent.shape[1]
        need_shape(env, weights, "the weights", self.gates * size, depth)
        need_shape(env, recurrent, "the recurrent weights", self.gates * size, size)
        need_shape(env, bias, "the bias", self.gates * size)
        need_shape(env, recurrent_bias, "the recurrent bias", self.gates * size)
        need_shape(env, lengths, "the lengths", batch)
        for state in rest[: self.states]:
            need_shape(env, state, "the state", batch, size)
        for peepholes in rest[self.states :]:
            need_shape(env, peepholes, "the peephole weights", 3, size)
        return [(steps, batch, size), *[(batch, size)] * self.states]

    def work(self, prep: PrepareContext) -> int:
        matrices = sum(matrix.expected_size for matrix in prep.inputs[1:3] if matrix)
        return matrices * prep.out.expected_shape[0] * prep.out.expected_shape[1]

    def compute(
        self,
        x: Array,
        weights: Array,
        recurrent: Array,
        bias: Array,
        recurrent_bias: Array,
        lengths: Array | None,
        *rest: Array,
    ) -> list[Array]:
        if lengths is not None and not ((lengths >= 0) & (lengths <= len(x))).all():
            raise OpError(f"a sequence's length is not from 0 to {len(x)}")
        named = zip(self.activations, self.alphas, self.betas, strict=True)
        functions: list[Function] = [partial(_FUNCTIONS[name], a, b) for name, a, b in named]
        state, fixed = list(rest[: self.states]), rest[self.states :]
        fed = np.tensordot(x, weights, (2, 1)) + bias
        out = np.empty((len(x), *state[0].shape), x.dtype)
        times = reversed(range(len(x))) if self.backward else range(len(x))
        for t in times:
            new = self.step(functions, fed[t], recurrent.T, recurrent_bias, *state, *fixed)
            if lengths is None:
                out[t], state = new[0], new
            else:
                live = (t < lengths)[:, np.newaxis]
                out[t] = np.where(live, new[0], 0)
                state = [np.where(live, *pair) for pair in zip(new, state, strict=True)]
        if lengths is not None:
            state = [np.where(lengths[:, np.newaxis] > 0, last, 0) for last in state]
        return [out, *state]

    def clipped(self, sums: Array) -> Array:
        return sums if self.clip is None else sums.clip(-self.clip, self.clip)


class GeneralRnn(Sequential, name="GENERAL_RNN"):
    """ONNX's RNN in one direction, with any activation, a clip, or sequences of several lengths."""

    gates = 1
    usual_activations = ("tanh",)

    def step(
        self, functions: list[Function], fed: Array, matrix: Array, bias: Array, *state: Array
    ) -> list[Array]:
        return [functions[0](self.clipped(fed + state[0] @ matrix + bias))]


class Gru(Sequential, name="GRU"):
    """ONNX's GRU in one direction."""

    gates = 3
    usual_activations = ("sigmoid", "tanh")

    linear_before_reset: bool = False

    def step(
        self, functions: list[Function], fed: Array, matrix: Array, bias: Array, *state: Array
    ) -> list[Array]:
        (gate, squash), (h,), size = functions, state, len(matrix)
        cut = 2 * size
        both = gate(self.clipped(fed[:, :cut] + h @ matrix[:, :cut] + bias[:cut]))
        update, reset = both[:, :size], both[:, size:]
        if self.linear_before_reset:
            recalled = reset * (h @ matrix[:, cut:] + bias[cut:])
        else:
            recalled = (reset * h) @ matrix[:, cut:] + bias[cut:]
        return [(1 - update) * squash(self.clipped(fed[:, cut:] + recalled)) + update * h]


class GeneralLstm(Sequential, name="GENERAL_LSTM"):
    """ONNX's LSTM in one direction, with any activations, a clip, or several lengths."""

    signatures = Signatures("T T T T T int32? T T T -> T T T", T="float|float64")
    gates = 4
    states = 2
    usual_activations = ("sigmoid", "tanh", "tanh")

    coupled: bool = False
    """Whether the forget gate is 1 less the input gate."""

    def step(
        self, functions: list[Function], fed: Array, matrix: Array, bias: Array, *state: Array
    ) -> list[Array]:
        gate, squash_in, squash_out = functions
        h, cell, peepholes = state
        i, o, f, c = (fed + h @ matrix + bias).reshape(len(h), 4, -1).swapaxes(0, 1)
        i = gate(self.clipped(i + peepholes[0] * cell))
        f = 1 - i if self.coupled else gate(self.clipped(f + peepholes[2] * cell))
        cell = f * cell + i * squash_in(self.clipped(c))
        return [gate(self.clipped(o + peepholes[1] * cell)) * squash_out(cell), cell]
