"""The blocks of a transformer that chips run as one operation."""

import math
from types import ModuleType

import numpy as np

from delegate.errors import OpError
from delegate.ir.dims import Shape
from delegate.ir.shape_env import ShapeEnv, broadcast_shapes, need_rank, resolve_axis
from delegate.ir.tensors import MAX_RANK, Array, Operand, check_shape, format_shape
from delegate.kernels import attention, plain
from delegate.kernels.context import BindContext, Kernel, PrepareContext
from delegate.kernels.fused.rescaling import flat
from delegate.ops.base import Op
from delegate.ops.signatures import Signatures


class Norm(Op):
    """Normalizes over `axis` and all the axes after it, and then scales and shifts."""

    signatures = Signatures("T T? T? -> T", T="float")
    even_signatures = Signatures("T q8|T? q8|T|int32? -> T", T="q8|q16")
    rounds_itself = True

    axis: int = -1
    epsilon: float = 1e-5

    def infer(self, env: ShapeEnv, x: Operand, *factors: Operand | None) -> Shape:
        resolve_axis(self.axis, x.rank)
        for factor in filter(None, factors):
            _need_broadcast(factor, x.shape)
        return x.shape

    def work(self, prep: PrepareContext) -> int:
        return len(self.parts) * prep.out.expected_size

    def limitation(self, prep: PrepareContext) -> str | None:
        for x in filter(None, prep.inputs):
            quantization = x.type.quantization
            if x.dtype == np.int32 and (quantization is None or quantization.axis is not None):
                return f"an int32 bias of {self.name} needs one scale"
        return None

    def prepare(self, prep: PrepareContext, x: Operand, *factors: Operand | None) -> Kernel:
        if not x.is_quantized:
            return self._in_float(prep, super().prepare(prep, x, *factors))
        out, limits = prep.out.quantization, np.iinfo(x.dtype)

        def normalize(stored: Array, *stored_factors: Array) -> Array:
            pairs = zip(factors, stored_factors, strict=True)
            real_factors = (_real(factor, values) if factor else None for factor, values in pairs)
            real = self.compute(_real(x, stored), *real_factors)
            steps = np.rint(np.nan_to_num(real / out.scale))
            return np.asarray(np.clip(steps + out.zero_point, limits.min, limits.max))

        return plain.on_declared(prep, normalize)

    def _in_float(self, prep: PrepareContext, otherwise: Kernel) -> Kernel:
        def run(loops: ModuleType, x: Array, scale: Array, bias: Array, out: Array) -> None:
            rows, factors = self._rows_and_factors(x)
            loops.scale_rows(flat(rows), flat(factors), flat(scale), flat(bias), flat(out))

        def bind(ctx: BindContext) -> None:
            x, *factors = (ctx.input(i) for i, given in enumerate(prep.inputs) if given)
            are_rows = [each.shape for each in factors] == [x.shape[self.axis :]] * 2
            if are_rows and x.dtype == np.float32 and (loops := ctx.loops()):
                ctx.call(run, loops, x, *factors, ctx.output())
            else:
                otherwise(ctx)

        return bind

    def centred(self, rows: Array) -> Array:
        return rows

    def _rows_and_factors(self, x: Array) -> tuple[Array, Array]:
        rows = self.centred(x.reshape(-1, math.prod(x.shape[self.axis :])))
        energy = np.vecdot(rows, rows)[:, np.newaxis] / rows.shape[1] + np.float32(self.epsilon)
        return rows, 1 / np.sqrt(energy)

    def compute(self, x: Array, scale: Array | None = None, bias: Array | None = None) -> Array:
        rows, factors = self._rows_and_factors(x)
        y: Array = (rows * factors).reshape(x.shape)
        if scale is not None:
            y *= scale
        if bias is not None:
            y += bias
        return y


class LayerNorm(Norm, name="LAYER_NORM"):
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, over `axis` and the axes after it."""

    parts = ("MEAN", "SUB", "MUL", "ADD", "RSQRT", "SQRT", "DIV")

    def centred(self, rows: Array) -> Array:
        return np.asarray(rows - rows.mean(-1, keepdims=True))


class RmsNorm(Norm, name="RMS_NORM"):
    """x / sqrt(mean of squares + epsilon) * scale + bias, over `axis` and the axes after it."""

    parts = ("MEAN", "MUL", "ADD", "RSQRT", "SQRT", "DIV")


class Attention(Op, name="ATTENTION"):
    """softmax(queries @ keys^T * scale + mask) @ values. Leading axes broadcast."""

    signatures = Signatures("T T T T? -> T", T="float")
    parts = ("BATCH_MATMUL", "MUL", "DIV", "ADD", "SOFTMAX")
    multiplies = True
    scale: float = 1.0
    transposed_keys: bool = False
    """Whether the keys come as [depth, length]."""

    def infer(
        self,
        env: ShapeEnv,
        queries: Operand,
        keys: Operand,
        values: Operand,
        mask: Operand | None = None,
    ) -> Shape:
        for x, what in ((queries, "the queries"), (keys, "the keys"), (values, "the values")):
            need_rank(x, what, 2, MAX_RANK)
        if self.transposed_keys:
            depth, length = keys.shape[-2:]
        else:
            length, depth = keys.shape[-2:]
        env.same(queries.shape[-1], depth, "the depths of the queries and the keys")
        length = env.same(length, values.shape[-2], "the numbers of keys and values")
        scores = (*broadcast_shapes(queries.shape[:-2], keys.shape[:-2]), queries.shape[-2], length)
        if mask:
            scores = (*broadcast_shapes(scores[:-2], mask.shape[:-2]), *scores[-2:])
            _need_broadcast(mask, scores)
        check_shape(scores, queries.dtype)
        return (*broadcast_shapes(scores[:-2], values.shape[:-2]), scores[-2], values.shape[-1])

    def work(self, prep: PrepareContext) -> int:
        queries, _, values = (x.expected_shape for x in prep.inputs[:3] if x)
        return math.prod(prep.out.expected_shape[:-1]) * values[-2] * (queries[-1] + values[-1])

    def prepare(
        self,
        prep: PrepareContext,
        queries: Operand,
        keys: Operand,
        values: Operand,
        mask: Operand | None = None,
    ) -> Kernel:
        return attention.in_float(self.scale, self.transposed_keys, has_a_mask=mask is not None)


def _real(x: Operand, stored: Array) -> Array:
    return (stored.astype(np.float64) - x.quantization.zero_point) * x.quantization.scale


def _need_broadcast(x: Operand, shape: Shape) -> None:
    both = broadcast_shapes(x.shape, shape)
    gaps = (a - b for a, b in zip(both, shape, strict=False))
    if len(both) != len(shape) or any(isinstance(gap, int) and gap for gap in gaps):
        raise OpError(f"{x.type} does not broadcast to {format_shape(shape)}")
