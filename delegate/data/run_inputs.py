"""The inputs of one run as a caller gives them: arrays, the names of files, or nothing."""

import os
from typing import Any

import numpy as np

from delegate.data.arrays import read_inputs
from delegate.data.images import ImageReader
from delegate.errors import ConfigError
from delegate.planner.planning import Planning
from delegate.session.samples import random_inputs
from delegate.text import quoted


def file_entries(inputs: Any) -> list[str]:
    """Each as `[NAME=]PATH`, if `inputs` is a path or a list of paths. Otherwise none."""
    entries = inputs if isinstance(inputs, list | tuple) else [inputs]
    if all(isinstance(entry, str | os.PathLike) for entry in entries):
        return [os.fspath(entry) for entry in entries]
    return []


def input_paths(inputs: Any) -> list[str]:
    """All that may name a file in `inputs`. An entry may be a path, or a name and a path."""
    entries = file_entries(inputs)
    return [*entries, *(entry.partition("=")[2] for entry in entries)]


def inputs_for_run(planning: Planning, inputs: Any, images: ImageReader, seed: int) -> Any:
    """What `Session.run` takes. Files are read, and None stands for a random input."""
    if inputs is None:
        if not (isinstance(seed, int | np.integer) and seed >= 0):
            raise ConfigError(f"seed: expected a whole number from 0, but got {quoted(seed)}")
        inputs = random_inputs(planning, seed)
    elif entries := file_entries(inputs):
        model_inputs, _ = planning.interface()
        inputs = read_inputs(entries, model_inputs, images)
    images.check_used()
    return inputs
