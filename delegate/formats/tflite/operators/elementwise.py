"""Rows for operators that work element by element."""

from delegate.formats.tflite.source import Row, Source, plain
from delegate.ops import OPS, activations, elementwise, quantization

_WITHOUT_OPTIONS = """
    ABS ADD_N ATAN2 BITWISE_XOR CAST CEIL COMPLEX_ABS COS DEQUANTIZE ELU EQUAL EXP FLOOR FLOOR_DIV
    FLOOR_MOD GREATER GREATER_EQUAL HARD_SWISH IMAG LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT
    LOGICAL_OR LOGISTIC MAXIMUM MINIMUM NEG NOT_EQUAL POW PRELU QUANTIZE REAL RELU RELU6 RELU_0_TO_1
    RELU_N1_TO_1 RIGHT_SHIFT ROUND RSQRT SELECT SELECT_V2 SIGN SIN SQRT SQUARE SQUARED_DIFFERENCE
    TANH ZEROS_LIKE
"""


def _linear(op: type[elementwise.Linear], options: str) -> Row:
    def convert(source: Source) -> elementwise.Linear:
        # The option is on by default, and means nothing for other types.
        is_int16 = any(x and x.type.kind == "qint16" for x in map(source.input, (0, 1)))
        by_shift = is_int16 and bool(source.options.potScaleInt16)
        return op(activation=source.activation, by_shift=by_shift)

    return Row(options, convert)


ROWS = {name: plain(OPS[name]) for name in _WITHOUT_OPTIONS.split()} | {
    "ADD": _linear(elementwise.Add, "AddOptions"),
    "BITCAST": Row(None, lambda s: quantization.Bitcast(width=s.output().dtype.itemsize)),
    "DIV": Row("DivOptions", lambda s: elementwise.Div(activation=s.activation)),
    "GELU": Row("GeluOptions", lambda s: activations.Gelu(approximate=bool(s.options.approximate))),
    "LEAKY_RELU": Row("LeakyReluOptions", lambda s: activations.LeakyRelu(alpha=s.options.alpha)),
    "MUL": Row("MulOptions", lambda s: elementwise.Mul(activation=s.activation)),
    "SUB": _linear(elementwise.Sub, "SubOptions"),
}
