"""Finds, replaces and restores what a module holds, down to the items of its lists."""

import logging
import types
from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch

AttributePath = tuple[Hashable, ...]
"""The attribute names, keys and positions that lead from a module to a value."""

_TABLES = ("_modules", "_buffers", "_parameters")
_OPAQUE = (
    torch.Tensor,
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    logging.Logger,
)
_MOST_PLAIN_OBJECTS = 2
"""How many objects other than modules and containers a path may pass through. Two reach the
tensors in a cache of layers, but not everything in a trainer."""


def path_name(path: AttributePath) -> str:
    return ".".join(str(key) for key in path if key not in _TABLES)


def _contents(holder: Any) -> Any:
    """The dict or the sequence that has the holder's values. None for what holds nothing."""
    if isinstance(holder, dict | list | tuple | deque) and not isinstance(holder, torch.nn.Module):
        return holder
    if isinstance(holder, _OPAQUE) or not isinstance(getattr(holder, "__dict__", None), dict):
        return None
    return vars(holder)


def _items(contents: Any) -> list[tuple[Hashable, Any]]:
    return list(contents.items() if isinstance(contents, dict) else enumerate(contents))


def _walk(module: torch.nn.Module) -> Iterator[tuple[AttributePath, Any, Any]]:
    """Each value with its path and its contents. A holder comes once, even if it is shared."""
    seen: set[int] = set()
    waiting: deque[tuple[AttributePath, Any, int]] = deque([((), module, 0)])
    while waiting:
        path, value, plain_objects = waiting.popleft()
        contents = _contents(value)
        if contents is not value and not isinstance(value, torch.nn.Module):
            plain_objects += 1
        if contents is None or plain_objects > _MOST_PLAIN_OBJECTS:
            yield path, value, None
        elif isinstance(value, tuple) or id(value) not in seen:
            seen.add(id(value))
            yield path, value, contents
            waiting.extend(((*path, key), item, plain_objects) for key, item in _items(contents))


def leaves(module: torch.nn.Module) -> dict[AttributePath, Any]:
    return {path: value for path, value, contents in _walk(module) if contents is None}


def value_at(holder: Any, path: AttributePath) -> Any:
    for key in path:
        holder = _contents(holder)[key]
    return holder


def put(holder: Any, path: AttributePath, value: Any) -> Any:
    """Sets the value at a path. Returns the holder, or a changed copy if it is a tuple."""
    if not path:
        return value
    contents, key = _contents(holder), path[0]
    item = put(contents[key], path[1:], value)
    if not isinstance(holder, tuple):
        contents[key] = item
        return holder
    items = [item if position == key else old for position, old in enumerate(holder)]
    return type(holder)(*items) if hasattr(holder, "_fields") else type(holder)(items)


class SavedAttributes:
    """Which value each attribute, key and position has."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._saved = [
            (contents, _items(contents))
            for _, _, contents in _walk(module)
            if isinstance(contents, dict | list | deque)
        ]

    def restore(self) -> None:
        for contents, items in self._saved:
            if _identities(_items(contents)) == _identities(items):
                continue
            contents.clear()
            if isinstance(contents, dict):
                for key, item in items:
                    contents[key] = item
            else:
                contents.extend(item for _, item in items)


def _identities(items: list[tuple[Hashable, Any]]) -> list[tuple[Hashable, int]]:
    return [(key, id(item)) for key, item in items]


class SavedTensor:
    """A tensor's memory, and the values in it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self._memory = tensor, tensor.data
        self._requires_grad = tensor.requires_grad
        self.values = tensor.detach().clone()

    @property
    def is_moved(self) -> bool:
        """Whether it was given other memory, as by `tensor.data = ...`."""
        now, then = self.tensor, self._memory
        return bool(now.data_ptr() != then.data_ptr() or now.shape != then.shape)

    @property
    def is_overwritten(self) -> bool:
        now, then = self._memory, self.values
        if torch.equal(now, then):
            return False
        return not bool(((now == then) | (now.isnan() & then.isnan())).all())

    def restore(self) -> None:
        if self.is_overwritten:
            self._memory.copy_(self.values)
        if self.is_moved:
            self.tensor.data = self._memory
        if self.tensor.requires_grad != self._requires_grad:
            self.tensor.requires_grad_(self._requires_grad)


class Snapshot:
    """All that a module holds now, with a copy of each tensor's and array's values."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._attributes = SavedAttributes(module)
        self.leaves = leaves(module)
        self.tensors = {
            path: SavedTensor(x)
            for path, x in self.leaves.items()
            if isinstance(x, torch.Tensor) and x.layout == torch.strided
        }
        self._arrays = [
            (x, x.copy())
            for x in self.leaves.values()
            if isinstance(x, np.ndarray) and x.flags.writeable
        ]

    def restore(self) -> None:
        self._attributes.restore()
        for saved in self.tensors.values():
            saved.restore()
        for array, values in self._arrays:
            array[...] = values
