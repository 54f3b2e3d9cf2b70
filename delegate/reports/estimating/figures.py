"""An estimate's figures, as a table, as JSON and as a trace."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from delegate.errors import ConfigError
from delegate.files import TRACE
from delegate.graph.scopes import short_name
from delegate.text import counted, duration, printable, size, table

FORMAT_VERSION = 1
_MOST_UNFIT = 20

Bound = Literal["compute", "memory"]


@dataclass(frozen=True, kw_only=True)
class EstimatedNode:
    """A source node's share of one partition. An operation is split evenly among its owners."""

    id: int
    op: str
    name: str
    partition: int
    estimated_cycles: int
    estimated_seconds: float
    macs: int
    memory_bytes: int
    """The bytes that it reads and writes."""
    bound: Bound | None
    """What most of its cycles wait for. None if it takes none."""
    fused: tuple[int, ...] = ()
    """The quantize and dequantize nodes that only state its scales. They have no rows."""


@dataclass(frozen=True, kw_only=True)
class HostNode:
    """A node that the host's core runs."""

    id: int
    op: str
    name: str
    estimated_cycles: int


@dataclass(frozen=True, kw_only=True)
class EstimatedLoop:
    node: int
    trips: int | None
    """None if only the data can tell. The totals then hold one iteration."""
    cycles_per_iteration: int
    """On the device and on the host, without the loops inside it."""


