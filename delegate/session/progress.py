"""What the partitions of one run know of each other."""

from collections.abc import Mapping, Sequence

from delegate.device.client.failures import Deadline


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

    @property
    def is_late(self) -> bool:
        return self.deadline is not None and not self.deadline.left()

    def time_out(self) -> None:
        self.deadline = Deadline("the run", 0)


class CannotTellError(Exception):
    """Ends a look-ahead that would be slow, or might not go as the run on the device does."""
