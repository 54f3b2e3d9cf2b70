"""A prepared AcceleratorModel: constants folded, cut into stages where shapes depend on data."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from delegate.errors import DeviceError, OpError, TooLargeError, blaming
from delegate.ir.dims import Symbolic, is_static, static
from delegate.ir.model import AcceleratorModel, Operation
from delegate.ir.numerics import Numerics, Rounding
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Array, Operand
from delegate.kernels.context import Searches
from delegate.runtime.budget import DEFAULT_BUDGET, Abandoned, Budget, OnOperation, given_up
from delegate.runtime.half import rounded_sources, to_half
from delegate.runtime.single import LateStage, evaluate
from delegate.runtime.sizing import Shapes, check_dims
from delegate.runtime.stacking import stacked
from delegate.runtime.stage import Stage

_SHORTEST_DIRECT_ROW = 1024 if np.lib.NumpyVersion(np.__version__) >= "2.3.0" else 8192
"""A ufunc that broadcasts shorter rows copies them to a buffer first. NumPy's default is 8,192.

Before 2.3, a sum is pairwise only within one buffer, so a shorter one would cost it accuracy."""
_FEWEST_STACKED = 16


@dataclass(frozen=True)
class _PreparedOperation:
    """A stage, and how its operands and operations are numbered in the whole model."""

    stage: Stage | LateStage
    positions: Sequence[int]
    local: dict[int, int]
    inputs: Sequence[int]
    outputs: Sequence[int]


class Program:
    """Runs a valid model at any shapes that it allows. Safe to share between threads.

    Errors are OpErrors, with the position of the operation at fault where there is one.
    `Numerics` explains `rounding` and `half`. Preparing and running stop between operations, with a
    DeviceError, once their `abandoned` turns true.
    """

    def __init__(
        self,
        model: AcceleratorModel,
        *,
        rounding: Rounding = "reference",
        half: bool = False,
        budget: Budget = DEFAULT_BUDGET,
        abandoned: Abandoned = None,
        searches: Searches | None = None,
    ) -> None:
        self.searches = {} if searches is None else searches
        """With those of an equal program, one is prepared sooner."""
        self._model, self._numerics, self._budget = model, Numerics(rounding, half), budget
        self._operands = list(model.operands)
        self._checked: object = None
        self._one_batch = threading.Lock()
        """Runs one batch at a time: two threads of short NumPy calls would fight over the GIL."""
        self._stack: tuple[object, tuple[Program, int] | None] = None, None
        """The latest shapes of `run_many`, and for them a stacked program and its batch size."""
        rounded = rounded_sources(model) if half else set()
        self._rounded_inputs = rounded.intersection(model.inputs)
        with np.errstate(all="ignore"):
            for index in rounded - self._rounded_inputs:
                operand = self._operands[index]
                self._operands[index] = replace(operand, data=to_half(operand.value))
            remaining = self._fold(abandoned)
            last_use = {
                i: position for position in remaining for i in model.operations[position].reads
            }
            last_use.update(dict.fromkeys(model.outputs, len(model.operations)))
            self._parts = [
                self._part(group, late, last_use, abandoned)
                for group, late in self._groups(remaining)
            ]
        self._constant_outputs = {
            i: data for i in model.outputs if (data := self._operands[i].data) is not None
        }

    @property
    def memory_plans(self) -> int:
        """How many times memory has been laid out."""
        return sum([part.stage.memory_plans for part in self._parts])

    @property
    def arena_bytes(self) -> int:
        """The working memory that one run uses, in working types and with scratch."""
        return sum(part.stage.arena_bytes for part in self._parts)

    def run(
        self,
        inputs: Sequence[Array],
        capture: Collection[int] = (),
        abandoned: Abandoned = None,
        on_operation: OnOperation = None,
    ) -> tuple[list[Array], dict[int, Array]]:
        """The outputs, and the operands listed in `capture`, in their declared types."""
        self.check(inputs, capture)
        values = dict(zip(self._model.inputs, inputs, strict=True))
        captured = {}
        for index in capture:
            if (data := values.get(index, self._operands[index].data)) is not None:
                captured[index] = data.copy()
        with np.errstate(all="ignore"):
            np.setbufsize(_SHORTEST_DIRECT_ROW)  # until the `with` ends
            for index in self._rounded_inputs:
                values[index] = to_half(values[index])
            kept = 0
            for part in self._parts:
                wanted = {part.local[i] for i in capture if i in part.local} if capture else ()
                try:
                    results, seen = part.stage.run(
                        [values[i] for i in part.inputs],
                        wanted,
                        abandoned,
                        on_operation and partial(_tell, on_operation, part.positions),
                    )
                except OpError as error:
                    raise _renumbered(error, part.positions) from None
                values.update(zip(part.outputs, results, strict=True))
                if part is not self._parts[-1]:
                    kept += sum([array.nbytes for array in (*results, *seen.values())])
                    self._budget.check_arena(kept)
                if seen:
                    captured.update(
                        {i: seen[part.local[i]] for i in capture if part.local.get(i) in seen}
                    )
        constants = self._constant_outputs
        outputs = [
            constants[i].copy() if i in constants else values[i] for i in self._model.outputs
        ]
        return outputs, captured

    def run_many(
        self, runs: Sequence[Sequence[Array]], abandoned: Abandoned = None
    ) -> list[list[Array]]:
        """The outputs of each run, as `run` gives them."""
        for inputs in runs:
            self.check(inputs)
        with self._one_batch:
            return self._run_many(runs, abandoned)

    def _run_many(self, runs: Sequence[Sequence[Array]], abandoned: Abandoned) -> list[list[Array]]:
        results: list[list[Array]] = []
        shapes = {tuple([x.shape for x in inputs]) for inputs in runs}
        can_stack = len(runs) >= _FEWEST_STACKED and len(shapes) == 1
        if can_stack and (stack := self._stacked(*shapes)):
            program, count = stack
            for start in range(0, len(runs) - count + 1, count):
                columns = zip(*runs[start : start + count], strict=True)
                outputs, _ = program.run(list(map(np.concatenate, columns)), (), abandoned)
                results += ([y[row : row + 1] for y in outputs] for row in range(count))
        return results + [self.run(inputs, (), abandoned)[0] for inputs in runs[len(results) :]]

    def _stacked(self, shapes: Shapes) -> tuple["Program", int] | None:
        known, stack = self._stack
        if known != shapes:
            stack = None
            with suppress(OpError, DeviceError):  # the budget may have room for one sample alone
                if found := stacked(self._model, shapes):
                    model, count = found
                    rounding, half = self._numerics.rounding, self._numerics.half
                    program = Program(
                        model,
                        rounding=rounding,
                        half=half,
                        budget=self._budget,
                        searches=self.searches,
                    )
                    stack = program, count
            self._stack = shapes, stack
        return stack

    def check(self, inputs: Sequence[Array], capture: Collection[int] = ()) -> None:
        """Raises OpError unless these suit the model's declarations."""
        types = [(values.dtype, values.shape) for values in inputs]
        if capture or types != self._checked:
            check_inputs(self._model, inputs, capture)
            self._checked = types

    def _fold(self, abandoned: Abandoned) -> list[int]:
        """Computes what depends on constants alone. Returns the other operations' positions."""
        remaining = []
        kept = 0
        for position, operation in enumerate(self._model.operations):
            if abandoned and abandoned():
                raise given_up()
            inputs, outputs = operation.operands(self._operands)
            with blaming(position):
                if refusal := operation.definition.refusal(inputs, outputs):
                    raise OpError(refusal)
                if any(operand and operand.data is None for operand in inputs):
                    remaining.append(position)
                    continue
                results = evaluate(
                    operation.definition, inputs, outputs, self._numerics, self._budget
                )
                size = sum(data.nbytes for data in results)
                kept += size
                self._budget.check_arena(kept)
                self._budget.charge(self, size)
            for index, operand, data in zip(operation.outputs, outputs, results, strict=True):
                self._operands[index] = Operand.constant(data, operand.type.quantization)
        return remaining

    def _groups(self, positions: list[int]) -> Iterator[tuple[list[int], bool]]:
        """Cuts the operations into stages, and says of each whether it is late.

        An operation is *late* if its shapes or its kernel depend on values that only a run gives.
        It is a stage of its own.
        """
        group: list[int] = []
        traced: dict[int, Operand] = {}  # values that follow from the shapes within this stage
        env = ShapeEnv()
        for position in positions:
            operation = self._model.operations[position]
            op = operation.definition
            declared, outputs = operation.operands(self._operands)
            inputs = [
                operand if index is None else traced.get(index, operand)
                for index, operand in zip(operation.inputs, declared, strict=True)
            ]
            env.enter(position, outputs)
            unknowns = len(env.origins)
            with blaming(position):
                results = op.results(env, inputs, outputs)
            needed = [declared[i] for i in op.parameters if i < len(inputs)]
            needed += [inputs[i] for i in op.shape_inputs if i < len(inputs)]
            if len(env.origins) > unknowns or any(o and o.data is None for o in needed):
                if group:
                    yield group, False
                yield [position], True
                group, traced = [], {}
            else:
                group.append(position)
                for index, result in zip(operation.outputs, results, strict=True):
                    if result.data is not None:
                        traced[index] = result
        if group:
            yield group, False

    def _part(
        self, positions: list[int], late: bool, last_use: dict[int, int], abandoned: Abandoned
    ) -> _PreparedOperation:
        operations = [self._model.operations[position] for position in positions]
        written = {index: None for operation in operations for index in operation.outputs}
        read = {index: None for operation in operations for index in operation.reads}
        local = {index: new for new, index in enumerate(read | written)}
        inputs = [i for i in read if i not in written and self._operands[i].data is None]
        outputs = [i for i in written if last_use.get(i, 0) > positions[-1]]
        model = AcceleratorModel(
            tuple(self._operands[index] for index in local),
            tuple(_relabelled(operation, local) for operation in operations),
            tuple(local[i] for i in inputs),
            tuple(local[i] for i in outputs),
        )
        try:
            stage = (
                LateStage(model, self._numerics, self._budget)
                if late
                else _reserved(
                    Stage(model, self._numerics, self._budget, abandoned, self.searches), model
                )
            )
        except OpError as error:
            raise _renumbered(error, positions) from None
        return _PreparedOperation(stage, positions, local, inputs, outputs)


