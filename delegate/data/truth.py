"""Finds each sample's class: from a table of files, from folders, or from an array."""

import csv
import sys
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from delegate.data.labels import Labels, read_text
from delegate.errors import InputError
from delegate.text import counted, printable, quoted, suggestion

_SEPARATORS = ",;\t| "


class Classes:
    """Turns a label, which is a number or a name in any letter case, into the index of a class."""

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
            self._indices.setdefault(name.casefold(), []).append(index)

    def index(self, label: object, where: str) -> int:
        text = (label.decode(errors="replace") if isinstance(label, bytes) else str(label)).strip()
        named = self._indices.get(text.casefold(), []) if isinstance(label, str | bytes) else []
        if len(named) == 1:
            return named[0]
        if named:
            raise InputError(
                f"{where}: the label {quoted(text)} names {len(named)} classes; give its number"
            )
        if (
            (number := text.removesuffix(".0")).isdecimal()
            and len(number) < 10
            and int(number) < self.count
        ):
            return int(number)
        hint = suggestion(text, self.names.values()) if self._file else "; a name needs --labels"
        hint = ", which count from 0" if number.isdecimal() else hint
        raise InputError(
            f"{where}: the label {quoted(text)} matches none of the {self.count:,} classes{hint}"
        )


def read_truth(path: Path, folder: str, files: Sequence[str]) -> list[str]:
    """Each file's label. A row names a file by its path in the folder, or by its name if that is
    enough. Lines before the first such row are titles."""
    known: dict[str, set[str]] = {}
    for file in files:
        inside = PurePosixPath(Path(file).relative_to(folder).as_posix())
        for name in (str(inside), f"{Path(folder).name}/{inside}", inside.name, inside.stem):
            known.setdefault(name.casefold(), set()).add(file)

    def meant(row: list[str]) -> set[str]:
        return known.get(row[0].replace("\\", "/").removeprefix("./").casefold(), set())

    def rows_by(separator: str) -> list[list[str]]:
        cells = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        rows = ([cell.strip() for cell in row if cell.strip()] for row in cells)
        return [[row[0], " ".join(row[1:])] if separator == " " else row for row in rows if row]

    lines, shown = read_text(path).splitlines(), printable(str(path))
    try:
        tables = list(map(rows_by, _SEPARATORS))
    except csv.Error as error:
        raise InputError(f"{shown}: it is not a table: {error}") from None
    rows = max(tables, key=lambda rows: sum(bool(meant(row)) for row in rows))
    if (first := next((i for i, row in enumerate(rows) if meant(row)), None)) is None:
        raise InputError(
            f"{shown}: no row starts with a file of {printable(folder)}; write FILE,CLASS"
        )
    labels: dict[str, str] = {}
    for row in rows[first:]:
        if len(found := meant(row)) != 1:
            problem = f"fits {len(found)} files" if found else "is no file"
            raise InputError(f"{shown}: {quoted(row[0])} {problem} in {printable(folder)}")
        if len(row) < 2 or labels.setdefault(min(found), row[1]).casefold() != row[1].casefold():
            raise InputError(f"{shown}: {quoted(row[0])} needs one class")
    if missing := [file for file in files if file not in labels]:
        count = counted(len(missing), "file")
        raise InputError(f"{shown} gives no class for {count}, starting with {quoted(missing[0])}")
    return [labels[file] for file in files]