@dataclass(frozen=True, kw_only=True)
class EstimatedPartition:
    id: int
    """Its position in the plan."""
    subgraph: int
    estimated_cycles: int
    """Its nodes, its launch and both transfers, for all its runs."""
    runs: int = 1
    launch_cycles: int
    input_cycles: int
    output_cycles: int
    transfer_bytes: int
    working_bytes: int
    constant_bytes: int


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """What one run would cost the device. Where there is no estimate, the figures are None.

    `str(estimate)` is a table for people, and `to_dict()` is what `--json` prints.
    """

    device: str
    model: str = field(default="", compare=False)
    """The name of its file, without the directories."""
    estimated_cycles: int | None = None
    estimated_seconds: float | None = None
    clock_hz: float | None = None
    macs: int | None = None
    memory_bytes: int | None = None
    min_sram_bytes: int | None = None
    """The SRAM that it takes when it is compiled to take the least, whatever the limit."""
    sram_bytes: int | None = None
    """The SRAM that these cycles take. Without a limit, as much as the board allows."""
    sram_is_cache: bool = False
    """If it is, any size serves, even one below `min_sram_bytes`. Less only costs time."""
    flash_bytes: int | None = None
    """The device's constants, in whichever memory holds them."""
    constants_in_sram: bool = False
    """If they are, they count against `sram_limit` too."""
    dram_bytes: int | None = None
    """All the DRAM in use, with any constants that are there. Only a compiler gives it."""
    file_bytes: int | None = None
    """The compiled file, which also has the commands and the host's constants."""
    sram_limit: int | None = None
    unfit_nodes: tuple[int, ...] = ()
    """The ids of those that need more SRAM than the limit. The cycles are then for the least."""
    sram_curve: tuple[tuple[int, float], ...] = ()
    """If a sweep was asked for, some sizes of SRAM and the total seconds with each."""
    host: str | None = None
    host_cycles: int | None = None
    """For the nodes on the CPU and each crossing. None if the device states no host."""
    total_cycles: int | None = None
    total_seconds: float | None = None
    device_share: float = 0
    """Of the work."""
    macs_per_cycle: float | None = None
    basis: str = ""
    compiler: str | None = None
    """The name and version of the one that gave the figures. Without one they are rough."""
    nodes: tuple[EstimatedNode, ...] = ()
    host_nodes: tuple[HostNode, ...] = ()
    loops: tuple[EstimatedLoop, ...] = ()
    partitions: tuple[EstimatedPartition, ...] = ()
    uncounted_nodes: tuple[int, ...] = ()
    """The ids of the nodes that a run needs and the device does not take."""
    holes: tuple[str, ...] = ()
    """The time that `total_cycles` lacks, in words."""
    obstacles: tuple[str, ...] = ()
    """Why it meets no budget, whatever its figures: as when the host cannot run a node."""
    notes: tuple[str, ...] = ()
    """What the figures leave out, or why there are none."""

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **msgspec.json.decode(msgspec.json.encode(self))}

    def summary(self) -> str:
        """One line: the totals, or why there are none."""
        device = printable(self.device)
        if self.estimated_seconds is None or self.clock_hz is None:
            return f"{device} has no estimate: {'; '.join(self.notes)}"
        cycles = self.estimated_cycles or 0
        on_device = (
            f"{cycles:,} cycles, {duration(self.estimated_seconds)} at"
            f" {self.clock_hz / 1e6:,g} MHz, {self.macs:,} MACs, {self.memory_bytes:,} bytes moved"
        )
        if not (self.host_cycles or self.holes):
            return f"Estimate for {device}: {on_device}"
        return f"Estimate for {device}: {self.latency()} in all. The device's part is {on_device}"

    def latency(self) -> str:
        """The time of a run in words, for the device and its host together."""
        if self.total_seconds is None:
            return "not known"
        total = duration(self.total_seconds)
        return f"over {total}" if self.holes else total

    def __str__(self) -> str:
        if self.estimated_cycles is None:
            return self.summary()
        lines = [self.summary(), *self._totals(), self.caveat()]
        lines += [f"Warning: {printable(obstacle)}." for obstacle in self.obstacles]
        lines += [f"Note: {note}." for note in self.notes]
        lines += ["", *table(_node_rows(self.nodes, self.estimated_cycles))]
        if self.host_nodes:
            rows = (
                (str(n.id), n.op, short_name(n.name), f"{n.estimated_cycles:,}")
                for n in self.host_nodes
            )
            lines += ["", *table([("Node", "Op", "Name", "Cycles on the host"), *rows])]
        return "\n".join([*lines, "", *table(_partition_rows(self.partitions))])

    def caveat(self) -> str:
        if self.compiler:
            return f"The device's figures are {printable(self.compiler)}'s, not measurements."
        if basis := printable(self.basis):
            return f"These figures are rough: they model {basis}, and are not measurements."
        return "These figures are rough: a cost model's estimates, not measurements."

    def _totals(self) -> Iterator[str]:
        if self.host_nodes:
            yield (
                f"With {counted(len(self.host_nodes), 'node')} on {printable(self.host or '')}:"
                f" roughly {self.total_cycles:,} cycles, {duration(self.total_seconds or 0)}"
            )
        if self.sram_bytes or self.compiler:
            yield f"SRAM: {self._sram()}. {self._other_memory()}"
        if self.unfit_nodes:
            ids = ", ".join(map(str, self.unfit_nodes[:_MOST_UNFIT]))
            if len(self.unfit_nodes) > _MOST_UNFIT:
                ids += ", ..."
            yield f"It does not fit in {size(self.sram_limit or 0)}. These nodes need more: {ids}"
        for loop in self.loops:
            trips = (
                "an unknown number of times" if loop.trips is None else counted(loop.trips, "time")
            )
            each = counted(loop.cycles_per_iteration, "cycle")
            yield f"Node {loop.node} loops {trips}, at {each} per iteration"

    def _sram(self) -> str:
        used = size(self.sram_bytes or 0)
        if self.sram_is_cache:
            return f"{used}, as a cache of which less only costs time"
        parts = [] if self.min_sram_bytes is None else [f"{size(self.min_sram_bytes)} at least"]
        if not self.unfit_nodes:
            parts.append(f"{used} {'within the limit' if self.sram_limit else 'for these cycles'}")
        return ", ".join(parts)

    def _other_memory(self) -> str:
        text = f"Flash: {size(self.flash_bytes or 0)}"
        if self.constants_in_sram:
            text = f"Constants, in SRAM too: {size(self.flash_bytes or 0)}"
        if self.file_bytes:
            text += f", in a file of {size(self.file_bytes)}"
        return f"{text}. DRAM: {size(self.dram_bytes)}" if self.dram_bytes else text

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """The totals as a page, which is that of a `Choice` of this one device."""
        from delegate.reports.estimating.family import Choice  # it imports this module

        Choice((self,)).write_html(path)

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a timeline in Chrome's trace format, which Perfetto opens."""
        if self.clock_hz is None:
            raise ConfigError(f"there is no trace to write, as {self.summary()}")
        trace = {
            "traceEvents": list(self._events(self.clock_hz)),
            "displayTimeUnit": "ns",
            "otherData": {"summary": self.summary(), "notes": "; ".join(self.notes)},
        }
        with TRACE.replacing(path) as draft:
            draft.write_text(json.dumps(trace), "ascii")

    def _events(self, clock_hz: float) -> Iterator[dict[str, Any]]:
        def span(name: str, kind: str, track: int, start: int, cycles: int, **args: Any) -> Any:
            # Viewers keep whole nanoseconds. Rounding the ends keeps neighbours from overlapping.
            begin, end = (round(at * 1e9 / clock_hz) for at in (start, start + cycles))
            where = {"pid": 1, "tid": track, "ts": begin / 1e3, "dur": (end - begin) / 1e3}
            args["estimated_cycles"] = cycles
            return {"name": name, "cat": kind, "ph": "X", **where, "args": args}

        for kind, track, name in (
            ("process_name", 1, f"{self.device} (estimated)"),
            ("thread_name", 1, "partitions"),
            ("thread_name", 2, "nodes"),
        ):
            yield {"name": kind, "ph": "M", "pid": 1, "tid": track, "args": {"name": name}}
        steps: dict[int, list[tuple[str, str, int, dict[str, Any]]]] = {}
        for node in self.nodes:
            details = {
                key: getattr(node, key) for key in ("id", "op", "macs", "memory_bytes", "bound")
            }
            step = (f"{node.op} {node.name}", "node", node.estimated_cycles, details)
            steps.setdefault(node.partition, []).append(step)
        now = 0
        for part in self.partitions:
            yield span(f"partition {part.id}", "partition", 1, now, part.estimated_cycles)
            for name, kind, cycles, details in (
                ("launch", "launch", part.launch_cycles, {}),
                ("inputs", "transfer", part.input_cycles, {}),
                *steps[part.id],
                ("outputs", "transfer", part.output_cycles, {}),
            ):
                if cycles or kind == "node":
                    yield span(name, kind, 2, now, cycles, **details)
                now += cycles


def _node_rows(nodes: Sequence[EstimatedNode], total: int) -> Iterator[Sequence[str]]:
    yield "Node", "Op", "Name", "Partition", "Cycles", "Share", "Time", "MACs", "Bytes", "Bound"
    for node in nodes:
        yield (
            str(node.id),
            node.op,
            short_name(node.name),
            str(node.partition),
            f"{node.estimated_cycles:,}",
            f"{node.estimated_cycles / max(total, 1):.1%}",
            duration(node.estimated_seconds),
            f"{node.macs:,}",
            f"{node.memory_bytes:,}",
            node.bound or "",
        )


def _partition_rows(partitions: Sequence[EstimatedPartition]) -> Iterator[Sequence[str]]:
    yield "Partition", "Cycles", "Launch", "Transfer", "Working bytes", "Constant bytes"
    for part in partitions:
        transfer = part.input_cycles + part.output_cycles
        yield (
            str(part.id),
            f"{part.estimated_cycles:,}",
            f"{part.launch_cycles:,}",
            f"{transfer:,} for {counted(part.transfer_bytes, 'byte')}",
            f"{part.working_bytes:,}",
            f"{part.constant_bytes:,}",
        )
