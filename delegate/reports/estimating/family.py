"""The estimates of one model on several chips, and the smallest chip that serves."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from delegate.files import PathName
from delegate.reports.estimating.figures import FORMAT_VERSION, Estimate
from delegate.reports.html.sheets import write_sheet
from delegate.reports.sheet import Curves, PlotPoint, Section, Sheet
from delegate.text import duration, listed, size

_Series = dict[str, list[PlotPoint]]
_TITLES = (
    "Device",
    "Delegated",
    "Clock",
    "Latency",
    "On the host",
    "Least SRAM",
    "SRAM",
    "Flash",
    "",
)


@dataclass(frozen=True)
class Choice:
    """`str(choice)` is a table for people, and `to_dict()` is what `--json` prints."""

    estimates: tuple[Estimate, ...]
    max_latency: float | None = None
    """In seconds, for the device and its host together."""

    def serves(self, each: Estimate) -> bool:
        """A latency with a hole in it meets no limit."""
        if each.total_seconds is None or each.unfit_nodes or each.obstacles:
            return False
        return self.max_latency is None or (
            not each.holes and each.total_seconds <= self.max_latency
        )

    @property
    def smallest(self) -> Estimate | None:
        """The one with the fewest MACs, and then the slowest clock, that is within the limits."""
        serving = filter(self.serves, self.estimates)
        return min(serving, key=lambda e: (e.macs_per_cycle or 0, e.clock_hz or 0), default=None)

    @property
    def passed(self) -> bool:
        return not self._limits() or self.smallest is not None

    def to_dict(self) -> dict[str, Any]:
        best = self.smallest if self._limits() else None
        return {
            "format_version": FORMAT_VERSION,
            "passed": self.passed,
            "smallest": best and best.device,
            "devices": [each.to_dict() | {"serves": self.serves(each)} for each in self.estimates],
        }

    def write_html(self, path: PathName) -> None:
        """The table as a page, with latency against MACs and against SRAM."""
        write_sheet(self._sheet(), path)

    def __str__(self) -> str:
        return str(self._sheet())

    def _limits(self) -> list[str]:
        sram = {size(each.sram_limit) + " of SRAM" for each in self.estimates if each.sram_limit}
        return [*([] if self.max_latency is None else [duration(self.max_latency)]), *sorted(sram)]

    def _sheet(self) -> Sheet:
        costed = [each for each in self.estimates if each.total_seconds]
        sections = [
            Section(rows=[_TITLES, *map(self._row, self.estimates)]),
            Section("Notes", items=list(dict.fromkeys(self._notes(costed)))),
            _plot("Latency against MACs", "MACs per cycle", _by_macs(costed)),
            _plot("Latency against SRAM", "SRAM, KiB", _by_sram(costed)),
        ]
        models = dict.fromkeys(f"Model: {each.model}" for each in self.estimates if each.model)
        return Sheet(self._headline(), (), sections, subject=list(models))

    def _headline(self) -> str:
        if not (limits := self._limits()):
            return "Estimates for one run."
        within = listed(limits, "and")
        if best := self.smallest:
            return f"{best.device} is the smallest chip within {within}."
        return f"No chip is within {within}."

    def _notes(self, costed: Sequence[Estimate]) -> Iterator[str]:
        yield from (each.caveat() for each in costed)
        yield from (f"The host is {each.host}." for each in costed if each.host_cycles)
        if any(each.sram_is_cache for each in costed):
            yield "Where SRAM is a cache, less than the least serves too, and only costs time."
        if any(each.file_bytes for each in costed):
            yield "Flash is for the constants. `fit --flash` counts the whole compiled file."
        if any(each.constants_in_sram for each in costed):
            yield "Where the constants are in SRAM, the flash figure counts against its limit too."
        yield from (f"Warning: {obstacle}." for each in costed for obstacle in each.obstacles)
        yield from (each.summary() for each in self.estimates if each not in costed)
        yield from (f"Left out: {hole}." for each in costed for hole in each.holes)
        if not costed:
            yield "`delegate explain` says what keeps the model off a chip, such as floats."

    def _row(self, each: Estimate) -> tuple[str, ...]:
        if each.total_seconds is None or each.clock_hz is None:
            return each.device, *["-"] * 7, ""
        uses_host = each.uncounted_nodes and each.host
        return (
            each.device,
            f"{each.device_share:.1%}",
            f"{each.clock_hz / 1e6:,g} MHz",
            each.latency(),
            duration((each.host_cycles or 0) / each.clock_hz) if uses_host else "-",
            size(each.min_sram_bytes or 0) if each.compiler or not each.sram_is_cache else "any",
            size(each.sram_bytes or 0) + (", cache" if each.sram_is_cache else ""),
            size(each.flash_bytes or 0),
            self._verdict(each) if self._limits() else "",
        )

    def _verdict(self, each: Estimate) -> str:
        if self.serves(each):
            return "smallest that serves" if each is self.smallest else "serves"
        if each.unfit_nodes:
            return "does not fit"
        if each.obstacles:
            return "cannot run" if each.compiler else "not known"
        return "not known" if each.holes else "too slow"


def _plot(title: str, x_title: str, series: _Series) -> Section:
    return Section(title, curves=Curves(x_title, "Latency, ms", series) if series else None)


def _by_macs(costed: Sequence[Estimate]) -> _Series:
    """A line for each family."""
    series: _Series = {}
    for each in costed:
        if each.macs_per_cycle and each.total_seconds:
            family = each.device.removesuffix(f"-{each.macs_per_cycle:g}")
            label = f"{each.device}: {each.latency()}"
            point = PlotPoint(each.macs_per_cycle, 1e3 * each.total_seconds, label)
            series.setdefault(family, []).append(point)
    return {family: sorted(points) for family, points in series.items()}


def _by_sram(costed: Sequence[Estimate]) -> _Series:
    """A line for each chip."""
    return {
        each.device: [
            PlotPoint(
                sram / 1024, 1e3 * seconds, f"{each.device}: {duration(seconds)} in {size(sram)}"
            )
            for sram, seconds in each.sram_curve
        ]
        for each in costed
        if each.sram_curve
    }
