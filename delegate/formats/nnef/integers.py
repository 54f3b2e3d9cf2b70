"""Runs an operation in integers, where graph.quant gives its operands and result 8-bit grids."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from delegate.errors import UnsupportedError
from delegate.formats.nnef.operations import OPERATIONS
from delegate.formats.nnef.operations.elementwise import DIRECT, aligned, rectifier
from delegate.formats.nnef.operations.reduction import softmax_along
from delegate.formats.nnef.parsing import flattened
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir.tensors import Quantization, TensorType
from delegate.ops.quantization import Dequantize
from delegate.rules.fusion.qdq_fusion import integer_bias

_KEEP_THE_QUANTIZATION = frozenset(
    {"copy", "reshape", "squeeze", "unsqueeze", "transpose", "slice", "tile", "concat", "stack"}
    | {"pad", "max_pool", "avg_pool", "nearest_upsample", "nearest_downsample", "min", "max"}
)
"""Their decompositions serve as they are, if the result is on the operands' grid."""
_RESCALE = frozenset({"add", "sub", "mul", "relu", "sigmoid", "tanh"})


def real(emit: Builder, x: Value) -> Value:
    return emit(Dequantize(), x) if x.type.quantization else x


def in_integers(
    emit: Builder, op: str, arguments: Sequence[Any], attributes: Mapping[str, Any], out: TensorType
) -> Value | None:
    """The result, of the type `out`, or None if the vocabulary has no integer op for it."""
    operands = list(flattened(list(arguments)))
    if not operands or operands[0].type.kind != out.kind:
        return None
    with suppress(UnsupportedError):  # what was emitted by then is dropped
        result = _attempt(emit, op, arguments, attributes, out)
        if isinstance(result, Value) and result.type.with_shape(()) == out:
            return result
    return None


def _attempt(
    emit: Builder, op: str, arguments: Sequence[Any], attributes: Mapping[str, Any], out: TensorType
) -> Value | Sequence[Value] | None:
    x = arguments[0]
    if op in _KEEP_THE_QUANTIZATION:
        # A padding value is a real one, and so is that which a dilated pool pads with.
        plain = not attributes.get("value") and max(attributes.get("dilation") or [1]) == 1
        if plain and all(part.type.with_shape(()) == out for part in flattened(list(arguments))):
            return OPERATIONS[op](emit, *arguments, **attributes)
    elif op in _RESCALE:
        if all(operand.type.kind == out.kind for operand in arguments):
            return emit(DIRECT[op], *aligned(emit, *arguments), like=out)
    elif op == "clamp":
        if clip := rectifier(*(real(emit, bound) for bound in arguments[1:])):
            return emit(clip, x, like=out)
    elif op == "softmax":
        usual = Quantization((1 / 256,), (int(np.iinfo(out.dtype).min),))
        if attributes["axes"] == [x.rank - 1] and x.rank and out.quantization == usual:
            return emit(softmax_along(x.rank - 1, x.rank), x, like=out)
    elif op in ("conv", "linear") and x.rank <= 4 and (bias := _bias(emit, out, *arguments)):
        return OPERATIONS[op](emit, x, arguments[1], bias, like=out, **attributes)
    return None


def _bias(emit: Builder, out: TensorType, x: Value, weights: Value, bias: Value) -> Value | None:
    """The bias as integers whose scale is the input's times the weights'. None if it cannot be."""
    parameters = weights.type.quantization
    if not parameters or parameters.axis not in (None, 0):
        return None
    given = bias.data
    if given is None or not weights.rank or not out.quantization:
        return None
    channels = weights.shape[0]
    if not isinstance(channels, int) or given.shape not in ((), (channels,), (1, channels)):
        return None
    values = given.ravel().astype(np.float64)
    if own := bias.type.quantization:
        values = (values - own.zero_points) * own.scales
    stored = integer_bias(
        np.broadcast_to(values, (channels,)), x.operand, weights.operand, out.quantization
    )
    return stored and emit.constant(stored.value, None, stored.quantization)
