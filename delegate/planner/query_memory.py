"""Remembers a device's answers within one planning, since a query may cost it a whole compile."""

from collections.abc import Callable, Hashable, Sequence

from delegate.device.client.constants import digest
from delegate.device.client.failures import LOST, TRANSIENT, FatalError
from delegate.device.protocol import Verdict
from delegate.errors import DeviceError, ResultCode
from delegate.ir.model import AcceleratorModel


class QueryMemory:
    def __init__(self) -> None:
        self._answers: dict[Hashable, Sequence[Verdict] | DeviceError] = {}
        self.are_acceptances_permanent = True
        """Whether the device has said so of every operation that it accepted."""

    def verdicts(
        self,
        model: AcceleratorModel,
        context: Hashable,
        ask: Callable[[AcceleratorModel], Sequence[Verdict]],
    ) -> Sequence[Verdict]:
        """`context` is all that an answer depends on besides the model."""
        key = context, _identity(model)
        answer = self._answers.get(key)
        if isinstance(answer, DeviceError):
            raise _copied(answer)
        if answer is not None:
            return answer
        try:
            verdicts = ask(model)
        except DeviceError as error:
            if _is_about_the_model(error):
                self._answers[key] = _copied(error)
            raise
        if any(verdict.accepted and not verdict.permanent for verdict in verdicts):
            self.are_acceptances_permanent = False
        self._answers[key] = verdicts
        return verdicts


def _identity(model: AcceleratorModel) -> Hashable:
    """Equal for models that a device cannot tell apart. It keeps no constant in memory."""
    operands = tuple(
        (x.type, x.name, x.planned_shape, None if x.data is None else digest(x.data))
        for x in model.operands
    )
    operations = tuple((op.definition, op.inputs, op.outputs) for op in model.operations)
    return operands, operations, model.inputs, model.outputs


def _is_about_the_model(error: DeviceError) -> bool:
    """Whether planning goes on after the failure, and so may come to the same question."""
    if isinstance(error, FatalError) or error.code in (*LOST, *TRANSIENT):
        return False
    return bool(error.operations) or error.code == ResultCode.OUT_OF_MEMORY


def _copied(error: DeviceError) -> DeviceError:
    """Without the traceback, which would keep the model in memory."""
    return DeviceError(error.code, error.message, operations=error.operations)
