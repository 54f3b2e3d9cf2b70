"""Ops that read or change a tensor's shape and leave its elements in order."""

from typing import Any

import numpy as np

from delegate.errors import OpError
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.ir.shape_env import ShapeEnv, broadcast_shapes, known_dims, resolve_axis
from delegate.ir.tensors import Array, Operand, TensorType, check_shape, format_shape
from delegate.kernels.context import BindContext, Kernel, PrepareContext
from delegate.ops.base import MOST_TRACED, Op
from delegate.ops.copying import need_counts, need_short, one_int
from delegate.ops.signatures import Signatures


class ShapeOf(Op, name="SHAPE"):
    signatures = Signatures("any -> index")

    def output_types(self, x: Operand) -> list[TensorType]:
        return [TensorType(np.dtype(np.int32), ())]

    def infer(self, env: ShapeEnv, x: Operand) -> Shape:
        return (x.rank,)

    def trace(self, *inputs: Any) -> list[Array]:
        return [np.array(inputs[0].shape, object)]

    def prepare(self, prep: PrepareContext, x: Operand) -> Kernel:
        return lambda ctx: ctx.call(np.copyto, ctx.output(), np.array(ctx.input().shape))


class Rank(Op, name="RANK"):
    signatures = Signatures("any -> int32")

    def output_types(self, x: Operand) -> list[TensorType]:
        return [TensorType(np.dtype(np.int32), ())]

    def infer(self, env: ShapeEnv, x: Operand) -> Shape:
        return ()

    def trace(self, *inputs: Any) -> list[Array]:
        return [np.array(inputs[0].rank, object)]

    def work(self, prep: PrepareContext) -> int:
        return 1

    def prepare(self, prep: PrepareContext, x: Operand) -> Kernel:
        return lambda ctx: ctx.call(ctx.output().fill, x.rank)


class BroadcastArgs(Op, name="BROADCAST_ARGS"):
    """The shape that two shapes broadcast to."""

    signatures = Signatures("T T -> T", T="index")
    traces = True

    def infer(self, env: ShapeEnv, a: Operand, b: Operand) -> Shape:
        need_short(a, "a shape")
        need_short(b, "a shape")
        return (dims.maximum(a.shape[0], b.shape[0]),)

    def compute(self, a: Array, b: Array) -> Array:
        first, second = tuple(a.tolist()), tuple(b.tolist())
        need_counts(first + second, "a dim")
        return np.array(broadcast_shapes(first, second), a.dtype)


class View(Op):
    """An op whose output is its first input, element for element, in another shape."""

    moves_data = True
    storage = "view"
    traces = keeps_scale = True

    def keeps_rows(self, *inputs: Any) -> bool:
        return True

    def trace(self, *inputs: Any) -> list[Array] | None:
        values, shape = inputs[0].data, self.infer(ShapeEnv(), *inputs)
        if values is None or values.size > MOST_TRACED:
            return None
        return [values.reshape(dims.static(shape))]

    def infer(self, env: ShapeEnv, *inputs: Any, **named: Any) -> Shape:
        raise NotImplementedError

    def work(self, prep: PrepareContext) -> int:
        return 0

    def prepare(self, prep: PrepareContext, x: Operand, *others: Operand | None) -> Kernel:
        def bind(ctx: BindContext) -> None:
            source, out = ctx.input(), ctx.output()
            if not np.may_share_memory(source, out):
                ctx.call(np.copyto, out, source.reshape(out.shape))

        return bind


class Reshape(View, name="RESHAPE"):
    """One entry of the new shape may be -1, for whatever dim remains."""

    signatures = Signatures("T index -> T", T="any|small")
    shape_inputs = (1,)

    def infer(self, env: ShapeEnv, x: Operand, shape: Operand) -> Shape:
        if (target := known_dims(shape)) is None:
            return env.unknown_shape(dims.product(shape.shape))
        given = [dim for dim in target if dim != -1]
        if len(target) - len(given) > 1 or any(isinstance(dim, int) and dim < 0 for dim in given):
            raise OpError(f"{format_shape(target[:32])} is not a shape")
        check_shape(tuple(given), x.dtype)
        if len(given) < len(target):
            target[target.index(-1)] = _remaining(x.shape, given)
        size, new_size = dims.product(x.shape), dims.product(target)
        if isinstance(size - new_size, int) and size != new_size:
            raise OpError(f"{x.type} cannot take the shape {format_shape(known_dims(shape) or ())}")
        env.same(size, new_size, "the numbers of elements before and after")
        return tuple(target)


class ExpandDims(View, name="EXPAND_DIMS"):
    signatures = Signatures("T index -> T", T="any")
    shape_inputs = (1,)

    def infer(self, env: ShapeEnv, x: Operand, axis: Operand) -> Shape:
        if (given := one_int(env, axis, "the axis")) is None:
            return env.unknown_shape(x.rank + 1)
        new = resolve_axis(given, x.rank + 1)
        return (*x.shape[:new], 1, *x.shape[new:])


class Squeeze(View, name="SQUEEZE"):
    """Drops the given axes, whose dims must be 1. By default it drops all such axes."""

    signatures = Signatures("T -> T", T="any")

    axes: tuple[int, ...] | None = None

    def infer(self, env: ShapeEnv, x: Operand) -> Shape:
        if self.axes is None:
            return tuple(dim for dim in x.shape if dim != 1)
        dropped = {resolve_axis(axis, x.rank) for axis in self.axes}
        for axis in sorted(dropped):
            env.same(x.shape[axis], 1, f"the dim of axis {axis}, which is dropped, and 1")
        return tuple(dim for axis, dim in enumerate(x.shape) if axis not in dropped)


def _remaining(shape: Shape, given: list[Dim]) -> Dim:
    """The dim that -1 stands for. Dims on both sides cancel first, even if they are 0."""
    rest, divisors = list(shape), []
    for dim in given:
        if dim in rest:
            rest.remove(dim)
        else:
            divisors.append(dim)
    return 0 if 0 in divisors else dims.product(rest) // dims.product(divisors)
