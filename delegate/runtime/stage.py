"""A run of operations whose shapes all follow from the shapes of its inputs."""

import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from delegate.errors import OpError, blaming
from delegate.ir.dims import Dim, Symbolic, is_static
from delegate.ir.model import AcceleratorModel
from delegate.ir.numerics import Numerics
from delegate.ir.tensors import Array, Operand, format_shape
from delegate.kernels import fused
from delegate.kernels.context import Kernel, PrepareContext, Searches
from delegate.kernels.working import ALIGNMENT, to_working
from delegate.runtime.binding import Arena, Binding
from delegate.runtime.budget import Abandoned, Budget, OnOperation, given_up
from delegate.runtime.memory import MemoryPlan, lay_out
from delegate.runtime.storage import assign_storage

Shapes = tuple[tuple[int, ...], ...]

_BINDINGS_KEPT = 8


@dataclass
class _Workspace:
    """An arena that one run at a time uses, and its most recent bindings."""

    arena: Arena
    bindings: dict[Shapes, Binding] = field(default_factory=dict)


class Stage:
    """Prepared kernels and their memory plan. Concurrent runs take a workspace each.

    A block's room only ever grows, so memory is planned again only when something outgrows it.
    """

    def __init__(
        self,
        model: AcceleratorModel,
        numerics: Numerics,
        budget: Budget,
        abandoned: Abandoned = None,
        searches: Searches | None = None,
    ) -> None:
        self._model, self._numerics, self._budget = model, numerics, budget
        self._kernels: list[Kernel] = []
        for position, operation in enumerate(model.operations):
            if abandoned and abandoned():
                raise given_up()
            inputs, outputs = operation.operands(model.operands)
            prep = PrepareContext(inputs, outputs, numerics, searches)
            with blaming(position):
                self._kernels.append(operation.definition.kernel_for(prep))
        self._storage = assign_storage(model)
        scratch = [(step, step) for step in range(1, len(model.operations) + 1)]
        self._lifetimes = self._storage.lifetimes + scratch
        self._no_room = MemoryPlan([0] * len(self._lifetimes), [0] * len(self._lifetimes), 0)
        self._layout = self._no_room
        # Bindings keep this function. A bound method would make a reference cycle with the stage,
        # and a released model's arena would then wait for the garbage collector.
        self._constant = cache(partial(_working_constant, model))
        self._idle: list[_Workspace] = []
        self._lock = threading.Lock()
        self.memory_plans = 0

    @property
    def arena_bytes(self) -> int:
        return self._layout.size

    def reserve(self, shapes: Shapes) -> None:
        """Plans memory for inputs of these shapes, ahead of any run."""
        workspace = self._acquire()
        self._bound(workspace, shapes)
        self._idle.append(workspace)

    def run(
        self,
        inputs: Sequence[Array],
        capture: Collection[int] = (),
        abandoned: Abandoned = None,
        on_operation: OnOperation = None,
    ) -> tuple[list[Array], dict[int, Array]]:
        workspace = self._acquire()
        try:
            binding = self._bound(workspace, tuple([x.shape for x in inputs]))
            start = time.perf_counter()
            results = binding.run(inputs, capture, abandoned, on_operation)
            if binding.awaits_loops:
                fused.LOADER.count(time.perf_counter() - start)
            return results
        finally:
            self._idle.append(workspace)

    def _acquire(self) -> _Workspace:
        with self._lock:
            return self._idle.pop() if self._idle else _Workspace(Arena(self._layout, self._budget))

    def _bound(self, workspace: _Workspace, shapes: Shapes) -> Binding:
        binding = workspace.bindings.pop(shapes, None)
        if binding is None or (binding.awaits_loops and fused.LOADER.are_in_use):
            binding = self._bind(workspace, shapes)
        workspace.bindings[shapes] = binding
        if len(workspace.bindings) > _BINDINGS_KEPT:
            del workspace.bindings[next(iter(workspace.bindings))]
        return binding

    def _bind(self, workspace: _Workspace, shapes: Shapes) -> Binding:
        operands = self._at(shapes)
        while True:
            binding = Binding(
                self._model,
                operands,
                self._kernels,
                self._constant,
                self._storage,
                workspace.arena,
                self._numerics,
            )
            if binding.fits:
                return binding
            with self._lock:
                layout = self._layout
                rooms = list(map(max, binding.needs, layout.rooms))
                if rooms != layout.rooms:
                    layout = lay_out(rooms, self._lifetimes, ALIGNMENT)
                self._budget.check_arena(layout.size)
                # The old arena goes first, or the two would have to fit the budget together.
                del binding
                workspace.bindings.clear()
                workspace.arena = Arena(self._no_room, self._budget)
                workspace.arena = Arena(layout, self._budget)
                if layout is not self._layout:
                    self.memory_plans += 1
                self._layout = layout

    def _at(self, shapes: Shapes) -> list[Operand]:
        """Every operand with the shape that it has for these inputs, checked against the model."""
        model = self._model
        operands = model.at_shapes(shapes)
        sizes: dict[Symbolic, int] = {}
        for index, shape in zip(model.inputs, shapes, strict=True):
            check_dims(model.operands[index], shape, sizes)
            self._budget.check_tensor(operands[index])
        for position, operation in enumerate(model.operations):
            with blaming(position):
                for index in operation.outputs:
                    if not is_static(operands[index].shape):
                        raise OpError("the arithmetic that gives its shape overflows")
                    check_dims(model.operands[index], operands[index].expected_shape, sizes)
                    self._budget.check_tensor(operands[index])
        return operands


def _working_constant(model: AcceleratorModel, index: int) -> Array:
    operand = model.operands[index]
    return to_working(operand.type, operand.value)


def check_dims(declared: Operand, shape: tuple[int, ...], sizes: dict[Symbolic, int]) -> None:
    """Requires `shape` to fit the declared one, giving each symbol one value throughout."""

    def expected(dim: Dim, found: int) -> int:
        return sizes.setdefault(dim, found) if isinstance(dim, Symbolic) else dim

    pairs = zip(declared.shape, shape, strict=True)
    if len(shape) != declared.rank or any(found != expected(dim, found) for dim, found in pairs):
        raise OpError(f"a tensor declared as {declared.type} has the shape {format_shape(shape)}")
