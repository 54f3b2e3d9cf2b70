"""Reads the headers of a .npy or .npz file first, and then only the values that are asked for."""

import math
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from delegate.errors import InputError
from delegate.ir.tensors import MAX_TENSOR_BYTES, Array, DType
from delegate.text import printable

SUFFIXES = (".npy", ".npz")
_ZIP_MARK = b"PK"
_DAMAGE = (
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


@dataclass(frozen=True)
class Stack:
    """An array in a file. In a data set, its first axis counts samples."""

    path: str
    member: str | None
    """Its file inside an .npz."""
    shape: tuple[int, ...]
    dtype: DType
    is_fortran: bool

    def read(self) -> Array:
        self.check_readable(self.shape)
        with _opened(self.path, self.member) as file, warnings.catch_warnings(action="ignore"):
            return np.asarray(np.lib.format.read_array(file, allow_pickle=False))

    def __iter__(self) -> Iterator[Array]:
        """The samples one by one, so that the file's size does not matter."""
        if self.is_fortran:  # no sample lies in one piece
            yield from self.read()
            return
        self.check_readable(self.shape[1:])
        with _opened(self.path, self.member) as file:
            _header(file)
            size = math.prod(self.shape[1:]) * self.dtype.itemsize
            for _ in range(self.shape[0]):
                yield np.frombuffer(file.read(size), self.dtype).reshape(self.shape[1:])

    def check_readable(self, shape: tuple[int, ...]) -> None:
        """`shape` is that of the part that is read at once."""
        if self.dtype.hasobject or min(self.shape, default=0) < 0:
            raise _damaged(self.path)
        # An empty array may still have dims that NumPy cannot hold.
        if math.prod(filter(None, shape)) * max(self.dtype.itemsize, 1) > MAX_TENSOR_BYTES:
            raise InputError(f"{printable(self.path)}: it holds a sample above 1 GiB")


def is_numpy_file(path: str) -> bool:
    with _opened(path, None) as file:
        start = file.read(len(np.lib.format.MAGIC_PREFIX))
    marks = (np.lib.format.MAGIC_PREFIX, _ZIP_MARK)
    return path.lower().endswith(SUFFIXES) or start.startswith(marks)


def stacks_in(path: str) -> dict[str, Stack]:
    """The file's arrays by name. The one array of a .npy file has the name ""."""
    members: list[str | None] = [None]
    with _opened(path, None) as file:
        if file.read(len(_ZIP_MARK)) == _ZIP_MARK:
            members = [name for name in zipfile.ZipFile(file).namelist() if name.endswith(".npy")]
    stacks = {}
    for member in members:
        with _opened(path, member) as file:
            shape, is_fortran, dtype = _header(file)
        stacks[(member or "").removesuffix(".npy")] = Stack(path, member, shape, dtype, is_fortran)
    return stacks


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, DType]:
    npy = np.lib.format
    # NumPy reads a header as Python source, and passes on the warnings about a damaged one.
    with warnings.catch_warnings(action="ignore"):
        if npy.read_magic(file) == (1, 0):
            return npy.read_array_header_1_0(file)
        return npy.read_array_header_2_0(file)


def _damaged(path: str) -> InputError:
    return InputError(f"{printable(path)}: it is not a whole .npy or .npz file of numbers")


@contextmanager
def _opened(path: str, member: str | None) -> Iterator[IO[bytes]]:
    try:
        with ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(Path(path).open("rb"))
            yield stack.enter_context(zipfile.ZipFile(file).open(member)) if member else file
    except OSError as error:
        raise InputError(f"{printable(path)}: cannot read it: {error.strerror or error}") from None
    except _DAMAGE:
        raise _damaged(path) from None
