"""Reads a run's inputs from .npy, .npz and image files, and writes its outputs."""

import os
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from delegate.data.images import ImageReader
from delegate.data.stacks import Stack, is_numpy_file, stacks_in
from delegate.errors import ConfigError, InputError
from delegate.ir.tensors import Array, DType, format_shape
from delegate.planner.interface import TensorInfo, check_names
from delegate.text import counted, printable, quoted

_MAX_NAME_BYTES = 2**16 - 1 - len(".npy")
HeaderCheck = Callable[[tuple[int, ...], DType, TensorInfo], None]
"""Raises an InputError if the input cannot take an array of this shape and type."""


def _check_exactly(shape: tuple[int, ...], dtype: DType, info: TensorInfo) -> None:
    dims = zip(shape, info.shape, strict=False)
    has_shape = len(shape) == len(info.shape) and all(
        isinstance(wanted, str) or found == wanted for found, wanted in dims
    )
    if has_shape and dtype.newbyteorder("=") == info.dtype:
        return
    problem = (
        f"input {quoted(info.name)}: expected {info.dtype}{format_shape(info.shape)},"
        f" but got {dtype}{format_shape(shape)}"
    )
    if info.quantization and dtype.kind == "f":
        problem += f"; quantize it with {info.quantization}"
    raise InputError(problem)


def read_inputs(
    entries: Sequence[str],
    inputs: Sequence[TensorInfo],
    images: ImageReader,
    check: HeaderCheck = _check_exactly,
) -> dict[str, Array]:
    """Each entry is `[NAME=]FILE`. What has no name goes to the other inputs, in order.

    No array is read until `check` has passed the headers of all.
    """
    infos = {info.name: info for info in inputs}
    named: dict[str, Stack | str] = {}
    unnamed: list[Stack | str] = []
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
    for name, content in named.items():
        if isinstance(content, Stack):
            content.check_readable(content.shape)
            try:
                check(content.shape, content.dtype, infos[name])
            except InputError as error:
                raise InputError(f"{printable(content.path)}: {error}") from None
    return {
        name: images.read(content, infos[name]) if isinstance(content, str) else content.read()
        for name, content in named.items()
    }


def split_entry(entry: str, names: Sequence[str]) -> tuple[str | None, str]:
    """Splits `[NAME=]FILE`. Both parts may hold "=", so the inputs' names are looked for first."""
    matching = [name for name in names if entry.startswith(f"{name}=")]
    if matching:
        name = max(matching, key=len)
        return name, entry.removeprefix(f"{name}=")
    if "=" in entry and not os.path.exists(entry):  # noqa: PTH110 (never raises)
        name, _, path = entry.partition("=")
        return name, path
    return None, entry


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


def _read_entry(entry: str, names: Sequence[str]) -> Iterator[tuple[str | None, Stack | str]]:
    """An image comes as its path, since how it is read depends on the input that gets it."""
    name, path = split_entry(entry, names)
    if not is_numpy_file(path):
        yield name, path
        return
    # A .npy file's array has no name, so it gets the one that `np.savez` would give it.
    arrays = {key or "arr_0": stack for key, stack in stacks_in(path).items()}
    if name is None:
        for key, array in arrays.items():
            is_unnamed = key.startswith("arr_") and key not in names
            yield None if is_unnamed else key, array
    elif name in arrays or len(arrays) == 1:
        yield name, arrays.get(name, next(iter(arrays.values())))
    else:
        raise InputError(
            f"{printable(path)} holds no {quoted(name)}, but"
            f" {', '.join(map(quoted, arrays)) or 'nothing'}"
        )
