"""Reads a truth table, which gives the class of each file of a folder.

It has a row for each file, with commas, semicolons, tabs, bars or spaces between its cells. The
columns are found so:

- The file: by its cells: a name, with or without its suffix, or a path.
- The class: the only other column, or the one headed `class`, `label`, `target`, `category` or the
  like. pandas' index and a `fold` or `split` are skipped.
- One-hot columns: each is headed by its class's index or name.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from delegate.data.class_columns import Column, labels_in
from delegate.data.file_names import FileNames
from delegate.data.folders import SAMPLE_SUFFIXES
from delegate.data.tables import (
    SEPARATORS,
    Row,
    folded,
    heading_key,
    is_pandas_index,
    read_text,
    split_rows,
)
from delegate.data.truth import Classes
from delegate.errors import InputError
from delegate.text import counted, listed, printable, quoted

_FILE_WORDS = ("file", "path", "image", "img", "fname", "sample")


def read_truth(path: Path, folder: str, files: Sequence[str], classes: Classes | None) -> list[str]:
    """Each file's label. Above the first row that names a file are titles and the header."""
    text = read_text(path)
    try:
        labels = _labels_by_file(text, FileNames(folder, files, path), printable(folder), classes)
    except InputError as error:
        raise InputError(f"{printable(str(path))}: {error}") from None
    if missing := [file for file in files if file not in labels]:
        raise InputError(
            f"{printable(str(path))} gives no class for {counted(len(missing), 'file')},"
            f" starting with {quoted(missing[0])}"
        )
    return [labels[file] for file in files]


def _labels_by_file(
    text: str, names: FileNames, folder: str, classes: Classes | None
) -> dict[str, str]:
    def names_a_file(row: Row) -> bool:
        return len(row.cells) > 1 and any(map(names.meant_by, row.cells))

    tables = {separator: split_rows(text, separator) for separator in (*SEPARATORS, " ")}
    separator = max(tables, key=lambda each: sum(map(names_a_file, tables[each])))
    rows = tables[separator]
    no_files = InputError(f"no row has a class and a file of {folder}; write FILE,CLASS")
    if not any(map(names_a_file, rows)):
        raise no_files
    if separator == " ":
        rows = _with_spaced_names_joined(rows, names)
    # A header may hold numbers, as the names of files may, but it has none in their column.
    width = max(len(row.cells) for row in rows)
    likeliest = max(range(width), key=lambda column: _file_evidence(rows, column, names))
    first = next((i for i, row in enumerate(rows) if names.meant_by(row.cell(likeliest))), None)
    if first is None:
        raise no_files
    above, rows = rows[:first], rows[first:]

    header = _header(above, rows, likeliest)
    file_column = _file_column(header, rows, names)
    files = [_file_of(row, file_column, names, folder) for row in rows]
    columns = [
        Column(i, header.cell(i) if header else None, [row.cell(i) for row in rows])
        for i in range(width)
        if i != file_column
    ]
    found = labels_in(columns, [row.line for row in rows], classes)

    labels: dict[str, str] = {}
    for row, file, label in zip(rows, files, found, strict=True):
        if not label or folded(labels.setdefault(file, label)) != folded(label):
            raise InputError(f"line {row.line}: {quoted(row.cell(file_column))} needs one class")
    return labels


def _with_spaced_names_joined(rows: Sequence[Row], names: FileNames) -> list[Row]:
    """Where spaces part the cells, "a.jpg black cat" has two, unless a header has more."""
    first = next(i for i, row in enumerate(rows) if any(map(names.meant_by, row.cells)))
    widths = {len(row.cells) for row in rows[max(first - 1, 0) :]}
    if first and len(widths) == 1 and any(map(_is_file_heading, rows[first - 1].cells)):
        return list(rows)
    joined = list(rows[:first])
    for row in rows[first:]:
        if names.meant_by(row.cells[0]) or not names.meant_by(row.cells[-1]):
            joined.append(Row(row.line, [row.cells[0], " ".join(row.cells[1:])]))
        else:
            joined.append(Row(row.line, [row.cells[-1], " ".join(row.cells[:-1])]))
    return joined


def _is_file_heading(heading: str) -> bool:
    key = heading_key(heading)
    return key == "id" or any(word in key for word in _FILE_WORDS)


class _Evidence(NamedTuple):
    """Counts of a column's cells that show it to hold the files, the weightiest first. A row's
    number or its class may name 7.jpg as "7" does, but has no suffix."""

    files_with_suffix: int
    with_suffix: int
    files: int


def _file_evidence(rows: Sequence[Row], column: int, names: FileNames) -> _Evidence:
    cells = {row.cell(column) for row in rows}
    files = {cell for cell in cells if names.meant_by(cell)}
    with_suffix = {cell for cell in cells if cell.lower().endswith(SAMPLE_SUFFIXES)}
    return _Evidence(len(files & with_suffix), len(with_suffix), len(files))


def _header(above: Sequence[Row], rows: Sequence[Row], file_column: int) -> Row | None:
    """The last line above the rows that has a heading for each of their columns."""
    width = max(len(row.cells) for row in rows)
    for row in reversed(above):
        # R writes no heading for its row numbers, which moves all the others to the left.
        is_aligned = len(row.cells) >= width or _is_file_heading(row.cell(file_column))
        if len(row.cells) > 1 and is_aligned:
            return row
    return None


def _file_column(header: Row | None, rows: Sequence[Row], names: FileNames) -> int:
    width = max(len(row.cells) for row in rows)
    evidence = {column: _file_evidence(rows, column, names) for column in range(width)}
    best = [column for column in evidence if evidence[column] == max(evidence.values())]
    if header:
        headed = [column for column in evidence if _is_file_heading(header.cell(column))]
        has_suffixes = evidence[best[0]].with_suffix > 0
        if not has_suffixes:  # pandas' row numbers may fit more of the files than their own column
            best = [column for column in headed if evidence[column].files] or best
        best = [column for column in best if not is_pandas_index(header.cell(column))] or best
    readings = {
        tuple(frozenset(names.meant_by(row.cell(column))) for row in rows) for column in best
    }
    if len(readings) > 1:
        found = listed([str(column + 1) for column in best], "and")
        raise InputError(
            f"each of the columns {found} could name the files; write their names with the suffix"
        )
    return best[0]


def _file_of(row: Row, column: int, names: FileNames, folder: str) -> str:
    cell = row.cell(column)
    found = names.meant_by(cell)
    if len(found) == 1:
        return min(found)
    problem = f"fits {len(found)} files" if found else "is no file"
    raise InputError(f"line {row.line}: {quoted(cell)} {problem} in {folder}")
