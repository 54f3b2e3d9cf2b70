"""Hexagon's back end takes these forms and then computes some of them wrongly, so they are refused.

There may be others, which `compare` finds.

- a convolution or a matrix product whose first input is signed and has 16 bits;
- a strided convolution of floats;
- with a stride of 2, an unsigned 1x1 CONV_2D of several images with 17 to 32 channels, and an 8-bit
  1x1 or 2x2 DEPTHWISE_CONV_2D of 2 to 4 channels;
- an unpadded DEPTHWISE_CONV_2D of over 32 channels, with a dilation of 2, an odd height and an even
  width;
- an 8-bit 3x3 AVERAGE_POOL_2D with a stride of 2 that is padded on the left and not at the top;
- a 16-bit LOGISTIC or TANH whose output's range is not the function's own, and a 16-bit LOG whose
  output's range is narrower than 4;
- a GATHER by a table of indices, if it gives rank 5 or picks one row of them from the last axis,
  and a GATHER of floats by varying indices on the last axis but one;
- a TRANSPOSE_CONV whose output goes beyond its last window;
- a clamp with an upper limit, if its quantized result's range passes its limits;
- a sum with 0 or a product with 1, if its quantized result's range is narrower than its input's;
- a 16-bit layer that rescales a channel's sum by less than 2^-24;
- a PAD of an image on the right and not on the left, and a PAD of int8;
- a signed quantized tensor of rank 5;
- a SOFTMAX from int8 to int16;
- a CAST from uint8 to floats, or from signed integers to bool;
- a FLOOR_MOD of integers.
"""

import math
from collections.abc import Iterator

from delegate.graph.value import Value
from delegate.ir.dims import is_static, static
from delegate.ir.model import Operation
from delegate.ir.tensors import DType
from delegate.kernels.clamp import ACTIVATIONS
from delegate.kernels.working import centred_range
from delegate.ops.activations import Rectifier
from delegate.ops.layers import Conv2D, DepthwiseConv2D, Weighted
from delegate.ops.pooling import AveragePool2D
from delegate.rules.simplifications.neutral import unchanged_input

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D")
_PRODUCTS = (*_CONVOLUTIONS, "FULLY_CONNECTED", "BATCH_MATMUL")
_IMPOSED_QUANTIZATIONS = {
    ("LOGISTIC", "quint16"): (2**-16, 0),
    ("LOGISTIC", "qint16"): (2**-15, 0),
    ("TANH", "quint16"): (2**-15, 2**15),
    ("TANH", "qint16"): (2**-15, 0),
}
"""The scale and zero point that these outputs get, whatever the file says."""
_FINEST_LOG_SCALE = 2**-14
_LEAST_MULTIPLIER = 2**-24


def miscomputed_forms(step: Operation[Value]) -> Iterator[str]:
    activations = [x for x in (*step.reads, *step.outputs) if not x.is_constant]
    kinds, out = [x.type.kind for x in activations], step.outputs[0]
    if step.op in _PRODUCTS and "qint16" in (kinds[0], kinds[-1]):
        yield f"a {step.op} of signed 16-bit activations"
    if step.op in _CONVOLUTIONS and out.dtype.kind == "f" and _is_strided(step):
        yield "a strided convolution of floats"
    if step.op == "TRANSPOSE_CONV" and _passes_its_last_window(step):
        yield "a TRANSPOSE_CONV whose output goes beyond its last window"
    if out.operand.is_quantized:
        yield from _miscomputed_windows(step)
    if imposed := _IMPOSED_QUANTIZATIONS.get((step.op, out.type.kind)):
        scale, zero_point = imposed
        if not _is_quantized_as(out, scale, zero_point):
            needed = f"a scale of 1/{round(1 / scale)} and a zero point of {zero_point}"
            yield f"a 16-bit {step.op} whose output does not have {needed}"
    if step.op == "LOG" and out.type.kind == "quint16" and _scale(out) < _FINEST_LOG_SCALE:
        yield "a 16-bit LOG whose output's range is narrower than 4"
    if step.op == "GATHER":
        yield from _miscomputed_gathers(step)
    if out.operand.is_quantized and _passes_its_limits(step):
        yield "a clamp whose result's range passes its limits"
    if out.operand.is_quantized and _only_narrows(step):
        yield "a sum with 0 or a product with 1 that narrows the range"
    if isinstance(step.definition, Weighted) and _has_a_tiny_multiplier(step):
        yield "a 16-bit layer that rescales a channel by less than 2^-24"
    if step.op == "PAD" and _pads_only_the_right(step):
        yield "a PAD on the right and not on the left"
    if step.op in ("PAD", "PADV2") and out.type.kind == "qint8":
        yield "a PAD of int8"
    if any(x.rank == 5 and x.type.kind in ("qint8", "qint16") for x in activations):
        yield "a signed quantized tensor of rank 5"
    if step.op == "SOFTMAX" and kinds == ["qint8", "qint16"]:
        yield "a SOFTMAX from int8 to int16"
    if step.op == "CAST" and _is_a_faulty_cast(step.reads[0].dtype, out.dtype):
        yield f"a CAST from {step.reads[0].dtype} to {out.dtype}"
    if step.op == "FLOOR_MOD" and out.dtype.kind in "iu":
        yield "a FLOOR_MOD of integers"


