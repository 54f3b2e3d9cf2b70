"""Sizes and times as people type them."""

import re

from typer import BadParameter

_BYTES = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}
_SECONDS = {"s": 1, "ms": 1e-3, "us": 1e-6, "\N{GREEK SMALL LETTER MU}s": 1e-6}
_NUMBER = r"\s*(\d{1,12}(?:\.\d{1,12})?|\.\d{1,12})\s*"


def size_in_bytes(text: str) -> int:
    """A K is 1,024 bytes however it is written, as in a chip's data sheet."""
    match = re.fullmatch(_NUMBER + r"(?:([kmg])i?)?b?\s*", text.lower())
    if not match or not 1 <= (size := round(float(match[1]) * _BYTES[match[2] or ""])) < 2**48:
        raise BadParameter("expected a size above 0, such as 393216, 384K or 1.5MB")
    return size


def seconds(text: str) -> float:
    match = re.fullmatch(_NUMBER + rf"({'|'.join(_SECONDS)})\s*", text.casefold())
    if not match or not float(match[1]):
        raise BadParameter("expected a time above 0 with its unit, such as 20ms, 500us or 1.5s")
    return float(match[1]) * _SECONDS[match[2]]
