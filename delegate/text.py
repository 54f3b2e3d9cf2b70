"""Puts users' text and figures into messages safely."""

import difflib
from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """`text` with escape codes, newlines and other control characters spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(name: object) -> str:
    return f'"{printable(str(name))}"'


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float) -> str:
    """A whole number with thousands separators, and any other to six digits."""
    return f"{int(value):,}" if value % 1 == 0 else f"{value:.6g}"


def listed(words: Iterable[str], last: str) -> str:
    """Such as "a, b or c", where `last` is "or"."""
    *others, final = words
    return f"{', '.join(others)} {last} {final}" if others else final


def known_name(word: str, known: Iterable[str]) -> str | None:
    """The known name that `word` is, in any letter case."""
    return next((name for name in known if name.lower() == word.lower()), None)


def nearest(word: str, known: Iterable[str], count: int, cutoff: float = 0.6) -> list[str]:
    spellings = {name.lower(): name for name in sorted(known)}
    return [spellings[n] for n in difflib.get_close_matches(word.lower(), spellings, count, cutoff)]


def suggestion(word: str, known: Iterable[str]) -> str:
    """'; did you mean "x"?' for the nearest known word, or nothing if none is near."""
    return "".join(f"; did you mean {quoted(name)}?" for name in nearest(word, known, 1))


def table(rows: Iterable[Sequence[str]]) -> list[str]:
    """Lines with aligned columns. Nothing is wrapped or cut, so that they can be searched."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 60) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.2f} us"


def size(count: int) -> str:
    return f"{count / 1024:,.1f} KiB" if count >= 1024 else counted(count, "byte")
