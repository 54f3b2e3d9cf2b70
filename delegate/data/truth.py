"""Turns a sample's label into the index of its class."""

import sys
from pathlib import Path

from delegate.data.labels import Labels
from delegate.data.tables import folded, whole_number
from delegate.errors import InputError
from delegate.text import counted, quoted, suggestion


class Classes:
    """A label is a class's number, or its name in any letter case and Unicode form."""

    def __init__(self, count: int, names: Path | None) -> None:
        self.count, self._file = count, names
        self.names: dict[int, str] = {}
        if names:
            labels = Labels.read(names)
            if not (found := labels.for_classes(count)):
                lines = counted(sum(map(bool, labels.lines)), "label")
                raise InputError(f"{labels.path} has {lines}, but the model has {count:,} classes")
            if found[1]:
                print(f"warning: {labels.path}: {found[1]}", file=sys.stderr)
            self.names = dict(found[0])
        self._indices: dict[str, list[int]] = {}
        for index, name in self.names.items():
            self._indices.setdefault(folded(name), []).append(index)

    def has_name(self, text: str) -> bool:
        return folded(text.strip()) in self._indices

    def find(self, label: object) -> int | None:
        """The index of the one class that the label stands for, if there is one."""
        if named := self._named(label):
            return named[0] if len(named) == 1 else None
        number = whole_number(_text(label))
        return number if number is not None and number < self.count else None

    def index(self, label: object, where: str) -> int:
        if (found := self.find(label)) is not None:
            return found
        text = _text(label)
        if named := self._named(label):
            raise InputError(
                f"{where}: the label {quoted(text)} names {len(named)} classes; give its number"
            )
        if whole_number(text) is not None:
            hint = ", which count from 0"
        elif self._file:
            hint = suggestion(text, self.names.values())
        else:
            hint = "; a name needs --labels"
        raise InputError(
            f"{where}: the label {quoted(text)} matches none of the {self.count:,} classes{hint}"
        )

    def label_of(self, index: int) -> str:
        """The class's number as text, or its name if that number is the name of some class."""
        return self.names.get(index, str(index)) if self.has_name(str(index)) else str(index)

    def _named(self, label: object) -> list[int]:
        if not isinstance(label, str | bytes):
            return []
        return self._indices.get(folded(_text(label)), [])


def _text(label: object) -> str:
    return (label.decode(errors="replace") if isinstance(label, bytes) else str(label)).strip()
