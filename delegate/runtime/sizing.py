"""Gives a model's operands their shapes for one run, and checks those against the model."""

from collections.abc import Hashable, Sequence

from delegate.errors import OpError, blaming
from delegate.ir.dims import Dim, Symbolic, is_static
from delegate.ir.model import AcceleratorModel
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Operand, check_shape, format_shape
from delegate.ops.base import MOST_TRACED
from delegate.runtime.budget import Budget

Shapes = tuple[tuple[int, ...], ...]


class Sizer:
    """Applies the shape rule of only the first of some operations that are alike.

    A decoder has a new shape for each token, and all its layers have the same few operations.
    """

    def __init__(self, model: AcceleratorModel, budget: Budget, *, allows_unknown: bool) -> None:
        """`allows_unknown` lets a dim depend on data."""
        self._model, self._budget, self._allows_unknown = model, budget, allows_unknown
        has_one_shape = all(is_static(model.operands[index].shape) for index in model.inputs)
        firsts = range(len(model.operations)) if has_one_shape else _firsts_alike(model)
        self._positions = sorted(set(firsts))
        self._stand_ins = list(range(len(model.operands)))
        """For each operand, the one that is worked out in its place."""
        for operation, first in zip(model.operations, firsts, strict=True):
            for index, same in zip(operation.outputs, model.operations[first].outputs, strict=True):
                self._stand_ins[index] = same

    def at(self, shapes: Shapes) -> list[Operand]:
        """Every operand."""
        model, env, stand_ins = self._model, ShapeEnv(), self._stand_ins
        operands = list(model.operands)
        sizes: dict[Symbolic, int] = {}

        def settle(index: int, operand: Operand) -> None:
            operands[index] = operand
            if is_static(operand.shape):
                check_dims(model.operands[index], operand.expected_shape, sizes)
                self._budget.check_tensor(operand)
            elif not self._allows_unknown:
                raise OpError("the arithmetic that gives its shape overflows")

        for index, shape in zip(model.inputs, shapes, strict=True):
            check_shape(shape, operands[index].dtype)
            settle(index, Operand(operands[index].type.with_shape(shape)))
        for position in self._positions:
            operation = model.operations[position]
            inputs = [None if i is None else operands[stand_ins[i]] for i in operation.inputs]
            outputs = [operands[index] for index in operation.outputs]
            env.enter(position, outputs)
            with blaming(position):
                results = operation.definition.results(env, inputs, outputs)
                for index, result in zip(operation.outputs, results, strict=True):
                    settle(index, result)
        return [operands[index] for index in stand_ins]


def _firsts_alike(model: AcceleratorModel) -> Sequence[int]:
    """For each operation, the first whose shape rule is sure to get the same arguments.

    Tensors of one declared type have one shape, which `Sizer.at` checks. But the values of indices
    count too, so those are alike only if they are computed alike.
    """
    numbers: dict[Hashable, int] = {}

    def number(key: Hashable) -> int:
        return numbers.setdefault(key, len(numbers))

    def of_a_given(index: int, x: Operand) -> int:
        if x.data is None:
            return number(x.type)
        if x.data.size <= MOST_TRACED:
            return number((x.type, x.data.tobytes()))
        return number(("indices", index) if _holds_indices(x) else ("weights", x.type))

    kinds: dict[int | None, int] = {None: -1}
    first_of: dict[Hashable, int] = {}
    firsts = []
    for position, operation in enumerate(model.operations):
        for index in operation.reads:
            if index not in kinds:
                kinds[index] = of_a_given(index, model.operands[index])
        outputs = [model.operands[index] for index in operation.outputs]
        arguments = tuple(kinds[index] for index in operation.inputs)
        form = operation.definition, arguments, tuple(number(y.type) for y in outputs)
        first = first_of.setdefault(form, position)
        firsts.append(first)
        for place, (index, y) in enumerate(zip(operation.outputs, outputs, strict=True)):
            kinds[index] = number(("computed", first, place) if _holds_indices(y) else y.type)
    return firsts


def _holds_indices(x: Operand) -> bool:
    return x.type.kind in ("int32", "int64") and x.type.quantization is None


def check_dims(declared: Operand, shape: tuple[int, ...], sizes: dict[Symbolic, int]) -> None:
    """Requires `shape` to fit the declared one, giving each symbol one value throughout."""

    def expected(dim: Dim, found: int) -> int:
        return sizes.setdefault(dim, found) if isinstance(dim, Symbolic) else dim

    pairs = zip(declared.shape, shape, strict=True)
    if len(shape) != declared.rank or any(found != expected(dim, found) for dim, found in pairs):
        raise OpError(f"a tensor declared as {declared.type} has the shape {format_shape(shape)}")
