"""Ops that convert between real and quantized values."""

from functools import partial

import numpy as np

from delegate.errors import OpError
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.ir.numerics import Rounding
from delegate.ir.shape_env import ShapeEnv, need_rank, resolve_axis
from delegate.ir.tensors import MAX_RANK, Array, Operand, TensorType
from delegate.kernels import dynamic, plain, pointwise, through_float
from delegate.kernels.clamp import UNBOUNDED, clamp, working_bounds
from delegate.kernels.context import BindContext, Kernel, PrepareContext
from delegate.kernels.fixed_point import rescaler, round_half_away, saturate
from delegate.kernels.working import FLOAT, centre, store, to_declared
from delegate.ops.base import Op
from delegate.ops.elementwise import Elementwise
from delegate.ops.signatures import Signatures

_SCALED = "q8|qint16|quint16|qint8/channel|quint8/channel|qint16/channel|quint16/channel"


class Dequantize(Elementwise, name="DEQUANTIZE"):
    signatures = Signatures(f"{_SCALED}|int32 -> float", "float16 -> float32")

    def limitation(self, prep: PrepareContext) -> str | None:
        if any(x and x.dtype == np.int32 and not x.type.quantization for x in prep.inputs):
            return "an int32 input of DEQUANTIZE needs a scale"
        return None

    def output_types(self, x: Operand) -> list[TensorType]:
        return [TensorType(FLOAT, ())]

    def prepare(self, prep: PrepareContext, x: Operand) -> Kernel:
        if x.dtype == np.float16:
            return _copy
        scales, zero_points = _parameters(x)
        if centre(x.type) is None:
            return plain.on_working(prep, lambda stored: (stored - zero_points) * scales)
        return lambda ctx: ctx.call(np.multiply, ctx.input(), scales, ctx.output())


class Quantize(Elementwise, name="QUANTIZE"):
    """From float, or from one quantization to another. Halves are rounded away from zero."""

    signatures = Signatures(
        f"float -> {_SCALED}",
        "q8|qint16|quint16|int32 -> q8|qint16|quint16",
        "q8|qint16|quint16 -> int32",
    )
    rounds_itself = True

    def limitation(self, prep: PrepareContext) -> str | None:
        for operand in (*prep.inputs, prep.out):
            if operand and operand.dtype == np.int32:
                given = operand.type.quantization
                if given is None or given.axis is not None or given.scale == 0:
                    return "an int32 operand of QUANTIZE needs one positive scale"
            is_stored = operand and operand.dtype.kind != "f"
            if self.round_even and operand and is_stored and centre(operand.type) is None:
                return "round_even needs tensors of 8 or 16 bits with one scale"
        return None

    def prepare(self, prep: PrepareContext, x: Operand) -> Kernel:
        out = prep.out
        if self.round_even and x.is_quantized:
            return through_float.rounded(prep, _copy)
        if self.round_even:
            return lambda ctx: through_float.to_steps(ctx, ctx.input(), out)
        if np.int32 in (x.dtype, out.dtype):
            return plain.on_declared(prep, partial(_requantized, x, out, prep.rounding))
        if x.is_quantized:
            rule = rescaler(x.quantization.scale / out.quantization.scale, prep.rounding)
            bounds = working_bounds(UNBOUNDED, out)
            if x.quantization.scale == out.quantization.scale:
                return lambda ctx: clamp(ctx, ctx.input(), bounds, ctx.output())
            return pointwise.by_integer_rule(prep, rule, bounds)
        scales, zero_points = _parameters(out)
        limits = np.iinfo(out.dtype)

        def quantize(values: Array) -> Array:
            # LiteRT leaves NaN to the processor. Here it becomes the zero point.
            steps = round_half_away(np.nan_to_num(values / scales))
            return np.asarray(np.clip(steps + zero_points, limits.min, limits.max))

        return plain.on_declared(prep, quantize)


class Bitcast(Op, name="BITCAST"):
    """The same bytes as another type. A narrower one adds a last axis, and a wider one takes it."""

    reads_stored_values = True
    signatures = Signatures("any -> any", "quint8/channel -> qint8/channel")

    width: int = 1
    """The bytes in one element of the output."""

    def limitation(self, prep: PrepareContext) -> str | None:
        if prep.out.dtype == bool or prep.out.dtype.itemsize != self.width:
            return f"a BITCAST to a width of {self.width} cannot make {prep.out.dtype}"
        return None

    def infer(self, env: ShapeEnv, x: Operand) -> Shape:
        old, new = x.dtype.itemsize, self.width
        if old >= new:
            return x.shape if old == new else (*x.shape, old // new)
        need_rank(x, "the input", 1, MAX_RANK)
        env.same(x.shape[-1], new // old, "the last dim and the ratio of the types' widths")
        return x.shape[:-1]

    def prepare(self, prep: PrepareContext, x: Operand) -> Kernel:
        def run(source: Array, out: Array) -> None:
            stored = to_declared(x.type, source).reshape(-1).view(prep.out.dtype)
            store(prep.out.type, stored.reshape(out.shape), out)

        return lambda ctx: ctx.call(run, ctx.input(), ctx.output())


class DynamicQuantize(Op, name="DYNAMIC_QUANTIZE"):
    """Quantizes each row to int8 with a scale and zero point of its own, by XNNPACK's rule.

    A row is what `axes` span; they count from the end. The second output holds the scale and the
    zero point of each row, then 15 copies of the last row's.
    """

    signatures = Signatures("float32 -> int8 float32")
    scale_outputs = (1,)

    axes: tuple[int, ...] = (-1,)

    def output_types(self, x: Operand) -> list[TensorType]:
        return [TensorType(np.dtype(np.int8), ()), TensorType(FLOAT, ())]

    def infer(self, env: ShapeEnv, x: Operand) -> list[Shape]:
        return [x.shape, parameters_shape(x, self.axes)]

    def compute(self, x: Array) -> list[Array]:
        values, scales, zero_points = dynamic.quantize_rows(x, self.axes, "xnnpack")
        return [values, dynamic.pack_parameters(scales, zero_points)]


def parameters_shape(x: Operand, axes: tuple[int, ...]) -> tuple[Dim, int]:
    """The shape of the row parameters that go with `x`."""
    spanned = {resolve_axis(axis, x.rank) for axis in axes}
    if len(spanned) != len(axes) or max(axes, default=0) >= 0:
        raise OpError(f"the axes {axes} must be negative and distinct")
    rows = dims.product(dim for axis, dim in enumerate(x.shape) if axis not in spanned)
    return rows + dynamic.PADDING_ROWS, 2


def _copy(ctx: BindContext) -> None:
    ctx.call(np.copyto, ctx.output(), ctx.input())


def _requantized(x: Operand, out: Operand, rounding: Rounding, stored: Array) -> Array:
    old, new, limits = x.quantization, out.quantization, np.iinfo(out.dtype)
    centred = saturate(stored.astype(np.int64) - old.zero_point)
    steps = rescaler(old.scale / new.scale, rounding)(centred)
    return np.asarray(np.clip(steps + new.zero_point, limits.min, limits.max))


def _parameters(operand: Operand) -> tuple[Array, Array]:
    """The scales and the zero points in float32, shaped to broadcast against the operand."""
    quantization = operand.quantization
    shape = [] if quantization.axis is None else [-1] + [1] * (operand.rank - quantization.axis - 1)
    return (
        np.array(quantization.scales, np.float32).reshape(shape),
        np.array(quantization.zero_points, np.float32).reshape(shape),
    )
