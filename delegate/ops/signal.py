"""Fourier transforms and mel filters."""

import math

import numpy as np

from delegate.errors import OpError
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.ir.shape_env import ShapeEnv, known_dims, known_ints, need_rank, resolve_axis
from delegate.ir.tensors import MAX_RANK, Array, Operand, TensorType, format_shape
from delegate.kernels.context import BindContext, Kernel, PrepareContext
from delegate.ops.base import Op
from delegate.ops.copying import need_one
from delegate.ops.signatures import Signatures


class Rfft2d(Op, name="RFFT2D"):
    """Transforms the last two axes, cropped or padded with zeros to the given lengths."""

    signatures = Signatures("float int32 -> complex64")
    multiplies = True
    shape_inputs = (1,)
    parameters = (1,)

    def output_types(self, x: Operand, lengths: Operand) -> list[TensorType]:
        return [TensorType(np.dtype(np.complex64), ())]

    def infer(self, env: ShapeEnv, x: Operand, lengths: Operand) -> Shape:
        need_rank(x, "the input", 2, MAX_RANK)
        env.same_shape(lengths.shape, (2,), "the shape of the FFT lengths and [2]")
        if (given := known_dims(lengths)) is None:
            return (*x.shape[:-2], *env.unknown_shape(2))
        if any(isinstance(length, int) and length < 1 for length in given):
            raise OpError(f"the FFT lengths {format_shape(given)} must be positive")
        return (*x.shape[:-2], given[0], given[1] // 2 + 1)

    def work(self, prep: PrepareContext) -> int:
        points = 2 * math.prod(prep.out.expected_shape[-2:])
        return 2 * prep.out.expected_size * points.bit_length()

    def prepare(self, prep: PrepareContext, x: Operand, lengths: Operand) -> Kernel:
        height, width = lengths.value.tolist()

        def bind(ctx: BindContext) -> None:
            # LiteRT transforms in float64. In float32, quiet bins would be mostly rounding error.
            values, out = ctx.input()[..., :height, :width], ctx.output()
            padded = ctx.scratch((*out.shape[:-1], width), np.float64)
            spectrum = ctx.scratch(out.shape, np.complex128)
            if values.shape != padded.shape:
                ctx.call(padded.fill, 0)
            ctx.call(np.copyto, padded[..., : values.shape[-2], : values.shape[-1]], values)
            ctx.call(np.fft.rfft, padded, out=spectrum)
            if height > 1:
                ctx.call(np.fft.fft, spectrum, axis=-2, out=spectrum)
            ctx.call(np.copyto, out, spectrum)

        return bind


class Dft(Op, name="DFT"):
    """The last axis holds a real part, and maybe an imaginary one."""

    signatures = Signatures("T index index? -> T", T="float|float64")
    multiplies = True
    shape_inputs = (1, 2)

    inverse: bool = False
    onesided: bool = False

    def infer(
        self, env: ShapeEnv, x: Operand, axis: Operand, length: Operand | None = None
    ) -> Shape:
        need_rank(x, "the input", 2, MAX_RANK)
        need_one(env, axis, "the axis")
        if self.onesided:
            needed = 2 if self.inverse else 1
            env.same(x.shape[-1], needed, "the input's parts and those needed")
        elif isinstance(x.shape[-1], int) and x.shape[-1] not in (1, 2):
            raise OpError(f"the last axis of {x.type} is not the parts of a number")
        if length:
            need_one(env, length, "the length")
        parts = 1 if self.onesided and self.inverse else 2
        if (axes := known_ints(axis)) is None:
            return (*env.unknown_shape(x.rank - 1), parts)
        if (at := resolve_axis(axes[0], x.rank)) == x.rank - 1:
            raise OpError("the last axis holds the parts of a number, and cannot be transformed")
        points: Dim = 2 * (x.shape[at] - 1) if parts == 1 else x.shape[at]
        if length:
            (points,) = known_dims(length) or [env.unknown()]
        if (isinstance(points, int) and points < 1) or x.shape[at] == 0:
            raise OpError(f"{x.type} has no transform of length {points}")
        bins = points // 2 + 1 if self.onesided and not self.inverse else points
        return (*x.shape[:at], bins, *x.shape[at + 1 : -1], parts)

    def work(self, prep: PrepareContext) -> int:
        shape = prep.out.expected_shape
        axes = known_ints(prep.inputs[1]) if prep.inputs[1] else None
        points = shape[axes[0]] if axes else max(shape)
        return prep.out.expected_size * points.bit_length()

    def compute(self, x: Array, axis: Array, length: Array | None = None) -> Array:
        values = x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]
        where = (None if length is None else length.item(), axis.item() % x.ndim)
        if self.onesided and self.inverse:
            return np.fft.irfft(values, *where)[..., np.newaxis]
        if self.onesided:
            spectrum = np.fft.rfft(values, *where)
        elif self.inverse:
            spectrum = np.fft.ifft(values, *where)
        else:
            spectrum = np.fft.fft(values, *where)
        return np.stack([spectrum.real, spectrum.imag], -1)


class MelWeights(Op, name="MEL_WEIGHTS"):
    """Triangular filters, as [frequency bins, bands], with their corners on whole bins."""

    signatures = Signatures("index index index T T -> float32", T="float|float64")
    shape_inputs = (0, 1)
    scale_inputs = (3, 4)

    def output_types(self, *inputs: Operand) -> list[TensorType]:
        return [TensorType(np.dtype(np.float32), ())]

    def infer(
        self,
        env: ShapeEnv,
        bands: Operand,
        length: Operand,
        rate: Operand,
        low: Operand,
        high: Operand,
    ) -> Shape:
        for operand in (bands, length, rate, low, high):
            need_one(env, operand, "each input")
        (columns,) = known_dims(bands) or [env.unknown()]
        (points,) = known_dims(length) or [env.unknown()]
        if min(dims.static([columns, points])) < 0:
            raise OpError(f"there are no {columns} bands for a length of {points}")
        return points // 2 + 1, columns

    def compute(self, bands: Array, length: Array, rate: Array, low: Array, high: Array) -> Array:
        count = bands.item() + 2
        bins = np.arange(length.item() // 2 + 1)[:, np.newaxis]
        first, last = np.log1p([low.item() / 700, high.item() / 700])
        mels = np.linspace(first, last, count, endpoint=False)
        corners = (length.item() + 1) * 700 * np.expm1(mels) // rate.item()
        if not 0 <= corners[0] <= corners[-1] <= len(bins):
            raise OpError("the edges must rise, and lie between 0 and half the sample rate")
        left, centre, right = corners[:-2], corners[1:-1], corners[2:]
        rising = (bins - left) / np.maximum(centre - left, 1)
        falling = (right - bins) / np.maximum(right - centre, 1)
        return np.where(bins == centre, 1, np.minimum(rising, falling).clip(0))
