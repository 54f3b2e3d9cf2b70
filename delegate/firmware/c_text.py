"""Puts a model's names, numbers and bytes into C, where none of them can become code."""

import json
import re
from collections.abc import Iterable, Sequence

import numpy as np

from delegate.errors import ConfigError
from delegate.planner.interface import unique_names
from delegate.text import quoted, shortened

_LONGEST_NAME = 32
_LONGEST_COMMENT = 200
_NAME = re.compile(r"[A-Za-z](_?[A-Za-z0-9])*")
_STANDARD_HEADERS = re.compile(
    r"""assert|complex|ctype|errno|features|fenv|float|inttypes|limits|locale|math|setjmp|signal
    |std(align|arg|atomic|bool|def|int|io|lib)|strings?|threads|time|uchar|unistd|wchar|wctype""",
    re.VERBOSE | re.IGNORECASE,
)
_COMMENT_SYNTAX = re.compile(r"(?<=/)\*|\*(?=/)|(?<=\?)\?|\x7f")
"""What would end a comment, start one within it, or make a trigraph."""
_BYTES_PER_LINE = 16
_HEX = np.array([b"0x%02x," % value for value in range(256)])


def check_name(name: str) -> None:
    """It starts the names of files, functions and macros."""
    if not (isinstance(name, str) and _NAME.fullmatch(name) and len(name) <= _LONGEST_NAME):
        raise ConfigError(
            f"name: {quoted(name)} cannot start a C identifier; use up to {_LONGEST_NAME} letters,"
            ' digits and single underscores, with a letter first, such as "kws_v2"'
        )
    if _STANDARD_HEADERS.fullmatch(name):
        raise ConfigError(f"name: {name}.h would hide the C library's header; choose another")


def macro_words(names: Sequence[str]) -> list[str]:
    """For each name, a different part of a macro's name. One with no letters gets its position."""
    words = []
    for position, name in enumerate(names):
        word = "_".join(re.findall("[A-Za-z0-9]+", name)).upper()
        words.append(word[:_LONGEST_NAME].rstrip("_") or str(position))
    return unique_names(words, "")


def in_comment(text: str) -> str:
    """As a JSON string in ASCII, which any comment can hold."""
    escaped = json.dumps(shortened(text, _LONGEST_COMMENT))
    return _COMMENT_SYNTAX.sub(lambda match: f"\\u{ord(match[0]):04x}", escaped)


def literal(value: float) -> str:
    """An int as it is, and any other number as the nearest C float."""
    if isinstance(value, int):
        text = str(value)
    else:
        text = np.format_float_scientific(np.float32(value), trim="0") + "f"
    return f"({text})" if text.startswith("-") else text


def initializer(values: Iterable[float]) -> str:
    """C has no empty one."""
    return "{" + (", ".join(map(literal, values)) or "0") + "}"


def byte_initializer(data: bytes) -> bytes:
    values = np.frombuffer(data or b"\0", np.uint8)
    whole = len(values) - len(values) % _BYTES_PER_LINE
    cells = _HEX[values[:whole]].view(np.uint8).reshape(-1, _BYTES_PER_LINE * _HEX.itemsize)
    lines = np.pad(cells, ((0, 0), (0, 1)), constant_values=ord("\n"))
    return b"".join([b"{\n", lines.tobytes(), _HEX[values[whole:]].tobytes(), b"}"])
