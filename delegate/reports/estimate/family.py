"""The estimates of one model on several chips, and the smallest chip that serves."""

from dataclasses import dataclass
from typing import Any

from delegate.files import PathName
from delegate.reports.estimate.figures import FORMAT_VERSION, Estimate
from delegate.reports.html.sheets import write_sheet
from delegate.reports.sheet import Curves, Section, Sheet
from delegate.text import duration, listed, size


@dataclass(frozen=True)
class Choice:
    """`str(choice)` is a table for people, and `to_dict()` is what `--json` prints."""

    estimates: tuple[Estimate, ...]
    max_latency: float | None = None
    """In seconds, for the device and its host together."""

    def serves(self, each: Estimate) -> bool:
        """A latency with a hole in it meets no limit."""
        if each.total_seconds is None or each.unfit_nodes:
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
        best, limits = self.smallest, self._limits()
        headline = "Estimates for one run."
        if limits:
            within = listed(limits, "and")
            headline = (
                f"{best.device} is the smallest chip within {within}."
                if best
                else f"No chip is within {within}."
            )
        titles = (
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
        rows = [titles, *(self._row(each, bool(limits), each is best) for each in self.estimates)]
        costed = [each for each in self.estimates if each.total_seconds]
        notes = dict.fromkeys(each.caveat() for each in costed)
        notes |= dict.fromkeys(f"The host is {e.host}." for e in costed if e.host_cycles)
        notes |= dict.fromkeys(each.summary() for each in self.estimates if each not in costed)
        notes |= dict.fromkeys(f"Left out: {hole}." for each in costed for hole in each.holes)
        if not costed:
            notes["`delegate explain` says what keeps the model off a chip, such as floats."] = None
        by_macs: dict[str, list[tuple[float, float, str]]] = {}
        by_sram = {}
        for each in costed:
            label, latency = (
                f"{each.device}: {duration(each.total_seconds or 0)}",
                1e3 * (each.total_seconds or 0),
            )
            if each.macs_per_cycle:
                family = each.device.removesuffix(f"-{each.macs_per_cycle:g}")
                by_macs.setdefault(family, []).append((each.macs_per_cycle, latency, label))
            points = [
                (n / 1024, 1e3 * t, f"{each.device}: {duration(t)} in {size(n)}")
                for n, t in each.sram_curve
                if n and t
            ]
            if points:
                by_sram[each.device] = points
        plots = [
            Section(f"Latency against {name}", curves=Curves(axis, "Latency, ms", series))
            for name, axis, series in (
                ("MACs", "MACs per cycle", by_macs),
                ("SRAM", "SRAM, KiB", by_sram),
            )
            if series
        ]
        return Sheet(
            headline, (), [Section(rows=rows), Section("Notes", items=list(notes)), *plots]
        )

    def _row(self, each: Estimate, is_judged: bool, is_best: bool) -> tuple[str, ...]:
        if each.total_seconds is None or each.clock_hz is None:
            return each.device, *["-"] * 7, ""
        verdict = "smallest that serves" if is_best else "serves"
        if not self.serves(each):
            verdict = (
                "does not fit" if each.unfit_nodes else "not known" if each.holes else "too slow"
            )
        return (
            each.device,
            f"{each.device_share:.1%}",
            f"{each.clock_hz / 1e6:,g} MHz",
            duration(each.total_seconds),
            duration((each.host_cycles or 0) / each.clock_hz)
            if each.uncounted_nodes and each.host
            else "-",
            *(size(n or 0) for n in (each.min_sram_bytes, each.sram_bytes, each.flash_bytes)),
            verdict * is_judged,
        )
