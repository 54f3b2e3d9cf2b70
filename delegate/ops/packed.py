"""Ops on weights that stay packed, with a scale for each block of a row."""

from functools import partial
from types import ModuleType
from typing import Literal

import numpy as np

from delegate.errors import OpError
from delegate.ir.dims import Shape
from delegate.ir.shape_env import ShapeEnv, need_rank
from delegate.ir.tensors import MAX_RANK, SMALL_TYPES, Array, Operand, TensorType
from delegate.kernels import fused, plain
from delegate.kernels.bit_packing import byte_values
from delegate.kernels.context import Kernel, PrepareContext
from delegate.kernels.fused import packed
from delegate.ops.base import Op
from delegate.ops.signatures import Signatures

Element = Literal[
    "int8",
    "uint8",
    "int4",
    "uint4",
    "int2",
    "uint2",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float4_e2m1fn",
]
_AT_ONCE = 2**17
"""So many weights are unpacked at a time, so that they stay in cache."""


class Packed(Op):
    """Each row of the uint8 data holds `depth` values of the type `element`, the low bits first.
    A value stands for (value - zero point) * scale. Without zero points, each is `offset`."""

    element: Element = "uint4"
    depth: int = 0
    block_size: int = 32
    offset: int = 0

    @property
    def packed_types(self) -> tuple[str, ...]:
        return (self.element,)

    @property
    def blocks(self) -> int:
        return -(-self.depth // self.block_size)

    def rows(self, env: ShapeEnv, data: Operand, scales: Operand, points: Operand | None) -> Shape:
        """The shape of the data, but for its last axis."""
        need_rank(data, "the packed data", 1, MAX_RANK)
        least = -(-self.depth * SMALL_TYPES.get(self.element, 8) // 8)
        size = data.shape[-1]
        if min(self.depth, self.block_size) < 1 or not isinstance(size, int) or size < least:
            raise OpError(f"{data.type} does not hold rows of {self.depth} {self.element} values")
        for each in filter(None, (scales, points)):
            env.same_shape(
                each.shape,
                (*data.shape[:-1], self.blocks),
                "the shapes of the parameters and the blocks",
            )
        return data.shape[:-1]

    def steps(self, data: Array) -> Array:
        """The stored values, in float32."""
        table = byte_values(self.element)
        values = table.view(f"V{table[0].nbytes}").ravel().take(data).view(np.float32)
        return np.asarray(values[..., : self.depth])

    def real(self, data: Array, scales: Array, points: Array | None) -> Array:
        values, size = self.steps(data), min(self.block_size, self.depth)
        if rest := -self.depth % size:
            values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, rest)])
        blocks = values.reshape(*scales.shape, size)
        if points is not None or self.offset:
            blocks -= np.float32(self.offset) if points is None else points[..., np.newaxis]
        blocks *= scales[..., np.newaxis]
        return blocks.reshape(values.shape)[..., : self.depth]


class BlockDequantize(Packed, name="BLOCK_DEQUANTIZE"):
    """Takes packed data, scales and zero points."""

    signatures = Signatures("uint8 T int8|uint8|T? -> T", T="float")
    folds = False
    scale_inputs = (1, 2)

    def output_types(
        self, data: Operand, scales: Operand, points: Operand | None = None
    ) -> list[TensorType]:
        return [scales.type]

    def infer(
        self, env: ShapeEnv, data: Operand, scales: Operand, points: Operand | None = None
    ) -> Shape:
        return (*self.rows(env, data, scales, points), self.depth)

    def compute(self, data: Array, scales: Array, points: Array | None = None) -> Array:
        return self.real(data, scales, points)


class BlockFullyConnected(Packed, name="BLOCK_FULLY_CONNECTED"):
    """Takes an input, packed weights with a row for each output, scales, zero points and a bias."""

    signatures = Signatures("T uint8 T int8|uint8|T? T? -> T", T="float")
    multiplies = True
    scale_inputs = (2, 3)

    def infer(
        self,
        env: ShapeEnv,
        x: Operand,
        data: Operand,
        scales: Operand,
        points: Operand | None = None,
        bias: Operand | None = None,
    ) -> Shape:
        need_rank(x, "the input", 1, MAX_RANK)
        need_rank(data, "the weights", 2)
        rows = self.rows(env, data, scales, points)
        env.same(x.shape[-1], self.depth, "the depths of the input and the weights")
        if bias:
            env.same_shape(bias.shape, rows, "the shapes of the bias and the outputs")
        return (*x.shape[:-1], *rows)

    def work(self, prep: PrepareContext) -> int:
        return prep.out.expected_size * self.depth

    def prepare(self, prep: PrepareContext, x: Operand, data: Operand, *others: object) -> Kernel:
        outputs, row_bytes = data.expected_shape
        suits = packed.suits(self.element, self.depth, self.block_size, row_bytes)
        if suits and outputs and x.dtype == np.float32:
            is_large = outputs * self.depth >= packed.WEIGHTS_TO_LOAD
            if loops := fused.LOADER.load() if is_large else fused.LOADER.loaded():
                return plain.on_declared(prep, partial(self._compute_with, loops))
        return plain.on_declared(prep, self.compute)

    def _compute_with(
        self,
        loops: ModuleType,
        x: Array,
        data: Array,
        scales: Array,
        points: Array | None = None,
        bias: Array | None = None,
    ) -> Array:
        rows = x.reshape(-1, self.depth)
        if len(rows) > packed.MOST_ROWS:
            return self.compute(x, data, scales, points, bias)
        y = packed.product(
            loops, self.element, rows, data, scales, self.offset if points is None else points
        )
        if bias is not None:
            y += bias
        return y.reshape(*x.shape[:-1], len(data))

    def compute(
        self,
        x: Array,
        data: Array,
        scales: Array,
        points: Array | None = None,
        bias: Array | None = None,
    ) -> Array:
        rows = x.reshape(-1, self.depth)
        y = np.empty((len(rows), len(data)), np.float32)
        count = max(_AT_ONCE // self.depth, 16)
        for start in range(0, len(data), count):
            part = slice(start, start + count)
            weights = self.real(data[part], scales[part], None if points is None else points[part])
            y[:, part] = rows @ weights.T
        if bias is not None:
            y += bias
        return y.reshape(*x.shape[:-1], len(data))
