"""A report that is lines, tables and lists, for the terminal or for a page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from delegate.text import printable, table

_MOST_LINES = 12


class PlotPoint(NamedTuple):
    x: float
    y: float
    label: str
    """What a pointer shows."""
    tag: str = ""
    """A few letters that are written beside it."""
    is_chosen: bool = False


@dataclass(frozen=True)
class Curves:
    """Named series of points. An axis is logarithmic if its values span many times their least."""

    x_title: str
    y_title: str
    series: Mapping[str, Sequence[PlotPoint]]
    has_lines: bool = True
    y_is_linear: bool = False
    x_limit: float | None = None
    """A budget, which is drawn as a line."""


class DiagramBox(NamedTuple):
    title: str
    detail: str
    label: str
    """What a pointer shows."""
    kind: Literal["narrow", "wide", "float"]
    tag: str
    """The kind, in a few letters."""
    share: float
    """From 0 to 1, drawn as a bar."""


@dataclass(frozen=True)
class Diagram:
    """A graph, with each writer before its readers."""

    boxes: Sequence[DiagramBox]
    edges: Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Section:
    """The terminal shows the rows and the first items. A page shows everything."""

    title: str = ""
    rows: Sequence[Sequence[str]] = ()
    """The first has the columns' titles."""
    items: Sequence[str] = ()
    counts: Sequence[Sequence[int]] = ()
    """A confusion matrix: a row for each true class in `labels`, and a column for each answer."""
    labels: Sequence[str] = ()
    curves: Curves | None = None
    diagram: Diagram | None = None


@dataclass(frozen=True)
class Sheet:
    headline: str
    failures: Sequence[str]
    sections: Sequence[Section]
    subject: Sequence[str] = ()
    """What the report is about, for a page: lines such as "Model: net.onnx". See `source_name`."""

    def __str__(self) -> str:
        lines = [self.headline, *self.failures]
        for section in (each for each in self.sections if each.rows or each.items):
            lines += ["", f"{section.title}:"] if section.title else [""]
            lines += table(section.rows)
            lines += (f"  {item}" for item in section.items[:_MOST_LINES])
            if (rest := len(section.items) - _MOST_LINES) > 0:
                lines.append(f"  and {rest:,} more; --json has all")
        return "\n".join(map(printable, lines))
