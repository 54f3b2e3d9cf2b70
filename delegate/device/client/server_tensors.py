"""Outputs that stay on the server for the next run, and a log from which to compute them again.

A decoder's cache need not cross the wire at each step. But the server may be lost at any time, so
the client logs the inputs of each run, and can replay them on the CPU.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from delegate.ir.tensors import Array, DType

_MOST_RUNS = 1024
"""After so many runs the tensors are fetched, which bounds the work of a replay."""
_NEGLIGIBLE_BYTES = 2**20


@dataclass(eq=False)
class ServerTensor:
    """Stands for an output that stayed on the server. `np.asarray` computes its values."""

    dtype: DType
    shape: tuple[int, ...]
    location: object
    """The stream and the prepared model that it belongs to."""
    number: int
    """The server's name for it."""
    made_by: "LoggedRun | None" = None
    position: int = 0
    """Among the outputs of `made_by`."""
    nbytes = 0
    """It takes no room in a message."""

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        assert self.made_by
        return self.made_by.outputs()[self.position]


class LoggedRun:
    """The inputs of a run whose outputs stay on the server.

    Inputs that are ServerTensors lead to the run before, so logged runs form a chain.
    """

    def __init__(
        self, inputs: Sequence[Any], run: Callable[[Sequence[Array]], Sequence[Array]]
    ) -> None:
        self._inputs = [x if isinstance(x, ServerTensor) else x.copy() for x in inputs]
        self._run = run
        self._outputs: list[Array] = []
        self.chain_length: int = 1
        self.chain_bytes: int = 0
        """The size of the inputs that are logged after the chain's first run."""
        if previous := self.previous():
            self.chain_length = previous.chain_length + 1
            self.chain_bytes = previous.chain_bytes + sum(x.nbytes for x in inputs)

    def should_fetch(self, state_bytes: int) -> bool:
        """Whether the log has grown to cost more than the tensors that it stands for."""
        is_too_large = self.chain_bytes > max(state_bytes, _NEGLIGIBLE_BYTES)
        return is_too_large or self.chain_length >= _MOST_RUNS

    def outputs(self) -> Sequence[Array]:
        """Replays the chain from its oldest run. It is too long for recursion."""
        newest_first = []
        run: LoggedRun | None = self
        while run and not run.is_replayed:
            newest_first.append(run)
            run = run.previous()
        while newest_first:
            newest_first.pop().replay()  # popping frees each run's outputs after their use
        return self._outputs

    @property
    def is_replayed(self) -> bool:
        return bool(self._outputs)

    def replay(self) -> None:
        """Computes the outputs, and drops the inputs and with them the earlier runs."""
        self._outputs = list(self._run([np.asarray(x) for x in self._inputs]))
        self._inputs = []

    def previous(self) -> "LoggedRun | None":
        return next((x.made_by for x in self._inputs if isinstance(x, ServerTensor)), None)