def check_inputs(
    model: AcceleratorModel, inputs: Sequence[Array], capture: Collection[int]
) -> None:
    if not all(0 <= index < len(model.operands) for index in capture):
        raise OpError("an operand to capture does not exist")
    if len(inputs) != len(model.inputs):
        raise OpError(f"the model takes {len(model.inputs)} inputs, not {len(inputs)}")
    sizes: dict[Symbolic, int] = {}
    for index, values in zip(model.inputs, inputs, strict=True):
        declared = model.operands[index]
        if values.dtype != declared.dtype:
            raise OpError(f"an input declared as {declared.type} is {values.dtype}")
        if values.shape != declared.shape:
            check_dims(declared, values.shape, sizes)


def _reserved(stage: Stage, model: AcceleratorModel) -> Stage:
    """The stage with its memory planned, if its inputs' shapes are known or planned."""
    inputs = [model.operands[index] for index in model.inputs]
    if all(is_static(operand.shape) for operand in inputs):
        stage.reserve(tuple(static(operand.shape) for operand in inputs))
    elif all(operand.planned_shape or is_static(operand.shape) for operand in inputs):
        try:
            stage.reserve(tuple(operand.expected_shape for operand in inputs))
        except TooLargeError:
            raise
        except OpError:
            pass  # planned shapes are a hint; the shapes of a real run are checked when it comes
    return stage


def _relabelled(operation: Operation[int], local: dict[int, int]) -> Operation[int]:
    inputs = tuple(None if index is None else local[index] for index in operation.inputs)
    return replace(operation, inputs=inputs, outputs=tuple(local[i] for i in operation.outputs))


def _tell(on_operation: Callable[[int], None], positions: Sequence[int], local: int) -> None:
    on_operation(positions[local])


def _renumbered(error: OpError, positions: Sequence[int]) -> OpError:
    return type(error)(str(error), None if error.operation is None else positions[error.operation])
