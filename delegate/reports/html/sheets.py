"""Writes a Sheet as a page, with its plots."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from delegate.files import PAGE, PathName
from delegate.reports.html.confusion import worst_confusion
from delegate.reports.html.rendering import render
from delegate.reports.sheet import Curves, Sheet

_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 590, 20, 280
_HEIGHT, _LEGEND_LEFT, _LINE_HEIGHT, _LETTER_WIDTH = 330, 610, 18, 7
_COLOURS = 12
"""As many as sheet.css has."""
_MARKERS = (
    "m-4,0a4,4 0 1 0 8,0a4,4 0 1 0 -8,0",  # circle
    "m-4,-4h8v8h-8z",  # square
    "m0,-5l5,9h-10z",  # triangle
    "m0,-5.5l5.5,5.5l-5.5,5.5l-5.5,-5.5z",  # diamond
    "m-5,-1.5h3.5v-3.5h3v3.5h3.5v3h-3.5v3.5h-3v-3.5h-3.5z",  # cross
)
"""Five markers and twelve colours make sixty series look different."""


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
    series = [
        {
            "name": name,
            "colour": number % _COLOURS,
            "marker": _MARKERS[number % len(_MARKERS)],
            "legend": (_LEGEND_LEFT, _TOP + _LINE_HEIGHT * number),
            "points": [(across(x), up(y), label) for x, y, label in own],
        }
        for number, (name, own) in enumerate(curves.series.items())
    ]
    return {
        "series": series,
        "x": x_ticks,
        "y": y_ticks,
        "width": _LEGEND_LEFT + _LETTER_WIDTH * (max(map(len, curves.series)) + 3),
        "height": max(_HEIGHT, _TOP + _LINE_HEIGHT * len(series)),
    }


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
