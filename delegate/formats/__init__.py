"""Reads model files into graphs."""

import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from delegate import extensions
from delegate.errors import ConfigError, ModelError, UnsupportedError
from delegate.extras import needs_extra
from delegate.formats import pytorch
from delegate.formats.tflite.model import import_tflite
from delegate.graph.graph import Model
from delegate.graph.host.custom import CustomOps
from delegate.text import printable

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview
"""A model's path, or its bytes."""

MAX_FILE_BYTES = 2**32

_NNEF = re.compile(rb"\x1f\x8b|.{257}ustar|(\xef\xbb\xbf)?(\s|#[^\r\n]*+)*+version\s+\d", re.DOTALL)
"""The start of a gzip file, of a tar, or of a graph's text."""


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
        if not isinstance(source, str | os.PathLike):
            return _import(
                io.BytesIO(content := bytes(source)), len(content), None, name, functions
            )
        if os.path.isdir(source):  # noqa: PTH112 (never raises)
            return _import_nnef(None, Path(source), name, functions)
        file, size = _opened(Path(source))
        with file:
            return _import(file, size, Path(source), name, functions)
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from None
    except UnsupportedError as error:
        raise UnsupportedError(f"{name}: {error}") from None
    except MemoryError:
        raise ModelError(f"{name}: there is not enough memory to read it") from None


def _import(
    file: BinaryIO, size: int, path: Path | None, name: str, custom_ops: CustomOps
) -> Model:
    """The content tells the format. An ONNX file has no mark, but opens with its IR version."""
    start = file.read(8)
    file.seek(0)
    if start[4:] != b"TFL3" and start[:1] == b"\x08":
        with needs_extra("onnx", "reading ONNX"):
            from delegate.formats.onnx.model import import_onnx

        return import_onnx(file, size, path and path.parent, name, custom_ops)
    if path and path.suffix.lower() in pytorch.SUFFIXES and start[4:] != b"TFL3":
        raise ModelError(pytorch.ADVICE)
    content = file.read(size)
    if content[4:8] != b"TFL3" and (_NNEF.match(content) or (path and path.suffix == ".nnef")):
        return _import_nnef(content, path, name, custom_ops)
    return import_tflite(content, name, custom_ops)


def _import_nnef(content: bytes | None, path: Path | None, name: str, ops: CustomOps) -> Model:
    with needs_extra("nnef", "reading NNEF"):
        from delegate.formats.nnef.model import import_nnef
    return import_nnef(content, path, name, ops)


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
