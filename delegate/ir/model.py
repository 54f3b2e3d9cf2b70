"""AcceleratorModel: the flat list of operations that a device is asked about and runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from delegate.errors import OpError, blaming
from delegate.ir.dims import Shape, is_static
from delegate.ir.insertion import Insertion, Purpose
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Operand, check_shape, format_shape

if TYPE_CHECKING:
    from delegate.ops.base import Op

_Tensor = TypeVar("_Tensor")


@dataclass(frozen=True, slots=True)
class Operation(Generic[_Tensor]):
    """One use of an op. None omits an input.

    In a model or a graph, inputs and outputs are indices of operands. In the builder they are its
    Values.
    """

    definition: Op
    inputs: tuple[_Tensor | None, ...]
    outputs: tuple[_Tensor, ...]
    inserted: Insertion | None = None
    """Why the operation was added, if it is not a source node's own work."""

    @property
    def op(self) -> str:
        """The op's name, such as "CONV_2D"."""
        return self.definition.op_name

    @property
    def attributes(self) -> dict[str, Any]:
        return self.definition.attributes()

    @property
    def reads(self) -> list[_Tensor]:
        """The inputs that are not omitted."""
        return [index for index in self.inputs if index is not None]

    def is_inserted_for(self, purpose: Purpose) -> bool:
        return self.inserted is not None and self.inserted.purpose is purpose

    def operands(
        self: Operation[int], table: Sequence[Operand]
    ) -> tuple[list[Operand | None], list[Operand]]:
        """The inputs and the outputs, looked up in `table`."""
        inputs = [None if index is None else table[index] for index in self.inputs]
        return inputs, [table[index] for index in self.outputs]


@dataclass(frozen=True, eq=False)
class AcceleratorModel:
    """Operations in execution order. Each operand is a constant, an input, or written once."""

    operands: tuple[Operand, ...]
    operations: tuple[Operation[int], ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def validate(self) -> None:
        """Raises ModelError unless the model is well formed.

        An op or a combination of types that has no kernel is well formed: devices refuse those.
        """
        for index, operand in enumerate(self.operands):
            try:
                _validate_operand(operand)
            except OpError as error:
                raise type(error)(f"operand {index}: {error}") from None
        written = {i for i, operand in enumerate(self.operands) if operand.data is not None}
        self._write(self.inputs, written)
        env = ShapeEnv()
        for position, operation in enumerate(self.operations):
            try:
                self._read(operation.reads, written)
                self._write(operation.outputs, written)
                self._check_shapes(position, operation, env)
            except OpError as error:
                raise type(error)(
                    f"operation {position} ({operation.op}): {error}", position
                ) from None
        self._read(self.outputs, written)

    def at_shapes(self, shapes: Sequence[Shape]) -> list[Operand]:
        """Every operand, with the shape that it has when the inputs have these."""
        operands = list(self.operands)
        for index, shape in zip(self.inputs, shapes, strict=True):
            check_shape(shape, operands[index].dtype)
            operands[index] = Operand(operands[index].type.with_shape(shape))
        env = ShapeEnv()
        for position, operation in enumerate(self.operations):
            inputs, outputs = operation.operands(operands)
            env.enter(position, outputs)
            with blaming(position):
                results = operation.definition.results(env, inputs, outputs)
            for index, result in zip(operation.outputs, results, strict=True):
                operands[index] = result
        return operands

    @staticmethod
    def _read(indices: Sequence[int], written: set[int]) -> None:
        for index in indices:
            if index not in written:
                raise OpError(f"operand {index} is read before it is written")

    def _write(self, indices: Sequence[int], written: set[int]) -> None:
        for index in indices:
            if not 0 <= index < len(self.operands):
                raise OpError(f"operand {index} does not exist")
            if index in written:
                raise OpError(f"operand {index} is written twice")
            written.add(index)

    def _check_shapes(self, position: int, operation: Operation[int], env: ShapeEnv) -> None:
        inputs, outputs = operation.operands(self.operands)
        if operation.definition.refusal(inputs, outputs):
            return
        env.enter(position, outputs)
        results = operation.definition.results(env, inputs, outputs)
        for declared, result in zip(outputs, results, strict=True):
            if declared.rank != result.rank or any(
                a != b and is_static((a, b))
                for a, b in zip(declared.shape, result.shape, strict=True)
            ):
                raise OpError(
                    f"an output is declared as {format_shape(declared.shape)},"
                    f" but the inputs give {format_shape(result.shape)}"
                )


def part_of(model: AcceleratorModel, positions: Sequence[int]) -> AcceleratorModel:
    """Those operations as a model. Each operand keeps its index.

    What they read from other operations becomes an input, and what others read an output.
    """
    chosen = set(positions)
    operations = tuple(model.operations[position] for position in positions)
    others = (op for position, op in enumerate(model.operations) if position not in chosen)
    needed = {*model.outputs, *(index for op in others for index in op.reads)}
    written = dict.fromkeys(index for op in operations for index in op.outputs)
    read = dict.fromkeys(index for op in operations for index in op.reads)
    inputs = tuple(i for i in read if i not in written and model.operands[i].data is None)
    outputs = tuple(index for index in written if index in needed)
    return AcceleratorModel(model.operands, operations, inputs, outputs)


def _validate_operand(operand: Operand) -> None:
    operand.type.validate()
    if (data := operand.data) is not None and (data.dtype, data.shape) != (
        operand.dtype,
        operand.shape,
    ):
        raise OpError(f"its data is {data.dtype}{format_shape(data.shape)}, not {operand.type}")
    if (planned := operand.planned_shape) is not None:
        if len(planned) != operand.rank:
            raise OpError(f"its planned shape {format_shape(planned)} does not fit {operand.type}")
        check_shape(planned, operand.dtype)
