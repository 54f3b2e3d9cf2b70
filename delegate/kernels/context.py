"""What a kernel sees when it is prepared, and when it is bound."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol, TypeAlias

import numpy.typing as npt

from delegate.ir.numerics import REFERENCE, Numerics, Rounding
from delegate.ir.tensors import Array, Operand

Searches: TypeAlias = dict[str, bytes]
"""What kernels have found by searching, each under the hash of its question. It can be saved."""


@dataclass(frozen=True)
class PrepareContext:
    """An operation's operands at prepare time. Constants have data; shapes may be symbolic."""

    inputs: Sequence[Operand | None]
    outputs: Sequence[Operand]
    numerics: Numerics = REFERENCE
    searches: Searches | None = None

    @property
    def out(self) -> Operand:
        return self.outputs[0]

    @property
    def rounding(self) -> Rounding:
        return self.numerics.rounding


class BindContext(Protocol):
    """An operation's buffers for one set of shapes: contiguous, and in working types.

    Binding computes nothing and touches no buffer. It records the calls that each run makes.
    An operation whose outputs are all empty is not bound.
    """

    def input(self, position: int = 0) -> Array:
        """An input's buffer. It is read-only, unless the op works in place and it is the output."""

    def output(self, position: int = 0) -> Array:
        """An output's buffer."""

    def scratch(self, shape: int | Sequence[int], dtype: npt.DTypeLike = "float32") -> Array:
        """Memory that is this operation's while it runs, and holds nothing between runs.

        The total asked for must not grow when an input shrinks, or shrinking could force a new
        memory plan.
        """

    def loops(self) -> ModuleType | None:
        """The fused loops, if they are loaded. A kernel that asks is bound again once they are."""

    def call(self, function: Callable[..., object], *arguments: Any, **keywords: Any) -> None:
        """Appends a call to the run."""


Kernel: TypeAlias = Callable[[BindContext], None]
"""A prepared kernel. Calling it binds it. It is shared between threads, and keeps no run state."""
