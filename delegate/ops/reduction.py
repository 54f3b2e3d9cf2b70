"""Ops that reduce or accumulate along axes given by their second input."""

import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from delegate.errors import OpError
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.ir.numerics import ETHOS_U
from delegate.ir.shape_env import ShapeEnv, known_ints, need_rank, resolve_axis
from delegate.ir.tensors import MAX_RANK, Array, Operand
from delegate.kernels import reduce
from delegate.kernels.context import BindContext, Kernel, PrepareContext
from delegate.kernels.working import centred_range
from delegate.ops.base import MOST_TRACED, Op
from delegate.ops.copying import one_int
from delegate.ops.signatures import Signatures

_PLAIN = "float|float64|index|uint32|uint64|int8|uint8|int16|bool"


class Reduction(Op):
    """Folds `function` over the axes. `symbolic` does the same for two dims."""

    axis_input = 1
    function: ClassVar[np.ufunc]
    symbolic: ClassVar[Callable[..., Dim] | None] = None
    shape_inputs = (1,)
    parameters = (1,)

    keep_dims: bool = False

    def keeps_rows(self, *inputs: Any) -> bool:
        return inputs[1].data is not None and bool((inputs[1].data % inputs[0].rank).all())

    def infer(self, env: ShapeEnv, x: Operand, axes: Operand) -> Shape:
        if (listed := known_ints(axes)) is None:
            return env.unknown_shape(x.rank if self.keep_dims else None)
        return self._reduced(x.shape, resolve_axes(listed, x.rank))

    def prepare(self, prep: PrepareContext, x: Operand, axes: Operand) -> Kernel:
        return self._kernel(resolve_axes(axes.value.ravel().tolist(), x.rank), x, prep)

    def trace(self, *inputs: Operand | None) -> list[Array] | None:
        x, axes = inputs
        combine, listed = type(self).symbolic, axes and known_ints(axes)
        if not (combine and x) or listed is None or x.data is None:
            return None
        if not 0 < x.data.size <= MOST_TRACED:
            return None
        reduced = resolve_axes(listed, x.rank)
        values = [functools.reduce(combine, row) for row in reduce.rows(x.data, reduced).tolist()]
        return [np.array(values, object).reshape(dims.static(self._reduced(x.shape, reduced)))]

    def _reduced(self, shape: Shape, axes: reduce.Axes) -> Shape:
        if self.keep_dims:
            return tuple(1 if axis in axes else dim for axis, dim in enumerate(shape))
        return tuple(dim for axis, dim in enumerate(shape) if axis not in axes)

    def _kernel(self, axes: reduce.Axes, x: Operand, prep: PrepareContext) -> Kernel:
        return lambda ctx: reduce.fold(ctx, self.function, ctx.input(), axes, ctx.output())


class Mean(Reduction, name="MEAN"):
    """The mean of plain integers is rounded toward zero."""

    signatures = Signatures("T int32 -> T", T="float|float64|index|q8|qint16")
    even_signatures = Signatures("quint16 int32 -> quint16")

    @property
    def is_proportional(self) -> bool:
        return True

    def _kernel(self, axes: reduce.Axes, x: Operand, prep: PrepareContext) -> Kernel:
        if x.is_quantized:
            return reduce.quantized_sum(axes, x, prep.out, prep.rounding, averaged=True)
        return reduce.mean(axes)


class Sum(Reduction, name="SUM"):
    signatures = Signatures("T int32 -> T", T="float|float64|index|uint32|uint64|bool|q8|qint16")
    even_signatures = Signatures("quint16 int32 -> quint16")
    function = np.add
    symbolic = staticmethod(operator.add)

    def _kernel(self, axes: reduce.Axes, x: Operand, prep: PrepareContext) -> Kernel:
        if x.is_quantized:
            rounding = "single" if prep.rounding == ETHOS_U else prep.rounding
            return reduce.quantized_sum(axes, x, prep.out, rounding, averaged=False)
        return super()._kernel(axes, x, prep)


class ReduceProd(Reduction, name="REDUCE_PROD"):
    """A quantized product has at most 65,536 factors."""

    signatures = Signatures("T int32 -> T", T=f"{_PLAIN}|q8|qint16")
    function = np.multiply
    symbolic = staticmethod(operator.mul)

    def _kernel(self, axes: reduce.Axes, x: Operand, prep: PrepareContext) -> Kernel:
        if x.is_quantized:
            return reduce.quantized_product(axes, x, prep.out)
        return super()._kernel(axes, x, prep)


