"""Ops that read or change a tensor's shape and leave its elements in order."""

from typing import Any

import numpy as np

from delegate.core import dims
from delegate.core.dims import Dim, Shape
from delegate.core.errors import OpError
from delegate.core.facts import Facts, broadcast_shapes, known_dims, resolve_axis
from delegate.core.kernels.site import Kernel, Setup, Site
from delegate.core.ops.base import MOST_TRACED, Op
from delegate.core.ops.copying import need_counts, need_short, one_int
from delegate.core.ops.signatures import Signatures
from delegate.core.tensors import Array, Operand, TensorType, check_shape, format_shape


class ShapeOf(Op, name="SHAPE"):
    signatures = Signatures("any -> index")

    def output_types(self, x: Operand) -> list[TensorType]:
        return [TensorType(np.dtype(np.int32), ())]

    def infer(self, facts: Facts, x: Operand) -> Shape:
        return (x.rank,)

    def trace(self, *inputs: Any) -> list[Array]:
        return [np.array(inputs[0].shape, object)]

    def prepare(self, setup: Setup, x: Operand) -> Kernel:
        return lambda site: site.call(np.copyto, site.output(), np.array(site.input().shape))


class Rank(Op, name="RANK"):
    signatures = Signatures("any -> int32")

    def output_types(self, x: Operand) -> list[TensorType]:
        return [TensorType(np.dtype(np.int32), ())]

    def infer(self, facts: Facts, x: Operand) -> Shape:
        return ()

    def trace(self, *inputs: Any) -> list[Array]:
        return [np.array(inputs[0].rank, object)]

    def work(self, setup: Setup) -> int:
        return 1

    def prepare(self, setup: Setup, x: Operand) -> Kernel:
        return lambda site: site.call(site.output().fill, x.rank)


class BroadcastArgs(Op, name="BROADCAST_ARGS"):
    """The shape that two shapes broadcast to."""

    signatures = Signatures("T T -> T", T="index")
    traces = True

    def infer(self, facts: Facts, a: Operand, b: Operand) -> Shape:
        need_short(a, "a shape")
        need_short(b, "a shape")
        return (dims.maximum(a.shape[0], b.shape[0]),)

    def compute(self, a: Array, b: Array) -> Array:
        first, second = tuple(a.tolist()), tuple(b.tolist())
        need_counts(first + second, "an extent")
        return np.array(broadcast_shapes(first, second), a.dtype)


class View(Op):
    """An op whose output is its first input, element for element, in another shape."""

    storage = "view"
    traces = keeps_scale = True

    def trace(self, *inputs: Any) -> list[Array] | None:
        values, shape = inputs[0].data, self.infer(Facts(), *inputs)
        if values is None or values.size > MOST_TRACED:
            return None
        return [values.reshape(dims.static(shape))]

    def infer(self, facts: Facts, *inputs: Any, **named: Any) -> Shape:
        raise NotImplementedError

    def work(self, setup: Setup) -> int:
        return 0

    def prepare(self, setup: Setup, x: Operand, *others: Operand | None) -> Kernel:
        def bind(site: Site) -> None:
            source, out = site.input(), site.output()
            if not np.may_share_memory(source, out):
                site.call(np.copyto, out, source.reshape(out.shape))

        return bind


class Reshape(View, name="RESHAPE"):
    """One entry of the new shape may be -1, for whatever extent remains."""

    signatures = Signatures("T index -> T", T="any")
    shape_inputs = (1,)

    def infer(self, facts: Facts, x: Operand, shape: Operand) -> Shape:
        if (target := known_dims(shape)) is None:
            return facts.unknown_shape(dims.product(shape.shape))
        given = [dim for dim in target if dim != -1]
        if len(target) - len(given) > 1 or any(isinstance(dim, int) and dim < 0 for dim in given):
            raise OpError(f"{format_shape(target[:32])} is not a shape")
        check_shape(tuple(given), x.dtype)
        if len(given) < len(target):
            target[target.index(-1)] = _remaining(x.shape, given)
        size, new_size = dims.product(x.shape), dims.product(target)
        if isinstance(size - new_size, int) and size != new_size:
            raise OpError(f"{x.type} cannot take the shape {format_shape(known_dims(shape) or ())}")
        facts.same(size, new_size, "the numbers of elements before and after")
        return tuple(target)


class ExpandDims(View, name="EXPAND_DIMS"):
    signatures = Signatures("T index -> T", T="any")
    shape_inputs = (1,)

    def infer(self, facts: Facts, x: Operand, axis: Operand) -> Shape:
        if (given := one_int(facts, axis, "the axis")) is None:
            return facts.unknown_shape(x.rank + 1)
        new = resolve_axis(given, x.rank + 1)
        return (*x.shape[:new], 1, *x.shape[new:])


class Squeeze(View, name="SQUEEZE"):
    """Drops the given axes, whose extents must be 1. By default it drops all such axes."""

    signatures = Signatures("T -> T", T="any")

    axes: tuple[int, ...] | None = None

    def infer(self, facts: Facts, x: Operand) -> Shape:
        if self.axes is None:
            return tuple(extent for extent in x.shape if extent != 1)
        dropped = {resolve_axis(axis, x.rank) for axis in self.axes}
        for axis in sorted(dropped):
            facts.same(x.shape[axis], 1, f"the extent of axis {axis}, which is dropped, and 1")
        return tuple(extent for axis, extent in enumerate(x.shape) if axis not in dropped)


def _remaining(shape: Shape, given: list[Dim]) -> Dim:
    """The extent that -1 stands for. Extents on both sides cancel first, even if they are 0."""
    rest, divisors = list(shape), []
    for dim in given:
        if dim in rest:
            rest.remove(dim)
        else:
            divisors.append(dim)
    return 0 if 0 in divisors else dims.product(rest) // dims.product(divisors)
