"""The base of ops that are a few strided copies, and readers for the operands that steer them."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from delegate.errors import OpError
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.ir.shape_env import ShapeEnv, known_dims, known_ints, need_rank
from delegate.ir.tensors import MAX_RANK, Array, DType, Operand, check_shape
from delegate.kernels.context import BindContext, Kernel, PrepareContext
from delegate.ops.base import MOST_TRACED, Op

Copies = Iterable[tuple[Array, Array]]
"""Pairs of a view of an output and what is assigned to it, in order."""


class Copying(Op):
    """An op that writes `copies`."""

    keeps_scale = True
    selectors: ClassVar[tuple[int, ...]] = ()
    """The inputs whose values `copies` reads. Of the others it may only take views."""

    def copies(self, outputs: Sequence[Array], /, *inputs: Any, **named: Any) -> Copies:
        raise NotImplementedError

    def work(self, prep: PrepareContext) -> int:
        return sum(out.expected_size for out in prep.outputs)

    def compute(self, *inputs: Array) -> list[Array]:
        return self._evaluated([Operand.constant(x) for x in inputs], inputs[0].dtype)

    def trace(self, *inputs: Any) -> list[Array] | None:
        if any(not o or o.data is None or o.data.size > MOST_TRACED for o in inputs):
            return None
        if any(inputs[i].data.dtype == object for i in self.selectors):
            return None
        return self._evaluated(inputs, np.dtype(object))

    def prepare(self, prep: PrepareContext, *inputs: Any) -> Kernel:
        varying = [i for i in self.selectors if inputs[i].data is None]

        def bind(ctx: BindContext) -> None:
            arrays: list[Any] = [
                ctx.input(i) if operand else None for i, operand in enumerate(inputs)
            ]
            outputs = [ctx.output(i) for i in range(len(prep.outputs))]
            if varying:
                ctx.call(_Steered(self, outputs, arrays, [arrays[i] for i in varying]))
            else:
                for target, source in self.copies(outputs, *arrays):
                    if target.size:
                        ctx.call(operator.setitem, target, ..., source)

        return bind

    def _evaluated(self, inputs: Sequence[Operand], dtype: DType) -> list[Array]:
        inferred = self.infer(ShapeEnv(), *inputs)
        shapes = inferred if isinstance(inferred, list) else [inferred]
        outputs = []
        for shape in shapes:
            check_shape(shape, dtype)
            outputs.append(np.empty(dims.static(shape), dtype))
        for target, source in self.copies(outputs, *(operand.value for operand in inputs)):
            target[...] = source
        return outputs


class _Steered:
    """Copies whose selectors are known only in a run. The views are kept until those change."""

    def __init__(
        self, op: Copying, outputs: list[Array], inputs: list[Array], selectors: list[Array]
    ) -> None:
        self._op, self._outputs, self._inputs, self._selectors = op, outputs, inputs, selectors
        self._seen: list[bytes] = []
        self._copies: Copies = ()

    def __call__(self) -> None:
        if (values := [selector.tobytes() for selector in self._selectors]) != self._seen:
            self._copies = list(self._op.copies(self._outputs, *self._inputs))
            self._seen = values
        for target, source in self._copies:
            target[...] = source


def part(x: Array, index: Iterable[slice | int]) -> Array:
    """A view of `x`, indexed on its first axes. Unlike `x[index]`, it is never a scalar."""
    entries: list[Any] = [*index, ...]
    view: Array = x[tuple(entries)]
    return view


def need_one(env: ShapeEnv, operand: Operand, what: str) -> None:
    """Requires a single value, at any rank."""
    for dim in operand.shape:
        if isinstance(dim, int) and dim != 1:
            raise OpError(f"{what} must be one value, but is {operand.type}")
        env.same(dim, 1, what)


def one_int(env: ShapeEnv, operand: Operand, what: str) -> int | None:
    """The operand's single value, if it is known."""
    need_one(env, operand, what)
    return values[0] if (values := known_ints(operand)) else None


def listed(env: ShapeEnv, operand: Operand, what: str, length: int) -> list[Dim] | None:
    """The values of a list of that length, if they are known."""
    need_rank(operand, what, 1)
    env.same(operand.shape[0], length, f"the length of {what} and the length needed")
    return known_dims(operand)


def need_short(operand: Operand, what: str) -> None:
    """Requires a list with at most an entry for each axis that a tensor can have."""
    need_rank(operand, what, 1)
    if isinstance(length := operand.shape[0], int) and length > MAX_RANK:
        raise OpError(f"{what} has {length} entries, but no rank is above {MAX_RANK}")


def need_counts(values: Iterable[Dim], what: str) -> None:
    for value in values:
        if isinstance(value, int) and value < 0:
            raise OpError(f"{what} must not be negative, but found {value}")


def listed_shape(env: ShapeEnv, shape: Operand) -> Shape:
    """The shape that an operand lists."""
    need_short(shape, "the shape")
    if (sizes := known_dims(shape)) is None:
        return env.unknown_shape(shape.shape[0])
    need_counts(sizes, "a dim")
    return tuple(sizes)


def divided(dim: Dim, divisor: int, what: str) -> Dim:
    if isinstance(dim, int) and dim % divisor:
        raise OpError(f"{what} must be a multiple of {divisor}, but is {dim}")
    return dim // divisor
