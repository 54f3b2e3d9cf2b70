"""The arguments of one call of a module."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch


class ExampleArguments(NamedTuple):
    positional: tuple[Any, ...]
    named: dict[str, Any]

    @classmethod
    def of(cls, given: Any) -> "ExampleArguments":
        """From a tensor or an array, a tuple of them, or a mapping of keyword arguments."""
        if isinstance(given, Mapping):
            return cls((), {name: _as_tensor(x) for name, x in given.items()})
        listed = given if isinstance(given, list | tuple) else [given]
        return cls(tuple(map(_as_tensor, listed)), {})

    def copied(self) -> "ExampleArguments":
        """A deep copy, which `forward` may change."""
        # deepcopy refuses a tensor that has a history, so it is given the tensors' copies.
        return copy.deepcopy(self, {id(x): x.detach().clone() for x in tensors_in(self)})

    def varied(self, seed: int) -> "ExampleArguments":
        """A copy with noise on its floats, since an example of zeros may leave state as it is."""
        varied, generator = self.copied(), torch.Generator().manual_seed(seed)
        for x in tensors_in(varied):
            if x.is_floating_point():
                x += torch.rand(x.shape, generator=generator).to(x) / 2
        return varied


def _as_tensor(x: Any) -> Any:
    return torch.tensor(x) if isinstance(x, np.ndarray) else x


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []
