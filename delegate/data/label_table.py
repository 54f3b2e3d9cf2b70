"""Finds the numbers and the names in a label list that has columns."""

import re
from collections.abc import Sequence

from delegate.data.tables import (
    SEPARATORS,
    Row,
    heading_key,
    is_pandas_index,
    split_rows,
    whole_number,
)
from delegate.errors import InputError
from delegate.text import listed, quoted

_MOST_TITLE_LINES = 10
_CLASS = "(class|label|category|target)"
_NUMBER_HEADING = re.compile(f"{_CLASS}|{_CLASS}?(id|idx|index|number|no)")
_NAME_HEADINGS = (re.compile(f"({_CLASS}|display)?names?"), re.compile(f"{_CLASS}(e?s)?"))
"""The plainest first."""


def is_name_heading(heading: str) -> bool:
    return any(pattern.fullmatch(heading_key(heading)) for pattern in _NAME_HEADINGS)


def lines_of_table(text: str) -> list[str] | None:
    """Each row as "NUMBER NAME", or as its name if it has no number. None if it is no table."""
    lines = text.splitlines()
    for start, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for separator in SEPARATORS:
            if any(map(_is_header, split_rows(line, separator))):
                header, *rows = split_rows("\n" * start + "\n".join(lines[start:]), separator)
                return _lines_under(header, rows)
    for separator in SEPARATORS:
        if _has_extra_columns(lines, separator):
            return _numbered_lines(split_rows(text, separator), 0, 1)
    return None


def _is_header(row: Row) -> bool:
    if len(row.cells) < 2 or any(cell.isdecimal() for cell in row.cells):
        return False
    # One such word is not enough: a class may be called "target, mark".
    known = [
        cell
        for cell in row.cells
        if is_pandas_index(cell)
        or is_name_heading(cell)
        or _NUMBER_HEADING.fullmatch(heading_key(cell))
    ]
    return len(known) > 1 or any(heading_key(cell) in ("id", "index", "name") for cell in known)


def _has_extra_columns(lines: Sequence[str], separator: str) -> bool:
    """Whether each line is a number, a name and as many more cells as the others have."""
    text = "\n".join(lines)
    unquoted = re.sub(r'"[^"]*"', "", text)
    if f"{separator} " in unquoted:  # as in the one name "tench, Tinca tinca"
        return False
    if not all(line.partition(separator)[0].strip('"').isdecimal() for line in lines if line):
        return False
    widths = {len(row.cells) for row in split_rows(text, separator)}
    return len(widths) == 1 and min(widths) > 2


def _lines_under(header: Row, rows: Sequence[Row]) -> list[str]:
    if not rows:
        return []
    number = _number_column(header, rows)
    name = _name_column(header, rows, number)
    if number is None:
        return [row.cell(name) for row in rows]
    return _numbered_lines(rows, number, name)


def _number_column(header: Row, rows: Sequence[Row]) -> int | None:
    _check_numbers(header, rows)
    numeric = [i for i in range(len(header.cells)) if _is_numeric(rows, i)]
    headed = [i for i in numeric if _NUMBER_HEADING.fullmatch(heading_key(header.cell(i)))]
    if len({tuple(row.cell(i) for row in rows) for i in headed}) > 1:
        found = listed([quoted(header.cell(i)) for i in headed], "and")
        raise InputError(f"the columns {found} number the classes differently; keep one of them")
    if headed:
        return headed[0]
    # A column such as "train_id" may number the classes, and then the rows' order must not.
    for column in numeric:
        heading = header.cell(column)
        is_id = re.search(r"(?i)(^|[\W_])(id|idx|index)$", heading)
        if is_id or (column == 0 and not is_pandas_index(heading)):
            return column
    return 0 if 0 in numeric else None


def _check_numbers(header: Row, rows: Sequence[Row]) -> None:
    """A slip in a column of numbers must not leave the classes in the order of the rows."""
    for column, heading in enumerate(header.cells):
        if is_name_heading(heading) or not _NUMBER_HEADING.fullmatch(heading_key(heading)):
            continue
        others = [row for row in rows if whole_number(row.cell(column)) is None]
        if 0 < len(others) < len(rows):
            cell = quoted(others[0].cell(column))
            raise InputError(f"line {others[0].line}: the id {cell} is no number of a class")


def _name_column(header: Row, rows: Sequence[Row], number: int | None) -> int:
    others = [i for i, cell in enumerate(header.cells) if i != number and not is_pandas_index(cell)]
    for pattern in _NAME_HEADINGS:
        for column in others:
            if pattern.fullmatch(heading_key(header.cell(column))):
                return column
    textual = [i for i in others if not _is_numeric(rows, i)]
    if len(textual) != 1:
        found = ", ".join(map(quoted, header.cells))
        raise InputError(f'it is not clear which of {found} holds the names; call that one "name"')
    return textual[0]


def _is_numeric(rows: Sequence[Row], column: int) -> bool:
    return all(whole_number(row.cell(column)) is not None for row in rows)


def _numbered_lines(rows: Sequence[Row], number: int, name: int) -> list[str]:
    names: dict[int | None, str] = {}
    for row in rows:
        if names.setdefault(whole_number(row.cell(number)), row.cell(name)) != row.cell(name):
            raise InputError(f"line {row.line} gives class {row.cell(number)} a second name")
    numbers = sorted(index for index in names if index is not None)
    if numbers and numbers[0] > 1:
        raise InputError(
            f"its classes are numbered {numbers[0]} to {numbers[-1]}, and a model's count from 0;"
            " number them so, or list only the names"
        )
    return [f"{index} {' '.join(text.split())}" for index, text in names.items() if text]
