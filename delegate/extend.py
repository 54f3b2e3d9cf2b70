"""What an extension needs to add ops, converters, lowerings, formats, profiles and devices.

The built-in ones are written with the same names. A package lists its module under the entry point
group `delegate.extensions`, and both the client and the server then import it.
"""

import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import delegate.formats.tflite.operators  # noqa: F401 (built-in names are taken first)
from delegate import extensions
from delegate.device.protocol import Device
from delegate.errors import ConfigError, OpError
from delegate.extras import RUNTIMES
from delegate.formats import registry
from delegate.formats.graph_builder import GraphBuilder, Reader, read_with
from delegate.formats.onnx.registry import converts as converts_onnx
from delegate.formats.tflite.registry import converts as converts_tflite
from delegate.formats.tflite.source import Source
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir.shape_env import ShapeEnv
from delegate.ops import OPS, Op
from delegate.ops.elementwise import Elementwise
from delegate.ops.signatures import Signatures
from delegate.rules.registry import lowers

__all__ = [
    "Builder",
    "Elementwise",
    "GraphBuilder",
    "Op",
    "OpError",
    "ShapeEnv",
    "Signatures",
    "Source",
    "Value",
    "add_profile",
    "converts_onnx",
    "converts_tflite",
    "lowers",
    "ops",
    "provides_device",
    "reads_format",
]

_Factory = TypeVar("_Factory", bound=Callable[[], Device])
_Reader = TypeVar("_Reader", bound=Reader)

ops: Any = SimpleNamespace(**{op.__name__: op for op in OPS.values()})
"""The classes of the built-in ops, as in `ops.Mul`."""


def reads_format(
    name: str, *, recognizes: Callable[[bytes], bool] | None = None, suffixes: Iterable[str] = ()
) -> Callable[[_Reader], _Reader]:
    """Registers a function that takes a file's bytes and a GraphBuilder, and builds the model.

    `recognizes` is given the first 64 KiB of a file. `suffixes` are like ".net".
    """
    lowered = tuple(suffix.lower() for suffix in suffixes)
    if not all(re.fullmatch(r"\.[^.]+", suffix) for suffix in lowered):
        raise ConfigError(f'the suffixes of the format {name} must be a list such as [".net"]')
    if recognizes is None and not lowered:
        raise ConfigError(f"the format {name} needs recognizes or suffixes")
    knows_content = recognizes or (lambda start: False)

    def register(reader: _Reader) -> _Reader:
        read = partial(read_with, reader, name)
        registry.register(registry.Format(name, read, knows_content, lowered))
        return reader

    return register


def add_profile(path: str | os.PathLike[str]) -> None:
    """Makes a profile a device that goes by its file's name, less `.toml`."""
    if not Path(path).is_file():
        raise ConfigError(f"the profile {path} is missing; is it installed with its package?")
    extensions.PROFILES[_free(Path(path).stem)] = Path(path).resolve()


def provides_device(name: str) -> Callable[[_Factory], _Factory]:
    """Registers a class or function that makes a Device. A server calls it, without arguments."""

    def register(make: _Factory) -> _Factory:
        extensions.DEVICES[_free(name)] = make
        return make

    return register


def _free(name: str) -> str:
    if name.lower() in (*extensions.PROFILES, *extensions.DEVICES, "cpu", *RUNTIMES):
        raise ConfigError(f"there is a device called {name} already")
    return name.lower()
