"""Reads a run's inputs from .npy, .npz and image files, and writes its outputs."""

import os
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from delegate.data.images import ImageReader
from delegate.errors import ConfigError, InputError
from delegate.ir.tensors import MAX_TENSOR_BYTES, Array
from delegate.session.interface import TensorInfo, check_names
from delegate.text import counted, printable, quoted

SUFFIXES = (".npy", ".npz")
_MARKS = (b"\x93NUMPY", b"PK")
_MAX_FILE_BYTES = 2 * MAX_TENSOR_BYTES
_MAX_NAME_BYTES = 2**16 - 1 - len(".npy")
DAMAGE = (
    ValueError,
    EOFError,
    MemoryError,
    OverflowError,
    SyntaxError,
    TypeError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
)


def read_inputs(
    entries: Sequence[str], inputs: Sequence[TensorInfo], images: ImageReader
) -> dict[str, Array]:
    """Each entry is `[NAME=]FILE`. What has no name goes to the other inputs, in order."""
    infos = {info.name: info for info in inputs}
    named: dict[str, Array | str] = {}
    unnamed: list[Array | str] = []
    for entry in entries:
        for name, content in _read_entry(entry, list(infos)):
            if name is None:
                unnamed.append(content)
            elif name in named:
                raise InputError(f"the input {quoted(name)} is given twice")
            else:
                named[name] = content
    free = [name for name in infos if name not in named]
    if len(unnamed) > len(free):
        expected = f"{counted(len(infos), 'input')} ({', '.join(map(quoted, infos))})"
        raise InputError(f"expected {expected}, but got {len(named) + len(unnamed)}")
    named.update(zip(free, unnamed, strict=False))
    check_names(named, infos)
    return {
        name: images.read(content, infos[name]) if isinstance(content, str) else content
        for name, content in named.items()
    }


def split_entry(entry: str, names: Sequence[str]) -> tuple[str | None, str]:
    """The name, if there is one, and the path. Both may hold "=", so names are looked for first."""
    name = max((n for n in names if entry.startswith(f"{n}=")), key=len, default=None)
    if name is None and "=" in entry and not os.path.exists(entry):  # noqa: PTH110 (never raises)
        name = entry.partition("=")[0]
    return name, entry if name is None else entry[len(name) + 1 :]


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    """Writes an .npz file whole, or leaves what was there."""
    from delegate.files import ARRAYS

    for name in outputs:
        if "\0" in name or len(name.encode()) > _MAX_NAME_BYTES:
            raise ConfigError(
                f"{printable(str(path))}: an .npz file cannot hold the name {quoted(name[:60])}"
            )
    # Not `np.savez`, which takes names as keywords and so cannot save one called "file".
    with ARRAYS.replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _read_entry(entry: str, names: Sequence[str]) -> Iterator[tuple[str | None, Array | str]]:
    """An image comes as its path, since how it is read depends on the input that gets it."""
    name, path = split_entry(entry, names)
    if (arrays := _load(path)) is None:
        yield name, path
    elif name is None:
        for key, array in arrays.items():
            yield key if key in names or not key.startswith("arr_") else None, array
    elif name in arrays or len(arrays) == 1:
        yield name, arrays.get(name, next(iter(arrays.values())))
    else:
        raise InputError(
            f"{printable(path)} holds no {quoted(name)}, but"
            f" {', '.join(map(quoted, arrays)) or 'nothing'}"
        )


def _check_size(path: str, size: int) -> None:
    if size > _MAX_FILE_BYTES:
        raise InputError(f"{printable(path)}: it holds more than {_MAX_FILE_BYTES:,} bytes")


def _load(path: str) -> dict[str, Array] | None:
    """The arrays of a NumPy file. One without a name is called as `np.savez` would call it."""
    try:
        # NumPy reads a header as Python source, and passes on the warnings about a damaged one.
        with Path(path).open("rb") as file, warnings.catch_warnings(action="ignore"):
            _check_size(path, os.fstat(file.fileno()).st_size)
            if not (path.lower().endswith(SUFFIXES) or file.peek().startswith(_MARKS)):
                return None
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return {"arr_0": loaded}
            _check_size(path, sum(member.file_size for member in loaded.zip.infolist()))
            return {key: np.asarray(loaded[key]) for key in loaded.files}
    except OSError as error:
        raise InputError(f"{printable(path)}: cannot read it: {error.strerror or error}") from None
    except DAMAGE:
        raise InputError(
            f"{printable(path)}: it is not a whole .npy or .npz file of numbers"
        ) from None
