"""The table of TFLite's operators, which the reader and the writer share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from delegate.errors import ModelError
from delegate.extensions import taken
from delegate.formats.tflite.options import read_attributes
from delegate.formats.tflite.schema import OPERATORS
from delegate.formats.tflite.source import Source
from delegate.ops.base import Op

Convert = Callable[[Source], Op]
"""Raises UnsupportedError for options that the op cannot express."""
_Convert = TypeVar("_Convert", bound=Convert)


@dataclass(frozen=True)
class TfliteConverter:
    convert: Convert
    options: str | None
    """The name of the operator's options table, if it has one."""
    custom: bool
    """Whether it is a custom operator. Its options are then the bytes that the file holds."""
    data_position: int = 0
    """Where the operator has the input that our op has first."""


CONVERTERS: dict[str, TfliteConverter] = {}


def converts(
    name: str, options: str | None = None, data_position: int = 0
) -> Callable[[_Convert], _Convert]:
    """Registers the function that turns an operator into an op. A name that TFLite's schema lacks
    is that of a custom operator."""

    def register(convert: _Convert) -> _Convert:
        if name in CONVERTERS:
            raise taken(f"a converter for {name}", convert, CONVERTERS[name].convert)
        is_custom = name not in OPERATORS.values()
        CONVERTERS[name] = TfliteConverter(convert, options, is_custom, data_position)
        return convert

    return register


def builtin(
    op: type[Op],
    options: str | None = None,
    more: Callable[[Source], Mapping[str, Any] | None] | None = None,
    *,
    data_position: int = 0,
) -> None:
    """Registers a builtin operator that is our op of the same name.

    The attributes come from the options table. `more` may add others, and change the operands.
    """

    @converts(op.name, options, data_position)
    def convert(source: Source) -> Op:
        if data_position:
            if data_position >= len(source.inputs):
                raise ModelError(f"it lacks input {data_position}")
            source.inputs.insert(0, source.inputs.pop(data_position))
        attributes = read_attributes(op, options, source.options) if options else {}
        extra = more(source) if more else None
        return op(**attributes, **(extra or {}))
