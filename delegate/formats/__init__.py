"""Reads model files into graphs."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from delegate import extensions
from delegate.errors import ConfigError, ModelError, UnsupportedError
from delegate.formats import pytorch
from delegate.formats.registry import ModelFile, format_of, read_folder
from delegate.graph.graph import Model
from delegate.graph.host.custom import CustomOps
from delegate.text import printable

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview
"""A model's path, or its bytes."""

MAX_FILE_BYTES = 2**32


def load_model(source: ModelSource | Model, custom_ops: CustomOps | None = None) -> Model:
    """Raises ModelError, naming the file, for anything but a well-formed model."""
    if isinstance(source, Model):
        return source
    source = pytorch.as_file(source)
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise ModelError(f"a model is a path or the bytes of a file, not {type(source).__name__}")
    extensions.load()
    functions = {} if custom_ops is None else custom_ops
    if not isinstance(functions, Mapping) or not all(map(callable, functions.values())):
        raise ConfigError("custom_ops must map the names of ops to functions")
    name = printable(os.fspath(source)) if isinstance(source, str | os.PathLike) else "the model"
    try:
        return _read(source, name, functions)
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from None
    except UnsupportedError as error:
        raise UnsupportedError(f"{name}: {error}") from None
    except MemoryError:
        raise ModelError(f"{name}: there is not enough memory to read it") from None


def _read(source: ModelSource, name: str, custom_ops: CustomOps) -> Model:
    stream: BinaryIO
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if os.path.isdir(source):  # noqa: PTH112 (never raises)
            return read_folder(path, name, custom_ops)
        stream, size = _opened(path)
    else:
        path = None
        content = bytes(source)
        stream, size = io.BytesIO(content), len(content)
    with stream:
        file = ModelFile(stream, size, path, name)
        return format_of(file).read(file, custom_ops)


def _opened(path: Path) -> tuple[BinaryIO, int]:
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise ModelError("it is not a file")
        if size > MAX_FILE_BYTES:
            raise ModelError(f"its {size:,} bytes are above the limit of {MAX_FILE_BYTES:,}")
        return path.open("rb"), size
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read it: {getattr(error, 'strerror', error)}") from None
