"""Adds up each sample's results, for the CPU path, each device and the original."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from delegate.data.bridge import Bridge
from delegate.data.classes import best_classes, is_near_chance, wilson_interval
from delegate.data.feeds import Feed, real_values
from delegate.data.fidelity import Fidelity, FidelityMeter, ReferenceModel, SampleFacts
from delegate.data.noise import MOST_DECIBELS
from delegate.ir.tensors import Array
from delegate.reports.evaluating.findings import Accuracy, ChangedAnswer
from delegate.reports.evaluating.scorer import Result
from delegate.text import counted

Metric = Callable[[dict[str, Array], Any], float]
_MOST_CHANGED = 1000


class _Outputs(NamedTuple):
    """Of one sample in one place."""

    arrays: list[Array]
    """Real values, in the reference's order and layout."""
    best: list[int]
    """The five highest classes, the highest first."""


class PlaceTotals:
    """The totals of the CPU path, of a device, or of the original."""

    def __init__(self, name: str, bridge: Bridge, reference: ReferenceModel) -> None:
        self.name, self._bridge, self._reference = name, bridge, reference
        self.meter = FidelityMeter(reference)
        self.counts, self._metric = Counter[str](), 0.0
        self.first_nan: str | None = None
        self._changed: list[ChangedAnswer] = []
        self._confusion = Counter[tuple[int, int]]()

    def add(self, name: str, label: Any, results: Feed, metric: Metric | None) -> _Outputs:
        self.counts["samples"] += 1
        arrays, best = self._bridge.outputs(results), list[int]()
        if any(x.dtype.kind == "f" and np.isnan(x).any() for x in arrays):
            self.counts["with NaN"] += 1
            self.first_nan = self.first_nan or name
        if metric:
            infos = map(self._bridge.own_output, range(len(arrays)))
            real = {info.name: real_values(results[info.name], info) for info in infos}
            self._metric += float(metric(real, label))
            self.counts["measured"] += 1
        if scored := self._reference.scored:
            best = best_classes(arrays[scored.position], scored.classes)
        if scored and label is not None:
            self.counts.update(labelled=1, top1=best[:1] == [label], top5=label in best)
            self._confusion.update((label, answer) for answer in best[:1])
        elif label is not None and not metric:
            self.counts["unused labels"] += 1
        return _Outputs(arrays, best)

    def add_answer(self, number: int, name: str, own: _Outputs, on_cpu: _Outputs) -> None:
        if self._reference.scored is None:
            return
        answer, expected = (next(iter(each.best), None) for each in (own, on_cpu))
        self.counts.update(classified=1, agreeing=answer == expected)
        if answer != expected and len(self._changed) < _MOST_CHANGED:
            self._changed.append(ChangedAnswer(number, name, expected, answer))

    @cached_property
    def fidelity(self) -> Fidelity:
        """Once every sample is added."""
        return self.meter.result()

    def accuracy(self) -> Accuracy:
        counts, labelled, worst = self.counts, self.counts["labelled"], self.fidelity.noise.worst
        return Accuracy(
            device=self.name,
            samples=counts["samples"],
            fell_back=counts["fell back"],
            with_nan=counts["with NaN"],
            top1=counts["top1"] / labelled if labelled else None,
            top1_interval=wilson_interval(counts["top1"], labelled) if labelled else None,
            top5=counts["top5"] / labelled if labelled else None,
            top5_interval=wilson_interval(counts["top5"], labelled) if labelled else None,
            agreement=counts["agreeing"] / counts["classified"] if counts["classified"] else None,
            sqnr=worst.sqnr if counts["samples"] else None,
            worst_part=worst.name if worst.sqnr < MOST_DECIBELS else None,
            worst_samples=self.fidelity.worst_samples,
            metric=self._metric / counts["measured"] if counts["measured"] else None,
            changed=tuple(self._changed),
            confusion=tuple(sorted((*pair, count) for pair, count in self._confusion.items())),
        )


class Totals:
    def __init__(
        self,
        reference: ReferenceModel,
        bridge: Bridge,
        devices: Sequence[str],
        metric: Metric | None,
        *,
        has_original: bool,
    ) -> None:
        self._reference, self._metric = reference, metric
        self.samples = 0
        self.cpu = PlaceTotals("cpu", bridge, reference)
        self.devices = [PlaceTotals(name, bridge, reference) for name in devices]
        self.original = None
        if has_original:
            unchanged = Bridge(reference.interface, reference.interface)
            self.original = PlaceTotals("original", unchanged, reference)

    def add(self, sample: SampleFacts, label: Any, results: Sequence[Result]) -> None:
        """`results` are in the order that a Scorer gives them."""
        number, name = self.samples, sample.name
        self.samples += 1
        on_cpu = self.cpu.add(name, label, results[0].outputs, self._metric)
        self.cpu.add_answer(number, name, on_cpu, on_cpu)
        for device, result in zip(self.devices, results[1:], strict=False):
            if result.fell_back:
                device.counts["fell back"] += 1
                continue
            own = device.add(name, label, result.outputs, self._metric)
            device.add_answer(number, name, own, on_cpu)
            device.meter.add(sample, own.arrays, on_cpu.arrays)
        if self.original:
            own = self.original.add(name, label, results[-1].outputs, self._metric)
            self.original.add_answer(number, name, own, on_cpu)
            self.original.meter.add(sample, on_cpu.arrays, own.arrays)

    def failures(self, min_accuracy: float | None) -> Iterator[str]:
        compared = [*self.devices, *filter(None, [self.original])]
        for place in (self.cpu, *compared):
            if count := place.counts["fell back"]:
                yield (
                    f"FAILED: {counted(count, 'sample')} did not run on {place.name}, but on the"
                    " CPU in its place. `delegate explain` says what the device takes."
                )
            if count := place.counts["with NaN"]:
                yield (
                    f"FAILED: {counted(count, 'sample')} gave NaN on {place.name}."
                    f" The first is {place.first_nan}."
                )
        for place in compared:
            if ruin := self._ruin(place.fidelity, has_budget=min_accuracy is not None):
                where = "beside the original's" if place is self.original else f"on {place.name}"
                yield f"FAILED: the outputs are ruined {where}: {ruin}."
        if min_accuracy is not None:
            yield from self._missed(min_accuracy)

    def _ruin(self, fidelity: Fidelity, *, has_budget: bool) -> str | None:
        if has_budget and self._reference.scored:
            scored = self._reference.scored
            return fidelity.drowned(but=scored) or fidelity.lost(but=scored)
        return fidelity.drowned() or fidelity.lost() or fidelity.changed_answers

    def notes(self) -> Iterator[str]:
        counts, scored = self.cpu.counts, self._reference.scored
        if counts["unused labels"]:
            yield "The labels were not used: no output has a score for each class."
        if not (scored and counts["labelled"]):
            return
        if is_near_chance(counts["top1"] / counts["labelled"], counts["labelled"], scored.classes):
            yield (
                f"Guessing would get a top-1 of {1 / scored.classes:.1%}. Check the labels, their"
                " order and the samples' scaling."
            )

    def _missed(self, least: float) -> Iterator[str]:
        for place in self.devices or [self.cpu]:
            top1 = place.accuracy().top1
            if top1 is not None and round(100 * top1, 9) < least:
                yield f"FAILED: top-1 on {place.name} is {top1:.2%}, below {least:g}%."
