"""Finds the file of a folder that a cell of a truth table names."""

import filecmp
import os
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from delegate.data.tables import folded


class FileNames:
    """A cell may hold a file's path in the folder or its name, with or without the suffix. It may
    also hold a longer path, if that leads to the file, or through a folder of the same name."""

    def __init__(self, folder: str, files: Sequence[str], table: Path) -> None:
        self._base = table.parent
        self._folder_names = {folded(Path(folder).name), folded(Path(folder).resolve().name)}
        self._exact: dict[str, str] = {}
        self._by_path: dict[str, set[str]] = defaultdict(set)
        self._by_name: dict[str, set[str]] = defaultdict(set)
        self._by_target: dict[str, set[str]] = defaultdict(set)
        for file in files:
            inside = PurePosixPath(Path(file).relative_to(folder).as_posix())
            self._exact[str(inside)] = file
            self._by_target[os.path.realpath(file)].add(file)
            for path in (inside, inside.with_suffix("")):
                self._by_path[folded(str(path))].add(file)
                self._by_name[folded(path.name)].add(file)

    def meant_by(self, cell: str) -> set[str]:
        path = posixpath.normpath(cell.replace("\\", "/"))
        if path in self._exact:
            return {self._exact[path]}
        key = folded(path)
        if "/" not in key:
            return self._by_name.get(key, set())
        return self._by_path.get(key) or self._by_longer_path(path)

    def _by_longer_path(self, path: str) -> set[str]:
        moved, parts = set[str](), folded(path).split("/")
        for position, part in enumerate(parts):
            if part in self._folder_names:
                moved = moved or self._by_path.get("/".join(parts[position + 1 :]), set())
        here = self._base / path
        if not os.path.isfile(here):  # noqa: PTH113 (never raises)
            return moved
        if len(targets := self._by_target.get(os.path.realpath(here), set())) == 1:
            return targets
        # train/images/0.jpg is not test/images/0.jpg, but a copy of a file stands for it.
        return {file for file in moved if filecmp.cmp(here, file, shallow=False)}
