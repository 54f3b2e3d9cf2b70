"""Finds the classes among a truth table's columns: one column of them, or one-hot columns."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from delegate.data.tables import folded, heading_key, is_pandas_index, whole_number
from delegate.data.truth import Classes
from delegate.errors import InputError
from delegate.text import counted, listed, quoted

_CLASS_HEADING = re.compile(
    r"(true|actual|gt|groundtruth)?(class(es)?|labels?|targets?|category|truth|gt)"
    r"(id|idx|index|name|number|no)?"
)
_OTHER_HEADING = re.compile(r"k?fold(id)?|split|subset|pred(icted|iction)?(class|label)?")
_DUMMY_PREFIX = re.compile(r"(?i)(class|label|target|category)[\W_]*(?=[^\W_])")
"""What pandas' `get_dummies` puts before each class's name."""
_WORDS = {"true": 1, "false": 0, "": 0}


class Column(NamedTuple):
    position: int
    heading: str | None
    """None in a table that has no header."""
    cells: list[str]

    def __str__(self) -> str:
        return quoted(self.heading) if self.heading else str(self.position + 1)


def labels_in(
    columns: Sequence[Column], lines: Sequence[int], classes: Classes | None
) -> list[str]:
    """The label of each row. `columns` has all but that of the files."""
    flags = [column for column in columns if _holds_flags(column)]
    columns = [column for column in columns if _may_be_classes(column)]
    if len(columns) > 1 and _is_row_number(columns[0], classes):
        columns = columns[1:]
    headed = [column for column in columns if _has_class_heading(column)]
    if len(flags) > 1 and (not headed or _is_one_hot(flags, headed)):
        return _one_hot_labels(flags, lines, classes)
    if len(headed) > 1:
        return _agreed_labels(headed, classes)
    if len(chosen := headed or columns) == 1:
        return chosen[0].cells
    if not columns:
        raise InputError('no column holds the classes; add one with the heading "class"')
    remedy = 'give it the heading "class"'
    if columns[0].heading is None:
        remedy = f"add a header, and {remedy}"
    found = listed(map(str, columns), "and")
    raise InputError(f"it is not clear which of the columns {found} holds the classes; {remedy}")


def _has_class_heading(column: Column) -> bool:
    return bool(_CLASS_HEADING.fullmatch(heading_key(column.heading or "")))


def _may_be_classes(column: Column) -> bool:
    if _OTHER_HEADING.fullmatch(heading_key(column.heading or "")):
        return False
    return any(column.cells) or _has_class_heading(column)


def _is_row_number(column: Column, classes: Classes | None) -> bool:
    if column.position > 0:
        return False
    if column.heading is not None:
        return is_pandas_index(column.heading) or heading_key(column.heading) == "index"
    is_counting = column.cells == [str(number) for number in range(len(column.cells))]
    return is_counting and classes is not None and len(column.cells) > classes.count


def _flag(cell: str) -> int | None:
    return _WORDS.get(cell.lower(), whole_number(cell))


def _holds_flags(column: Column) -> bool:
    if column.heading is not None and is_pandas_index(column.heading):
        return False
    is_binary = all(_flag(cell) in (0, 1) for cell in column.cells)
    return is_binary and any(column.cells) and _may_be_classes(column)


def _marked(flags: Sequence[Column], row: int) -> list[Column]:
    return [column for column in flags if _flag(column.cells[row])]


def _is_one_hot(flags: Sequence[Column], headed: Sequence[Column]) -> bool:
    """Whether a heading such as "target" is only the name of one class among one-hot columns."""
    rows = range(len(flags[0].cells))
    return all(map(_holds_flags, headed)) and all(len(_marked(flags, row)) == 1 for row in rows)


def _one_hot_labels(
    flags: Sequence[Column], lines: Sequence[int], classes: Classes | None
) -> list[str]:
    labels = _labels_of_flags(flags, classes)
    found = []
    for row, line in enumerate(lines):
        marked = _marked(flags, row)
        if len(marked) != 1:
            raise InputError(
                f"line {line} has a 1 in {counted(len(marked), 'column')}, and one-hot columns"
                ' need exactly one; if one column holds the classes, give it the heading "class"'
            )
        found.append(labels[marked[0].position])
    return found


def _labels_of_flags(flags: Sequence[Column], classes: Classes | None) -> dict[int, str]:
    """The label that each one-hot column stands for, by its position."""
    if flags[0].heading is None:
        if classes and len(flags) != classes.count:
            raise InputError(
                f"it has {len(flags)} columns of 0 and 1 for {classes.count:,} classes;"
                ' add a header that names each class, or that calls one column "class"'
            )
        return {
            column.position: classes.label_of(number) if classes else str(number)
            for number, column in enumerate(flags)
        }
    labels = {}
    for column in flags:
        label = column.heading or ""
        prefix = _DUMMY_PREFIX.match(label)
        if prefix and classes and not classes.has_name(label):
            label = label[prefix.end() :]
        if classes:  # also that of a column with no 1: it shows that 1 to 10 are not 0 to 9
            classes.index(label, f"the one-hot column {column}")
        labels[column.position] = label
    return labels


def _agreed_labels(columns: Sequence[Column], classes: Classes | None) -> list[str]:
    """Data sets often give each class twice, as a number and as a name."""
    rows = set(zip(*(map(folded, column.cells) for column in columns), strict=True))
    is_one_to_one = all(len(set(cells)) == len(rows) for cells in zip(*rows, strict=True))
    if is_one_to_one and classes is None:
        return columns[0].cells
    if is_one_to_one and classes is not None:
        readings = {}
        for column in columns:
            indices = tuple(map(classes.find, column.cells))
            if None not in indices:
                readings[indices] = column
        if len(readings) < 2:
            return next(iter(readings.values()), columns[0]).cells
    found = listed(map(str, columns), "and")
    raise InputError(f"the columns {found} give different classes; keep only the right one")
