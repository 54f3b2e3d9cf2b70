"""Writes a Sheet as a page, with its plots."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from delegate.files import PAGE, PathName
from delegate.reports.html.confusion import worst_confusion
from delegate.reports.html.rendering import render
from delegate.reports.sheet import Curves, Sheet

_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 590, 20, 280


def write_sheet(sheet: Sheet, path: PathName, inputs: Iterable[object] = ()) -> None:
    with PAGE.replacing(path, inputs) as draft:
        page = render(
            "sheet.html",
            ("theme.css", "sheet.css"),
            (),
            sheet=sheet,
            plotted=_plotted,
            worst_confusion=worst_confusion,
        )
        draft.write_bytes(page)


def _plotted(curves: Curves) -> dict[str, Any]:
    """The points and the ticks, in the picture's own units."""
    points = [point for series in curves.series.values() for point in series]
    across, x_ticks = _axis([x for x, _, _ in points], _LEFT, _RIGHT)
    up, y_ticks = _axis([y for _, y, _ in points], _BOTTOM, _TOP)
    series = {
        name: [(across(x), up(y), label) for x, y, label in own]
        for name, own in curves.series.items()
    }
    return {"series": series, "x": x_ticks, "y": y_ticks}


def _axis(
    values: Sequence[float], start: int, end: int
) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    low, high = math.floor(math.log2(min(values))), math.floor(math.log2(max(values))) + 1

    def place(value: float) -> float:
        return round(start + (end - start) * (math.log2(value) - low) / (high - low), 1)

    powers = range(low, high + 1, -(-(high - low) // 8))
    return place, [
        (place(2.0**power), f"{2.0**power:,.4g}" if power < 10 else f"{2**power:,}")
        for power in powers
    ]
