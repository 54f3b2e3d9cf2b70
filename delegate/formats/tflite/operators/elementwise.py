"""Converters for operators that work element by element."""

from typing import Any

from delegate.formats.tflite.registry import builtin
from delegate.formats.tflite.source import Source
from delegate.ops import OPS, activations, elementwise, quantization

_WITHOUT_OPTIONS = """
    ABS ADD_N ATAN2 BITWISE_XOR CAST CEIL COMPLEX_ABS COS DEQUANTIZE ELU EQUAL EXP FLOOR FLOOR_DIV
    FLOOR_MOD GREATER GREATER_EQUAL HARD_SWISH IMAG LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT
    LOGICAL_OR LOGISTIC MAXIMUM MINIMUM NEG NOT_EQUAL POW PRELU QUANTIZE REAL RELU RELU6 RELU_0_TO_1
    RELU_N1_TO_1 RIGHT_SHIFT ROUND RSQRT SELECT SELECT_V2 SIGN SIN SQRT SQUARE SQUARED_DIFFERENCE
    TANH ZEROS_LIKE
"""


def _by_shift(s: Source) -> dict[str, Any]:
    """The option is on by default, and means nothing for other types."""
    is_int16 = any(x and x.type.kind == "qint16" for x in map(s.input, (0, 1)))
    return {"by_shift": is_int16 and bool(s.options.potScaleInt16)}


for _name in _WITHOUT_OPTIONS.split():
    builtin(OPS[_name])
builtin(elementwise.Add, "AddOptions", _by_shift)
builtin(elementwise.Sub, "SubOptions", _by_shift)
builtin(elementwise.Mul, "MulOptions")
builtin(elementwise.Div, "DivOptions")
builtin(activations.Gelu, "GeluOptions")
builtin(activations.LeakyRelu, "LeakyReluOptions")
builtin(quantization.Bitcast, None, lambda s: {"width": s.output().dtype.itemsize})
