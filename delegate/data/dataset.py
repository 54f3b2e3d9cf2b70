"""The one reader of samples, for `fit`, `evaluate` and `compare`."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from delegate.data import arrays
from delegate.data.class_folders import folder_labels
from delegate.data.feeds import adapted
from delegate.data.folders import sample_files
from delegate.data.images import ImageReader
from delegate.data.stacks import SUFFIXES, Stack, stacks_in
from delegate.data.truth import Classes
from delegate.data.truth_table import read_truth
from delegate.errors import InputError
from delegate.ir.tensors import Array, DType, format_shape
from delegate.planner.interface import TensorInfo, check_names
from delegate.text import counted, printable, quoted

Data = str | os.PathLike[str] | Iterable[Any]
"""A .npy or .npz file or a folder; or an iterable of what `Session.run` takes. Where labels are
needed, an iterable gives (inputs, label) pairs."""
Scaling = float | Sequence[float] | str | None


class Example(NamedTuple):
    name: str
    """Its file, or its place in one."""
    inputs: dict[str, Array]
    label: Any
    """The index of its class or, where the model has no classes, what the data gives. Or None."""


@dataclass(frozen=True)
class Preparation:
    """How images become inputs, and how samples get their classes."""

    images: ImageReader
    labels: str | os.PathLike[str] | None = None
    truth: str | os.PathLike[str] | None = None


def image_reader(mean: Scaling, std: Scaling) -> ImageReader:
    return ImageReader.from_flags(
        *(x if x is None else ",".join(map(str, np.ravel(x))) for x in (mean, std))
    )


class Dataset:
    """Yields Examples that the model's `inputs` take. With `classes` or `labelled`, each has a
    label if the data has any. Whatever can be checked without reading every sample is checked at
    once."""

    def __init__(
        self,
        data: Data,
        inputs: Sequence[TensorInfo],
        preparation: Preparation,
        classes: int | None = None,
        *,
        labelled: bool = False,
    ) -> None:
        self._data, self._inputs, self._images = data, inputs, preparation.images
        names = None if preparation.labels is None else Path(preparation.labels)
        self.classes = None if classes is None else Classes(classes, names)
        self._is_labelled = labelled or classes is not None
        self.losses = preparation.images.losses
        """What quantizing has done to the samples that were read, be they images or arrays."""
        self._stacks: dict[str, Stack] = {}
        self._files: list[str] = []
        self._labels: Iterable[object] | None = None
        self.count = len(data) if isinstance(data, Sized) else None
        self.is_repeatable = isinstance(data, Sized | os.PathLike)
        is_path = isinstance(data, str | os.PathLike)
        self.name = (
            printable(os.fspath(data)) if isinstance(data, str | os.PathLike) else "the data"
        )
        if preparation.truth and not (is_path and Path(str(data)).is_dir()):
            raise InputError(f"a table of classes goes with a folder, and {self.name} is none")
        if not is_path and (isinstance(data, Mapping | bytes) or not np.iterable(data)):
            raise InputError(
                f"data is a path or an iterable of samples, not a {type(data).__name__}"
            )
        if is_path and Path(str(data)).is_dir():
            self._open_folder(str(data), preparation.truth)
        elif is_path:
            self._open_file(str(data))
        if self.count == 0:
            raise InputError(f"{self.name}: it holds no samples")
        if self.classes and self._labels is not None:
            for number, label in enumerate(self._labels):
                self.classes.index(label, self._name_of(number))
        if self.is_repeatable:
            next(iter(self))

    def __iter__(self) -> Iterator[Example]:
        labels = iter(() if self._labels is None else self._labels)
        number = -1
        for number, given in enumerate(self._raw()):
            name = self._name_of(number)
            label = next(labels, None)
            if self._is_labelled and not (self._files or self._stacks) and self._is_pair(given):
                given, label = given
            try:
                inputs = adapted(self._by_name(given), self._inputs, self.losses)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
            if label is not None and self.classes:
                label = self.classes.index(label, name)
            yield Example(name, inputs, label)
        if number < 0:
            raise InputError(f"{self.name}: it holds no samples")

    def check(self) -> None:
        """Reads every sample, where that is quick, so that a bad one is found before long work."""
        if self.is_repeatable and all(file.lower().endswith(SUFFIXES) for file in self._files):
            for _ in self:
                pass

    def _name_of(self, number: int) -> str:
        return printable(self._files[number]) if self._files else f"{self.name}, sample {number}"

    def _is_pair(self, given: Any) -> bool:
        if not isinstance(given, tuple) or len(given) != 2 or (self.classes and np.ndim(given[1])):
            return False
        return len(self._inputs) != 2 or isinstance(given[0], Mapping | list | tuple)

    def _raw(self) -> Iterator[Any]:
        if self._stacks:
            return (
                dict(zip(self._stacks, row, strict=True))
                for row in zip(*self._stacks.values(), strict=True)
            )
        if self._files:
            return (
                arrays.read_inputs([file], self._inputs, self._images, self._check_header)
                for file in self._files
            )
        assert isinstance(self._data, Iterable)
        return iter(self._data)

    def _check_header(self, shape: tuple[int, ...], dtype: DType, info: TensorInfo) -> None:
        """Tries a sample of this shape and type. It is a broadcast zero, so it takes no memory."""
        adapted({info.name: np.broadcast_to(np.zeros((), dtype), shape)}, [info])

    def _by_name(self, given: Any) -> Mapping[str, Any]:
        names = [info.name for info in self._inputs]
        if not isinstance(given, Mapping):
            listed = given if isinstance(given, list | tuple) else [given]
            if len(listed) != len(names):
                raise InputError(f"expected {counted(len(names), 'input')}, but got {len(listed)}")
            return dict(zip(names, listed, strict=True))
        check_names(given, names)
        if missing := [name for name in names if name not in given]:
            raise InputError(f"the input {quoted(missing[0])} is missing")
        return given

    def _open_file(self, path: str) -> None:
        stacks = stacks_in(path)
        names = [info.name for info in self._inputs]
        labels = None if "labels" in names else stacks.pop("labels", None)
        if len(stacks) == len(names) == 1:
            stacks = dict(zip(names, stacks.values(), strict=True))
        if not stacks.keys() >= set(names):
            found, wanted = (", ".join(map(quoted, each)) for each in (stacks, names))
            raise InputError(
                f"{self.name}: it needs an array for each of {wanted}, but has {found or 'none'}"
            )
        self._stacks = {name: stacks[name] for name in names}
        counts = {
            name: stack.shape[0] if stack.shape else 0 for name, stack in self._stacks.items()
        }
        if labels:
            if not labels.shape or (self.classes and max(labels.shape[1:], default=1) != 1):
                raise InputError(
                    f"{self.name}: labels is {format_shape(labels.shape)},"
                    " not one class for each sample"
                )
            counts["labels"] = labels.shape[0]
            self._labels = _Items(labels)
        if len(set(counts.values())) > 1:
            sizes = ", ".join(f"{quoted(name)} has {count:,}" for name, count in counts.items())
            raise InputError(f"{self.name}: its arrays must hold as many samples each, but {sizes}")
        self.count = max(counts.values(), default=0)
        if not self.count:
            return
        for info in self._inputs:
            stack = self._stacks[info.name]
            stack.check_readable(stack.shape[1:])
            try:
                self._check_header(stack.shape[1:], stack.dtype, info)
            except InputError as error:
                raise InputError(f"{self._name_of(0)}: {error}") from None

    def _open_folder(self, folder: str, truth: str | os.PathLike[str] | None) -> None:
        self._files = sample_files(folder)
        self.count = len(self._files)
        if truth:
            self._labels = read_truth(Path(truth), folder, self._files, self.classes)
        else:
            self._labels = folder_labels(folder, self._files, self.classes)


@dataclass(frozen=True)
class _Items:
    stack: Stack

    def __iter__(self) -> Iterator[object]:
        return (row.item() if row.size == 1 else row for row in self.stack)
