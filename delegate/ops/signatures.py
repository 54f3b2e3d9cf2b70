"""Which element types an op takes, written as short rows of text.

A row is `inputs -> outputs`. Each slot lists the kinds (see `TensorType.kind`) that it takes,
separated by `|`. A trailing `?` marks an input that may be omitted, and `*` a slot that is repeated
once or more. A keyword argument declares a variable that stands for one kind throughout a row.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from delegate.ir.tensors import DTYPES, SMALL_TYPES

_QUANTIZED = ("qint8", "quint8", "qint16", "quint16")
_PER_CHANNEL = tuple(f"{kind}/channel" for kind in _QUANTIZED)
GROUPS = {
    "float": ("float32", "float16"),
    "index": ("int32", "int64"),
    "q8": ("qint8", "quint8"),
    "q16": ("qint16", "quint16"),
    "weights8": ("qint8", "qint8/channel"),
    "small": tuple(SMALL_TYPES),
    "any": (*(name for name in DTYPES if name not in SMALL_TYPES), *_QUANTIZED),
}
_KINDS = {*DTYPES, *_QUANTIZED, *_PER_CHANNEL}


@dataclass(frozen=True)
class _Slot:
    kinds: frozenset[str]
    mark: str


class Signatures:
    """The rows that an op accepts. Add two to accept the rows of both."""

    def __init__(self, *rows: str, **variables: str) -> None:
        self.written: tuple[tuple[str, dict[str, str]], ...] = tuple(
            (row, variables) for row in rows
        )
        self._known: dict[tuple[tuple[str | None, ...], tuple[str, ...]], bool] = {}

    def __add__(self, other: "Signatures") -> "Signatures":
        both = Signatures()
        both.written = self.written + other.written
        return both

    def accept(self, inputs: tuple[str | None, ...], outputs: tuple[str, ...]) -> bool:
        if (inputs, outputs) in self._known:
            return True
        accepted = any(_fits(ins, inputs) and _fits(outs, outputs) for ins, outs in self.rows())
        if accepted and len(self._known) < 256:
            self._known[inputs, outputs] = True
        return accepted

    def rows(self) -> list[list[list[_Slot]]]:
        """The input slots and output slots of each row, with its variables filled in."""
        rows = []
        for row, variables in self.written:
            for choice in itertools.product(*map(_kinds, variables.values())):
                chosen = dict(zip(variables, choice, strict=True))
                rows.append(
                    [[_slot(word, chosen) for word in side.split()] for side in row.split("->")]
                )
        return rows


def _kinds(text: str) -> list[str]:
    kinds = [kind for word in text.split("|") for kind in GROUPS.get(word, [word])]
    if unknown := set(kinds) - _KINDS:
        raise ValueError(f"not kinds of tensor: {sorted(unknown)}")
    return kinds


def _slot(word: str, chosen: dict[str, str]) -> _Slot:
    text = word.rstrip("?*")
    kinds = _kinds("|".join(chosen.get(part, part) for part in text.split("|")))
    return _Slot(frozenset(kinds), word[len(text) :])


def _fits(slots: list[_Slot], kinds: Sequence[str | None]) -> bool:
    """Whether the slots take operands of these kinds. None stands for an omitted one."""
    spare = max(len(kinds) - len(slots), 0)
    expanded = []
    for slot in slots:
        repeats = 1 + spare if slot.mark == "*" else 1
        expanded += [slot] * repeats
    return len(kinds) <= len(expanded) and all(
        slot.mark == "?" if kind is None else kind in slot.kinds
        for slot, kind in itertools.zip_longest(expanded, kinds)
    )
