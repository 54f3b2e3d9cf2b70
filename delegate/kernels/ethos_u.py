"""The rules for elementwise ops where what Vela 5.2 programs an Ethos-U with is not LiteRT's rule.

The chip multiplies by a 31-bit scale and shifts, and mostly rounds twice. What sets it apart is how
Vela works out the scales and fills the tables. An op that is not here has LiteRT's rule.

Three forms are not followed, and can be a step off. An Ethos-U55 takes the slope of a 16-bit
LEAKY_RELU that keeps its scale without the float32 product. Vela rounds an LSTM's cell clip, which
is truncated here. And a 16-bit FULLY_CONNECTED with no bias rounds twice if its options ask for
32-bit sums. Where a file breaks TFLite's rules for quantization, as with a 16-bit LOGISTIC whose
output's scale is not 2**-15, Vela ignores the scales and we compute what the model means.

Vela's stream differs from TFLite Micro here:

- FULLY_CONNECTED with one scale, BATCH_MATMUL, MUL, PRELU, the RELUs: Vela multiplies scales in
  float32. Steps apart: 1, rarely.
- SUM: Vela rounds once. Steps apart: 1.
- 8-bit LOGISTIC and TANH: Vela fills a table in float64. Steps apart: at most 1.
- Comparisons, on an Ethos-U85: Vela rounds both sides to 1/256 in its own way. Steps apart: the
  answer, for close values.
- 16-bit RSQRT: Vela interpolates a table. Steps apart: thousands, near 0.
- RELU6 that changes scale: Vela rescales, where TFLite Micro does not. Steps apart: any.
- Quantized DIV, on an Ethos-U85: Vela drops the scales, so the profile refuses it. Steps apart:
  any.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from delegate.ir.numerics import ETHOS_U
from delegate.ir.tensors import Array, Operand
from delegate.kernels import integer_rules, tables
from delegate.kernels.fixed_point import Multiplier, rescaler, round_half_away
from delegate.kernels.pair_rules import FixedPointPair
from delegate.kernels.pointwise import IntegerRule, is_symmetric_int16
from delegate.kernels.working import centred_range

_SIGMOID_ENDS = 8.0
"""From here on, Vela's table takes the sigmoid for 0 or 1."""
_COMPARED_BITS = 8
"""Real values are compared with this many bits after the point."""


def rule_for(op: str, attributes: Mapping[str, Any], *operands: Operand) -> IntegerRule | None:
    """Takes the inputs and then the output. None means that LiteRT's rule holds."""
    if op in _CURVES:
        x, out = operands
        return _table(partial(_CURVES[op], **attributes), x, out)
    if op == "LEAKY_RELU":
        return _leaky_relu(attributes["alpha"], *operands)
    return _RULES[op](*operands) if op in _RULES else None


def rescaled(x: Operand, out: Operand, times: float = 1.0) -> IntegerRule:
    """Multiplies by `times` and changes the scale, by a factor that is worked out in float32."""
    return rescaler(_factor(x, out, times), ETHOS_U)


def _factor(x: Operand, out: Operand, times: float) -> np.float32:
    product = np.float32(x.quantization.scale) * np.float32(times)
    return product / np.float32(out.quantization.scale)


def _product(a: Operand, b: Operand, out: Operand) -> IntegerRule:
    back = Multiplier.of(_factor(a, out, b.quantization.scale))
    return FixedPointPair(np.multiply, None, back, ETHOS_U)


def _leaky_relu(alpha: float, x: Operand, out: Operand) -> IntegerRule:
    if alpha == -1:  # Vela makes it an ABS
        rescale = integer_rules.rescaled(x, out, ETHOS_U)
        return lambda v: rescale(np.abs(v))
    above = rescaled(x, out)
    below = rescaled(x, out, abs(alpha))
    sign = -1 if alpha < 0 else 1
    return lambda v: np.where(v >= 0, above(v), below(sign * v))


