"""Reads the text of label lists and truth tables, and splits it into cells."""

import csv
import io
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from delegate.errors import InputError
from delegate.text import printable

MAX_FILE_BYTES = 2**24
SEPARATORS = (",", ";", "\t", "|")


class Row(NamedTuple):
    line: int
    cells: list[str]
    """Up to the last one that is not empty."""

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_text(path: Path) -> str:
    shown = printable(str(path))
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"{shown}: it holds more than {MAX_FILE_BYTES:,} bytes")
        if "\0" not in (text := content.decode("utf-8-sig")):
            return text
    except OSError as error:
        raise InputError(f"{shown}: cannot read it: {error.strerror}") from None
    except UnicodeDecodeError:
        pass
    raise InputError(f"{shown}: it is not UTF-8 text; save it as that")


def split_rows(text: str, separator: str) -> list[Row]:
    """The rows that are not empty."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    rows = []
    try:
        for found in reader:
            cells = [cell.strip() for cell in found]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append(Row(reader.line_num, cells))
    except csv.Error as error:
        raise InputError(f"it is not a table: {error}") from None
    return rows


def folded(name: str) -> str:
    """Equal for names that differ in letter case, or in Unicode form as macOS's file names do."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())


def whole_number(text: str) -> int | None:
    """Also "3.0" and "3.0e+00", as pandas and `np.savetxt` write it."""
    if not re.fullmatch(r"\d{1,9}(\.\d*)?([eE]\+?\d+)?", text):
        return None
    number = float(text)
    return int(number) if number.is_integer() else None


def heading_key(heading: str) -> str:
    """Equal for "Class ID", "class_id" and "classID"."""
    return re.sub(r"[\W_]", "", heading.casefold())


def is_pandas_index(heading: str) -> bool:
    """pandas leaves its heading empty, and calls it "Unnamed: 0" once it has read the file back."""
    return not heading or heading.startswith("Unnamed: ")
