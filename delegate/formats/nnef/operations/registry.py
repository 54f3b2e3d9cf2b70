"""The table of operations, and the checks of attributes that many of them share."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from delegate.errors import OpError
from delegate.graph.decomposition import Decompose
from delegate.ir.tensors import format_shape

OPERATIONS: dict[str, Decompose] = {}
"""Each takes a Builder, tensors by position and attributes by name. The parser adds defaults."""

_R = TypeVar("_R", bound=Decompose)


def operation(name: str) -> Callable[[_R], _R]:
    def register(decompose: _R) -> _R:
        OPERATIONS[name] = decompose
        return decompose

    return register


def need_axes(axes: Sequence[int], rank: int) -> None:
    """NNEF counts no axis from the end."""
    if not all(0 <= axis < rank for axis in axes) or len(set(axes)) < len(axes):
        raise OpError(f"the axes {format_shape(axes)} must be distinct, and from 0 to {rank - 1}")


def need_length(what: str, values: Sequence[object], length: int) -> None:
    if len(values) != length:
        raise OpError(f"{what} must have {length} entries, but is {format_shape(values)}")


def need_positive(what: str, values: Sequence[int], length: int) -> None:
    need_length(what, values, length)
    if min(values, default=1) < 1:
        raise OpError(f"{what} must be positive, but is {format_shape(values)}")
