"""What a check is given, and the ways in which it passes judgement."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from delegate.device.client import checked
from delegate.device.client.failures import DeadlineError, FatalError
from delegate.device.protocol import Device, Execution, Handle, Verdict
from delegate.errors import DeviceError, ResultCode
from delegate.ir.model import AcceleratorModel
from delegate.ir.tensors import Array, format_shape
from delegate.testing.contract.samples import Sample, samples

NO_ROOM = (ResultCode.OUT_OF_MEMORY, ResultCode.RESOURCE_EXHAUSTED_PERSISTENT)


class BreachError(Exception):
    """The device did what the contract rules out."""


class InapplicableError(Exception):
    """The device does not take what the check needs, as is its right."""


def require(condition: object, breach: str) -> None:
    if not condition:
        raise BreachError(breach)


@contextmanager
def failing(what: str, *codes: ResultCode) -> Iterator[None]:
    """The block must raise a DeviceError with one of the codes."""
    wanted = " or ".join(codes)
    try:
        yield
    except (FatalError, DeadlineError):  # their codes are the client's, and not the device's
        raise
    except DeviceError as error:
        require(error.code in codes, f"{what} must fail with {wanted}, but gave: {error}")
    else:
        raise BreachError(f"{what} must fail with {wanted}, but succeeded")


def naming(sample: Sample | None, message: str) -> str:
    """The message, with the model that it is about."""
    return message if sample is None or str(sample) in message else f"{sample}: {message}"


def are_amounts(record: object) -> bool:
    numbers = (value for value in vars(record).values() if not isinstance(value, str))
    return all(0 <= value < math.inf for value in numbers)


def require_sound(verdicts: Sequence[Verdict], sample: Sample) -> None:
    for verdict in verdicts:
        is_explained = all(reason.code and reason.message for reason in verdict.reasons)
        require(is_explained, f"a reason against {sample} lacks its code or its message")
        cost = verdict.cost
        require(not cost or are_amounts(cost), f"{cost} of {sample} is out of range")


def compare(what: str, got: Array, wanted: Array, tolerance: float = 0) -> None:
    given, declared = (f"{array.dtype}{format_shape(array.shape)}" for array in (got, wanted))
    require(given == declared, f"{what} is {given}, not {declared}")
    wrong = np.flatnonzero(~np.isclose(got, wanted, rtol=0, atol=tolerance))
    if wrong.size:
        raise BreachError(
            f"{what} is wrong in {wrong.size:,} of {got.size:,} elements: element {wrong[0]} is"
            f" {got.flat[wrong[0]]}, not {wanted.flat[wrong[0]]}"
        )


def compare_outputs(sample: Sample, outputs: Sequence[Array], values: Sequence[Array]) -> None:
    require(len(outputs) == 1, f"a model with one output gave {len(outputs)}")
    compare(f"the output of {sample}", outputs[0], values[2], sample.margin(2, values))


@dataclass
class DeviceUnderTest:
    device: Device
    found: Sample | None = None
    in_use: Sample | None = None
    """What the check took last, and so what a failure is about."""

    def samples(self) -> Iterator[Sample]:
        stated = self.device.info().tolerance
        for sample in samples():
            self.in_use = replace(sample, stated=stated)
            yield self.in_use
        self.in_use = None

    @property
    def sample(self) -> Sample:
        """The first sample that the device accepts."""
        self.found = self.found or next((s for s in self.samples() if self.accepts(s.model)), None)
        if self.found is None:
            raise InapplicableError("the device accepts none of the sample models")
        self.in_use = self.found
        return self.found

    def variant(self, what: str, **changes: Any) -> Sample:
        sample = replace(self.sample, **changes)
        if not self.accepts(sample.model):
            raise InapplicableError(f"the device does not accept {what}")
        return sample

    def accepts(self, model: AcceleratorModel, **options: Any) -> bool:
        """A query that fails and blames an operation refuses that, as it does for the planner."""
        try:
            return all(v.accepted for v in checked.verdicts(self.device, model, **options))
        except DeviceError as error:
            if error.code not in NO_ROOM and not error.operations:
                raise
            return False

    def run(
        self, handle: Handle, sample: Sample, seed: int = 0, rows: int | None = None, **options: Any
    ) -> Execution:
        """Runs a prepared sample, and checks its output."""
        values = sample.run(seed, rows)
        given = values[0].copy()
        execution = self.device.execute(handle, [given], **options)
        compare_outputs(sample, execution.outputs, values)
        compare("the input after a run", given, values[0])
        return execution


Check = Callable[[DeviceUnderTest], None]
