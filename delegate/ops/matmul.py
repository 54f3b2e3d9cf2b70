"""Ops on stacks of matrices: products, whose leading axes broadcast, and determinants."""

import numpy as np

from delegate.ir.dims import Shape
from delegate.ir.numerics import ETHOS_U
from delegate.ir.shape_env import ShapeEnv, broadcast_shapes, need_rank
from delegate.ir.tensors import MAX_RANK, Array, Operand
from delegate.kernels import dynamic, epilogue, plain, requantize
from delegate.kernels.clamp import UNBOUNDED, working_bounds
from delegate.kernels.context import BindContext, Kernel, PrepareContext
from delegate.kernels.fixed_point import rescaler
from delegate.kernels.working import centre, to_working
from delegate.ops.base import Op
from delegate.ops.quantization import parameters_shape
from delegate.ops.signatures import Signatures


class BatchMatMul(Op, name="BATCH_MATMUL"):
    """An int8 left side without a scale comes from DYNAMIC_QUANTIZE, and its row parameters are a
    third input."""

    multiplies = True
    signatures = Signatures("T T -> T", T="float|float64|index") + Signatures(
        "qint8 weights8 -> qint8",
        "qint8 weights8 -> int32",
        "qint16 qint16|weights8 -> qint16",
        "float32 weights8 -> float32",
        "int8 weights8 float32 -> float32",
    )
    even_signatures = Signatures(
        "quint8 quint8|weights8 -> quint8",
        "quint16 quint8|weights8|q16 -> quint16",
        "q8 quint16 -> quint16",
        "qint16 quint8 -> qint16",
    )

    weight_inputs = (1,)
    scale_inputs = (2,)
    rounds_itself = has_multiplier = True

    transpose_a: bool = False
    transpose_b: bool = False
    asymmetric_inputs: bool = False
    """With quantized weights and a float input: whether its rows get a zero point."""

    @property
    def row_axes(self) -> tuple[int, ...]:
        return (-2,) if self.transpose_a else (-1,)

    def limitation(self, prep: PrepareContext) -> str | None:
        b = prep.inputs[1]
        if (
            b
            and b.is_quantized
            and b.quantization.axis not in (None, b.rank - 1 - self.transpose_b)
        ):
            return (
                f"the right side's scales are on axis {b.quantization.axis}, not"
                " on the output columns"
            )
        return None

    def infer(self, env: ShapeEnv, a: Operand, b: Operand, rows: Operand | None = None) -> Shape:
        need_rank(a, "the left side", 2, MAX_RANK)
        need_rank(b, "the right side", 2, MAX_RANK)
        height, depth = a.shape[-2:][:: -1 if self.transpose_a else 1]
        other_depth, width = b.shape[-2:][:: -1 if self.transpose_b else 1]
        env.same(depth, other_depth, "the contracted dims")
        if rows:
            wanted = parameters_shape(a, self.row_axes)
            env.same_shape(
                rows.shape, wanted, "the row parameters' shape and the one for this input"
            )
        return (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), height, width)

    def work(self, prep: PrepareContext) -> int:
        a = prep.inputs[0] or prep.out
        return prep.out.expected_size * a.expected_shape[self.row_axes[0]]

    def prepare(
        self, prep: PrepareContext, a: Operand, b: Operand, rows: Operand | None = None
    ) -> Kernel:
        if a.is_quantized:
            return self._in_integers(prep, a, b)
        if b.is_quantized:
            return self._row_by_row(prep, b)
        if a.dtype == np.int32:
            return plain.on_working(prep, lambda x, y: _of_integers(*self._sides(x, y)))
        return lambda ctx: ctx.call(
            np.matmul, *self._sides(ctx.input(0), ctx.input(1)), ctx.output()
        )

    def _sides(self, a: Array, b: Array) -> tuple[Array, Array]:
        return a.mT if self.transpose_a else a, b.mT if self.transpose_b else b

    def _in_integers(self, prep: PrepareContext, a: Operand, b: Operand) -> Kernel:
        offsets = _offsets(b)
        rescale = self._rescaling(prep, a, b) if prep.out.is_quantized else None

        def bind(ctx: BindContext) -> None:
            left, right, result = ctx.input(0), ctx.input(1), ctx.output()
            left, right = self._sides(left, right)
            wide = ctx.scratch(right.shape, np.float64)
            sums = ctx.scratch(result.shape, np.float64)
            ctx.call(np.subtract, right, offsets, wide)
            ctx.call(np.matmul, left, wide, sums)
            if rescale:
                rescale(ctx)(sums, result)
            else:
                ctx.call(result.__setitem__, ..., sums)

        return bind

    def _rescaling(self, prep: PrepareContext, a: Operand, b: Operand) -> epilogue.Epilogue:
        out, rounding = prep.out, prep.rounding
        rounds_even = self.rounds_even(prep)
        units = a.quantization.scale * np.array(b.quantization.scales)
        if rounding == ETHOS_U and not rounds_even:
            units = units.astype(np.float32).astype(np.float64)
        multipliers = units / out.quantization.scale
        bounds = working_bounds(UNBOUNDED, out)
        if rounds_even:
            no_bias = np.zeros(1, np.int64)
            return requantize.round_to_even(units, out.quantization.scale, no_bias, bounds)
        if a.dtype == np.int16:
            return requantize.round_wide(multipliers, np.zeros(1, np.int64), bounds)
        return epilogue.by_rule(rescaler(multipliers, rounding), bounds)

    def _row_by_row(self, prep: PrepareContext, b: Operand) -> Kernel:
        rule: dynamic.Rule = "asymmetric" if self.asymmetric_inputs else "symmetric"
        weight_scales = np.array(b.quantization.scales, np.float32)
        offsets = _offsets(b)

        def centred(weights: Array) -> Array:
            weights = weights.mT if self.transpose_b else weights
            return weights if centre(b.type) is not None else weights - offsets

        constant = None if b.data is None else centred(to_working(b.type, b.data))

        def multiply(a: Array, weights: Array, rows: Array | None = None) -> Array:
            if rows is None:
                a, scales, zero_points = dynamic.quantize_rows(a, self.row_axes, rule)
            else:
                scales, zero_points = dynamic.unpack_parameters(rows, a, self.row_axes)
            a, scales = (x.mT if self.transpose_a else x for x in (a - zero_points, scales))
            right = centred(weights) if constant is None else constant
            return np.asarray(a @ right * scales * weight_scales)

        return plain.on_working(prep, multiply)