class ReduceExtreme(Reduction):
    """Picks an element, passing over NaNs. Of no elements, it gives the type's opposite limit."""

    moves_data = True
    signatures = Signatures("T int32 -> T", T=f"{_PLAIN}|q8|q16")

    ieee: bool = False
    """Whether, of floats, a NaN wins instead, and the limits are the infinities."""

    def limitation(self, prep: PrepareContext) -> str | None:
        return changed_quantization(self, prep)

    def _kernel(self, axes: reduce.Axes, x: Operand, prep: PrepareContext) -> Kernel:
        function = self.function
        is_min = function is np.fmin
        lowest, highest = _limits(prep.out)
        if self.ieee and x.dtype.kind == "f":
            function = np.minimum if is_min else np.maximum
            lowest, highest = -np.inf, np.inf

        def bind(ctx: BindContext) -> None:
            if ctx.input().size:
                reduce.fold(ctx, function, ctx.input(), axes, ctx.output())
            else:
                ctx.call(ctx.output().fill, highest if is_min else lowest)

        return bind


class ReduceMax(ReduceExtreme, name="REDUCE_MAX"):
    function = np.fmax
    symbolic = staticmethod(dims.maximum)


class ReduceMin(ReduceExtreme, name="REDUCE_MIN"):
    function = np.fmin
    symbolic = staticmethod(dims.minimum)


class ReduceAny(Reduction, name="REDUCE_ANY"):
    signatures = Signatures("bool int32 -> bool")
    function = np.logical_or


class ReduceAll(Reduction, name="REDUCE_ALL"):
    signatures = Signatures("bool int32 -> bool")
    function = np.logical_and


class Cumulative(Op):
    axis_input = 1
    signatures = Signatures("T int32 -> T", T="float|float64|index")
    function: ClassVar[np.ufunc]

    exclusive: bool = False
    reverse: bool = False

    def infer(self, env: ShapeEnv, x: Operand, axis: Operand) -> Shape:
        if (given := one_int(env, axis, "the axis")) is not None:
            resolve_axis(given, x.rank)
        return x.shape

    def compute(self, x: Array, axis: Array) -> Array:
        along = resolve_axis(axis.item(), x.ndim)
        step = -1 if self.reverse else 1
        out = np.full_like(x, self.function.identity)
        terms, sums = (array.swapaxes(0, along)[::step] for array in (x, out))
        if self.exclusive:
            terms, sums = terms[:-1], sums[1:]
        self.function.accumulate(terms, 0, x.dtype, sums)
        return out


class Cumsum(Cumulative, name="CUMSUM"):
    function = np.add


class Cumprod(Cumulative, name="CUMPROD"):
    function = np.multiply


class SegmentSum(Op, name="SEGMENT_SUM"):
    """The segment ids must start at 0 and rise in steps of 0 or 1."""

    signatures = Signatures("T int32 -> T", T="float|index")
    shape_inputs = (1,)

    def infer(self, env: ShapeEnv, x: Operand, ids: Operand) -> Shape:
        need_rank(x, "the input", 1, MAX_RANK)
        need_rank(ids, "the segment ids", 1)
        env.same(x.shape[0], ids.shape[0], "the numbers of rows and segment ids")
        if ids.data is None or ids.data.dtype == object:
            return (env.unknown(), *x.shape[1:])
        return (len(_segment_starts(ids.data)), *x.shape[1:])

    def compute(self, x: Array, ids: Array) -> Array:
        return np.asarray(np.add.reduceat(x, _segment_starts(ids), 0, x.dtype))


def resolve_axes(listed: list[int], rank: int) -> tuple[int, ...]:
    """The axes, in order and each once. A scalar has none, whatever is listed."""
    return tuple(sorted({resolve_axis(axis, rank) for axis in listed})) if rank else ()


def changed_quantization(op: Op, prep: PrepareContext) -> str | None:
    """The limitation of an op that picks elements of input 0, and so cannot rescale them."""
    x, out = prep.inputs[0], prep.out
    if x and x.is_quantized and x.quantization != out.quantization:
        return f"{op.name} cannot change {x.quantization} to {out.quantization}"
    return None


def _limits(out: Operand) -> tuple[float, float]:
    """The lowest and highest finite working values."""
    if out.dtype == bool:
        return False, True
    if out.dtype.kind == "f":
        highest = float(np.finfo(out.dtype).max)
        return -highest, highest
    return centred_range(out.type)


def _segment_starts(ids: Array) -> Array:
    steps = np.diff(ids, prepend=-1)
    if ids.size and (ids[0] != 0 or steps.min() < 0 or steps.max() > 1):
        raise OpError("the segment ids must start at 0 and rise in steps of 0 or 1")
    return np.flatnonzero(steps)
