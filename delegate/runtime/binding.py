"""Binds prepared kernels to one set of shapes in one arena, and runs the recorded calls."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import numpy.typing as npt

from delegate.errors import OpError, blaming
from delegate.ir.model import AcceleratorModel, Operation
from delegate.ir.numerics import Numerics
from delegate.ir.tensors import Array, DType, Operand
from delegate.kernels import fused
from delegate.kernels.context import Kernel
from delegate.kernels.working import ALIGNMENT, allocate, store, to_declared, working_dtype
from delegate.runtime.budget import Abandoned, Budget, OnOperation, expected_bytes, given_up
from delegate.runtime.half import is_rounded_result, round_in_place
from delegate.runtime.memory import MemoryPlan
from delegate.runtime.storage import Storage

_LEAST_LARGE_BYTES, _BYTES_FOR_AN_OPERATION = 2**22, 2**18


class Arena:
    """Memory for the blocks of a layout: first the operands', then each operation's scratch."""

    def __init__(self, layout: MemoryPlan, budget: Budget) -> None:
        self.layout, self.budget = layout, budget
        budget.charge(self, layout.size)
        self._memory = allocate(layout.size)

    def take(self, block: int, start: int, size: int) -> Array | None:
        """Some bytes of a block, or None if it has no room for them."""
        if start + size > self.layout.rooms[block]:
            return None
        start += self.layout.offsets[block]
        return self._memory[start : start + size]


class Binding:
    """The calls of one run. `needs` has the bytes of each block. It runs only if they all `fit`.

    What does not fit gets memory outside the arena that is never touched, so that one pass over the
    kernels finds every size that the next memory plan must provide for.
    """

    def __init__(
        self,
        model: AcceleratorModel,
        operands: Sequence[Operand],
        kernels: Sequence[Kernel],
        constant: Callable[[int], Array],
        storage: Storage,
        arena: Arena,
        numerics: Numerics,
        earlier: "Binding | None",
        outside: Mapping[int, Array],
    ) -> None:
        """`earlier` is one in the same arena, whose calls serve where no shape has changed.

        `outside` has the buffers that are not to be in the arena.
        """
        self._model, self._operands, self._constant, self._arena = model, operands, constant, arena
        self.needs = [0] * len(arena.layout.rooms)
        self.fits = True
        if earlier and earlier.awaits_loops and fused.LOADER.are_in_use:
            earlier = None
        self.awaits_loops: bool = bool(earlier and earlier.awaits_loops)
        """Whether some kernel would use the fused loops, which are not loaded."""
        self.buffers: dict[int, Array] = earlier.buffers.copy() if earlier else {}
        changed = {
            index
            for index in storage.block_of
            if not earlier or self.buffers[index].shape != operands[index].type.shape
        }
        for index in changed:
            block, operand = storage.block_of[index], operands[index]
            dtype = working_dtype(operand.type)
            self.buffers[index] = self.take(block, 0, operand.expected_shape, dtype)
        self.buffers |= outside
        changed.update(outside)
        self._outside = outside
        least = _LEAST_LARGE_BYTES + _BYTES_FOR_AN_OPERATION * len(kernels)
        self.large_edges = [
            index
            for index in (*model.inputs, *model.outputs)
            if index in self.buffers
            and self.buffers[index].nbytes >= least
            and self.buffers[index].dtype == operands[index].dtype
        ]
        """The inputs and outputs that cost more to copy than it costs to bind again."""
        self.steps: list[list[Callable[[], object]]] = []
        for position, (operation, kernel) in enumerate(zip(model.operations, kernels, strict=True)):
            if earlier and changed.isdisjoint((*operation.inputs, *operation.outputs)):
                self.steps.append(earlier.steps[position])
                continue
            ctx = _ArenaContext(self, operation, len(storage.lifetimes) + position)
            if any(self.buffers[index].size for index in operation.outputs):
                with blaming(position):
                    kernel(ctx)
            for place, index in enumerate(operation.outputs):
                result = operands[index]
                is_halved = numerics.half and is_rounded_result(operation.definition, place, result)
                if is_halved or result.dtype == np.float16:
                    ctx.call(round_in_place, self.buffers[index])
            self.steps.append(ctx.steps)

    def take(self, block: int, start: int, shape: Sequence[int], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        self.needs[block] = max(self.needs[block], start + size)
        memory = self._arena.take(block, start, size)
        if memory is None:
            self._arena.budget.check_arena(size)
            self.fits, memory = False, allocate(size)
        return memory.view(dtype).reshape(shape)

    def buffer(self, index: int) -> Array:
        return self.buffers[index] if index in self.buffers else self._constant(index)

    def outside_the_arena(self, inputs: Sequence[Array]) -> dict[int, Array]:
        """Buffers for the large edges: an input itself, and a new array for an output."""
        given = dict(zip(self._model.inputs, inputs, strict=True))
        return {
            index: np.require(given[index], requirements=("C", "A"))
            if index in given
            else np.empty_like(self.buffers[index])
            for index in self.large_edges
        }

    def run(
        self,
        inputs: Sequence[Array],
        capture: Collection[int],
        abandoned: Abandoned,
        on_operation: OnOperation,
    ) -> tuple[list[Array], dict[int, Array]]:
        if capture:  # copies, which do not share memory as they do in the arena
            self._arena.budget.check_arena(expected_bytes(self._operands[i] for i in capture))
        for index, values in zip(self._model.inputs, inputs, strict=True):
            if index not in self._outside:
                store(self._operands[index].type, values, self.buffers[index])
        captured = {}
        position = 0
        try:
            for position, steps in enumerate(self.steps):
                if abandoned and abandoned():
                    raise given_up()
                for step in steps:
                    step()
                if on_operation:
                    on_operation(position)
                if capture:
                    written = self._model.operations[position].outputs
                    captured.update({i: self._read(i) for i in written if i in capture})
            return list(map(self._result, self._model.outputs)), captured
        except (OpError, MemoryError):
            with blaming(position):
                raise

    def _result(self, index: int) -> Array:
        is_new = index in self._outside and index not in self._model.inputs
        if is_new and self._model.outputs.count(index) == 1:
            return self.buffers[index]
        return self._read(index)

    def _read(self, index: int) -> Array:
        return to_declared(self._operands[index].type, self.buffer(index))


class _ArenaContext:
    def __init__(self, binding: Binding, operation: Operation[int], scratch_block: int) -> None:
        self._binding, self._operation, self._block = binding, operation, scratch_block
        self._used = 0
        self.steps: list[Callable[[], object]] = []

    def input(self, position: int = 0) -> Array:
        index = self._operation.inputs[position]
        if index is None:
            raise OpError(f"input {position} is omitted")
        return self._binding.buffer(index)

    def output(self, position: int = 0) -> Array:
        return self._binding.buffer(self._operation.outputs[position])

    def scratch(self, shape: int | Sequence[int], dtype: npt.DTypeLike = "float32") -> Array:
        shape = [shape] if isinstance(shape, int) else shape
        buffer = self._binding.take(self._block, self._used, shape, np.dtype(dtype))
        self._used += -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT
        return buffer

    def loops(self) -> ModuleType | None:
        loops = fused.LOADER.loaded()
        self._binding.awaits_loops |= loops is None
        return loops

    def call(self, function: Callable[..., object], *arguments: Any, **keywords: Any) -> None:
        self.steps.append(partial(function, *arguments, **keywords))
