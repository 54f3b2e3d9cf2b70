"""Ops that normalize along an axis."""

import math
from functools import partial

import numpy as np

from delegate.errors import OpError
from delegate.ir.dims import Shape
from delegate.ir.shape_env import ShapeEnv, resolve_axis
from delegate.ir.tensors import Array, Operand, Quantization, TensorType
from delegate.kernels import norms, plain, softmax
from delegate.kernels.context import Kernel, PrepareContext
from delegate.ops.base import OnAxis
from delegate.ops.signatures import Signatures


class AlongAxis(OnAxis):
    def infer(self, env: ShapeEnv, x: Operand) -> Shape:
        resolve_axis(self.axis, x.rank)
        return x.shape

    def output_quantization(self, x: Operand) -> Quantization | None:
        """The only quantization that the kernel can give for a quantized input, if there is one."""
        return None

    def output_types(self, x: Operand) -> list[TensorType]:
        fixed = self.output_quantization(x) if x.is_quantized else None
        return [TensorType(x.dtype, x.shape, fixed) if fixed else x.type]

    def limitation(self, prep: PrepareContext) -> str | None:
        x = prep.inputs[0]
        given = prep.out.type.quantization
        fixed = self.output_quantization(x) if x and given else None
        if not given or not fixed:
            return None
        is_close = math.isclose(given.scale, fixed.scale, rel_tol=1e-3)
        if is_close and given.zero_point == fixed.zero_point:
            return None
        return f"the output of {self.name} must have {fixed}, but has {given}"


class Exponential(AlongAxis):
    storage = "in_place"

    beta: float = 1.0

    def limitation(self, prep: PrepareContext) -> str | None:
        if prep.out.is_quantized and not 0 <= self.beta < math.inf:
            return f"a quantized {self.name} cannot have a beta of {self.beta}"
        return super().limitation(prep)


class Softmax(Exponential, name="SOFTMAX"):
    signatures = Signatures("T -> T", T="float|float64|q8|qint16") + Signatures("q8 -> qint16")
    even_signatures = Signatures("quint16 -> quint16")

    def output_quantization(self, x: Operand) -> Quantization | None:
        return Quantization((2.0**-15,), (0,)) if x.dtype == np.int16 else None

    def prepare(self, prep: PrepareContext, x: Operand) -> Kernel:
        if x.dtype == np.int16:
            return softmax.by_int16_tables(self.beta, self.axis, x)
        if x.is_quantized:
            return softmax.in_fixed_point(self.beta, self.axis, x, prep.out)
        return softmax.in_float(self.beta, self.axis)


class LogSoftmax(Exponential, name="LOG_SOFTMAX"):
    """A quantized output has a scale of 1/16, and its type's highest value as zero point."""

    signatures = Signatures("T -> T", T="float|float64|q8")

    def output_quantization(self, x: Operand) -> Quantization:
        return Quantization((1 / 16,), (np.iinfo(x.dtype).max,))

    def prepare(self, prep: PrepareContext, x: Operand) -> Kernel:
        if x.is_quantized:
            return softmax.log_in_fixed_point(self.beta, self.axis, x)
        return softmax.in_float(self.beta, self.axis, logarithm=True)


class L2Normalization(AlongAxis, name="L2_NORMALIZATION"):
    """A quantized output has a scale of 1/128, and the middle of its type as zero point."""

    signatures = Signatures("T -> T", T="float|q8")

    def output_quantization(self, x: Operand) -> Quantization:
        return Quantization((1 / 128,), (np.iinfo(x.dtype).min + 128,))

    def prepare(self, prep: PrepareContext, x: Operand) -> Kernel:
        if not x.is_quantized:
            return plain.on_working(prep, partial(norms.unit_length, axis=self.axis))
        signed = x.dtype == np.int8
        return plain.on_working(
            prep,
            lambda v: norms.unit_length_in_fixed_point(v, self.axis, prep.rounding, signed=signed),
        )


class LocalResponseNormalization(AlongAxis, name="LOCAL_RESPONSE_NORMALIZATION"):
    """The window reaches `radius` elements to each side, as in LiteRT's optimized kernel.

    LiteRT's reference kernel stops one short on the upper side, against the op's definition.
    """

    signatures = Signatures("T -> T", T="float")

    radius: int
    bias: float
    alpha: float
    beta: float

    def infer(self, env: ShapeEnv, x: Operand) -> Shape:
        if self.radius < 0:
            raise OpError(f"the radius is {self.radius}, but cannot be negative")
        return super().infer(env, x)

    def work(self, prep: PrepareContext) -> int:
        out = prep.out
        return out.expected_size * min(2 * self.radius + 1, out.expected_shape[self.axis])

    def compute(self, x: Array) -> Array:
        energy = norms.window_energy(x, self.axis, self.radius)
        return np.asarray(x * (self.bias + self.alpha * energy) ** -self.beta)
