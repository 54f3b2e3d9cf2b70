"""The matcher, with which a rule looks at the operations that write its inputs."""

from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.ops.base import Op

_Found = TypeVar("_Found")
_Op = TypeVar("_Op", bound=Op)


class NoMatchError(Exception):
    """Ends a rule that does not apply."""


def need(condition: object) -> None:
    if not condition:
        raise NoMatchError


class Matcher:
    """Walks back from a value. What it passes becomes part of the rule's patch."""

    def __init__(
        self, writers: Mapping[Hashable, Operation[Value]], reads: Mapping[Hashable, int]
    ) -> None:
        """`reads` counts how often each value is read, by operations and as an output."""
        self._writers = writers
        self._reads = reads
        self.passed: list[Operation[Value]] = []

    def writer(self, y: Value, kind: type[_Op]) -> tuple[_Op, Operation[Value]]:
        """The op of that kind that writes y, and its operation."""
        step = self._writers.get(y.key)
        if step is None or not isinstance(step.definition, kind):
            raise NoMatchError
        self.passed.append(step)
        return step.definition, step

    def private_writer(self, y: Value, kind: type[_Op]) -> tuple[_Op, Operation[Value]]:
        """The same, if y is its only output and is read only once. So it can be merged away."""
        op, step = self.writer(y, kind)
        need(self._reads.get(y.key) == 1 and len(step.outputs) == 1)
        return op, step

    def first(self, *options: Callable[[], _Found]) -> _Found:
        """The result of the first option that matches."""
        for option in options:
            count = len(self.passed)
            try:
                return option()
            except NoMatchError:
                del self.passed[count:]
        raise NoMatchError
