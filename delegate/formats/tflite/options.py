"""Maps an op's attributes to the fields of a TFLite options table, and back."""

import dataclasses
import re
from functools import cache
from typing import Any, cast

from delegate.errors import ModelError, UnsupportedError
from delegate.formats.tflite.schema import TABLES, Table, names, schema
from delegate.kernels.clamp import ACTIVATIONS
from delegate.ops.base import Op

_ACTIVATION = "fusedActivationFunction"
_FIELDS = {
    "activation": _ACTIVATION,
    "asymmetric_inputs": "asymmetricQuantizeInputs",
    "batch_axis": "batchDim",
    "count": "numSplits num",
    "dilation": "dilationDFactor dilationHFactor dilationWFactor",
    "keep_dims": "keepDims keepNumDims",
    "projection_clip": "projClip",
    "sequence_axis": "seqDim",
    "size": "filterHeight filterWidth",
    "stride": "strideD strideH strideW",
    "transpose_a": "adjX",
    "transpose_b": "adjY",
}
"""The fields for each attribute whose field is not its own name in camel case. If a table has
several of an attribute's fields, the attribute is a tuple of them."""
_ENUMS = {
    "activation": names(schema.ActivationFunctionType),
    "padding": names(schema.Padding),
    "mode": names(schema.MirrorPadMode),
    "output_type": {schema.TensorType.INT32: "int32", schema.TensorType.INT64: "int64"},
}
_NOUNS = {"padding": "a kind of padding", "mode": "a mode of mirroring"}


@cache
def _fields(op: Any, table: str) -> dict[str, list[str]]:
    """For each attribute that the table holds, its fields."""
    present = {field.name for field in TABLES[table].layout}
    found = {}
    for attribute in (field.name for field in dataclasses.fields(op)):
        camel = re.sub("_(.)", lambda letter: letter[1].upper(), attribute)
        if fields := [name for name in _FIELDS.get(attribute, camel).split() if name in present]:
            found[attribute] = fields
    return found


def read_attributes(op: type[Op], table: str, options: Table) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    for attribute, fields in _fields(cast(Any, op), table).items():
        values = tuple(getattr(options, field) for field in fields)
        attributes[attribute] = values if len(values) > 1 else _decoded(attribute, values[0])
    code = getattr(options, _ACTIVATION, 0)
    activation = _ENUMS["activation"].get(code, code)
    if "activation" not in attributes:
        allowed = ["NONE"]
    elif op.fuses_activation:
        allowed = list(ACTIVATIONS)
    else:  # it is a recurrent cell's own function
        allowed = list(_ENUMS["activation"].values())
    if activation not in allowed:
        raise UnsupportedError(f"the fused activation {activation} is not supported")
    return attributes


def _decoded(attribute: str, value: Any) -> Any:
    if attribute in _NOUNS and value not in _ENUMS[attribute]:
        raise ModelError(f"{value} is not {_NOUNS[attribute]}")
    if attribute == "output_type":
        return _ENUMS[attribute].get(value, "int32")
    return _ENUMS.get(attribute, {}).get(value, value)


def write_attributes(op: Op, table: str | None) -> tuple[Table, dict[str, Any]]:
    """The op's options table, and the attributes that it cannot store and that are not defaults."""
    options = TABLES[table]() if table else None
    stored = _fields(cast(Any, type(op)), table) if table else {}
    left = dict(vars(op))
    for attribute, fields in stored.items():
        value = left[attribute]
        if attribute in _ENUMS:
            codes = {name: code for code, name in _ENUMS[attribute].items()}
            if value not in codes:
                continue
            value = codes[value]
        values = value if len(fields) > 1 else [value]
        for field_name, item in zip(fields, values, strict=True):
            setattr(options, field_name, item)
        del left[attribute]
    defaults = {field.name: field.default for field in dataclasses.fields(op)}
    return options, {name: value for name, value in left.items() if value != defaults[name]}
