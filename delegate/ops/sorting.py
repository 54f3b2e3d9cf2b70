"""Ops that find the largest or smallest elements along an axis."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

import numpy as np

from delegate.errors import OpError
from delegate.ir.dims import Shape
from delegate.ir.shape_env import ShapeEnv, known_dims, need_rank, resolve_axis
from delegate.ir.tensors import MAX_RANK, Array, Operand, TensorType
from delegate.kernels import plain
from delegate.kernels.context import BindContext, Kernel, PrepareContext
from delegate.ops.base import Op
from delegate.ops.copying import one_int
from delegate.ops.reduction import changed_quantization
from delegate.ops.signatures import Signatures

IndexType = Literal["int32", "int64"]

_ORDERED = "float|float64|index|int8|uint8|int16|uint16|uint32|uint64|q8|qint16"


class ArgExtreme(Op):
    """Gives the index of an element along the axis that its second input names."""

    axis_input = 1
    find: ClassVar[Callable[..., Any]]
    index_outputs = (0,)
    signatures = Signatures(f"{_ORDERED}|bool index -> index")
    shape_inputs = (1,)
    parameters = (1,)

    output_type: IndexType = "int32"

    def limitation(self, prep: PrepareContext) -> str | None:
        if prep.out.dtype != self.output_type:
            return f"{self.name} is set to give {self.output_type}, not {prep.out.dtype}"
        return None

    def output_types(self, x: Operand, axis: Operand) -> list[TensorType]:
        return [TensorType(np.dtype(self.output_type), ())]

    def infer(self, env: ShapeEnv, x: Operand, axis: Operand) -> Shape:
        need_rank(x, "the input", 1, MAX_RANK)
        if (given := one_int(env, axis, "the axis")) is None:
            return env.unknown_shape(x.rank - 1)
        along = resolve_axis(given, x.rank)
        if x.shape[along] == 0:
            raise OpError(f"axis {given} of {x.type} has no element to pick")
        return x.shape[:along] + x.shape[along + 1 :]

    def prepare(self, prep: PrepareContext, x: Operand, axis: Operand) -> Kernel:
        def bind(ctx: BindContext) -> None:
            out = ctx.output()
            found = out if out.dtype == np.intp else ctx.scratch(out.shape, np.intp)
            ctx.call(type(self).find, ctx.input(), axis.value.item(), found)
            if found is not out:
                ctx.call(out.__setitem__, ..., found)

        return bind


class ArgMax(ArgExtreme, name="ARG_MAX"):
    """Of equal elements, the first is picked."""

    find = np.ndarray.argmax


class ArgMin(ArgExtreme, name="ARG_MIN"):
    """Of equal elements, the first is picked."""

    find = np.ndarray.argmin


class TopK(Op, name="TOPK_V2"):
    """The largest elements of the last axis, largest first. Equal ones keep their order."""

    index_outputs = (1,)
    signatures = Signatures("T int32|int16 -> T int32|int16|int64", T=_ORDERED)
    shape_inputs = (1,)

    def limitation(self, prep: PrepareContext) -> str | None:
        return changed_quantization(self, prep)

    def output_types(self, x: Operand, k: Operand) -> list[TensorType]:
        return [x.type, TensorType(np.dtype(np.int32), ())]

    def infer(self, env: ShapeEnv, x: Operand, k: Operand) -> list[Shape]:
        need_rank(x, "the input", 1, MAX_RANK)
        one_int(env, k, "k")
        (count,) = known_dims(k) or [env.unknown()]
        spare = x.shape[-1] - count
        if any(isinstance(dim, int) and dim < 0 for dim in (count, spare)):
            raise OpError(f"k is {count}, but must be from 0 to {x.shape[-1]}")
        return [(*x.shape[:-1], count)] * 2

    def prepare(self, prep: PrepareContext, x: Operand, k: Operand) -> Kernel:
        index_type = prep.outputs[1].dtype
        most = np.iinfo(index_type).max + 1

        def top(values: Array, count: Array) -> list[Array]:
            if values.shape[-1] > most:
                raise OpError(f"{index_type} cannot index {values.shape[-1]} elements")
            indices = descending(values)[..., : count.item()]
            return [np.take_along_axis(values, indices, -1), indices]

        return plain.on_working(prep, top)


def descending(values: Array) -> Array:
    """The indices that sort the last axis from the largest down, equal elements in their order."""
    return np.argsort(-values if values.dtype.kind == "f" else ~values, kind="stable")
