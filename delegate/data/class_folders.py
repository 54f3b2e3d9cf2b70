"""Finds each file's class in the names of the folders that it lies in.

Class folders may lie above or beneath other folders, as in `0/cat/`. Their level is the one that
`--labels` names, or the only one whose names differ. Folders named 0 to 11 need a `--labels` file
with those names in the model's order, since torchvision and Keras sort them as text. Whatever is
ambiguous is an error that says what to add.
"""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from delegate.data.truth import Classes
from delegate.errors import InputError
from delegate.text import printable, quoted

_Level = tuple[str | None, ...]
"""Each file's folder at one depth. None for a file that does not lie so deep."""


def folder_labels(folder: str, files: Sequence[str], classes: Classes | None) -> list[str] | None:
    """Each file's label, or None if the files are not in folders."""
    paths = [Path(file).relative_to(folder) for file in files]
    parents = [path.parts[:-1] for path in paths]
    if classes is None:
        return [parts[0] for parts in parents] if all(parents) else None
    if not any(parents):
        return None
    levels = [
        tuple(parts[depth] if depth < len(parts) else None for parts in parents)
        for depth in range(max(map(len, parents)))
    ]
    level, *others = _class_levels(levels, classes)
    if others:
        deepest = max(paths, key=lambda path: len(path.parts))
        raise InputError(
            f"{printable(folder)}: it is not clear which folder of {quoted(deepest)} is its class;"
            " name the classes' folders in --labels, or give --truth"
        )
    labels = []
    for path, name in zip(paths, level, strict=True):
        if name is None:
            raise InputError(
                f"{printable(folder)}: {quoted(path)} is in no class's folder, as the others are"
            )
        labels.append(name)
    _check_order(folder, set(labels), classes)
    return labels


def _class_levels(levels: Sequence[_Level], classes: Classes) -> list[_Level]:
    """Those that may hold the classes. Others hold folds, splits or speakers."""
    distinct = list(dict.fromkeys(levels))
    named = [level for level in distinct if any(map(classes.has_name, _names(level)))]
    candidates = named or distinct
    # One folder that holds everything, such as test/ or images/, tells no classes apart.
    varied = [level for level in candidates if len(_names(level)) > 1]
    return varied or candidates


def _names(level: _Level) -> set[str]:
    return {name for name in level if name is not None}


def _check_order(folder: str, names: set[str], classes: Classes) -> None:
    """torchvision and Keras number the folders in the order of their text: 0, 1, 10, 11, 2."""
    numbers = sorted(name for name in names if name.isdecimal() and not classes.has_name(name))
    for earlier, later in pairwise(numbers):
        if int(earlier) > int(later):
            raise InputError(
                f"{printable(folder)}: its folders' order is ambiguous: as text, which is how"
                f" torchvision and Keras sort them, {earlier} comes before {later}; give --labels"
                " with the folders' names, one on each line, in the order of the model's classes"
            )
