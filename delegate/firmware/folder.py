"""The folder is written whole or not at all.

It replaces only an empty folder, or an earlier one of ours in which no file was added or edited, as
its manifest's hashes tell. It is never the working directory, and never holds an input.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from delegate.errors import ConfigError
from delegate.files import PathName, copy_access, naming_output
from delegate.firmware import manifest
from delegate.text import quoted

_REMEDY = "name another folder, or delete it"


def check_folder(path: PathName, inputs: Iterable[object] = ()) -> None:
    """Raises ConfigError if writing the folder would destroy something."""
    with naming_output(path):
        target = Path(path).resolve()
        if not target.exists():
            target.parent.stat()
            return
        if not target.is_dir():
            raise ConfigError("it is not a folder")
        if target.samefile(os.curdir):
            raise ConfigError("it is the working directory; name a folder in it")
        for other in inputs:
            with suppress(OSError, ValueError):
                if other and isinstance(other, str | os.PathLike) and _holds(target, Path(other)):
                    raise ConfigError(f"it holds the input {quoted(os.fspath(other))}")
        _check_is_ours(target)


def write_folder(path: PathName, files: Mapping[str, bytes], inputs: Iterable[object] = ()) -> None:
    check_folder(path, inputs)
    with naming_output(path):
        target = Path(path).resolve()
        with tempfile.TemporaryDirectory(prefix=".delegate-", dir=target.parent) as private:
            draft, earlier = Path(private, "draft"), Path(private, "earlier")
            draft.mkdir()
            if target.exists():
                copy_access(target, draft)
            for name, content in files.items():
                (draft / name).write_bytes(content)
                if (target / name).exists():
                    copy_access(target / name, draft / name)
            try:
                if target.exists():
                    target.rename(earlier)
                draft.rename(target)
            finally:
                if earlier.exists() and draft.exists():
                    earlier.rename(target)


def _holds(folder: Path, path: Path) -> bool:
    path = path.resolve(strict=True)
    return any(map(folder.samefile, (path, *path.parents)))


def _check_is_ours(folder: Path) -> None:
    entries = sorted(folder.iterdir())
    if not entries:
        return
    own = folder / manifest.FILE_NAME
    hashes = manifest.listed_hashes(own.read_bytes()) if _is_plain_file(own) else None
    if hashes is None:
        raise ConfigError(f"it is neither empty nor a folder that `compile` wrote; {_REMEDY}")
    for entry in entries:
        if entry == own:
            if manifest.is_edited(own.read_bytes()):
                raise ConfigError(f"{quoted(entry.name)} in it has been edited; {_REMEDY}")
            continue
        if entry.name not in hashes:
            raise ConfigError(f"{quoted(entry.name)} has been added to it; {_REMEDY}")
        if not _is_plain_file(entry) or _hash_of(entry) != hashes[entry.name]:
            raise ConfigError(f"{quoted(entry.name)} in it has been edited; {_REMEDY}")


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _hash_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
