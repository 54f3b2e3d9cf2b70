"""The runs that a comparison is made on: arrays, files, or the samples of a data set."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from delegate.data.arrays import read_inputs
from delegate.data.dataset import Data, Dataset, Example
from delegate.data.folders import each_run
from delegate.data.images import ImageReader
from delegate.data.run_inputs import file_entries
from delegate.errors import InputError
from delegate.planner.interface import TensorInfo
from delegate.progress import tracked
from delegate.reports.naming import source_name
from delegate.text import counted


class NamedRun(NamedTuple):
    name: str | None
    """Its files, or its sample. None for arrays."""
    inputs: Any


def runs_on_arrays(inputs: Any) -> Iterator[NamedRun]:
    """A mapping or an array is one run, and any other iterable has an item for each run."""
    is_one_run = isinstance(inputs, Mapping | np.ndarray) or not isinstance(inputs, Iterable)
    runs = [inputs] if is_one_run else inputs
    for each in runs:
        yield NamedRun(None, each)


def runs_on_files(
    entries: Sequence[str], model_inputs: Sequence[TensorInfo], images: ImageReader, progress: bool
) -> Iterator[NamedRun]:
    runs = each_run(entries, [info.name for info in model_inputs])
    for files in tracked(runs, "Comparing", len(runs), progress and len(runs) > 1):
        arrays = read_inputs(files, model_inputs, images)
        images.check_used()
        yield NamedRun(", ".join(files), arrays)


def runs_on_samples(
    dataset: Dataset, numbers: Collection[int], progress: bool
) -> Iterator[NamedRun]:
    """On the samples with those numbers, or without any on all."""
    count = dataset.count
    examples: Iterable[Example] = dataset
    if numbers:
        if count is None:
            raise InputError("samples are chosen by number only from data that has a length")
        if min(numbers) < 0 or max(numbers) >= count:
            raise InputError(f"{dataset.name} has {counted(count, 'sample')}, numbered from 0")
        count = len(numbers)
        chosen = (example for number, example in enumerate(dataset) if number in numbers)
        examples = islice(chosen, count)
    for example in tracked(examples, "Comparing", count, progress and count != 1):
        yield NamedRun(example.name, example.inputs)


def name_of_runs(inputs: Any, data: Data | None, numbers: Sequence[int], seed: int) -> str:
    """What a page calls them. Arrays have no name."""
    if data is not None and numbers:
        return f"{source_name(data)}, sample {', '.join(map(str, numbers))}"
    if data is not None:
        return source_name(data)
    if inputs is None:
        return f"random input with seed {seed}"
    return ", ".join(source_name(entry.rpartition("=")[2]) for entry in file_entries(inputs))
