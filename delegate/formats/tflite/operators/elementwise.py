"""Converters for operators that work element by element.

An op without attributes needs no line here: having the name of a TFLite builtin is enough.
"""

import dataclasses
from typing import Any

from delegate.formats.tflite.registry import builtin
from delegate.formats.tflite.schema import OPERATORS
from delegate.formats.tflite.source import Source
from delegate.ops import OPS, Op, activations, elementwise, quantization


def _by_shift(source: Source) -> dict[str, Any]:
    """`pot_scale_int16` is on by default, but has a meaning only for int16 inputs."""
    is_int16 = any(x and x.type.kind == "qint16" for x in map(source.input, (0, 1)))
    return {"by_shift": is_int16 and bool(source.options.potScaleInt16)}


def _is_plain_builtin(op: type[Op]) -> bool:
    """Whether it is an elementwise op without attributes, and named after a TFLite builtin."""
    has_attributes = len(dataclasses.fields(op)) > len(dataclasses.fields(Op))
    is_builtin = op.name in OPERATORS.values()
    return is_builtin and issubclass(op, elementwise.Elementwise) and not has_attributes


for _op in filter(_is_plain_builtin, OPS.values()):
    builtin(_op)
builtin(activations.Elu)  # TFLite's has no options, so its alpha is the default
builtin(elementwise.Add, "AddOptions", _by_shift)
builtin(elementwise.Sub, "SubOptions", _by_shift)
builtin(elementwise.Mul, "MulOptions")
builtin(elementwise.Div, "DivOptions")
builtin(activations.Gelu, "GeluOptions")
builtin(activations.LeakyRelu, "LeakyReluOptions")
builtin(quantization.Bitcast, None, lambda source: {"width": source.output().dtype.itemsize})
