"""TFLite's flatbuffer schema as classes, made from the layout in schema.json.

The names are those of LiteRT's generated code: `schema.TensorT` is a table, and
`schema.TensorType.INT8` a member of an enum.
"""

import json
import re
from importlib import resources
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

IDENTIFIER = b"TFL3"
VERSION = 3
NEWER_FIELDS = "has a field that is newer than our TFLite schema, and may change its meaning"

Table = Any
"""An instance of one of the schema's table classes, whose fields a type checker cannot know."""


class Field(NamedTuple):
    slot: int
    name: str
    kind: str
    """A number type, "string", a table, a union, or a vector of one of those, such as "[int32]"."""
    default: Any


class Record:
    """The base of the table classes. `vars()` of an instance gives just its fields."""

    __slots__ = ("__dict__", "has_newer_fields", "position")

    layout: ClassVar[tuple[Field, ...]]
    defaults: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        cls.defaults = {field.name: field.default for field in cls.layout}

    def __init__(self, *values: Any, **named: Any) -> None:
        self.position = 0
        """Where it lies in the file that it was read from."""
        self.has_newer_fields = False
        """Whether that file sets a field that was added to the schema after ours."""
        fields = vars(self)
        fields.update(self.defaults)
        if values or named:
            fields.update(zip(self.defaults, values, strict=False), **named)


_LAYOUT = json.loads(resources.files(__package__).joinpath("schema.json").read_bytes())
TABLES: dict[str, type[Record]] = {
    name: type(f"{name}T", (Record,), {"layout": tuple(Field(*field) for field in fields)})
    for name, fields in _LAYOUT["tables"].items()
}
schema: Any = SimpleNamespace(
    **{name: SimpleNamespace(**members) for name, members in _LAYOUT["enums"].items()},
    **{table.__name__: table for table in TABLES.values()},
)


def names(enum: object) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items()}


def snake_case(field: str) -> str:
    return re.sub("(?=[A-Z])", "_", field).lower()


OPERATORS = names(schema.BuiltinOperator)
TENSOR_TYPES = names(schema.TensorType)
