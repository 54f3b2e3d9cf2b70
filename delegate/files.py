"""Writes an output file whole or not at all, and never over something that is not an output."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from delegate.errors import ConfigError
from delegate.text import printable

PathName = str | os.PathLike[str]


@dataclass(frozen=True)
class OutputKind:
    """A kind of file that we write, and how to recognise an earlier one."""

    noun: str
    suffixes: tuple[str, ...]
    start: bytes
    offset: int = 0

    def check(self, path: PathName, inputs: Iterable[object] = ()) -> None:
        """Raises ConfigError if writing to `path` would destroy an input.

        `inputs` has the paths that the caller knows of. Others, such as a model's external data
        or a profile's parent, are safe because they are files of another kind.
        """
        with _naming(path):
            if not (target := Path(path)).exists():
                target.resolve().parent.stat()
                return
            if not target.is_file():
                raise ConfigError("it is not a file")
            for other in inputs:
                with suppress(OSError, ValueError):
                    if isinstance(other, str | os.PathLike) and target.samefile(other):
                        raise ConfigError("it is an input")
            with target.open("rb") as file:
                head = file.read(64)
            start = head[self.offset :].lstrip()
            is_ours = start.startswith(self.start) or target.resolve().suffix in self.suffixes
            if head.strip() and not is_ours:
                raise ConfigError(f"it exists and is not {self.noun}; name another file")

    @contextmanager
    def replacing(self, path: PathName, inputs: Iterable[object] = ()) -> Iterator[Path]:
        """Gives a draft to write, which takes the place of `path` if the block ends well."""
        self.check(path, inputs)
        with _naming(path):
            target = Path(path).resolve()
            with tempfile.TemporaryDirectory(prefix=".delegate-", dir=target.parent) as folder:
                draft = Path(folder, "draft")
                yield draft
                draft.replace(target)


PAGE = OutputKind("an HTML page", (".html", ".htm"), b"<!doctype html>")
TRACE = OutputKind("a trace", (".json",), b'{"traceEvents"')
PLAN = OutputKind("a plan file", (".json", ".JSON"), b"{")
TFLITE = OutputKind("a TFLite file", (".tflite", ".lite"), b"TFL3", offset=4)
PROFILE = OutputKind("a profile that `probe` wrote", (), b"# Written by `delegate probe`")
TEST = OutputKind("a test that `shrink` wrote", (), b'"""Written by `delegate shrink`')
ARRAYS = OutputKind("an .npz file", (".npz",), b"PK")


@contextmanager
def _naming(path: PathName) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ConfigError) as error:  # a loop of links is a RuntimeError
        problem = getattr(error, "strerror", None) or error
        raise ConfigError(f"{printable(os.fspath(path))}: cannot write it: {problem}") from None
