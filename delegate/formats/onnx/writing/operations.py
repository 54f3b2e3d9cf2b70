"""Writes one operation: its form, its fused activation, and the group around it if quantized."""

import numpy as np

from delegate.errors import UnsupportedError
from delegate.formats.onnx.writing.emitter import DraftTensor, Emitter, element_type
from delegate.formats.onnx.writing.forms import FORMS
from delegate.formats.onnx.writing.forms.elementwise import clamped
from delegate.formats.onnx.writing.layout import InOnnxLayout
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.model import Operation
from delegate.kernels.clamp import ACTIVATIONS
from delegate.ops.base import Op
from delegate.rules.quantization.clamps import limits_of_clamp


def write_operation(onnx: Emitter, step: Operation[Value]) -> list[DraftTensor]:
    """Gives the outputs as they are stored. The operands must be in ONNX's layout."""
    op = step.definition.op if isinstance(step.definition, InOnnxLayout) else step.definition
    if step.op not in FORMS:
        raise UnsupportedError(f"ONNX has no {step.op}")
    for x in (*step.reads, *step.outputs):
        element_type(x.dtype)
    if all(0 in y.shape and dims.is_static(y.shape) for y in step.outputs):
        return [onnx.constant(np.empty(dims.static(y.shape)), y.dtype) for y in step.outputs]
    onnx.in_float = not _works_on_stored_values(op, step)
    if _is_left_to_the_range(step):
        x, out = step.reads[0], step.outputs[0]
        return [onnx.stored(x) if x.type == out.type else onnx.quantized(onnx.real(x), out.type)]
    results = FORMS[step.op](onnx, op, *step.inputs)
    listed = [results] if isinstance(results, DraftTensor) else results
    return [_finished(onnx, op, x, y) for x, y in zip(listed, step.outputs, strict=True)]


def _works_on_stored_values(op: Op, step: Operation[Value]) -> bool:
    if op.reads_stored_values or step.op in ("CAST", "BITCAST", "ZEROS_LIKE"):
        return True
    x, out = step.reads[0], step.outputs[0]
    if op.storage == "view":
        return x.type.quantization != out.type.quantization or _has_several_scales(x)
    is_half_labelled = x.dtype == out.dtype and x.operand.is_quantized != out.operand.is_quantized
    return op.moves_data and is_half_labelled


def _is_left_to_the_range(step: Operation[Value]) -> bool:
    """Whether it is a clamp that saturating to its result's type does anyway."""
    tensors = (*step.reads[:1], *step.outputs)
    if not all(x.operand.is_quantized and not _has_several_scales(x) for x in tensors):
        return False
    limits = limits_of_clamp(step)
    return limits is not None and _lies_within(step.outputs[0], *limits)


def _has_several_scales(x: Value) -> bool:
    return x.operand.is_quantized and x.operand.quantization.axis is not None


def _finished(onnx: Emitter, op: Op, x: DraftTensor, out: Value) -> DraftTensor:
    is_rounded = onnx.in_float and out.operand.is_quantized
    activation = op.attributes()["activation"] if op.fuses_activation else "NONE"
    if activation != "NONE":
        low, high = ACTIVATIONS[activation]
        if not (is_rounded and _lies_within(out, low, high)):
            x = clamped(onnx, onnx.rounded(x), low, high)
    if is_rounded:
        x = onnx.quantized(x, out.type)
    if x.dtype != out.dtype:
        raise UnsupportedError(f"ONNX has no {op.name} that gives {out.dtype} from {x.dtype}")
    return x


def _lies_within(x: Value, low: float, high: float) -> bool:
    """Whether saturating to the tensor's type already clamps to these real values."""
    quantization, limits = x.operand.quantization, np.iinfo(x.dtype)
    first, last = np.rint(np.divide([low, high], quantization.scale)) + quantization.zero_point
    return bool(first <= limits.min and last >= limits.max)
