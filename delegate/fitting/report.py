"""What a fit did, and the file that it made."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import msgspec

from delegate.data.noise import WorstSamples
from delegate.device.protocol import FileFormat
from delegate.files import PathName
from delegate.fitting.board import BoardBudget
from delegate.fitting.exporter import export
from delegate.fitting.measured_file import MeasuredFile
from delegate.fitting.page import graph_section, trade_sections
from delegate.fitting.summary import PlanSummary
from delegate.graph.graph import Graph, OriginalNode
from delegate.planner.plan import Plan
from delegate.planner.writing.file_formats import OUTPUT_KINDS, format_named_by
from delegate.reports.html.sheets import write_sheet
from delegate.reports.sheet import Section, Sheet
from delegate.text import counted, duration, listed, printable, size

FORMAT_VERSION = 1
_MOST_NAMED = 3


@dataclass(frozen=True)
class NodeNote:
    """Something that is said of some nodes of the original model."""

    nodes: tuple[OriginalNode, ...]
    text: str


@dataclass(frozen=True)
class ErrorShare:
    """One node's estimated share of the noise that is left in the file's outputs."""

    nodes: tuple[OriginalNode, ...]
    kind: str
    """"activations" for its results, or "weights"."""
    share: float

    def __str__(self) -> str:
        first, *others = self.nodes
        fused = f", with {counted(len(others), 'other node')}" if others else ""
        return f"{self.share:.0%}: the {self.kind} of {first}{fused}"


@dataclass(frozen=True)
class OnDevice:
    """The SQNR of the worst output, or concatenated part of one, for a few held-out samples."""

    samples: int
    sqnr: float
    simulated_sqnr: float
    """By our kernels, which give all the other figures."""

    def __str__(self) -> str:
        return (
            f"The device itself gives {self.sqnr:.1f} dB on {counted(self.samples, 'sample')},"
            f" where our kernels give {self.simulated_sqnr:.1f}."
        )


@dataclass(frozen=True, kw_only=True)
class Fitted:
    """`str()` of it is the report, and `to_dict()` is what `--json` prints.

    Every function that takes a model takes this too, for the file that was made.
    """

    device: str
    file_format: FileFormat
    compiler: str | None
    """The one that has compiled the file. Without one, the placement is only a forecast."""
    precision: str
    """The one that most nodes of the file compute in."""
    precisions: Mapping[str, int]
    """How many of the file's nodes compute in each precision, the commonest first."""
    passed: bool
    """False if there are `failures`."""
    before: PlanSummary
    after: PlanSummary
    samples: int
    """How many calibration samples the file was measured on."""
    sqnr: float | None
    """Of the worst part of any output against the original's, in decibels."""
    held_out_sqnr: float | None
    """The same on the fifth of the samples that calibration did not see."""
    worst_part: str | None
    worst_samples: WorstSamples | None
    on_device: OnDevice | None
    """None if our kernels give the device's results to the bit, or if it did not run the file."""
    agreement: float | None
    """The share of the samples that keep the original's best class."""
    error_sources: tuple[ErrorShare, ...]
    """The largest first."""
    narrow_cycles: int | None
    """If some nodes were raised for accuracy, the cycles of the file that has none raised."""
    flash_bytes: int | None
    """The compiled file. Like the next two, it is None without a compiler."""
    sram_bytes: int | None
    """The runtime's arena, or the chip's cache where the arena is in DRAM."""
    seconds: float | None
    """For a run, on the device and its host."""
    budget: BoardBudget
    candidates: tuple[MeasuredFile, ...]
    """The files that were compiled and measured for a board's budgets, or as `alternatives`."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    refinements: tuple[str, ...]
    changes: tuple[NodeNote, ...]
    on_cpu: tuple[NodeNote, ...]
    notes: tuple[str, ...]
    failures: tuple[str, ...]
    plan: Plan = field(repr=False)
    content: bytes = field(repr=False)
    """The file."""
    _graph: Graph = field(repr=False)
    _errors: Mapping[OriginalNode, float] = field(repr=False, default_factory=dict)
    _sources: tuple[object, ...] = field(repr=False, default=())
    _subject: tuple[str, ...] = field(repr=False, default=())

    def save(self, path: PathName) -> None:
        """Writes the file whole, and never over the model that it was made from.

        A name that ends as the other format's do gets what `export` makes of the file.
        """
        named = format_named_by(path) or self.file_format
        if named != self.file_format:
            OUTPUT_KINDS[named].check(path, self._sources)
            export(self, path)
            return
        with OUTPUT_KINDS[named].replacing(path, self._sources) as draft:
            draft.write_bytes(self.content)

    def to_dict(self) -> dict[str, Any]:
        own = {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
        return {"format_version": FORMAT_VERSION, **msgspec.json.decode(msgspec.json.encode(own))}

    def _headline(self) -> str:
        where = (
            f"{counted(self.after.cpu_nodes, 'node')} on the CPU"
            if self.on_cpu
            else "nothing on the CPU"
        )
        verb = "Fitted" if self.passed else "FAILED to fit"
        precisions = self.precision
        if len(self.precisions) > 1:
            each = (f"{name} ({counted(count, 'node')})" for name, count in self.precisions.items())
            precisions = listed(each, "and")
        return f"{verb} to {printable(self.device)} in {precisions}, with {where}."

    def _figures(self) -> list[tuple[str, ...]]:
        forms = {
            "Work on the device": ("device_share", ".1%"),
            "Nodes on the CPU": ("cpu_nodes", ","),
            "Partitions": ("partitions", ","),
            "Cycles, with the host": ("total_cycles", ","),
            "Working memory, bytes": ("working_bytes", ","),
            "File, bytes": ("file_bytes", ","),
            "Top-1": ("top1", ".2%"),
        }
        rows: list[tuple[str, ...]] = [("", "Before", "After")]
        for title, (name, form) in forms.items():
            values = [getattr(side, name) for side in (self.before, self.after)]
            if values != [None, None]:
                rows.append((title, *("-" if v is None else format(v, form) for v in values)))
        if self.agreement is not None:
            rows.append(("Answers kept", "-", f"{self.agreement:.1%}"))
        if self.sqnr is not None:
            rows.append(("SQNR of the worst part", "-", f"{self.sqnr:.1f} dB"))
        if self.held_out_sqnr is not None:
            rows.append(("  on held-out samples", "-", f"{self.held_out_sqnr:.1f} dB"))
        return rows

    def _on_the_board(self) -> list[str]:
        if self.flash_bytes is None:
            return []
        flash, sram, max_latency = self.budget.flash, self.budget.sram, self.budget.max_latency
        lines = [f"Flash: {size(self.flash_bytes)}" + (f", of {size(int(flash))}" if flash else "")]
        if self.sram_bytes is not None:
            limit = f", of {size(int(sram))}" if sram else ""
            lines.append(f"SRAM: {size(self.sram_bytes)}{limit}")
        if self.seconds:
            limit = f", of {duration(max_latency)}" if max_latency else ""
            lines.append(f"Latency: {duration(self.seconds)}{limit}")
        return lines

    def _accuracy(self) -> list[str]:
        if self.worst_samples is None:
            return []
        lines = [
            f"The worst part is {self.worst_part}.",
            f"Among the samples, {self.worst_samples}.",
        ]
        if self.on_device:
            lines.append(str(self.on_device))
        if self.narrow_cycles and self.after.total_cycles:
            extra = self.after.total_cycles - self.narrow_cycles
            cost = f"{extra:,} cycles, {extra / self.narrow_cycles:.0%} more than"
            if extra <= 0:
                cost = "no more cycles than"
            lines.append(
                f"Raising nodes for accuracy costs {cost} the {self.narrow_cycles:,} without."
            )
        return lines

    def _sheet(self) -> Sheet:
        lists = {
            "On the board": self._on_the_board(),
            f"Accuracy, on {counted(self.samples, 'calibration sample')}": self._accuracy(),
            "Where the error comes from": list(map(str, self.error_sources)),
            "Inputs": self.inputs,
            "Outputs": self.outputs,
            "Changes": _grouped(self.changes),
            "Refinements that measured better": self.refinements,
            "Still on the CPU": _grouped(self.on_cpu),
            "Notes": self.notes,
        }
        sections = (Section(title, items=items) for title, items in lists.items())
        figures = Section(rows=self._figures())
        placement = Section("Placement", items=[self._confirmation()])
        return Sheet(
            self._headline(), self.failures, [figures, placement, *sections], self._subject
        )

    def _confirmation(self) -> str:
        if self.compiler:
            return (
                f"{printable(self.compiler)} has compiled the file, and the placement is its own."
            )
        return "No compiler has confirmed the file, so the placement is a forecast."

    def write_html(self, path: PathName) -> None:
        """The report as a page, with the `candidates` in plots, the graph, and each change."""
        rows = [(str(node), note.text) for note in self.changes for node in note.nodes]
        sheet = self._sheet()
        by_node = Section("Each node", [("Node", "Change"), *dict.fromkeys(rows)])
        figures, *others = sheet.sections
        trade = trade_sections(self.candidates, self.budget)
        graph = graph_section(self._graph, self.plan, self._errors)
        sections = [figures, *trade, *others, graph, by_node]
        write_sheet(replace(sheet, sections=sections), path, self._sources)

    def __str__(self) -> str:
        return str(self._sheet())


def _grouped(notes: tuple[NodeNote, ...]) -> list[str]:
    by_text: dict[str, dict[OriginalNode, None]] = {}
    for note in notes:
        by_text.setdefault(note.text, {}).update(dict.fromkeys(note.nodes))
    lines = []
    for text, nodes in by_text.items():
        if len(nodes) <= _MOST_NAMED:
            which = listed(map(str, nodes), "and")
        else:
            ops = Counter(node.op for node in nodes).most_common()
            which = ", ".join(f"{count} {printable(op)}" for op, count in ops)
        lines.append(f"{printable(text)}: {which}")
    return lines
