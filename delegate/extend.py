"""What an extension needs to add ops, converters, lowerings, profiles and devices.

The built-in ones are written with the same names. A package lists its module under the entry point
group `delegate.extensions`, and both the client and the server then import it.
"""

import os
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import delegate.formats.tflite.operators  # noqa: F401 (built-in names are taken first)
from delegate import extensions
from delegate.device.protocol import Device
from delegate.errors import ConfigError, OpError
from delegate.formats.onnx.registry import converts as converts_onnx
from delegate.formats.tflite.registry import converts as converts_tflite
from delegate.formats.tflite.source import Source
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir.shape_env import ShapeEnv
from delegate.ops import OPS, Op
from delegate.ops.elementwise import Elementwise
from delegate.ops.signatures import Signatures
from delegate.rules.lowerings import lowers

__all__ = [
    "Builder",
    "Elementwise",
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
]

_Factory = TypeVar("_Factory", bound=Callable[[], Device])

ops: Any = SimpleNamespace(**{op.__name__: op for op in OPS.values()})
"""The classes of the built-in ops, as in `ops.Mul`."""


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
    if name.lower() in (*extensions.PROFILES, *extensions.DEVICES, "cpu", "litert"):
        raise ConfigError(f"there is a device called {name} already")
    return name.lower()
