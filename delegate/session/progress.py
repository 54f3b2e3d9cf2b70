"""What the partitions of one run know of each other."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from delegate import telemetry
from delegate.device.client.cancellation import Cancellation
from delegate.device.client.failures import Deadline
from delegate.session.watching import SpanWatcher, Watcher


class Progress:
    def __init__(self, timeout: float | None = None) -> None:
        self.fallen: set[object] = set()
        """What has fallen back, and stays in this process for the rest of the run."""
        self.deadline = None if timeout is None else Deadline("the run", timeout)
        self.carry: Mapping[int, int] = {}
        """For each of the graph's outputs that a server may keep, the input that it becomes."""
        self.kept_outputs: dict[object, Sequence[int]] = {}
        """By partition, the positions of those outputs."""
        self.is_look_ahead = False
        """The run is made only to see whether its loops end, and must leave the device alone."""
        self.cancellation: Cancellation | None = None
        self.watcher: Watcher | None = None

    @property
    def is_late(self) -> bool:
        return self.deadline is not None and not self.deadline.left()

    def check_wanted(self) -> None:
        if self.cancellation and self.cancellation():
            raise CancelledRunError

    def time_out(self) -> None:
        self.deadline = Deadline("the run", 0)


@contextmanager
def in_a_span(device: str, runs: Sequence[Progress]) -> Iterator[None]:
    """For one run, or for a batch."""
    attributes: dict[str, str | int] = {"delegate.device": device, "delegate.runs": len(runs)}
    with telemetry.span("delegate.run", attributes) as span:
        if span.is_recording():
            runs[0].watcher = SpanWatcher()
        yield
        if any(run.fallen for run in runs):
            span.set_attribute("delegate.fell_back", True)


class CancelledRunError(Exception):
    """Ends a run that nobody waits for. Nothing falls back."""


class CannotTellError(Exception):
    """Ends a look-ahead that would be slow, or might not go as the run on the device does."""
