"""Fills a TFLite operator's options table from keyword arguments."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from delegate.errors import ConfigError
from delegate.formats.tflite.operators import CONVERTERS
from delegate.formats.tflite.schema import Table, schema, snake_case
from delegate.text import quoted, suggestion

_PAIRS = {
    "stride": ("stride_h", "stride_w"),
    "dilation": ("dilation_h_factor", "dilation_w_factor"),
    "size": ("filter_height", "filter_width"),
}
# The schema's defaults for these are 0, which no runtime accepts or nobody means.
_DEFAULTS = {"stride_h": 1, "stride_w": 1, "beta": 1.0}
# The generated tables do not say which enum a field holds. The others mostly hold a tensor type.
_ENUMS = {
    "padding": "Padding",
    "fused_activation_function": "ActivationFunctionType",
    "mode": "MirrorPadMode",
    "kernel_type": "LSTMKernelType",
}


def options_table(op: str, given: Mapping[str, Any], implied: Mapping[str, Any]) -> Table | None:
    """`implied` values go in only where the table has such a field."""
    converter = CONVERTERS.get(op)
    name = (
        converter.options
        if converter and converter.options
        else op.title().replace("_", "") + "Options"
    )
    table = getattr(schema, f"{name}T", type(None))()
    fields = {snake_case(f): f for f in getattr(table, "__dict__", ())}
    values = {key: value for key, value in {**_DEFAULTS, **implied}.items() if key in fields}
    for key, value in given.items():
        if key in _PAIRS and key not in fields:
            if np.shape(value) not in ((), (1,), (2,)):
                raise ConfigError(f"{op}: {key} takes one number or two, but got {value!r}")
            values.update(zip(_PAIRS[key], np.broadcast_to(value, 2).tolist(), strict=True))
        else:
            values["fused_activation_function" if key == "activation" else key] = value
    for key, value in values.items():
        if key not in fields:
            raise ConfigError(f"{op} has no option {quoted(key)}{suggestion(key, fields)}")
        is_text = getattr(table, fields[key]) is None
        setattr(table, fields[key], value if is_text else _number(key, value))
    return table


def _number(key: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value.item() if isinstance(value, np.generic) else value
    enum = getattr(schema, _ENUMS.get(key, "TensorType"))
    if isinstance(number := getattr(enum, value.upper(), None), int):
        return number
    raise ConfigError(f"{quoted(value)} is not a value of the option {key}")
