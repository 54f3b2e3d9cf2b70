"""Ops that join tensors."""

from collections.abc import Sequence

import numpy as np

from delegate.errors import OpError
from delegate.ir.dims import Dim, Shape
from delegate.ir.numerics import ETHOS_U
from delegate.ir.shape_env import ShapeEnv, resolve_axis
from delegate.ir.tensors import Array, Operand
from delegate.kernels import plain
from delegate.kernels.context import BindContext, Kernel, PrepareContext
from delegate.kernels.fixed_point import rescaler, round_half_away
from delegate.ops.base import Movement, OnAxis
from delegate.ops.copying import Copies, Copying
from delegate.ops.signatures import Signatures


class Concatenation(Movement, OnAxis, name="CONCATENATION"):
    """Inputs whose quantization differs from the output's are rescaled to it."""

    all_inputs_are_data = True
    signatures = Signatures("T* -> T", T="any")
    keeps_scale = False

    axis: int = 0

    def infer(self, env: ShapeEnv, *parts: Operand) -> Shape:
        first = parts[0].shape
        axis = resolve_axis(self.axis, len(first))
        others = first[:axis] + first[axis + 1 :]
        length: Dim = 0
        for part in parts:
            if part.rank != len(first):
                raise OpError(f"{parts[0].type} and {part.type} differ in rank")
            rest = part.shape[:axis] + part.shape[axis + 1 :]
            others = env.same_shape(others, rest, f"the dims off axis {axis}")
            length += part.shape[axis]
        return (*others[:axis], length, *others[axis:])

    def compute(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def prepare(self, prep: PrepareContext, *parts: Operand) -> Kernel:
        out = prep.out
        rescale = _rescale_in_fixed_point if prep.rounding == ETHOS_U else _rescale

        def rescaled(*values: Array) -> Array:
            return self.compute(
                *(rescale(v, part, out) for v, part in zip(values, parts, strict=True))
            )

        def bind(ctx: BindContext) -> None:
            ctx.call(
                np.concatenate, [ctx.input(i) for i in range(len(parts))], self.axis, ctx.output()
            )

        if out.is_quantized and any(part.quantization != out.quantization for part in parts):
            return plain.on_declared(prep, rescaled)
        return bind


class Pack(Copying, name="PACK"):
    """Stacks tensors of one shape along a new axis."""

    signatures = Signatures("T* -> T", T="any")

    axis: int = 0

    def infer(self, env: ShapeEnv, *parts: Operand) -> Shape:
        shape = parts[0].shape
        for part in parts:
            shape = env.same_shape(shape, part.shape, "the inputs' shapes")
        axis = resolve_axis(self.axis, len(shape) + 1)
        return (*shape[:axis], len(parts), *shape[axis:])

    def copies(self, outputs: Sequence[Array], *parts: Array) -> Copies:
        stack = np.moveaxis(outputs[0], self.axis, 0)
        return ((stack[i, ...], part) for i, part in enumerate(parts))


def _rescale(stored: Array, part: Operand, out: Operand) -> Array:
    if part.quantization == out.quantization:
        return stored
    scale = np.float32(part.quantization.scale) * (1 / np.float32(out.quantization.scale))
    steps = round_half_away(
        stored.astype(np.float32) * scale - part.quantization.zero_point * scale
    )
    limits = np.iinfo(out.dtype)
    return np.asarray(np.clip(steps + out.quantization.zero_point, limits.min, limits.max))


def _rescale_in_fixed_point(stored: Array, part: Operand, out: Operand) -> Array:
    old, new = part.quantization, out.quantization
    steps = rescaler(old.scale / new.scale, "single")(stored.astype(np.int64) - old.zero_point)
    limits = np.iinfo(out.dtype)
    return np.asarray(np.clip(steps + new.zero_point, limits.min, limits.max))
