"""Random numbers that depend on a seed alone, since a device keeps no state."""

import math

import numpy as np

from delegate.ir.dims import Shape
from delegate.ir.shape_env import ShapeEnv, need_rank
from delegate.ir.tensors import Array, Operand, TensorType
from delegate.ops.base import Op
from delegate.ops.signatures import Signatures

_MODULUS, _MULTIPLIER = 2**31 - 1, 16807


class Random(Op):
    """Takes a shape. The draws are those of C++'s minstd_rand0, which ONNX Runtime uses too."""

    signatures = Signatures("index -> float32")
    shape_inputs = (0,)
    folds = False

    seed: int = 1

    def output_types(self, shape: Operand) -> list[TensorType]:
        return [TensorType(np.dtype(np.float32), ())]

    def infer(self, env: ShapeEnv, shape: Operand) -> Shape:
        need_rank(shape, "the shape", 1)
        if shape.data is not None:
            return tuple(shape.data.tolist())
        return env.unknown_shape(shape.shape[0] if isinstance(shape.shape[0], int) else None)

    def fractions(self, count: int) -> Array:
        """From 0 up to 1."""
        states = np.array([(self.seed % _MODULUS or 1) * _MULTIPLIER % _MODULUS], np.int64)
        while len(states) < count:
            leap = pow(_MULTIPLIER, len(states), _MODULUS)
            states = np.concatenate([states, states[: count - len(states)] * leap % _MODULUS])
        drawn = (states[:count] - 1).astype(np.float32) / np.float32(_MODULUS - 1)
        return np.asarray(np.minimum(drawn, np.float32(1 - 2.0**-24)))


class RandomUniform(Random, name="RANDOM_UNIFORM"):
    def compute(self, shape: Array) -> Array:
        return self.fractions(math.prod(shape.tolist())).reshape(shape)


class RandomStandardNormal(Random, name="RANDOM_STANDARD_NORMAL"):
    def compute(self, shape: Array) -> Array:
        """By Marsaglia's polar method, which keeps about 4 pairs in 5."""
        count = math.prod(shape.tolist())
        pairs = 2 * self.fractions(2 * (count * 3 // 4 + 100)).reshape(-1, 2) - 1
        squares = np.square(pairs).sum(1, keepdims=True)
        inside = ((squares <= 1) & (squares > 0)).ravel()
        values = pairs[inside, ::-1] * np.sqrt(-2 * np.log(squares[inside]) / squares[inside])
        return np.asarray(values.ravel()[:count].reshape(shape))
