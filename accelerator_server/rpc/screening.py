"""Keeps operations that the server does not understand from reaching a driver.

One with an unknown attribute still bears its op's name, and a driver would take it for that op.
"""

from collections.abc import Callable, Sequence

from delegate.device.protocol import Reason, Verdict
from delegate.errors import DeviceError, ResultCode
from delegate.ir.model import AcceleratorModel, part_of
from delegate.ops.base import UnknownOp


def screened_verdicts(
    model: AcceleratorModel, ask: Callable[[AcceleratorModel], Sequence[Verdict]]
) -> Sequence[Verdict]:
    """Refuses the unknown operations, and asks about the others."""
    problems = _problems(model)
    if not problems:
        return ask(model)
    known = [position for position in range(len(model.operations)) if position not in problems]
    try:
        verdicts = list(ask(part_of(model, known))) if known else []
    except DeviceError as error:
        error.operations = tuple(known[i] for i in error.operations if 0 <= i < len(known))
        raise
    for position, problem in problems.items():
        verdicts.insert(position, Verdict([Reason("no_kernel", problem)]))
    return verdicts


def require_known_operations(model: AcceleratorModel) -> None:
    for position, problem in _problems(model).items():
        message = f"operation {position} ({model.operations[position].op}): {problem}"
        raise DeviceError(ResultCode.BAD_DATA, message, operations=[position])


def _problems(model: AcceleratorModel) -> dict[int, str]:
    return {
        position: operation.definition.problem
        for position, operation in enumerate(model.operations)
        if isinstance(operation.definition, UnknownOp)
    }
