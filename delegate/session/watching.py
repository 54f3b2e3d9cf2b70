"""What is told of each leg of a run as it goes: a tracer, or the clock of a profile."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Literal, Protocol

from delegate import telemetry
from delegate.graph.graph import Node

_MOST_SPANS = 1000


@dataclass(frozen=True)
class LegInfo:
    """A partition, some nodes on the CPU between two, or one node that the host runs."""

    kind: Literal["partition", "cpu", "host"]
    nodes: Sequence[Node]
    origins: Sequence[Sequence[Node]] = ()
    """On the CPU, the nodes of each operation."""


class Watcher(Protocol):
    def leg(self, info: LegInfo) -> AbstractContextManager[None]:
        """Around each leg. Those of a called graph are inside the leg of its caller."""

    def on_device(self, seconds: float | None) -> None:
        """The partition has taken that long on the device. None if the CPU stood in."""

    def on_cpu(self, operation: int) -> None:
        """The operation at that position in the leg has ended."""


class SpanWatcher:
    def __init__(self) -> None:
        self._count = 0
        self._latest: telemetry.Span | None = None

    @contextmanager
    def leg(self, info: LegInfo) -> Iterator[None]:
        self._count += 1
        if self._count > _MOST_SPANS or not info.nodes:
            self._latest = None
            yield
            return
        name = "delegate.partition" if info.kind == "partition" else "delegate.cpu"
        attributes = {"delegate.nodes": len(info.nodes), "delegate.first_node": info.nodes[0].id}
        with telemetry.span(name, attributes) as self._latest:
            yield

    def on_device(self, seconds: float | None) -> None:
        if self._latest and seconds is None:
            self._latest.set_attribute("delegate.fell_back", True)

    def on_cpu(self, operation: int) -> None:
        """Single operations are too many for a trace."""
