"""Names things in a report, which may be shared with other people."""

import os
from collections import Counter
from collections.abc import Sequence, Sized
from pathlib import Path
from typing import Protocol

from delegate.session.parsed import ParsedModel
from delegate.text import counted, printable, size

_MOST_NAMED = 5


def source_name(source: object) -> str:
    """A path's last part, which shows none of the user's directories, or else what `source` is."""
    if isinstance(source, ParsedModel):
        return _model_name(source)
    if isinstance(source, str | os.PathLike):
        return _last_part(os.fsdecode(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return f"{size(memoryview(source).nbytes)} in memory"
    kind = printable(type(source).__name__)
    if isinstance(source, Sized):
        return f"{counted(len(source), 'sample')} in memory ({kind})"
    return f"samples from an iterable ({kind})"


def first_few(words: Sequence[str], most: int) -> str:
    """With commas between them, and dots for those past `most`."""
    shown = [*words[:most], "..."] if len(words) > most else words
    return ", ".join(shown)


def _model_name(parsed: ParsedModel) -> str:
    if parsed.module_class:
        return f"{printable(parsed.module_class)} (PyTorch)"
    return source_name(parsed.path or parsed.content or parsed.model.name)


def _last_part(path: str) -> str:
    """A folder's name ends in a slash."""
    whole = os.path.abspath(path)  # noqa: PTH100 (resolves ".." and follows no link)
    name = printable(Path(whole).name)
    return f"{name}/" if os.path.isdir(whole) else name  # noqa: PTH112 (never raises)


class _Numbered(Protocol):
    @property
    def id(self) -> int: ...

    @property
    def op(self) -> str: ...


def some_nodes(nodes: Sequence[_Numbered]) -> str:
    """Such as "2 GRU, 1 Tanh (nodes 3, 7, 8)"."""
    ops = [f"{n:,} {printable(op)}" for op, n in Counter(x.op for x in nodes).most_common()]
    ids = [str(node.id) for node in nodes]
    noun = "nodes" if len(nodes) > 1 else "node"
    return f"{first_few(ops, _MOST_NAMED)} ({noun} {first_few(ids, _MOST_NAMED)})"