class Determinant(Op, name="DETERMINANT"):
    multiplies = True
    signatures = Signatures("T -> T", T="float|float64")

    def infer(self, env: ShapeEnv, x: Operand) -> Shape:
        need_rank(x, "the input", 2, MAX_RANK)
        env.same(x.shape[-2], x.shape[-1], "the numbers of rows and columns")
        return x.shape[:-2]

    def work(self, prep: PrepareContext) -> int:
        x = prep.inputs[0] or prep.out
        return x.expected_size * x.expected_shape[-1]

    def compute(self, x: Array) -> Array:
        return np.asarray(np.linalg.det(x))


def _of_integers(a: Array, b: Array) -> Array:
    """By BLAS where no sum can wrap, since NumPy's integer product is a plain loop."""
    reach = a.shape[-1]
    for x in (a, b):
        reach *= max(int(x.max(initial=0)), -int(x.min(initial=0)))
    if reach >= 2**31:
        return np.asarray(a @ b)
    exact = np.float32 if reach <= 2**24 else np.float64
    return np.asarray(a.astype(exact) @ b.astype(exact))


def _offsets(b: Operand) -> Array:
    """What is still to be taken from each column's working values to centre them."""
    return np.array(b.quantization.zero_points if centre(b.type) is None else 0, np.float32)
