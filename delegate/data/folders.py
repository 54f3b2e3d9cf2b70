"""Expands the folders among `--input` entries into the entries of each run."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from delegate.data import arrays, images, stacks
from delegate.errors import InputError
from delegate.text import counted, printable

SAMPLE_SUFFIXES = (*stacks.SUFFIXES, *images.SUFFIXES)


def each_run(entries: Sequence[str], names: Sequence[str]) -> list[list[str]]:
    """A folder gives one file to each run, and any other entry goes to all of them."""
    columns: dict[int, list[str]] = {}
    for position, entry in enumerate(entries):
        name, path = arrays.split_entry(entry, names)
        if os.path.isdir(path):  # noqa: PTH112 (never raises)
            prefix = "" if name is None else f"{name}="
            columns[position] = [prefix + file for file in sample_files(path)]
    if len(counts := {len(files) for files in columns.values()}) > 1:
        listed = (f"{printable(entries[i])} has {len(files):,}" for i, files in columns.items())
        raise InputError(f"the folders must hold as many inputs each, but {', '.join(listed)}")
    return [
        [columns[i][run] if i in columns else entry for i, entry in enumerate(entries)]
        for run in range(max(counts, default=1))
    ]


def sample_files(folder: str) -> list[str]:
    """The samples in a folder and its subfolders, since data sets keep a folder for each class."""
    found = []
    others = 0
    seen: dict[Path, str] = {}
    for parent, folders, files in os.walk(folder, onerror=_refuse, followlinks=True):
        if (first := seen.setdefault(Path(parent).resolve(), parent)) != parent:
            raise InputError(f"{printable(parent)}: by a link, it is {printable(first)} again")
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(parent, name) for name in files if not name.startswith(".")):
            if path.suffix.lower() in SAMPLE_SUFFIXES and path.is_file():
                found.append(str(path))
            else:
                others += 1
    if not found:
        raise InputError(f"{printable(folder)}: it holds no .npy, .npz or image file")
    if others:
        message = f"{printable(folder)}: skipping {counted(others, 'file')} of other kinds"
        print(f"note: {message}", file=sys.stderr)
    return sorted(found, key=_natural_order)


def _natural_order(path: str) -> tuple[list[str | int], str]:
    """A sort key that compares runs of digits as numbers, so frame 2 comes before frame 10."""
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path


def _refuse(error: OSError) -> None:
    raise InputError(f"{printable(str(error.filename))}: cannot read it: {error.strerror}")
