"""Measures a written file, and says whether it is accurate enough."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from delegate.data.bridge import Bridge, Interface
from delegate.data.fidelity import RUINED_SQNR, RUINOUS_SHARE, Fidelity
from delegate.data.noise import PartNoise
from delegate.errors import ConfigError, DeviceError, ResultCode
from delegate.fitting.confirmation import Confirmation, DeviceRunner
from delegate.fitting.labelled import Top1Measurer
from delegate.fitting.measuring import Measurer, SourceModel
from delegate.fitting.samples import Samples
from delegate.fitting.written import Float16Runner, WrittenFile
from delegate.text import listed

_RUINED_ON_HELD_OUT = 5
"""In decibels. Held-out samples are few, so their figure swings more than that of all."""


@dataclass(frozen=True)
class AccuracyBudget:
    min_sqnr: float | None
    max_drop: float | None

    def __post_init__(self) -> None:
        limits = [limit for limit in (self.min_sqnr, self.max_drop) if limit is not None]
        if not all(map(math.isfinite, limits)) or (self.max_drop or 0) < 0:
            raise ConfigError("a budget must be a number, and a drop 0 or more")

    @property
    def is_set(self) -> bool:
        return self.min_sqnr is not None or self.max_drop is not None

    @property
    def accepts_ruin(self) -> bool:
        """Whether the user has knowingly asked for less than a fit must otherwise give."""
        return self.min_sqnr is not None and self.min_sqnr < RUINED_SQNR


class Criteria:
    """The data and the budget that each candidate is held to."""

    def __init__(
        self,
        source: SourceModel,
        samples: Samples | None,
        top1: Top1Measurer | None,
        budget: AccuracyBudget,
    ) -> None:
        self.device: DeviceRunner | None = None
        """None if our kernels give its results to the bit, or there is nothing to run on it."""
        self.source, self.samples, self.top1, self.budget = source, samples, top1, budget
        self.usual = self.held_out = self.with_outliers = None
        if samples:
            self.usual = Measurer(source, samples.usual)
            self.held_out = Measurer(source, samples.held_out) if samples.held_out else self.usual
        if samples and samples.outliers:
            every = sorted([*samples.usual, *samples.outliers], key=lambda sample: sample.number)
            self.with_outliers = Measurer(source, every)


class Assessment:
    """Each figure is measured when it is first needed, so a poor candidate is soon dismissed."""

    def __init__(self, file: WrittenFile, criteria: Criteria) -> None:
        self.file, self._criteria = file, criteria

    @cached_property
    def on_held_out(self) -> Fidelity | None:
        return self._measured(self._criteria.held_out)

    @cached_property
    def on_usual(self) -> Fidelity | None:
        """On all the calibration samples, but for outliers."""
        return self._measured(self._criteria.usual)

    @cached_property
    def with_outliers(self) -> Fidelity | None:
        return self._measured(self._criteria.with_outliers)

    @cached_property
    def top1(self) -> float | None:
        return self._criteria.top1.measure(self.file.model) if self._criteria.top1 else None

    @cached_property
    def confirmation(self) -> Confirmation | DeviceError | None:
        """None if there is nothing to confirm."""
        device = self._criteria.device
        if not (device and self.file.placed.plan.partitions):
            return None
        try:
            return device.confirm(self.file)
        except DeviceError as error:
            return error

    def device_shortfall(self) -> str | None:
        """A sentence, if the file passes by our kernels but not on the device itself."""
        confirmation, usual = self.confirmation, self.on_usual
        if isinstance(confirmation, DeviceError):
            is_only_slow = confirmation.code == ResultCode.MISSED_DEADLINE_TRANSIENT
            return None if is_only_slow else f"The device does not run the file: {confirmation}."
        device, least = self._criteria.device, self._criteria.budget.min_sqnr
        if not (confirmation and device):
            return None
        sqnr = confirmation.sqnr_beside(usual) if usual else confirmation.on_device.sqnr
        simulated = (usual.noise if usual else confirmation.simulated).sqnr
        if least is not None:
            if sqnr >= least:
                return None
            figures = f"{math.floor(10 * sqnr) / 10:.1f} dB, not {least:g}"
            return f"The budget cannot be met: the SQNR on the device is {figures}."
        if device.is_sound(sqnr, simulated):
            return None
        where = "" if usual else " on random inputs"
        return (
            f"The device computes the file badly: its SQNR{where} is {sqnr:.1f} dB, where our"
            f" kernels give {simulated:.1f}."
        )

    @property
    def worst_part(self) -> PartNoise | None:
        """On all the samples. A budget is a promise about outliers too."""
        measured = self.on_usual
        if self._criteria.budget.min_sqnr is not None:
            measured = self.with_outliers or measured
        return measured.noise.worst if measured else None

    def shortfall(self, margin: float = 0) -> str | None:
        """A sentence, if the file misses the budget, or is ruined where no budget applies.

        `margin` is in decibels, on top of the least SQNR.
        """
        if missed := self._missed_budget(margin):
            return f"The budget cannot be met: {missed}."
        if ruin := next(self._ruin(), None):
            return f"The outputs are ruined: {ruin}."
        return None

    def outlier_shortfall(self) -> str | None:
        """A sentence, if the file misses its budget on account of the outliers."""
        least, samples = self._criteria.budget.min_sqnr, self._criteria.samples
        if least is None or not (samples and self.with_outliers):
            return None
        if (sqnr := self.with_outliers.noise.sqnr) >= least:
            return None
        names = listed([sample.facts.name for sample in samples.outliers], "and")
        return (
            f"The budget cannot be met: the SQNR is {sqnr:.1f} dB, not {least:g}, with {names}."
            " Such values are far above the other samples', and the file clips them. Remove the"
            " sample if it is corrupt, or else add more like it."
        )

    def _worst_parts(self) -> Iterator[tuple[str, PartNoise]]:
        """Samples that calibration has seen can flatter, so a budget must also hold without."""
        if self.on_held_out:
            yield " on held-out samples", self.on_held_out.noise.worst
        if self.on_usual:
            yield "", self.on_usual.noise.worst

    def _missed_budget(self, margin: float) -> str | None:
        budget, labelled = self._criteria.budget, self._criteria.top1
        if budget.min_sqnr is not None:
            for where, worst in self._worst_parts():
                if worst.sqnr < budget.min_sqnr + margin:
                    sqnr = math.floor(10 * worst.sqnr) / 10  # never rounded up to the budget
                    figures = f"{sqnr:.1f} dB, not {budget.min_sqnr:g}"
                    return f"the SQNR{where} is {figures}, in {worst.name}"
        if budget.max_drop is not None and labelled and self.top1 is not None:
            drop = round(100 * (labelled.baseline - self.top1), 9)
            if drop > budget.max_drop:
                return f"top-1 drops by {drop:.2f} points, not {budget.max_drop:g}"
        return None

    def _ruin(self) -> Iterator[str]:
        budget, labelled = self._criteria.budget, self._criteria.top1
        scored = None if budget.max_drop is None else self._criteria.source.reference.scored
        if budget.min_sqnr is None and self.on_usual and self.on_held_out:
            if noisy := self.on_usual.drowned(but=scored):
                yield noisy
            if noisy := self.on_held_out.drowned(but=scored, least=_RUINED_ON_HELD_OUT):
                yield f"on held-out samples, {noisy}"
        if budget.accepts_ruin:
            return
        if self.on_usual and (lost := self.on_usual.lost(but=scored)):
            yield lost
        if budget.max_drop is not None:
            return
        if self.on_usual and self.on_usual.changed_answers:
            yield self.on_usual.changed_answers
        top1 = self.top1
        if labelled and top1 is not None and top1 < labelled.baseline * (1 - RUINOUS_SHARE):
            yield f"top-1 falls from {labelled.baseline:.1%} to {top1:.1%}"

    def _measured(self, measurer: Measurer | None) -> Fidelity | None:
        if measurer is None:
            return None
        if not self.file.runs_in_float16:
            return measurer.measure(self.file.model)
        bridge = Bridge(self._criteria.source.reference.interface, Interface.of(self.file.planning))
        runner = Float16Runner(self.file)
        return measurer.measure_run(lambda x: bridge.outputs(runner.run(bridge.inputs(x))))
