"""Lays out a plot. It is narrow enough for a phone, and its series differ in more than colour."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from delegate.reports.sheet import Curves

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 346, 14, 250
_COLOURS = 12
"""As many as sheet.css has."""
_MARKERS = (
    "m-4,0a4,4 0 1 0 8,0a4,4 0 1 0 -8,0",  # circle
    "m-4,-4h8v8h-8z",  # square
    "m0,-5l5,9h-10z",  # triangle
    "m0,-5.5l5.5,5.5l-5.5,5.5l-5.5,-5.5z",  # diamond
    "m-5,-1.5h3.5v-3.5h3v3.5h3.5v3h-3.5v3.5h-3v-3.5h-3.5z",  # cross
    "m0,5l5,-9h-10z",  # triangle, upside down
)
"""Each is filled or hollow."""
_DASHES = ("none", "6 3", "2 3", "8 3 2 3", "12 4")
_MOST_TICKS = 5
_LOGARITHMIC_SPAN = 6
_TAG_OFFSETS = ((13, 4), (-13, 4), (0, -11), (0, 19), (13, -9), (-13, -9), (13, 17), (-13, 17))
_TAG_ROOM = 12


class _PlotAxis(NamedTuple):
    place: Callable[[float], float]
    ticks: list[tuple[float, str]]


def plotted(curves: Curves) -> dict[str, Any]:
    """The points and the ticks, in the picture's own units."""
    points = [point for series in curves.series.values() for point in series]
    xs = [point.x for point in points] + ([curves.x_limit] if curves.x_limit else [])
    across = _axis(xs, _LEFT, _RIGHT, is_linear=False)
    up = _axis([point.y for point in points], _BOTTOM, _TOP, is_linear=curves.y_is_linear)
    taken = [(across.place(point.x), up.place(point.y)) for point in points]
    series = []
    for number, (name, own) in enumerate(curves.series.items()):
        placed = [(across.place(point.x), up.place(point.y), point) for point in own]
        series.append(
            {
                "name": name,
                "colour": number % _COLOURS,
                "marker": _MARKERS[number % len(_MARKERS)],
                "is_hollow": number // len(_MARKERS) % 2 == 1,
                "dashes": _DASHES[number % len(_DASHES)],
                "points": placed,
                "tags": [(*_free_place(x, y, taken), p.tag) for x, y, p in placed if p.tag],
            }
        )
    return {
        "series": series,
        "x": across.ticks,
        "y": up.ticks,
        "limit": curves.x_limit and across.place(curves.x_limit),
        "box": (_LEFT, _RIGHT, _TOP, _BOTTOM),
    }


def _free_place(x: float, y: float, taken: list[tuple[float, float]]) -> tuple[float, float]:
    """For a tag's baseline, beside a point and clear of what is drawn. It is then taken too."""

    def room(offset: tuple[int, int]) -> float:
        centre = x + offset[0], y + offset[1] - 4
        return min(_TAG_ROOM, *(math.dist(centre, other) for other in taken))

    right, down = max(_TAG_OFFSETS, key=room)
    taken.append((x + right, y + down - 4))
    return round(x + right, 1), round(y + down, 1)


def _axis(values: Sequence[float], start: int, end: int, *, is_linear: bool) -> _PlotAxis:
    least, most = min(values), max(values)
    is_logarithmic = not is_linear and most > _LOGARITHMIC_SPAN * least > 0
    ticks = _powers_of_two(least, most) if is_logarithmic else _round_numbers(least, most)
    scaled: Callable[[float], float] = math.log2 if is_logarithmic else float
    low, high = scaled(ticks[0]), scaled(ticks[-1])

    def place(value: float) -> float:
        return round(start + (end - start) * (scaled(value) - low) / (high - low), 1)

    texts = (f"{tick:,.0f}" if abs(tick) >= 1000 else f"{tick:.4g}" for tick in ticks)
    return _PlotAxis(place, list(zip(map(place, ticks), texts, strict=True)))


def _powers_of_two(least: float, most: float) -> list[float]:
    low, high = math.floor(math.log2(least)), math.floor(math.log2(most)) + 1
    step = math.ceil((high - low) / _MOST_TICKS)
    return [2.0**power for power in range(low, high + step, step)]


def _round_numbers(least: float, most: float) -> list[float]:
    margin = max(most - least, abs(most) / 10) / 20 or 1
    least, most = least - margin, most + margin
    unit = 10.0 ** math.floor(math.log10((most - least) / _MOST_TICKS))
    step = next(unit * n for n in (1, 2, 5, 10, 20) if (most - least) / (unit * n) < _MOST_TICKS)
    return [n * step for n in range(math.floor(least / step), math.ceil(most / step) + 1)]
