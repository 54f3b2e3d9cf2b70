"""A tensor that a server holds for the next run, and that the client can compute again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from delegate.ir.tensors import Array, DType

_MOST_RUNS = 1024
"""After so many the tensors are fetched, which bounds the work of computing them again."""


@dataclass(eq=False)
class Held:
    """`np.asarray` of it gives its values."""

    dtype: DType
    shape: tuple[int, ...]
    where: object
    """The stream and the handle that hold it."""
    number: int
    made_by: "LoggedRun | None" = None
    position: int = 0
    nbytes = 0
    """In a message."""

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        assert self.made_by
        return self.made_by.outputs()[self.position]


class LoggedRun:
    """The inputs of a run whose outputs are held. Some are held themselves, by the run before."""

    def __init__(
        self, inputs: Sequence[Any], run: Callable[[Sequence[Array]], Sequence[Array]]
    ) -> None:
        self._inputs = [x if isinstance(x, Held) else x.copy() for x in inputs]
        self._run, self._outputs = run, list[Array]()
        before = self._before()
        self._count: int = 1 + (before._count if before else 0)
        self._size: int = sum(x.nbytes for x in inputs) + before._size if before else 0

    def should_fetch(self, state_bytes: int) -> bool:
        """Whether the log has grown to cost more than the tensors that it stands for."""
        return self._count >= _MOST_RUNS or self._size > max(state_bytes, 2**20)

    def outputs(self) -> Sequence[Array]:
        chain, run = list[LoggedRun](), cast(LoggedRun | None, self)
        while run and not run._outputs:
            chain.append(run)
            run = run._before()
        while chain:
            step = chain.pop()
            step._outputs, step._inputs = list(step._run(list(map(np.asarray, step._inputs)))), []
        return self._outputs

    def _before(self) -> "LoggedRun | None":
        return next((x.made_by for x in self._inputs if isinstance(x, Held)), None)
