"""A run of operations whose shapes all follow from the shapes of its inputs."""

import threading
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from delegate.errors import blaming
from delegate.ir.model import AcceleratorModel
from delegate.ir.numerics import Numerics
from delegate.ir.tensors import Array
from delegate.kernels import fused
from delegate.kernels.context import Kernel, PrepareContext, Searches
from delegate.kernels.working import ALIGNMENT, to_working
from delegate.runtime.binding import Arena, Binding
from delegate.runtime.budget import Abandoned, Budget, OnOperation, given_up
from delegate.runtime.memory import MemoryPlan, lay_out
from delegate.runtime.sizing import Shapes, Sizer
from delegate.runtime.storage import assign_storage

_BINDINGS_KEPT = 8
_DOUBLED_BYTES = 2**20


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
        self._sizer = Sizer(model, budget, allows_unknown=False)
        self._storage = assign_storage(model)
        scratch = [(step, step) for step in range(1, len(model.operations) + 1)]
        self._lifetimes = self._storage.lifetimes + scratch
        self._no_room = MemoryPlan([0] * len(self._lifetimes), [0] * len(self._lifetimes), 0)
        self._layout = self._no_room
        self._grown: set[int] = set()
        """The blocks that have outgrown the room that they were first given."""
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
            shapes = tuple([x.shape for x in inputs])
            binding = self._bound(workspace, shapes)
            if binding.large_edges:  # for this run alone
                binding = self._bind(workspace, shapes, binding.outside_the_arena(inputs))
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
            binding = self._bind(workspace, shapes, {})
        workspace.bindings[shapes] = binding
        if len(workspace.bindings) > _BINDINGS_KEPT:
            del workspace.bindings[next(iter(workspace.bindings))]
        return binding

    def _bind(self, workspace: _Workspace, shapes: Shapes, outside: Mapping[int, Array]) -> Binding:
        operands = self._sizer.at(shapes)
        while True:
            binding = Binding(
                self._model,
                operands,
                self._kernels,
                self._constant,
                self._storage,
                workspace.arena,
                self._numerics,
                next(reversed(workspace.bindings.values()), None),
                outside,
            )
            if binding.fits:
                return binding
            with self._lock:
                layout = self._layout_for(binding.needs)
                self._budget.check_arena(layout.size)
                # The old arena goes first, or the two would have to fit the budget together.
                del binding
                workspace.bindings.clear()
                workspace.arena = Arena(self._no_room, self._budget)
                workspace.arena = Arena(layout, self._budget)
                if layout is not self._layout:
                    self.memory_plans += 1
                self._layout = layout

    def _layout_for(self, needs: Sequence[int]) -> MemoryPlan:
        """A block that keeps growing by a little, as a decoder's cache does, gets room to spare."""
        rooms = self._layout.rooms
        grown = {block for block, need in enumerate(needs) if need > rooms[block]}
        if not grown:
            return self._layout
        exact = list(map(max, needs, rooms))
        ample = exact.copy()
        for block in grown & self._grown:
            ample[block] = max(needs[block], rooms[block] + _spare_bytes(rooms[block]))
        self._grown |= {block for block in grown if rooms[block]}
        layout = lay_out(ample, self._lifetimes, ALIGNMENT)
        if ample != exact and not self._budget.is_ample_for(layout.size):
            return lay_out(exact, self._lifetimes, ALIGNMENT)
        return layout


def _spare_bytes(room: int) -> int:
    return max(min(room, _DOUBLED_BYTES), room // 4)


def _working_constant(model: AcceleratorModel, index: int) -> Array:
    operand = model.operands[index]
    return to_working(operand.type, operand.value)
