"""The files of an NNEF model: a folder, or a tar that is read in memory and never extracted."""

import gzip
import io
import tarfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from delegate.errors import ModelError
from delegate.formats.folder import is_inside
from delegate.text import printable, quoted

MAX_UNPACKED_BYTES = 2**31
MAX_MEMBERS = 20_000
MAX_HEADER_BYTES = 2**14
"""Of one member of an archive, with its long name and extended attributes."""
GRAPH, QUANT = "graph.nnef", "graph.quant"


@dataclass(frozen=True)
class Container:
    graph_name: str
    graph: bytes
    read: Callable[[str], bytes | None]
    """Takes a path from the graph's folder. Gives None if there is no such file."""


def open_container(content: bytes | None, path: Path | None) -> Container:
    """`content` is an archive or a graph's text, or None if `path` is a folder."""
    if content is not None and (content[:2] == b"\x1f\x8b" or content[257:262] == b"ustar"):
        return _archive(content)
    if path is None:
        return Container(GRAPH, content or b"", lambda name: None)
    if content is not None:
        return Container(printable(path.name), content, _reader(path.parent))
    read = _reader(path)
    if (graph := read(GRAPH)) is None:
        raise ModelError(f"it is not a file, nor a folder with a {GRAPH}")
    return Container(GRAPH, graph, read)


def tensor_file(label: str) -> str:
    """Where a variable is stored. Labels from Caffe and TensorFlow may start with a slash."""
    path = PurePosixPath(f"{label.lstrip('/')}.dat")
    if ".." in path.parts:
        raise ModelError(f"its label {quoted(label)} leads out of the model's folder")
    return str(path)


def _reader(folder: Path) -> Callable[[str], bytes | None]:
    def read(name: str) -> bytes | None:
        path = folder / name
        try:
            if not path.is_file():
                return None
            if not is_inside(folder, name):
                raise ModelError(f"{quoted(name)} is a link that leads out of the model's folder")
            if path.stat().st_size > MAX_UNPACKED_BYTES:
                raise ModelError(
                    f"{quoted(name)} is above the limit of {MAX_UNPACKED_BYTES:,} bytes"
                )
            return path.read_bytes()
        except OSError as error:
            raise ModelError(f"cannot read {quoted(name)}: {error.strerror}") from None

    return read


class _Metered(io.RawIOBase):
    """tarfile reads a header of any stated length, so the limit must lie beneath it."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream
        self.allowance = MAX_HEADER_BYTES

    def read(self, size: int = -1) -> bytes:
        self.allowance -= size
        if size < 0 or self.allowance < 0:
            raise ModelError(
                f"a header in the archive is above the limit of {MAX_HEADER_BYTES:,} bytes"
            )
        return self._stream.read(size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell()


def _archive(content: bytes) -> Container:
    try:
        files = _members(content)
    except (tarfile.TarError, OSError, EOFError, zlib.error, ValueError, RecursionError) as error:
        raise ModelError(
            f"it opens as an archive does, but is not a whole tar: {printable(str(error))};"
            " only NNEF is read from a tar or gzip file, so unpack any other model first"
        ) from None
    graphs = sorted((path for path in files if path.name == GRAPH), key=lambda p: len(p.parts))
    if not graphs:
        raise ModelError(f"the archive has no {GRAPH}")
    if len(graphs) > 1 and len(graphs[0].parts) == len(graphs[1].parts):
        raise ModelError(
            f"the archive has more than one model: {quoted(graphs[0])} and {quoted(graphs[1])}"
        )
    return Container(GRAPH, files[graphs[0]], lambda name: files.get(graphs[0].parent / name))


def _members(content: bytes) -> dict[PurePosixPath, bytes]:
    raw = io.BytesIO(content)
    stream = gzip.GzipFile(fileobj=raw) if content[:2] == b"\x1f\x8b" else raw
    metered = _Metered(stream)
    files, total = {}, 0
    with tarfile.open(fileobj=metered, mode="r:") as archive:
        for count, member in enumerate(archive, 1):
            path = PurePosixPath(member.name)
            total += member.size
            if count > MAX_MEMBERS:
                raise ModelError(f"the archive is above the limit of {MAX_MEMBERS:,} members")
            if total > MAX_UNPACKED_BYTES:
                raise ModelError(
                    f"unpacked, the archive is above the limit of {MAX_UNPACKED_BYTES:,} bytes"
                )
            if path.is_absolute() or ".." in path.parts:
                raise ModelError(f"the member {quoted(member.name)} leads out of the archive")
            if not (member.isdir() or member.isfile()) or member.size < 0:
                raise ModelError(
                    f"the member {quoted(member.name)} is a link or a special file;"
                    " only plain files and folders are read"
                )
            metered.allowance = member.size + MAX_HEADER_BYTES
            if file := archive.extractfile(member):
                files[path] = file.read()
            metered.allowance = MAX_HEADER_BYTES
    stream.read(2**20)  # past the padding to the end, where gzip verifies its checksum
    return files
