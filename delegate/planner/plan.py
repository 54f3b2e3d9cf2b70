"""The plan: where each source node runs and why, and what each emitted operation came from.

`nodes` lists every node of the file, the main graph's first. Each operation of a partition lists
the `nodes` that it came from, and an `inserted` one says why it was added. Among the keys are:

- A node's `module` and `source` (`file:line`), which are null where the file has none.
- Its `lowering`: the names of those that put it on the device, in order, or null. `exact` says
  whether they are all exact, and `note` how results can differ if not.
- Its `reasons`: every reason for the first refusal, then up to three new ones from later lowerings.
- Its `tried`: each refused attempt, as `{"lowering", "reasons"}`, also for a node on the device.
- A partition's `conversions`, which the host makes: `tensor`, `edge`, `source`, `target`, `nodes`,
  and `permutation` or null.

`str(plan)` has a column for the lowerings, a line for each conversion, and the notes under "Not
exact".
"""

import html
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from delegate.device.protocol import FloatPrecision, Reason, Rounding
from delegate.graph.graph import OriginalNode, came_from, describe, written_in
from delegate.graph.scopes import short_name
from delegate.ir.tensors import format_shape
from delegate.planner.placement import Placement
from delegate.planner.search import Attempt
from delegate.text import counted, printable, quoted, table

FORMAT_VERSION = 1
_MOST_NOTEBOOK_ROWS = 500


@dataclass(frozen=True, kw_only=True)
class PlannedNode:
    id: int
    subgraph: int
    op: str
    """The file's name for it."""
    ops: tuple[str, ...] = ()
    """Our names for it, such as CONV_2D for a Conv. There are none for some composites."""
    name: str
    placement: Placement
    partitions: tuple[int, ...]
    reasons: tuple[Reason, ...]
    output_shapes: tuple[tuple[int | str, ...], ...]
    """A string is a dim that is not known until the model runs. Equal strings are equal."""
    lowering: tuple[str, ...] | None
    """The lowerings that put it on the device, in order. None if there were none."""
    exact: bool
    """False if a lowering can make its results differ from the CPU path's."""
    note: str | None
    """How they can differ."""
    tried: tuple[Attempt, ...]
    """Each way to run it that was refused, in order, with all the reasons."""
    originals: tuple[OriginalNode, ...] = ()
    """In an exported or fitted file, the nodes of the original model that it came from."""
    module: str | None = None
    """Its path in the program that made the model, or its name's scope."""
    source: str | None = None
    """The line that made it, as file:line."""

    def title(self) -> str:
        """How messages name it."""
        whence = came_from(self.originals) or written_in(self.module, self.source)
        return describe(self.id, self.name, self.op) + whence

    def __str__(self) -> str:
        return f"{self.title()}: {_why(self) or self.placement}"


@dataclass(frozen=True, kw_only=True)
class PlannedOperation:
    op: str
    nodes: tuple[int, ...]
    """The ids of the source nodes that it was emitted for. Never empty."""
    inserted: str | None
    """Why it was added, if it is not a source node's own work."""


@dataclass(frozen=True, kw_only=True)
class PlannedConversion:
    """What the host does to a tensor as it enters or leaves a partition."""

    tensor: str
    edge: Literal["input", "output"]
    source: str
    target: str
    nodes: tuple[int, ...]
    """The ids of the source nodes that read the input, or write the output."""
    permutation: tuple[int, ...] | None = None
    """The axes of the source in the order that the target has them, if that is another."""

    def __str__(self) -> str:
        noun = "nodes" if len(self.nodes) > 1 else "node"
        nodes = f"{noun} {', '.join(map(str, self.nodes))}"
        how = f", transposing by {list(self.permutation)}" if self.permutation else ""
        return (
            f"The host converts {self.edge} {quoted(self.tensor)} of {nodes}"
            f" from {self.source} to {self.target}{how}."
        )


