"""Runs a case on the device, and says how it fails there."""

from dataclasses import dataclass, field

import numpy as np

from delegate.device.tolerance import allowed_error
from delegate.errors import DeviceError, ResultCode
from delegate.ir.tensors import Array
from delegate.reports.comparing.comparison import compare
from delegate.reports.comparing.tolerances import FLOAT32
from delegate.reports.shrinking.case import Case
from delegate.session.delegate import Delegate, link_of
from delegate.session.session import Session

WRONG = "a wrong value"
_GONE = (ResultCode.DEAD_OBJECT, ResultCode.UNAVAILABLE_DEVICE)
_RESTART_SECONDS = 30


@dataclass(frozen=True)
class Failure:
    """Equal ones are failures in the same way."""

    kind: str
    op: str | None = None
    """Of the node that diverges, if one does."""
    suspects: tuple[int, ...] = field(default=(), compare=False)
    """The positions of the steps that it points to."""

    def __str__(self) -> str:
        return f"{self.kind} in {self.op}" if self.op else self.kind


class Judge:
    def __init__(self, delegate: Delegate) -> None:
        self._delegate = delegate
        self.tolerance = link_of(delegate).target.info.tolerance
        self.trials = 0

    def failure(self, case: Case) -> Failure | None:
        self.trials += 1
        try:
            found = compare(case.file, self._delegate, case.inputs)
            if (first := found.first_divergence) is not None:
                return Failure(WRONG, found.nodes[first].op, (first,))
            # To show each tensor, a device must undo its fusions, and so may hide a fault in one.
            plain = self.outputs(case)
            wanted = Session(case.file).run(case.inputs)
        except DeviceError as error:
            if error.code not in _GONE:
                return Failure(f"the error {error.code}", suspects=error.nodes)
            self._delegate.wait_for_device(_RESTART_SECONDS)
            return Failure("its death", suspects=error.nodes)
        for output in found.outputs:
            seen = output.error.max_abs if output.error.steps is None else output.error.steps
            expected = wanted[output.name]
            margin = 2 * seen + rounding(expected) + allowed_error(self.tolerance, expected)
            if not is_close(plain[output.name], expected, margin):
                return Failure(WRONG)
        return None

    def outputs(self, case: Case) -> dict[str, Array]:
        with Session(case.file, self._delegate) as session:
            return dict(session.run(case.inputs))


def rounding(expected: Array) -> float:
    """What a sound device may add to the error of an output."""
    if expected.dtype.kind not in "fc":
        return 0
    return FLOAT32 * float(np.abs(expected[np.isfinite(expected)]).max(initial=0))


def is_close(actual: Array, expected: Array, margin: float) -> bool:
    return actual.shape == expected.shape and np.allclose(
        actual, expected, 0, margin, equal_nan=True
    )
