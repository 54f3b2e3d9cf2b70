"""Mends a fault of Khronos's parser, which lets a sign govern all that follows it.

It reads `-x + 1.0` as `-(x + 1.0)`, and `x * -2.0 + 1.0` as `x * -3.0`.
"""

import re
from collections import defaultdict

_TOKEN = re.compile(
    r"<\s*(?:scalar|integer|logical|string|\?)\s*>|\d+\.?\d*(?:[eE][-+]?\d+)?|\w+|->|[<>=!]=|&&|\|\||\S"
)
_SIGNS = ("-", "+", "!")
_KEYWORDS = ("if", "else", "in", "yield")
_BINARY = ("+", "-", "*", "/", "<", ">", "<=", ">=", "==", "!=", "&&", "||", "if", "in")


def with_signs_bracketed(text: str, code: str) -> str:
    """`code` is the text with comments and strings blanked. A power stays under its sign."""
    found = list(_TOKEN.finditer(code))
    tokens = [*(token[0] for token in found), "", ""]
    ends = _operand_ends(tokens)
    brackets: dict[int, str] = defaultdict(str)
    for i, token in enumerate(found):
        if token[0] in _SIGNS and not _ends_operand(tokens[i - 1]) and tokens[ends[i]] in _BINARY:
            brackets[token.start()] += "("
            brackets[found[ends[i] - 1].end()] += ")"
    cuts = sorted(brackets)
    pieces = (text[a:b] + brackets[b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True))
    return "".join(pieces)


def _ends_operand(token: str) -> bool:
    return token in (")", "]") or (token not in _KEYWORDS and bool(re.match(r"\w", token)))


def _operand_ends(tokens: list[str]) -> list[int]:
    """For each token, the position after an operand that starts there."""
    count = len(tokens) - 2
    ends = [count] * len(tokens)
    tails = [count] * len(tokens)  # after the calls, subscripts and powers that start there
    closers: list[int] = []
    for i in reversed(range(count)):
        token, after = tokens[i], i + 1
        if token in (")", "]"):
            closers.append(i)
        elif token in ("(", "[") and closers:
            after = closers.pop() + 1
        ends[i] = ends[after] if token in _SIGNS else tails[after]
        if token == "^":
            tails[i] = ends[after]
        else:
            tails[i] = tails[after] if re.match(r"[(\[]|<.+>", token, re.DOTALL) else i
    return ends
