"""What a fit did, and the file that it made."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from delegate.files import TFLITE, PathName
from delegate.fitting.standing import Standing
from delegate.ir.graph import OriginalNode
from delegate.planner.plan import Plan
from delegate.reports.html.sheets import write_sheet
from delegate.reports.sheet import Section, Sheet
from delegate.text import counted, listed, printable

FORMAT_VERSION = 1


@dataclass(frozen=True)
class NodeNote:
    """Something that is said of some nodes of the original model."""

    nodes: tuple[OriginalNode, ...]
    text: str


@dataclass(frozen=True, kw_only=True)
class Fitted:
    """`str()` of it is the report, and `to_dict()` is what `--json` prints."""

    device: str
    precision: str
    passed: bool
    """False if a budget is missed, the outputs are ruined, or `require_full` is not met."""
    before: Standing
    after: Standing
    sqnr: float | None
    """Of the worst output against the original's, in decibels, on samples held out from
    calibration."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    refinements: tuple[str, ...]
    changes: tuple[NodeNote, ...]
    on_cpu: tuple[NodeNote, ...]
    notes: tuple[str, ...]
    failures: tuple[str, ...]
    plan: Plan = field(repr=False)
    content: bytes = field(repr=False)
    """The TFLite file."""
    _sources: tuple[object, ...] = field(repr=False, default=())

    def save(self, path: PathName) -> None:
        """Writes the file whole, and never over the model that it was made from."""
        with TFLITE.replacing(path, self._sources) as draft:
            draft.write_bytes(self.content)

    def to_dict(self) -> dict[str, Any]:
        own = {k: v for k, v in vars(self).items() if k not in ("plan", "content", "_sources")}
        return {"format_version": FORMAT_VERSION, **msgspec.json.decode(msgspec.json.encode(own))}

    def _headline(self) -> str:
        where = (
            f"{counted(self.after.cpu_nodes, 'node')} on the CPU"
            if self.on_cpu
            else "nothing on the CPU"
        )
        verb = "Fitted" if self.passed else "FAILED to fit well"
        return f"{verb} to {printable(self.device)} in {self.precision}, with {where}."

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
        return rows + (
            [] if self.sqnr is None else [("SQNR of the worst output", "-", f"{self.sqnr:.1f} dB")]
        )

    def _sheet(self) -> Sheet:
        lists = {
            "Inputs": self.inputs,
            "Outputs": self.outputs,
            "Changes": _grouped(self.changes),
            "Refinements that measured better": self.refinements,
            "Still on the CPU": _grouped(self.on_cpu),
            "Notes": self.notes,
        }
        sections = (Section(title, items=items) for title, items in lists.items())
        return Sheet(self._headline(), self.failures, [Section(rows=self._figures()), *sections])

    def write_html(self, path: PathName) -> None:
        """The report as a page, with a row for each change."""
        rows = [(str(node), note.text) for note in self.changes for node in note.nodes]
        sheet, each = (
            self._sheet(),
            Section("Each node", [("Node", "Change"), *dict.fromkeys(rows)]),
        )
        write_sheet(replace(sheet, sections=[*sheet.sections, each]), path, self._sources)

    def __str__(self) -> str:
        return str(self._sheet())


def _grouped(notes: tuple[NodeNote, ...]) -> list[str]:
    by_text: dict[str, dict[OriginalNode, None]] = {}
    for note in notes:
        by_text.setdefault(note.text, {}).update(dict.fromkeys(note.nodes))
    lines = []
    for text, nodes in by_text.items():
        ops = Counter(node.op for node in nodes).most_common()
        kinds = ", ".join(f"{count} {printable(op)}" for op, count in ops)
        lines.append(
            f"{printable(text)}: {listed(map(str, nodes), 'and') if len(nodes) <= 3 else kinds}"
        )
    return lines
