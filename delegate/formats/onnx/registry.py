"""The converters, by op and by the opset from which each applies."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from delegate.errors import UnsupportedError
from delegate.extensions import taken
from delegate.graph.decomposition import Decompose
from delegate.text import quoted

_Recipe = TypeVar("_Recipe", bound=Decompose)
_Choice = TypeVar("_Choice", bound=str)


@dataclass(frozen=True)
class OnnxConverter:
    """A decomposition whose signature is the op's schema: inputs by position, attributes by
    keyword.

    Two keywords are not attributes: `opset` gets the model's, and `outputs` the node's number.
    """

    decompose: Decompose
    signature: inspect.Signature


CONVERTERS: dict[tuple[str, str], dict[int, OnnxConverter]] = {}
"""By domain and op, and then by first opset."""


def converts(*ops: str, since: int = 1, domain: str = "") -> Callable[[_Recipe], _Recipe]:
    """Registers a decomposition for opsets from `since` until that of the op's next one."""

    def register(decompose: _Recipe) -> _Recipe:
        for op in ops:
            versions = CONVERTERS.setdefault((domain, op), {})
            if since in versions:
                raise taken(f"a converter for {op}", decompose, versions[since].decompose)
            versions[since] = OnnxConverter(decompose, inspect.signature(decompose))
        return decompose

    return register


def find_converter(domain: str, op: str, opset: int) -> OnnxConverter | None:
    versions = CONVERTERS.get((domain, op), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


def one_of(attribute: str, value: str, *choices: _Choice) -> _Choice:
    for choice in choices:
        if value == choice:
            return choice
    raise UnsupportedError(f"{attribute} is {quoted(value)}, not one of {', '.join(choices)}")
