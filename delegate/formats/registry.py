"""The model formats: how a file of each is recognised, and what reads it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

from delegate.errors import ConfigError, ModelError
from delegate.extras import needs_extra
from delegate.formats import pytorch
from delegate.formats.stored_file import FileStamp, read_again
from delegate.formats.tflite.model import import_tflite
from delegate.formats.tflite.schema import IDENTIFIER
from delegate.graph.graph import Model, OnnxSource
from delegate.graph.host.custom import CustomOps

START_BYTES = 2**16
"""How much of a file is shown to `Format.recognizes`."""

_ARCHIVE = re.compile(rb"\x1f\x8b|.{257}ustar", re.DOTALL)
"""The start of a gzip file or of a tar."""
_NNEF_TEXT = re.compile(rb"(\xef\xbb\xbf)?(\s|#[^\r\n]*+)*+version\s+\d")


@dataclass(frozen=True)
class ModelFile:
    """An open file, at its start. It has no path if the user gave its bytes."""

    stream: BinaryIO
    size: int
    path: Path | None
    name: str
    """What messages call the model."""

    def content(self) -> bytes:
        return self.stream.read(self.size)


@dataclass(frozen=True)
class Format:
    name: str
    read: Callable[[ModelFile, CustomOps], Model]
    recognizes: Callable[[bytes], bool]
    """Whether a file that starts with these bytes could be of this format."""
    suffixes: tuple[str, ...] = ()
    """In lower case, with the dot."""


FORMATS: dict[str, Format] = {}
"""By name in lower case, the built-in ones first."""


def register(new: Format) -> None:
    if new.name.lower() in FORMATS:
        raise ConfigError(f"there is a format called {new.name} already")
    FORMATS[new.name.lower()] = new


def format_of(file: ModelFile) -> Format:
    """The content decides. The suffix settles a tie, and serves if no format knows the content."""
    start = file.stream.read(START_BYTES)
    file.stream.seek(0)
    suffix = file.path.suffix.lower() if file.path else None
    by_content = [each for each in FORMATS.values() if each.recognizes(start)]
    by_suffix = [each for each in FORMATS.values() if suffix in each.suffixes]
    by_both = [each for each in by_content if each in by_suffix]
    for candidates in (by_both, by_content, by_suffix):
        if candidates:
            return candidates[0]
    return FORMATS["tflite"]  # its reader says what is wrong with the file


def read_folder(path: Path, name: str, custom_ops: CustomOps) -> Model:
    """Only NNEF keeps a model in a folder."""
    return _import_nnef(None, path, name, custom_ops)


def _is_tflite(start: bytes) -> bool:
    return start[4:8] == IDENTIFIER


def _read_tflite(file: ModelFile, custom_ops: CustomOps) -> Model:
    return import_tflite(file.content(), file.name, custom_ops)


def _is_onnx(start: bytes) -> bool:
    """An ONNX file has no mark, but opens with the field for its IR version."""
    return start.startswith(b"\x08")


def _read_onnx(file: ModelFile, custom_ops: CustomOps) -> Model:
    with needs_extra("onnx", "reading ONNX"):
        from delegate.formats.onnx.model import import_onnx

    source = _onnx_source(file)
    model = import_onnx(file.stream, file.size, source.folder, file.name, custom_ops)
    return replace(model, onnx=source)


def _onnx_source(file: ModelFile) -> OnnxSource:
    if file.path is None:
        content = file.content()
        file.stream.seek(0)
        return OnnxSource(partial(bytes, content), None)
    path = file.path.absolute()
    return OnnxSource(partial(read_again, path, FileStamp.of(path), file.name), path.parent)


def _is_archive(start: bytes) -> bool:
    return bool(_ARCHIVE.match(start))


def _is_nnef(start: bytes) -> bool:
    is_graph_text = bool(_NNEF_TEXT.match(start))
    return (is_graph_text or _is_archive(start)) and not _is_tflite(start)


def _read_nnef(file: ModelFile, custom_ops: CustomOps) -> Model:
    return _import_nnef(file.content(), file.path, file.name, custom_ops)


def _import_nnef(content: bytes | None, path: Path | None, name: str, ops: CustomOps) -> Model:
    with needs_extra("nnef", "reading NNEF"):
        from delegate.formats.nnef.model import import_nnef

    return import_nnef(content, path, name, ops)


def _refuse_pytorch(file: ModelFile, custom_ops: CustomOps) -> Model:
    raise ModelError(pytorch.ADVICE)


register(Format("TFLite", _read_tflite, _is_tflite))
register(Format("ONNX", _read_onnx, _is_onnx))
register(Format("NNEF", _read_nnef, _is_nnef, (".nnef",)))
# PyTorch's oldest files are tars, so only the suffix tells them from NNEF's archives.
register(Format("PyTorch", _refuse_pytorch, _is_archive, pytorch.SUFFIXES))