@dataclass(frozen=True, kw_only=True)
class PlannedPartition:
    nodes: tuple[int, ...]
    operations: tuple[PlannedOperation, ...]
    conversions: tuple[PlannedConversion, ...]
    working_bytes: int
    """The peak working memory in declared types, at `max_shapes` or else at the stored shapes."""
    constant_bytes: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`str(plan)` is a table for people, and `to_dict()` is what `--json` prints."""

    device: str
    float_precision: FloatPrecision
    """What the device computes float32 operations in, or may under `allow_fp16`."""
    rounding: Rounding
    """How the device rescales integer results. Only "reference" always equals the CPU path."""
    nodes: tuple[PlannedNode, ...]
    partitions: tuple[PlannedPartition, ...]

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **msgspec.json.decode(msgspec.json.encode(self))}

    def summary(self) -> str:
        """One line: how many nodes have each placement."""
        counts = Counter(node.placement for node in self.nodes)
        words = {
            "cpu": "on the CPU",
            "host": "on the host",
            "folded": "folded",
            "unsupported": "unsupported",
        }
        parts = [f"{counts[p]:,} {words[p]}" for p in sorted(counts) if p != "device"]
        if self.partitions:
            where = f"on {printable(self.device)} in {counted(len(self.partitions), 'partition')}"
            parts.insert(0, f"{counts['device']:,} {where}")
        return f"{counted(len(self.nodes), 'node')}: {', '.join(parts) or 'nothing to run'}"

    def __str__(self) -> str:
        return "\n".join([self.summary(), *self.cautions(), *self.details()])

    def _repr_html_(self) -> str:
        """The table that notebooks show. Of a large model, the nodes off the device come first."""
        nodes = sorted(self.nodes, key=lambda node: node.placement in ("device", "folded"))
        nodes = sorted(nodes[:_MOST_NOTEBOOK_ROWS], key=lambda node: node.id)
        head, *rows = _node_rows(nodes)
        body = (
            _html_row("td", *row, _why(n) or n.note or "")
            for row, n in zip(rows, nodes, strict=True)
        )
        notes = [self.summary(), *self.cautions()]
        if rest := len(self.nodes) - len(nodes):
            notes.append(f"The table leaves out {counted(rest, 'node')}; print(plan) lists all.")
        # The classes keep MathJax from taking dollar signs in names for mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            + "".join(f"<p>{html.escape(note)}</p>" for note in notes)
            + f"<table><thead>{_html_row('th', *head, 'Why')}</thead>"
            + f"<tbody>{''.join(body)}</tbody></table></div>"
        )

    def cautions(self) -> list[str]:
        """A line for each way in which the device's arithmetic is not the CPU's."""
        lines = []
        if self.float_precision == "float16":
            lines.append("The device computes floats in float16, so they differ from the CPU's.")
        if self.rounding != "reference":
            lines.append(
                f"The device uses {self.rounding} rounding, so integers may differ a step."
            )
        return lines

    def details(self) -> list[str]:
        """The lines of the tables of nodes, partitions and emitted operations."""
        lines = ["", *table(_node_rows(self.nodes))]
        for number, partition in enumerate(self.partitions):
            memory = (
                f"{partition.working_bytes:,} working bytes,"
                f" {partition.constant_bytes:,} constant bytes"
            )
            lines += ["", f"Partition {number}: {counted(len(partition.nodes), 'node')}, {memory}"]
            lines += ["  " + line for line in table(_operation_rows(partition.operations))]
            lines += [f"  {conversion}" for conversion in partition.conversions]
        if inexact := [node for node in self.nodes if not node.exact]:
            lines += ["", "Not exact:"]
            lines += [f"  {describe(n.id, n.name, n.op)}: {n.note}" for n in inexact]
        if explained := [
            node for node in self.nodes if any(r.code != "no_delegate" for r in node.reasons)
        ]:
            lines += ["", "Not on the device:", *(f"  {node}" for node in explained)]
        return lines


def _html_row(tag: str, *cells: str) -> str:
    escaped = (html.escape(printable(cell.rstrip())) for cell in cells)
    return f"<tr>{''.join(f'<{tag}>{cell}</{tag}>' for cell in escaped)}</tr>"


def _why(node: PlannedNode) -> str:
    return "; ".join(printable(reason.message) for reason in node.reasons)


def _node_rows(nodes: Sequence[PlannedNode]) -> Iterator[Sequence[str]]:
    lowered = any(node.lowering for node in nodes)
    headings = ["Node", "Op", "Name", "Output", "Placement"]
    yield [*headings, "Lowering"] if lowered else headings
    for node in nodes:
        name = short_name(node.name, node.module, node.source)
        shapes = " ".join(map(format_shape, node.output_shapes[:2]))
        if len(node.output_shapes) > 2:
            shapes += " ..."
        where = f"{node.placement} {','.join(map(str, node.partitions))}"
        how = " + ".join(node.lowering or ()) + ("" if node.exact else " (not exact)")
        cells = [str(node.id), node.op, name, shapes, where]
        yield [*cells, how] if lowered else cells


def _operation_rows(operations: Sequence[PlannedOperation]) -> Iterator[Sequence[str]]:
    yield "Operation", "From nodes", "Inserted for"
    for operation in operations:
        yield operation.op, ", ".join(map(str, operation.nodes)), operation.inserted or ""
