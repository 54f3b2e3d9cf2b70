"""Ops that cut a tensor into several along one axis."""

from collections.abc import Sequence
from dataclasses import replace

from delegate.ir.dims import Dim, Shape
from delegate.ir.shape_env import ShapeEnv, resolve_axis
from delegate.ir.tensors import Array, Operand
from delegate.kernels.context import PrepareContext
from delegate.ops.base import Inputs
from delegate.ops.copying import Copies, Copying, divided, listed, need_counts, one_int, part
from delegate.ops.signatures import Signatures


class _Parts(Copying):
    count: int = 1

    def limitation(self, prep: PrepareContext) -> str | None:
        if self.count != len(prep.outputs):
            return f"it makes {self.count} parts, but has {len(prep.outputs)} outputs"
        return None

    def results(self, env: ShapeEnv, inputs: Inputs, declared: Sequence[Operand]) -> list[Operand]:
        """While one part is symbolic the op still runs, so none of the others is a constant."""
        parts = super().results(env, inputs, declared)
        if any(p.data is not None and p.data.dtype == object for p in parts):
            return [replace(p, data=p.value.astype(object)) for p in parts]
        return parts


class Split(_Parts, name="SPLIT"):
    """Cuts input 0 into equal parts, along the axis that input 1 gives."""

    axis_input = 1
    signatures = Signatures("T index -> T*", T="any")
    shape_inputs = selectors = (1,)

    def infer(self, env: ShapeEnv, x: Operand, axis: Operand) -> list[Shape]:
        if (given := one_int(env, axis, "the axis")) is None:
            return [env.unknown_shape(x.rank)] * self.count
        along = resolve_axis(given, x.rank)
        length = divided(x.shape[along], self.count, "the dim that is split")
        return [_with_dim(x.shape, along, length)] * self.count

    def copies(self, outputs: Sequence[Array], x: Array, axis: Array) -> Copies:
        return _consecutive(outputs, x, axis.item() % x.ndim)


class SplitV(_Parts, name="SPLIT_V"):
    """Cuts a tensor into parts of given sizes. One may be -1, for whatever remains."""

    axis_input = 2
    signatures = Signatures("T index index -> T*", T="any")
    shape_inputs = selectors = (1, 2)

    def infer(self, env: ShapeEnv, x: Operand, sizes: Operand, axis: Operand) -> list[Shape]:
        lengths = listed(env, sizes, "the sizes", self.count)
        if (given := one_int(env, axis, "the axis")) is None:
            return [env.unknown_shape(x.rank) for _ in range(self.count)]
        along = resolve_axis(given, x.rank)
        if lengths is None:
            lengths = [env.unknown() for _ in range(self.count)]
        elif -1 in lengths:
            lengths[lengths.index(-1)] = x.shape[along] - sum(lengths) - 1
        else:
            env.same(sum(lengths), x.shape[along], "the sum of the sizes and the dim")
        need_counts(lengths, "the size of a part")
        return [_with_dim(x.shape, along, length) for length in lengths]

    def copies(self, outputs: Sequence[Array], x: Array, sizes: Array, axis: Array) -> Copies:
        return _consecutive(outputs, x, axis.item() % x.ndim)


class Unpack(_Parts, name="UNPACK"):
    """Gives an output for each index along an axis, without that axis."""

    signatures = Signatures("T -> T*", T="any")

    axis: int = 0

    def infer(self, env: ShapeEnv, x: Operand) -> list[Shape]:
        axis = resolve_axis(self.axis, x.rank)
        env.same(x.shape[axis], self.count, "the dim and the number of outputs")
        return [x.shape[:axis] + x.shape[axis + 1 :]] * self.count

    def copies(self, outputs: Sequence[Array], x: Array) -> Copies:
        leading = [slice(None)] * (self.axis % x.ndim)
        return ((out, part(x, [*leading, i])) for i, out in enumerate(outputs))


def _with_dim(shape: Shape, axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])


def _consecutive(outputs: Sequence[Array], x: Array, axis: int) -> Copies:
    start = 0
    for out in outputs:
        yield out, x[*[slice(None)] * axis, start : start + out.shape[axis]]
        start += out.shape[axis]
