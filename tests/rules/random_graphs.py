"""Random graphs with unknown dims, each with runs that NumPy has worked out alongside."""

import contextlib
import random

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from delegate.testing import ModelBuilder

RUNS = 10


class RandomGraph:
    """`values[tensor]` has an array for each run. A node is kept only if every run can take it."""

    def __init__(self, seed, nodes=12):
        self._random, self._rng = random.Random(seed), np.random.default_rng(seed)
        self._builder = ModelBuilder()
        self.values = {}
        n, h, w = self._rng.integers([[0], [3], [3]], [[4], [9], [9]], (3, RUNS))
        n_or_1 = np.where(self._rng.random(RUNS) < 0.5, n, 1)
        shapes = [(n, h, w, 2), (n_or_1, h, w, 2), (n, h, 4), (n, 4, w), (n_or_1, 4), (h + 2, 4)]
        shapes += [(h, 4), (h, w), (w, h), (n + h, 4)]
        self.inputs = [self._input(shape) for shape in self._random.sample(shapes, 4)]
        rules = [self._unary, self._binary, self._matmul, self._concatenate, self._reshape]
        rules += [self._binary, self._reshape_like, self._convolve, self._slice]
        while len(self.values) < len(self.inputs) + nodes:
            pair = (self._random.choice(list(self.values)[-8:]) for _ in range(2))
            with contextlib.suppress(ValueError):
                self._random.choice(rules)(*pair)
        written = list(self.values)[len(self.inputs) :]
        self.outputs = [*self._random.sample(written[:-2], 3), *written[-2:]]
        self.model = self._builder.build(*self.outputs)

    def arrays(self, tensors, run):
        return [self.values[tensor][run] for tensor in tensors]

    def _normal(self, shape):
        return self._rng.standard_normal(shape, np.float32)

    def _input(self, shape):
        declared = [dim if isinstance(dim, int) else None for dim in shape]
        tensor = self._builder.input(f"x{len(self.values)}", declared)
        self.values[tensor] = [self._normal(run) for run in np.broadcast(*shape)]
        return tensor

    def _add(self, function, tensors, op, *inputs, **options):
        results = [function(*self.arrays(tensors, run)) for run in range(RUNS)]
        if not all(0 < result.ndim <= 5 and result.size <= 4096 for result in results):
            raise ValueError("too large")
        self.values[self._builder.op(op, *inputs, **options)] = results

    def _unary(self, a, _):
        op, function = self._random.choice([("TANH", np.tanh), ("RELU", lambda x: x.clip(0))])
        self._add(function, [a], op, a)

    def _binary(self, a, b):
        op, function = self._random.choice([("ADD", np.add), ("MUL", np.multiply)])
        self._add(function, [a, b], op, a, b)

    def _matmul(self, a, b):
        flip = self._random.random() < 0.5

        def multiply(x, y):
            return x.mT.mT @ (y.mT if flip else y.mT.mT)  # mT refuses a vector, as the op does

        self._add(multiply, [a, b], "BATCH_MATMUL", a, b, adj_y=flip)

    def _concatenate(self, a, b):
        axis = self._random.randrange(len(a.shape))
        self._add(lambda *xs: np.concatenate(xs, axis), [a, b], "CONCATENATION", a, b, axis=axis)

    def _reshape(self, a, _):
        shape = self._random.choice([[-1], [-1, 2], [-1, 4], [2, -1], [1, -1, 2, 2], [-1, 1, 4]])
        self._add(lambda x: x.reshape(shape), [a], "RESHAPE", a, shape)

    def _reshape_like(self, a, b):
        axis = self._random.randrange(len(b.shape))
        for x, y in zip(self.values[a], self.values[b], strict=True):
            x.reshape(y.shape[axis], -1)
        op = self._builder.op
        whole = op("SHAPE", b, out_type="INT32")
        dim = op("STRIDED_SLICE", whole, [axis], [axis + 1], [1], shrink_axis_mask=1)
        shape = op("PACK", dim, -1)
        self._add(lambda x, y: x.reshape(y.shape[axis], -1), [a, b], "RESHAPE", a, shape)

    def _slice(self, a, _):
        start, stop, step = self._random.choice([(1, 99, 1), (0, -1, 1), (0, 2, 1), (-3, 99, 2)])
        self._add(lambda x: x[start:stop:step], [a], "STRIDED_SLICE", a, [start], [stop], [step])

    def _convolve(self, a, _):
        if len(a.shape) != 4 or a.shape[3] is None:
            raise ValueError("not an image")
        size, stride = self._random.choice([1, 2, 3]), self._random.choice([1, 2])
        padding = self._random.choice(["SAME", "VALID"])
        weights, bias = self._normal((2, size, size, a.shape[3])), self._normal(2)

        def convolve(x):
            if padding == "SAME":
                added = [max((e - 1) // stride * stride + size - e, 0) for e in x.shape[1:3]]
                x = np.pad(x, [(0, 0), *((t // 2, t - t // 2) for t in added), (0, 0)])
            windows = sliding_window_view(x, (size, size), (1, 2))[:, ::stride, ::stride]
            return np.einsum("nhwcij,oijc->nhwo", windows, weights) + bias

        self._add(convolve, [a], "CONV_2D", a, weights, bias, stride=stride, padding=padding)
