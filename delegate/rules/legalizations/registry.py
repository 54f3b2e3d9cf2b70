"""The list of rewrites. Each is written as a lowering is."""

from collections.abc import Callable
from typing import TypeVar

from delegate.graph.rewriting import Rewrite
from delegate.ops.base import Op

_Rewrite = TypeVar("_Rewrite", bound=Rewrite)

LEGALIZATIONS: list[tuple[tuple[type[Op], ...], Rewrite]] = []


def legalizes(*ops: type[Op]) -> Callable[[_Rewrite], _Rewrite]:
    def register(rule: _Rewrite) -> _Rewrite:
        LEGALIZATIONS.append((ops, rule))
        return rule

    return register
