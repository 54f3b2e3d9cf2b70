"""What `evaluate` finds, as text, as JSON and as a page."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from delegate.data.noise import MOST_DECIBELS, WorstSamples
from delegate.files import PathName
from delegate.reports.html.sheets import write_sheet
from delegate.reports.sheet import Section, Sheet
from delegate.text import counted

FORMAT_VERSION = 1
_MOST_CLASSES = 40


@dataclass(frozen=True)
class ChangedAnswer:
    sample: int
    """Its position in the data, which `compare --sample` takes."""
    name: str
    cpu: int | None
    answer: int | None
    """None if the scores have a NaN."""


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    """In one place. Shares are fractions, and a figure that cannot be had is None."""

    device: str
    samples: int
    """Those that count."""
    fell_back: int
    """Those that the CPU ran in the device's place. They do not count."""
    with_nan: int
    """Those that give a NaN in some output. A NaN among the scores is a wrong answer."""
    top1: float | None
    top1_interval: tuple[float, float] | None
    top5: float | None
    top5_interval: tuple[float, float] | None
    agreement: float | None
    """How often its best class is the CPU path's."""
    sqnr: float | None
    """Of the worst part of any output, in decibels. A device is measured against the CPU path, and
    the CPU path against the original."""
    worst_part: str | None
    worst_samples: WorstSamples | None
    """With `worst_part`, None if there is no difference."""
    metric: float | None
    """The mean of the user's own."""
    changed: tuple[ChangedAnswer, ...]
    """The first 1,000."""
    confusion: tuple[tuple[int, int, int], ...] = field(repr=False)
    """A true class, an answer, and how many samples had that pair."""


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """`str()` of it is the report, and `to_dict()` is what `--json` prints."""

    samples: int
    results: tuple[Accuracy, ...]
    """The CPU path first."""
    against: Accuracy | None
    """The original model on the CPU path."""
    failures: tuple[str, ...]
    notes: tuple[str, ...]
    _subject: tuple[str, ...] = field(repr=False, compare=False)
    _names: Mapping[int, str] = field(repr=False, compare=False)
    _sources: tuple[object, ...] = field(repr=False, compare=False)

    @property
    def passed(self) -> bool:
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        own = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        plain = msgspec.json.decode(msgspec.json.encode(own))
        return {"format_version": FORMAT_VERSION, "passed": self.passed, **plain}

    def write_html(self, path: PathName) -> None:
        """The report as a page, with a confusion matrix for each result."""
        write_sheet(self._sheet(), path, self._sources)

    def __str__(self) -> str:
        return str(self._sheet())

    def _sheet(self) -> Sheet:
        places = [*filter(None, [self.against]), *self.results]
        titles = ("", "Samples", "Top-1 (95% interval)", "Top-5", "Agreement", "SQNR, dB", "Metric")
        columns = zip(titles, *map(_row, places), strict=True)
        sections = [
            Section(rows=list(zip(*(c for c in columns if set(c[1:]) != {"-"}), strict=True)))
        ]
        for each in (each for each in places if each.worst_samples):
            lines = [
                f"The worst part is {each.worst_part}.",
                f"Among the samples, {each.worst_samples}.",
            ]
            between = "the original" if each is self.against else each.device
            sections.append(Section(f"Between {between} and the CPU path", items=lines))
        notes = list(self.notes)
        for each in (each for each in places if each.changed):
            lines = [
                f"{c.name}: {self._class(c.cpu)} on the CPU path, {self._class(c.answer)} here"
                for c in each.changed
            ]
            sections.append(Section(f"Answers that differ on {each.device}", items=lines))
        if first := next((c for each in self.results for c in each.changed), None):
            notes.append(f"`delegate compare --data DATA --sample {first.sample}` finds the node.")
        sections += [Section("Notes", items=notes), *map(self._confusion, places)]
        headline = f"Evaluated {counted(self.samples, 'sample')}."
        return Sheet(headline, self.failures, sections, self._subject)

    def _class(self, index: int | None) -> str:
        return "NaN" if index is None else self._names.get(index, str(index))

    def _confusion(self, result: Accuracy) -> Section:
        """Of many classes, those with the most mistakes."""
        counts, mistakes = {(a, b): n for a, b, n in result.confusion}, Counter[int]()
        for pair, count in counts.items():
            mistakes.update(dict.fromkeys(pair, count * (pair[0] != pair[1])))
        shown = sorted(index for index, _ in mistakes.most_common(_MOST_CLASSES))
        part = f", for the {len(shown)} most mistaken classes" if len(shown) < len(mistakes) else ""
        return Section(
            f"Confusion on {result.device}{part}",
            counts=[[counts.get((a, b), 0) for b in shown] for a in shown],
            labels=list(map(self._class, shown)),
        )


def _row(result: Accuracy) -> tuple[str, ...]:
    def shown(value: float | None, form: str, interval: tuple[float, float] | None = None) -> str:
        ends = f" ({interval[0]:.1%} to {interval[1]:.1%})" if interval else ""
        return "-" if value is None else format(value, form) + ends

    return (
        result.device,
        f"{result.samples:,}",
        shown(result.top1, ".2%", result.top1_interval),
        shown(result.top5, ".2%", result.top5_interval),
        shown(result.agreement, ".2%"),
        "same" if result.sqnr == MOST_DECIBELS else shown(result.sqnr, ".1f"),
        shown(result.metric, ".6g"),
    )
