"""Runs one op whose constants or output shapes are known only once its inputs are at hand."""

from collections.abc import Collection, Sequence

import numpy as np

from delegate.errors import blaming
from delegate.ir.dims import Symbolic, is_static
from delegate.ir.model import AcceleratorModel, Operation
from delegate.ir.numerics import REFERENCE, Numerics
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Array, Operand
from delegate.kernels.plain import as_arrays
from delegate.ops.base import Inputs, Op
from delegate.runtime.budget import DEFAULT_BUDGET, Abandoned, Budget, OnOperation, given_up
from delegate.runtime.half import is_rounded_result, round_in_place
from delegate.runtime.sizing import check_dims
from delegate.runtime.stage import Stage


def evaluate(
    op: Op,
    inputs: Inputs,
    declared: Sequence[Operand],
    numerics: Numerics = REFERENCE,
    budget: Budget = DEFAULT_BUDGET,
) -> list[Array]:
    """The outputs of `op` on inputs that are all constants."""
    with np.errstate(all="ignore"):
        specialized = _Specialized(op, inputs, declared, range(len(inputs)), numerics, budget)
        return specialized.run([operand.value if operand else None for operand in inputs])


class LateStage:
    """A model of one operation, prepared again whenever the values that it depends on change."""

    memory_plans = 0
    arena_bytes = 0

    def __init__(self, model: AcceleratorModel, numerics: Numerics, budget: Budget) -> None:
        self._model, self._numerics, self._budget = model, numerics, budget
        (self._operation,) = model.operations
        op = self._operation.definition
        self._fixed = [
            position
            for position in (*op.shape_inputs, *op.parameters)
            if position < len(self._operation.inputs)
            and self._operation.inputs[position] in model.inputs
        ]
        self._latest: tuple[object, _Specialized] | None = None

    def run(
        self,
        inputs: Sequence[Array],
        capture: Collection[int] = (),
        abandoned: Abandoned = None,
        on_operation: OnOperation = None,
    ) -> tuple[list[Array], dict[int, Array]]:
        if abandoned and abandoned():
            raise given_up()
        model, operation = self._model, self._operation
        operands = list(model.operands)
        for index, values in zip(model.inputs, inputs, strict=True):
            operands[index] = Operand.constant(values, operands[index].type.quantization)
        given, declared = operation.operands(operands)
        arrays = [operand.value if operand else None for operand in given]
        key = ([x.shape for x in inputs], [np.asarray(arrays[i]).tobytes() for i in self._fixed])
        with blaming(0):
            latest = self._latest
            if latest is None or latest[0] != key:
                latest = (key, self._specialize(given, declared))
                self._latest = latest
            results = dict(zip(operation.outputs, latest[1].run(arrays), strict=True))
            sizes: dict[Symbolic, int] = {}
            for index, values in (*zip(model.inputs, inputs, strict=True), *results.items()):
                check_dims(model.operands[index], values.shape, sizes)
        if on_operation:
            on_operation(0)
        outputs = [results[i] for i in model.outputs]
        captured = {i: results[i].copy() for i in results if i in capture}
        return outputs, captured

    def _specialize(self, given: Inputs, declared: Sequence[Operand]) -> "_Specialized":
        inputs = list(given)
        # The caller may change its arrays later, so those that a kernel keeps are copied.
        for position in self._fixed:
            if operand := inputs[position]:
                inputs[position] = Operand.constant(operand.value.copy(), operand.type.quantization)
        constants = [
            position
            for position, index in enumerate(self._operation.inputs)
            if index not in self._model.inputs
        ]
        op = self._operation.definition
        fixed = constants + self._fixed
        return _Specialized(op, inputs, declared, fixed, self._numerics, self._budget)


class _Specialized:
    """An op, prepared for its inputs' shapes and for the values of those that are `fixed`."""

    def __init__(
        self,
        op: Op,
        inputs: Inputs,
        declared: Sequence[Operand],
        fixed: Collection[int],
        numerics: Numerics,
        budget: Budget,
    ) -> None:
        self._op, self._declared, self._half, self._budget = op, declared, numerics.half, budget
        inputs = [
            Operand(operand.type) if operand and i not in fixed else operand  # drops its values
            for i, operand in enumerate(inputs)
        ]
        env = ShapeEnv()
        env.enter(0, declared)
        outputs = [Operand(result.type) for result in op.results(env, inputs, declared)]
        self._fed = tuple(i for i, operand in enumerate(inputs) if operand and i not in fixed)
        self._stage = None
        if all(is_static(operand.shape) for operand in outputs):
            written = tuple(range(len(inputs), len(inputs) + len(outputs)))
            reads = tuple(i if operand else None for i, operand in enumerate(inputs))
            operation = Operation(op, reads, written)
            unused = Operand.constant(np.zeros(0))
            operands = (*(operand or unused for operand in inputs), *outputs)
            self._stage = Stage(
                AcceleratorModel(operands, (operation,), self._fed, written), numerics, budget
            )

    def run(self, arrays: Sequence[Array | None]) -> list[Array]:
        if self._stage:
            return self._stage.run([np.asarray(arrays[i]) for i in self._fed])[0]
        results = as_arrays(self._op.compute(*arrays))  # only computing it tells its shapes
        results = [
            np.array(r, o.dtype, order="C") for r, o in zip(results, self._declared, strict=True)
        ]
        for position, operand in enumerate(self._declared):
            self._budget.check_tensor(Operand.constant(results[position]))
            if self._half and is_rounded_result(self._op, position, operand):
                round_in_place(results[position])
        return results
