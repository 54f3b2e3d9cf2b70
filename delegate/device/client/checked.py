"""Checks every answer of a device, whoever wrote it, before anything relies on it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, cast, get_args

from delegate.device.client.failures import FatalError
from delegate.device.protocol import (
    Compilation,
    CompilingDevice,
    Device,
    DeviceInfo,
    Execution,
    FileFormat,
    FloatPrecision,
    Reason,
    Rounding,
    Scalar,
    Signedness,
    Verdict,
    as_offered,
)
from delegate.device.tolerance import tolerance_problem
from delegate.errors import DeviceError, OpError, ResultCode
from delegate.ir.dims import Symbolic
from delegate.ir.model import AcceleratorModel
from delegate.ir.tensors import Array, format_shape
from delegate.runtime.sizing import check_dims
from delegate.text import counted, quoted

_TRAITS = {
    "signedness": Signedness,
    "signedness16": Signedness,
    "float_precision": FloatPrecision,
    "file_format": FileFormat,
    "rounding": Rounding,
}
_REASON_FIELDS: dict[str, Any] = {
    "code": str,
    "message": str,
    "quantity": str,
    "found": Scalar | None,
    "minimum": int | float | None,
    "maximum": int | float | None,
    "multiple_of": int | float | None,
    "same_as": str,
}


def malformed(what: str) -> DeviceError:
    return FatalError(ResultCode.BAD_DATA, f"the device's answer is malformed: {what}")


def info(device: Device) -> DeviceInfo:
    answer: object = device.info()
    if not isinstance(answer, DeviceInfo):
        raise malformed(f"info gave a {type(answer).__name__}, not a DeviceInfo")
    for trait, known in _TRAITS.items():
        if getattr(answer, trait) not in get_args(known):
            raise malformed(f"{quoted(getattr(answer, trait))} is not a kind of {trait}")
    if problem := tolerance_problem(answer.tolerance):
        raise malformed(problem)
    return as_offered(answer, device)


def verdicts(device: Device, model: AcceleratorModel, **options: Any) -> Sequence[Verdict]:
    answer = device.supported_operations(model, **options)
    return _checked_verdicts("supported_operations", answer, len(model.operations))


def host_verdicts(device: Device, model: AcceleratorModel) -> Sequence[Verdict]:
    answer = cast(CompilingDevice, device).host_operations(model)
    return _checked_verdicts("host_operations", answer, len(model.operations))


def compilation(device: Device, content: bytes, operators: int, **options: Any) -> Compilation:
    """`operators` is how many the file has."""
    answer: object = cast(CompilingDevice, device).compile(content, **options)
    if not isinstance(answer, Compilation):
        raise malformed(f"compile gave a {type(answer).__name__}, not a Compilation")
    _checked_verdicts("compile", answer.verdicts, operators)
    for name in ("file_bytes", "sram_bytes", "flash_bytes", "dram_bytes", "arena_bytes"):
        size = getattr(answer, name)
        if not isinstance(size, int) or size < 0:
            raise malformed(f"a Compilation's {name} is not a number of bytes")
    if len(answer.results) not in (0, len(options.get("samples", ()))):
        raise malformed("a Compilation has results, but not one for each sample")
    return answer


def _checked_verdicts(method: str, answer: object, count: int) -> Sequence[Verdict]:
    if not isinstance(answer, Sequence) or not all(map(_is_verdict, answer)):
        raise malformed(f"{method} did not give a list of Verdicts, each with Reasons")
    if len(answer) != count:
        raise malformed(f"{counted(len(answer), 'verdict')} for {counted(count, 'operation')}")
    for verdict in answer:
        for reason in (*verdict.reasons, *verdict.costly):
            _check_reason(reason)
    return answer


def _check_reason(reason: Reason) -> None:
    for name, expected in _REASON_FIELDS.items():
        value = getattr(reason, name)
        if not isinstance(value, expected):
            raise malformed(f"a Reason's {name} is a {type(value).__name__}")
    if not all(isinstance(value, Scalar) for value in reason.allowed):
        raise malformed("a Reason's allowed values are not all numbers, flags or strings")


class Prepared:
    """A model that is prepared on a device."""

    def __init__(self, device: Device, model: AcceleratorModel, **options: Any) -> None:
        self._device, self._model = device, model
        self.handle = device.prepare(model, **options)
        self._checked: object = None

    def execute(
        self, inputs: Sequence[Array], capture: Sequence[int] = (), **options: Any
    ) -> Execution:
        if capture:
            options["capture"] = capture
        return self._checked_answer(
            self._device.execute(self.handle, inputs, **options), inputs, capture
        )

    def execute_many(self, runs: Sequence[Sequence[Array]], **options: Any) -> list[Execution]:
        device: Any = self._device
        answers = device.execute_many(self.handle, runs, **options)
        if not isinstance(answers, Sequence) or len(answers) != len(runs):
            raise malformed("execute_many did not give an Execution for each run")
        return [self._checked_answer(*pair, ()) for pair in zip(answers, runs, strict=True)]

    def _checked_answer(
        self, answer: object, inputs: Sequence[Array], capture: Sequence[int]
    ) -> Execution:
        if not isinstance(answer, Execution):
            raise malformed(f"execute gave a {type(answer).__name__}, not an Execution")
        try:
            types = [(array.dtype, array.shape) for array in (*inputs, *answer.outputs)]
        except (AttributeError, TypeError):
            raise malformed("the outputs are not a list of arrays") from None
        if types != self._checked:
            self._check(inputs, answer.outputs)
            self._checked = types
        if capture:
            self._check_captured(capture, answer.captured)
        return answer

    def _check_captured(self, capture: Sequence[int], captured: object) -> None:
        for index in capture:
            array = captured.get(index) if isinstance(captured, Mapping) else None
            if array is None or getattr(array, "dtype", "") != self._model.operands[index].dtype:
                raise malformed(f"operand {index} was not captured in its declared type")

    def _check(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        model = self._model
        if len(outputs) != len(model.outputs):
            raise malformed(
                f"{counted(len(outputs), 'output')} from a model with {len(model.outputs)}"
            )
        sizes: dict[Symbolic, int] = {}
        for index, array in zip(model.inputs + model.outputs, (*inputs, *outputs), strict=True):
            declared = model.operands[index]
            with suppress(OpError):
                check_dims(declared, array.shape, sizes)
                if array.dtype == declared.dtype:
                    continue
            raise malformed(
                f"a tensor declared as {declared.type} is {array.dtype}{format_shape(array.shape)}"
            )


def _is_verdict(verdict: object) -> bool:
    return isinstance(verdict, Verdict) and all(
        isinstance(reason, Reason) for reason in (*verdict.reasons, *verdict.costly)
    )
