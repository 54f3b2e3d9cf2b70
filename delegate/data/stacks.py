"""Reads the samples of a .npy or .npz file one by one, so that its size does not matter."""

import math
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from delegate.data.arrays import DAMAGE
from delegate.errors import InputError
from delegate.ir.tensors import MAX_TENSOR_BYTES, Array, DType
from delegate.text import printable


@dataclass(frozen=True)
class Stack:
    """An array whose first axis counts samples."""

    path: str
    member: str | None
    """Its file inside an .npz."""
    shape: tuple[int, ...]
    dtype: DType
    is_fortran: bool

    def __iter__(self) -> Iterator[Array]:
        with _opened(self.path, self.member) as file:
            if self.is_fortran:  # no sample lies in one piece
                yield from np.lib.format.read_array(file)
                return
            _header(file)
            size = math.prod(self.shape[1:]) * self.dtype.itemsize
            for _ in range(self.shape[0]):
                yield np.frombuffer(file.read(size), self.dtype).reshape(self.shape[1:])


def stacks_in(path: str) -> dict[str, Stack]:
    """By name. That of a .npy file is empty."""
    members: list[str | None] = [None]
    with _opened(path, None) as file:
        if file.read(2) == b"PK":
            members = [name for name in zipfile.ZipFile(file).namelist() if name.endswith(".npy")]
    stacks = {}
    for member in members:
        with _opened(path, member) as file:
            shape, is_fortran, dtype = _header(file)
        if (
            dtype.hasobject
            or math.prod(shape[not is_fortran :]) * dtype.itemsize > MAX_TENSOR_BYTES
        ):
            raise InputError(f"{printable(path)}: it holds objects, or a sample above 1 GiB")
        stacks[(member or "").removesuffix(".npy")] = Stack(path, member, shape, dtype, is_fortran)
    return stacks


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, DType]:
    npy = np.lib.format
    with warnings.catch_warnings(action="ignore"):
        read = (
            npy.read_array_header_1_0
            if npy.read_magic(file) == (1, 0)
            else npy.read_array_header_2_0
        )
        return read(file)


@contextmanager
def _opened(path: str, member: str | None) -> Iterator[IO[bytes]]:
    try:
        with ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(Path(path).open("rb"))
            yield stack.enter_context(zipfile.ZipFile(file).open(member)) if member else file
    except OSError as error:
        raise InputError(f"{printable(path)}: cannot read it: {error.strerror or error}") from None
    except DAMAGE:
        raise InputError(
            f"{printable(path)}: it is not a whole .npy or .npz file of numbers"
        ) from None
