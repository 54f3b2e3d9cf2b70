"""Holds a profile's forecasts to the answers of the real device that it describes."""

from dataclasses import dataclass

from delegate import Delegate
from delegate.planner.linker import side_by_side

_BATCH = 64


@dataclass(frozen=True)
class Forecast:
    """What a device and a profile say of one node or operation."""

    label: str
    taken: bool
    foreseen: bool
    reason: str
    """That of the one which refuses."""

    @property
    def kind(self):
        if self.taken == self.foreseen:
            return "both accept" if self.taken else "both refuse"
        return "false yes" if self.foreseen else "false no"

    def __str__(self):
        return f"{self.kind}: {self.label}: {self.reason}"


def _first_reason(*answers):
    return next((reason.message for answer in answers for reason in answer.reasons), "")


def operation_forecasts(real, profile, cases):
    """From the devices' own verdicts, with no lowering."""
    for start in range(0, len(cases), _BATCH):
        batch = cases[start : start + _BATCH]
        model = side_by_side([case.model for case in batch])
        verdicts = (device.supported_operations(model) for device in (real, profile))
        for case, actual, forecast in zip(batch, *verdicts, strict=True):
            reason = _first_reason(actual, forecast)
            yield Forecast(case.label, actual.accepted, forecast.accepted, reason)


def node_forecasts(real, profile, labelled_models):
    """From the plans, for each node that is not folded."""
    with Delegate(real) as on_real, Delegate(profile) as on_profile:
        for label, model in labelled_models:
            plans = (npu.plan(model).nodes for npu in (on_real, on_profile))
            for actual, forecast in zip(*plans, strict=True):
                if actual.placement != "folded":
                    taken, foreseen = actual.placement != "cpu", forecast.placement != "cpu"
                    reason = _first_reason(actual, forecast)
                    yield Forecast(f"{label} {actual.op}", taken, foreseen, reason)
