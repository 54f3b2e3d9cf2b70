"""A model that has been read, with the options that say how to use it."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from delegate.errors import ConfigError, ModelError, UnsupportedError
from delegate.formats import load_model
from delegate.formats.stored_file import FileStamp, read_again
from delegate.graph.graph import Model
from delegate.graph.host.custom import COMPILERS, CustomOps
from delegate.ops.base import UnknownOp
from delegate.planner.interface import ShapesByName, with_one_entry_point
from delegate.planner.planning import Planning
from delegate.planner.target import Target


@dataclass(frozen=True, eq=False, repr=False)
class ParsedModel:
    """What every function works on, whichever form of a model its caller gave."""

    model: Model
    path: Path | None = None
    """The absolute path of its file or folder, if it was read from one."""
    stamp: FileStamp | None = None
    """Of its file, when that was read. None for a folder."""
    content: bytes | None = None
    """The bytes of its file, if it was read from memory."""
    module_class: str | None = None
    """The name of its class, if it was a PyTorch module."""
    custom_ops: CustomOps | None = None
    signature: str | None = None
    input_shapes: ShapesByName | None = None

    def planning(self, target: Target | None, max_shapes: ShapesByName | None = None) -> Planning:
        """Analyses the model for a device, or with None for the CPU."""
        return Planning(self.model, target, self.signature, self.input_shapes, max_shapes)

    def with_shapes(self, input_shapes: ShapesByName) -> "ParsedModel":
        return replace(self, input_shapes=input_shapes)

    def chosen_entry_point(self) -> "ParsedModel":
        """If a signature was chosen, a model that has only that one, as its main graph."""
        if self.signature is None:
            return self
        model = with_one_entry_point(self.model, self.signature)
        return replace(self, model=model, signature=None)

    def check_not_compiled(self) -> None:
        """A vendor's compiler hides the nodes in one op, which leaves nothing to report on."""
        for graph in self.model.graphs:
            for node in graph.nodes:
                op = node.operation.definition
                if isinstance(op, UnknownOp) and op.unknown_name in COMPILERS:
                    raise UnsupportedError(f"{self.model.name}: {op.problem}")

    def file_content(self) -> bytes:
        """The bytes of its file. They are empty for a folder, and for a model that has no file."""
        if in_memory := self.model.tflite or self.content:
            return in_memory
        if self.path is None or self.stamp is None:
            return b""
        return read_again(self.path, self.stamp, self.model.name)

    @cached_property
    def file_size(self) -> int:
        """In bytes. With any external data, and for a folder that of all its files."""
        if self.stamp:
            return self.stamp.size + sum(file.stat().st_size for file in self.model.data_files)
        if self.path:
            return sum(file.stat().st_size for file in self.path.rglob("*") if file.is_file())
        return len(self.model.tflite or self.content or b"")

    def __reduce__(self) -> tuple[Callable[..., "ParsedModel"], tuple[Any, ...]]:
        """Another process is sent the file, and parses it for itself."""
        return _parse_again, (self._portable, self.custom_ops, self.signature, self.input_shapes)

    @cached_property
    def _portable(self) -> bytes | Path:
        """The bytes, if the model is one file, so that a worker need not share our disk."""
        if in_memory := self.model.tflite or self.content:
            return in_memory
        if self.path is None:
            raise ConfigError(f"{self.model.name} has no file to send to another process")
        content = self.file_content()
        with suppress(ModelError):
            if not load_model(content, self.custom_ops).lacking:
                return content
        return self.path


def parse_file(source: Any, custom_ops: CustomOps | None) -> ParsedModel:
    """Reads a path, or the bytes of a file."""
    if isinstance(source, bytearray | memoryview):
        source = bytes(source)
    model = load_model(source, custom_ops)
    custom_ops = dict(custom_ops) if custom_ops else None
    if isinstance(source, str | os.PathLike):
        path = Path(source).absolute()
        stamp = FileStamp.of(path) if path.is_file() else None
        return ParsedModel(model, path=path, stamp=stamp, custom_ops=custom_ops)
    return ParsedModel(model, content=source, custom_ops=custom_ops)


def _parse_again(
    source: bytes | Path,
    custom_ops: CustomOps | None,
    signature: str | None,
    input_shapes: ShapesByName | None,
) -> ParsedModel:
    return replace(parse_file(source, custom_ops), signature=signature, input_shapes=input_shapes)
