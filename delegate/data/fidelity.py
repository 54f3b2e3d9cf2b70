"""How well a model keeps a reference's outputs and answers, and when they count as ruined."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from delegate.data.bridge import Interface
from delegate.data.classes import ScoredOutput, score_candidates, scored_output
from delegate.data.feeds import Feed, real_values
from delegate.data.noise import Noise, SampleNoise, TensorNoise, WorstSamples
from delegate.data.parts import OutputParts
from delegate.ir.tensors import Array
from delegate.planner.planning import Planning
from delegate.text import quoted

RUINED_SQNR = 10
"""In decibels. Below it, the error is more than a third of the signal."""
RUINOUS_SHARE = 0.2
"""Of the answers, or of the top-1."""
_NEAR_TIE = 0.1
"""Scores that are within this share of all the scores' standard deviation are as good as equal."""
_MOST_POWER = 1000
_LEAST_VALUES_FOR_LOUDNESS = 8
"""An input of fewer values is often small by chance."""


@dataclass(frozen=True)
class SampleFacts:
    """What a meter needs to know of a sample's inputs."""

    name: str
    shapes: Mapping[int, tuple[int, ...]]
    """By tensor."""
    octave: int | None
    """Its peak is about 2 to this power. None if it has no loudness to speak of."""


@dataclass(frozen=True)
class Fidelity:
    samples: int
    outputs: tuple[Noise, ...]
    worst_samples: WorstSamples | None
    agreement: float | None
    """The share of answers that are the reference's. If several outputs could hold the class
    scores, it is that of the one that agrees least."""
    changed_share: float
    """The share that get another class, and not one that was all but tied with it."""

    @property
    def noise(self) -> Noise:
        return Noise(tuple(part for output in self.outputs for part in output.parts))

    @property
    def changed_answers(self) -> str | None:
        """A clause, if so many answers change that the model is of no use."""
        if self.agreement is None or self.changed_share <= RUINOUS_SHARE:
            return None
        return f"{1 - self.agreement:.0%} of the answers change"

    def drowned(self, but: ScoredOutput | None = None, least: float = RUINED_SQNR) -> str | None:
        """A clause, if some part has so much noise that it is of no use.

        `but` leaves out class scores that a budget for top-1 speaks for.
        """
        others = (noise for i, noise in enumerate(self.outputs) if not but or i != but.position)
        ruined = tuple(
            part
            for noise in others
            for part in noise.parts
            if part.sqnr < least and not (part.is_indices and part.share <= RUINOUS_SHARE)
        )
        worst = Noise(ruined).worst
        return f"the SQNR is {worst.sqnr:.1f} dB in {worst.name}" if ruined else None

    def lost(self, but: ScoredOutput | None = None) -> str | None:
        """A clause, if some part no longer follows the input, however high its SQNR."""
        others = (noise for i, noise in enumerate(self.outputs) if not but or i != but.position)
        name = next((name for noise in others for name in noise.lost), None)
        return name and f"{name} has lost most of what changes with the input"


class ReferenceModel:
    """What is known of the model that others are measured against."""

    def __init__(self, planning: Planning, scored: str | None) -> None:
        """`scored` names the output that has the class scores."""
        self.signature = planning.signature
        self.interface = Interface.of(planning)
        self.inputs, self.outputs = self.interface.inputs, self.interface.outputs
        self.scored = scored_output(self.outputs, scored)
        inference = planning.inferences[self.signature.graph]
        self.parts = OutputParts(inference)
        self.output_bytes = sum(
            inference.tensors[index].expected_size * inference.tensors[index].dtype.itemsize
            for index in self.signature.outputs.values()
        )

    def facts(self, name: str, sample: Feed) -> SampleFacts:
        shapes = {index: sample[key].shape for key, index in self.signature.inputs.items()}
        peaks = [peak for peak in self.peaks(sample) if peak > 0]
        octave = math.floor(sum(map(math.log2, peaks))) if peaks else None
        return SampleFacts(name, shapes, octave)

    def peaks(self, sample: Feed) -> list[float]:
        """For each input, the largest size of its real values, or 0 if it is no signal."""
        peaks = []
        for info in self.inputs:
            x = sample[info.name]
            x = real_values(x, info) if info.quantization else x
            is_signal = x.dtype.kind == "f" and x.size >= _LEAST_VALUES_FOR_LOUDNESS
            peaks.append(float(np.abs(x).max()) if is_signal else 0.0)
        return peaks


class FidelityMeter:
    """Takes one sample at a time, in memory that does not grow with their number."""

    def __init__(self, reference: ReferenceModel) -> None:
        self._reference = reference
        self._outputs = [
            TensorNoise(f"output {quoted(info.name)}", info.shape) for info in reference.outputs
        ]
        self._worst = SampleNoise()
        self._samples = 0
        candidates = score_candidates(reference.outputs).values()
        self._answers = list(map(_Answers, [reference.scored] if reference.scored else candidates))

    def add(self, sample: SampleFacts, got: Sequence[Array], wanted: Sequence[Array]) -> None:
        """The outputs are real values, in the reference's order and layout."""
        parts = self._reference.parts.at(sample.shapes)
        tensors = self._reference.signature.outputs.values()
        shares = [
            noise.add(x, y, parts[index], sample.octave)
            for noise, index, x, y in zip(self._outputs, tensors, got, wanted, strict=True)
        ]
        self._worst.add(sample.name, max(shares, default=0))
        self._samples += 1
        for answers in self._answers:
            answers.add(got[answers.output.position], wanted[answers.output.position])

    def result(self) -> Fidelity:
        answers = [each for each in self._answers if each.count]
        return Fidelity(
            samples=self._samples,
            outputs=tuple(output.result() for output in self._outputs),
            worst_samples=self._worst.result(),
            agreement=min((each.agreeing / each.count for each in answers), default=None),
            changed_share=max((each.changed / each.count for each in answers), default=0),
        )


@dataclass
class _Answers:
    output: ScoredOutput
    count: int = 0
    agreeing: int = 0
    margins: Counter[int] = field(default_factory=Counter)
    """Of the changed answers, by how far the reference preferred its own, in powers of 2."""
    sums: Array = field(default_factory=lambda: np.zeros(3))
    """Of the reference's finite scores: their number, their total, and that of their squares."""

    @property
    def changed(self) -> int:
        """Those that are not near ties, beside how far the scores vary in all."""
        number, total, squares = self.sums
        spread = math.sqrt(max(squares / number - (total / number) ** 2, 0)) if number else 0
        clear = (n for power, n in self.margins.items() if 2.0**power > _NEAR_TIE * spread)
        return sum(clear)

    def add(self, got: Array, wanted: Array) -> None:
        if got.shape != wanted.shape:
            return
        finite = wanted[np.isfinite(wanted)].astype(np.float64)
        self.sums += finite.size, finite.sum(), np.square(finite).sum()
        rows = (x.reshape(-1, self.output.classes) for x in (got, wanted))
        for scores, expected in zip(*rows, strict=True):
            self.count += 1
            answer = int(scores.argmax())
            if np.isnan(scores).any() != np.isnan(expected).any():
                self.margins[_MOST_POWER] += 1
            elif answer == expected.argmax():
                self.agreeing += 1
            elif (margin := float(expected.max()) - float(expected[answer])) > 0:
                self.margins[round(min(math.log2(margin), _MOST_POWER))] += 1
