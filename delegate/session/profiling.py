"""Measures where the time of a run goes."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from delegate.errors import ConfigError
from delegate.files import TRACE, PathName
from delegate.graph.graph import Node
from delegate.graph.scopes import short_name
from delegate.session.control import RunControl
from delegate.session.engine import Engine, Inputs
from delegate.session.watching import LegInfo
from delegate.text import duration, printable, table

FORMAT_VERSION = 1
_MOST_EVENTS = 100_000
"""In a trace. The table counts them all."""

Kind = Literal["partition", "transfer", "cpu", "fallback"]


@dataclass(frozen=True, kw_only=True)
class MeasuredStep:
    kind: Kind
    """A "transfer" is all that a partition takes beyond the device's own time: the conversions at
    its edges, the wire both ways, and any wait. A "fallback" is a partition that the CPU ran."""
    nodes: tuple[int, ...]
    name: str
    """That of its node in the source. For a partition, those of its first and its last."""
    op: str
    """Empty for a partition and its transfer."""
    seconds: float
    """For all its calls, but without any graph that it calls."""
    calls: int


@dataclass(frozen=True)
class _Event:
    kind: Kind
    nodes: Sequence[Node]
    start: float
    seconds: float
    own_seconds: float


@dataclass(frozen=True)
class RunProfile:
    """The measured time of one run. `str()` of it is a table, with the longest step first."""

    device: str
    seconds: float
    steps: tuple[MeasuredStep, ...]
    """In the order in which they first ran."""
    _events: Sequence[_Event] = field(repr=False, compare=False)

    def summary(self) -> str:
        return f"One run on {self.device} took {duration(self.seconds)}."

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "device": self.device,
            "seconds": self.seconds,
            "steps": [{**vars(step), "nodes": list(step.nodes)} for step in self.steps],
        }

    def write_trace(self, path: PathName) -> None:
        """Writes a timeline in Chrome's trace format, which Perfetto opens."""
        trace = {
            "traceEvents": list(map(_trace_event, self._events[:_MOST_EVENTS])),
            "displayTimeUnit": "ns",
            "otherData": {"summary": self.summary()},
        }
        with TRACE.replacing(path) as draft:
            draft.write_text(json.dumps(trace), "ascii")

    def __str__(self) -> str:
        rows = [("Time", "Share", "Calls", "Where", "Nodes", "Op", "Name")]
        for step in sorted(self.steps, key=lambda each: -each.seconds):
            share = f"{step.seconds / self.seconds:.1%}"
            first, count = step.nodes[0], len(step.nodes)
            nodes = f"node {first}" if count == 1 else f"{count:,} from node {first}"
            figures = duration(step.seconds), share, f"{step.calls:,}"
            rows.append(
                (
                    *figures,
                    step.kind,
                    nodes,
                    step.op,
                    short_name(step.name) if step.op else step.name,
                )
            )
        return "\n".join([printable(self.summary()), "", *table(rows)])


def profile(
    engine: Engine, device: str, inputs: Inputs, signature: str | None, runs: int
) -> RunProfile:
    if isinstance(runs, bool) or not isinstance(runs, int) or runs < 1:
        raise ConfigError(f"runs must be 1 or more, not {runs!r}")
    engine.attempt(inputs, signature, RunControl())  # the first at these shapes lays out memory
    measured = {}
    for _ in range(runs):
        clock = _Clock()
        engine.attempt(inputs, signature, RunControl(watcher=clock))
        measured[clock.now()] = clock.events
    seconds = sorted(measured)[(len(measured) - 1) // 2]
    return RunProfile(device, seconds, tuple(_steps(measured[seconds])), measured[seconds])


@dataclass
class _OpenLeg:
    info: LegInfo
    start: float
    last_mark: float
    inner_seconds: float = 0
    device_seconds: float | None = None


class _Clock:
    def __init__(self) -> None:
        self.events: list[_Event] = []
        self._open: list[_OpenLeg] = []
        self._origin = time.perf_counter()

    def now(self) -> float:
        return time.perf_counter() - self._origin

    @contextmanager
    def leg(self, info: LegInfo) -> Iterator[None]:
        start = self.now()
        self._open.append(leg := _OpenLeg(info, start, start))
        yield
        seconds = self.now() - start
        self._open.pop()
        if self._open:
            self._open[-1].inner_seconds += seconds
        if info.kind == "host":
            self.events.append(
                _Event("cpu", info.nodes, start, seconds, seconds - leg.inner_seconds)
            )
        elif info.kind == "partition":
            self.events += _partition_events(leg, seconds)

    def on_device(self, seconds: float | None) -> None:
        self._open[-1].device_seconds = seconds

    def on_cpu(self, operation: int) -> None:
        leg, now = self._open[-1], self.now()
        seconds = now - leg.last_mark
        nodes = leg.info.origins[operation] or leg.info.nodes[:1]
        self.events.append(_Event("cpu", nodes, leg.last_mark, seconds, seconds))
        leg.last_mark = now


def _partition_events(leg: _OpenLeg, seconds: float) -> Iterator[_Event]:
    nodes = leg.info.nodes
    if leg.device_seconds is None:
        yield _Event("fallback", nodes, leg.start, seconds, seconds)
        return
    on_device = min(leg.device_seconds, seconds)
    transfer = seconds - on_device
    yield _Event("transfer", nodes, leg.start, transfer, transfer)
    yield _Event("partition", nodes, leg.start + transfer, on_device, on_device)


def _steps(events: Sequence[_Event]) -> Iterator[MeasuredStep]:
    """The operations of one node, one after another, are one call of it."""
    grouped: dict[tuple[Kind, tuple[int, ...]], list[_Event]] = {}
    calls: dict[tuple[Kind, tuple[int, ...]], int] = {}
    previous = None
    for event in events:
        key = event.kind, tuple(node.id for node in event.nodes)
        grouped.setdefault(key, []).append(event)
        calls[key] = calls.get(key, 0) + (key != previous)
        previous = key
    for (kind, nodes), own in grouped.items():
        op, name = _op_and_name(own[0])
        seconds = sum(event.own_seconds for event in own)
        yield MeasuredStep(
            kind=kind, nodes=nodes, name=name, op=op, seconds=seconds, calls=calls[kind, nodes]
        )


def _op_and_name(event: _Event) -> tuple[str, str]:
    if event.kind == "cpu":
        computing = (node for node in event.nodes if "quantize" not in node.op.lower())
        node = next(computing, event.nodes[0])
        return node.op, _source_name(node)
    first, last = (short_name(_source_name(node)) for node in (event.nodes[0], event.nodes[-1]))
    return "", first if len(event.nodes) == 1 else f"{first} to {last}"


def _source_name(node: Node) -> str:
    """A fitted file's nodes go by those of the model that it was made from."""
    source = node.originals[0] if node.originals else node
    return source.name or source.module or f"node {source.id}"


def _trace_event(event: _Event) -> dict[str, Any]:
    op, name = _op_and_name(event)
    return {
        "name": f"{op or event.kind} {name}",
        "cat": event.kind,
        "ph": "X",
        "pid": 1,
        "tid": 1,
        "ts": 1e6 * event.start,
        "dur": 1e6 * event.seconds,
        "args": {"nodes": len(event.nodes), "first_node": event.nodes[0].id},
    }