def _miscomputed_gathers(step: Operation[Value]) -> Iterator[str]:
    (x, indices), out = step.reads, step.outputs[0]
    axis = step.definition.attributes()["axis"] % x.rank
    if indices.rank > 1 and out.rank > 4 and out.shape[0] != 1:
        yield "a GATHER that gives rank 5 by a table of indices"
    if indices.rank > 1 and indices.shape[0] == 1 and 0 < axis == x.rank - 1:
        yield "a GATHER on the last axis by a table of one row"
    has_batches = any(dim != 1 for dim in x.shape[:axis])
    if x.dtype.kind == "f" and not indices.is_constant and axis == x.rank - 2 and has_batches:
        yield "a GATHER of floats by varying indices on the last axis but one"


def _miscomputed_windows(step: Operation[Value]) -> Iterator[str]:
    op, image = step.definition, step.reads[0]
    if not isinstance(op, Conv2D | DepthwiseConv2D | AveragePool2D) or not is_static(image.shape):
        return
    batch, height, width, depth = static(image.shape)
    window = op.window if isinstance(op, AveragePool2D) else op.window(step.reads[1].operand)
    (top, bottom), (left, right) = window.margins(0, height), window.margins(1, width)
    is_narrow = image.dtype.itemsize == 1
    match op, window.size, window.stride, window.dilation:
        case Conv2D(), (1, 1), (2, 2), _:
            if image.dtype.kind == "u" and batch > 1 and 16 < depth <= 32:
                yield "a strided 1x1 CONV_2D of several images with 17 to 32 channels"
        case DepthwiseConv2D(), (1, 1) | (2, 2), (2, 2), _:
            if is_narrow and depth in (2, 3, 4) and step.outputs[0].shape[3] == depth:
                yield "a strided 1x1 or 2x2 DEPTHWISE_CONV_2D of 2 to 4 channels"
        case DepthwiseConv2D(), _, _, (2, 2):
            is_padded = any((top, bottom, left, right))
            if depth > 32 and height % 2 == 1 and width % 2 == 0 and not is_padded:
                yield "a dilated DEPTHWISE_CONV_2D of an odd height and an even width"
        case AveragePool2D(), (3, 3), (2, 2), _:
            if is_narrow and top == 0 and left > 0:
                yield "a strided 3x3 AVERAGE_POOL_2D that is padded on the left and not at the top"


def _passes_its_limits(step: Operation[Value]) -> bool:
    """The back end fuses it into the operation before it, and keeps only the range."""
    op, out = step.definition, step.outputs[0]
    if isinstance(op, Rectifier):
        low, high = op.limits
    else:
        low, high = ACTIVATIONS[op.attributes()["activation"] if op.fuses_activation else "NONE"]
    if math.isinf(high) or out.operand.quantization.axis is not None:
        return False
    lowest, highest = _real_range(out)
    return lowest < low - _scale(out) or highest > high + _scale(out)


def _only_narrows(step: Operation[Value]) -> bool:
    """The back end drops such an operation, and so does not clamp to its result's range."""
    x, out = unchanged_input(step), step.outputs[0]
    if x is None or not x.operand.is_quantized or x.operand.quantization.axis is not None:
        return False
    if out.operand.quantization.axis is not None:
        return False
    (lowest, highest), (low, high) = _real_range(x), _real_range(out)
    return lowest < low - _scale(out) or highest > high + _scale(out)


def _real_range(x: Value) -> tuple[float, float]:
    lowest, highest = centred_range(x.type)
    return lowest * _scale(x), highest * _scale(x)


def _has_a_tiny_multiplier(step: Operation[Value]) -> bool:
    (x, weights, *_), out = step.reads, step.outputs[0]
    if not (x.type.kind == out.type.kind == "quint16" and weights.operand.is_quantized):
        return False
    return _scale(x) * min(weights.operand.quantization.scales) < _LEAST_MULTIPLIER * _scale(out)


def _pads_only_the_right(step: Operation[Value]) -> bool:
    """That goes wrong where a convolution or an average pool reads the result."""
    amounts = step.reads[1].data
    if amounts is None or len(amounts) != 4 or amounts[[0, 3]].any():
        return False
    left, right = amounts[2]
    return bool(left == 0 and right > 0)


def _scale(x: Value) -> float:
    return x.operand.quantization.scale


def _is_quantized_as(x: Value, scale: float, zero_point: int) -> bool:
    """Within a few steps, since quantizers divide a range by 65,535 or by 65,536."""
    own = x.operand.quantization
    return math.isclose(own.scale, scale, rel_tol=1e-4) and abs(own.zero_point - zero_point) <= 1


def _is_a_faulty_cast(source: DType, target: DType) -> bool:
    if target.kind == "b":
        return source.kind == "i"  # negative numbers become false
    return source.name == "uint8" and target.kind == "f"  # all but 0 become 1


def _is_strided(step: Operation[Value]) -> bool:
    return any(stride > 1 for stride in step.definition.attributes()["stride"])


def _passes_its_last_window(step: Operation[Value]) -> bool:
    image, weights = step.reads[:2]
    sizes = (x.shape[1:3] for x in (image, weights, step.outputs[0]))
    strides = step.definition.attributes()["stride"]
    return any(
        isinstance(after, int) and after > (before - 1) * stride + kernel
        for before, kernel, after, stride in zip(*sizes, strides, strict=True)
        if isinstance(before, int) and isinstance(kernel, int)
    )
