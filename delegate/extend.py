"""What an extension needs to add ops, converters, lowerings, formats, profiles and devices.

The built-in ones are written with the same names. A package lists its module under the entry point
group `delegate.extensions`, and both the client and the server then import it.

An op has these parts:

- `name=` enters it in the op set, in capitals. `reference` then has it.
- Annotated fields are its attributes: numbers, booleans, text, or tuples of those. Profile rules
  can test them.
- `signatures` has the types that it takes, as rows of `inputs -> outputs`. `T="float32|int32"` is
  a variable, `?` marks an optional input, and `qint8` is a quantized int8.
- `compute(*arrays)` is the kernel. A quantized tensor comes as its stored integers.
- `infer(env, *operands)` gives the output's shape, or a list of shapes. `Elementwise` has one, and
  a plain `Op` must write it. Call `env.same(a, b, "what")` for dims that must be equal, and raise
  `OpError` for bad operands.
- `output_types(*operands)` gives the outputs' element types, if they are not the first input's.

Converters and lowerings get a builder, `emit`:

- `emit(op, *inputs, like=TYPE)` emits an op. `like` is the output's type, scale included, where it
  is not the first input's. A list of ints is an int32 constant. An op on constants is folded.
- `x + y`, `-`, `*` and `/` emit those ops. A number takes the tensor's type, as `x.like(0.5)` does.
- `emit.constant(data, dtype)`, `reshape`, `transpose`, `slice`, `concat` and `cast` do as they say.
- `emit.source` is the op that is being lowered, and `emit.outputs` its outputs. With
  `emit: Builder[Snake]`, a type checker knows the op's attributes.
- `emit.inexact("how much")` marks the node in the plan, if results differ by more than rounding.
- `emit.needs("what")` says what is missing, before a rule returns None. The node's reasons have it.

A `Value` has `shape`, `rank`, `dtype`, `type.quantization`, and `data` if it is a constant. `ops`
holds a class for each built-in op, in camel case: `ops.FloorDiv()`, `ops.Mean(keep_dims=True)`.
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
