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
"""Names from data sheets, whose nearest spelling here means something else."""


def spelled(where: str, noun: str, given: str, known: Collection[str]) -> str:
    """The name as we spell it. Names match in any letter case."""
    if (name := known_name(given, known)) is not None:
        return name
    meant = _MEANT.get(given.lower())
    advice = suggestion((meant and known_name(meant, known)) or given, known)
    if not advice and 0 < len(known) <= _MOST_LISTED:
        advice = f"; expected {listed(map(printable, known), 'or')}"
    raise ConfigError(f"{where}{where and ': '}unknown {noun} {quoted(given)}{advice}")


def spelled_ops(where: str, given: list[Any]) -> list[Any]:
    """Our ops for these names, which may be ONNX's or NNEF's. What is not text stays as it is."""
    ops: list[Any] = []
    for name in given:
        is_text = isinstance(name, str)
        ops += ops_named(spelled(where, "op", name, all_op_names())) if is_text else [name]
    return ops
