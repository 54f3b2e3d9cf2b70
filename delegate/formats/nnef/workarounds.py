"""Rewrites a graph's text to avoid two faults of Khronos's parser.

- It makes no tensor for a statement such as `y = x;`, and reads `x` wherever `y` stands. That loses
  `y` as an output, and its entry in graph.quant.
- It lets a sign govern all that follows it: `-x + 1.0` is read as `-(x + 1.0)`.

Each function takes the `text`, and as `code` the same text with comments and strings blanked.
"""

import re
from collections import defaultdict
from collections.abc import Set

_STATEMENT = re.compile(r"([^=;]*)[^;]*;?")
_NAME = re.compile(r"\w+")
_TOKEN = re.compile(
    r"<\s*(?:scalar|integer|logical|string|\?)\s*>|\d+\.?\d*(?:[eE][-+]?\d+)?|\w+|->|[<>=!]=|&&|\|\||\S"
)
_SIGNS = ("-", "+", "!")
_KEYWORDS = ("if", "else", "in", "yield")
_BINARY = ("+", "-", "*", "/", "<", ">", "<=", ">=", "==", "!=", "&&", "||", "if", "in")


def with_copies(text: str, code: str, names: Set[str]) -> str:
    """Gives each of `names` an operation: `y = x;` becomes `y_ = x; y = copy(y_);`."""
    suffix = "_" * (1 + max(map(len, re.findall("_+", code)), default=0))  # in no name so far
    pieces: list[str] = []
    done = 0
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


def with_signs_bracketed(text: str, code: str) -> str:
    """Puts a sign and its operand in brackets: `(-x) + 1.0`. A power stays under its sign."""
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