def _prelu(x: Operand, alpha: Operand, out: Operand) -> IntegerRule:
    above = rescaled(x, out)
    below = _product(x, alpha, out)
    return lambda v, slope: np.where(v >= 0, above(v), below(v, slope))


def _comparison(compare: np.ufunc, a: Operand, b: Operand, out: Operand) -> IntegerRule:
    left, right = (rescaler(x.quantization.scale * 2**_COMPARED_BITS, ETHOS_U) for x in (a, b))
    return lambda x, y: compare(left(x), right(y))


def _inverse_square_root(x: Operand, out: Operand) -> IntegerRule | None:
    if x.dtype.itemsize > 1:
        return None
    unit = np.sqrt(np.float32(x.quantization.scale)) * np.float32(out.quantization.scale)
    return integer_rules.scaled_inverse_root(1 / float(unit), ETHOS_U)


def _table(function: Callable[[Array], Array], x: Operand, out: Operand) -> IntegerRule | None:
    """An 8-bit table is filled in float64, and its halves are rounded away from the stored zero."""
    if x.dtype.itemsize > 1:
        return None
    zero_point = out.quantization.zero_point

    def rule(centred: Array) -> Array:
        real = function(centred * x.quantization.scale).astype(np.float64)
        return round_half_away(zero_point + real / out.quantization.scale) - zero_point

    return rule


def _sigmoid(x: Array) -> Array:
    return np.where(abs(x) >= _SIGMOID_ENDS, x > 0, 1 / (1 + np.exp(-x)))


def _elu(x: Array, alpha: float) -> Array:
    return np.where(x > 0, x, alpha * (np.exp(x) - 1))


def _gelu(x: Array, approximate: bool) -> Array:
    if approximate:
        cubic = float(np.float32(0.044715)) * x**3 + x
        return np.asarray(0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * cubic)))
    return np.asarray(0.5 * x * np.frompyfunc(math.erfc, 1, 1)(-x / math.sqrt(2)), np.float64)


def _exp(x: Array) -> Array:
    return tables.rounded_once(np.exp)(x.astype(np.float32))


def _logarithm(x: Operand, out: Operand) -> IntegerRule | None:
    least = np.float32(out.quantization.scale) * centred_range(out.type)[0]

    def log(real: Array) -> Array:
        return np.where(real > 0, tables.rounded_once(np.log)(real.astype(np.float32)), least)

    if not is_symmetric_int16(x, out):
        return _table(log, x, out)
    samples = tables.fill_int16(log, x.quantization.scale, 0, out.quantization.scale, 0)
    # In the table's last word, Vela lets a negative base borrow from the slope.
    samples[-1] -= samples[-2] < 0
    return partial(tables.look_up_int16, samples)


_CURVES: dict[str, Callable[..., Array]] = {
    "LOGISTIC": _sigmoid,
    "TANH": np.tanh,
    "ELU": _elu,
    "GELU": _gelu,
    "EXP": _exp,
}

_RULES: dict[str, Callable[..., IntegerRule | None]] = {
    # Even where LiteRT aligns 16-bit inputs by a shift, the chip scales them.
    "ADD": partial(integer_rules.linear, np.add, rounding=ETHOS_U),
    "SUB": partial(integer_rules.linear, np.subtract, rounding=ETHOS_U),
    "MUL": _product,
    "PRELU": _prelu,
    "LOG": _logarithm,
    "RSQRT": _inverse_square_root,
    "HARD_SWISH": partial(integer_rules.hard_swish, precision=np.float64),
    "EQUAL": partial(_comparison, np.equal),
    "NOT_EQUAL": partial(_comparison, np.not_equal),
    "LESS": partial(_comparison, np.less),
    "LESS_EQUAL": partial(_comparison, np.less_equal),
    "GREATER": partial(_comparison, np.greater),
    "GREATER_EQUAL": partial(_comparison, np.greater_equal),
}
