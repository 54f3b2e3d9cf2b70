"""Finds the names that a profile gives, and says what an unknown one may have meant."""

from collections.abc import Collection
from typing import Any

from delegate.errors import ConfigError
from delegate.ops.names import all_op_names, ops_named
from delegate.text import known_name, listed, printable, quoted, suggestion

_MOST_LISTED = 16
_MEANT = {
    "float": "float32",
    "macs": "macs_per_cycle",
    "sram": "max_working_bytes",
    "sram_bytes": "max_working_bytes",
}
"""What words from data sheets mean here. The most similar name would be a wrong suggestion."""


def canonical_name(where: str, noun: str, given: str, known: Collection[str]) -> str:
    """The known name that `given` matches in any letter case. `noun` is for the error."""
    if given in known:
        return given
    if (name := known_name(given, known)) is not None:
        return name
    meant = known_name(_MEANT.get(given.lower(), given), known)
    advice = suggestion(meant or given, known)
    if not advice and 0 < len(known) <= _MOST_LISTED:
        advice = f"; expected {listed(map(printable, known), 'or')}"
    prefix = f"{where}: " if where else ""
    raise ConfigError(f"{prefix}unknown {noun} {quoted(given)}{advice}")


def canonical_ops(where: str, given: list[Any]) -> list[Any]:
    """Our ops for these names, which may be ONNX's or NNEF's. What is not text stays as it is."""
    ops: list[Any] = []
    known = dict.fromkeys(all_op_names())
    for name in given:
        if isinstance(name, str):
            ops += ops_named(canonical_name(where, "op", name, known))
        else:
            ops.append(name)
    return ops
