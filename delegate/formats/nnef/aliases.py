"""Mends a gap in Khronos's parser, which makes no tensor for a graph's statement such as `y = x;`.

It reads `x` wherever `y` stands. That loses `y` as an output, and its entry in graph.quant.
"""

import re
from collections.abc import Set

_STATEMENT = re.compile(r"([^=;]*)[^;]*;?")
_NAME = re.compile(r"\w+")


def with_copies(text: str, code: str, names: Set[str]) -> str:
    """`code` is the text with comments and strings blanked. Each of `names` gets an operation:
    `a, y = ...;` becomes `a, y_ = ...; y = copy(y_);`."""
    suffix = "_" * (1 + max(map(len, re.findall("_+", code)), default=0))  # in no name so far
    pieces, done = list[str](), 0
    for statement in _STATEMENT.finditer(code, code.rfind("{") + 1):
        copies = []
        for name in _NAME.finditer(code, *statement.span(1)):
            if name[0] in names:
                pieces += text[done : name.end()], suffix
                copies.append(f" {name[0]} = copy({name[0]}{suffix});")
                done = name.end()
        pieces += text[done : statement.end()], *copies
        done = statement.end()
    return "".join(pieces)
