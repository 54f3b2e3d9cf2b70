"""Which of our operations LiteRT's builtin kernels run as they are, and mean the same by."""

import math

import numpy as np

from delegate.formats.tflite.operators import CONVERTERS
from delegate.formats.tflite.operators.control import operator_name
from delegate.formats.tflite.operators.recurrent import STATE_INPUTS
from delegate.formats.tflite.options import write_attributes
from delegate.graph.host.base import HostOp
from delegate.graph.value import Value
from delegate.ir.insertion import Purpose
from delegate.ir.model import Operation
from delegate.ops.layers import Weighted
from delegate.ops.reduction import Reduction
from delegate.rules.litert_operands import (
    ANY_TYPE,
    fixed_quantization,
    keeps_quantization,
    takes,
    wide_parameters,
)
from delegate.text import listed

_RANKS = {
    4: "PRELU LESS LESS_EQUAL GREATER GREATER_EQUAL EQUAL NOT_EQUAL POW FLOOR_DIV FLOOR_MOD"
    " LOGICAL_AND LOGICAL_OR SQUARED_DIFFERENCE L2_NORMALIZATION BITWISE_XOR RIGHT_SHIFT",
    5: "SLICE STRIDED_SLICE PAD PADV2 BATCH_MATMUL DIV MAXIMUM MINIMUM SELECT SELECT_V2",
    6: "TRANSPOSE ADD SUB MUL",
    8: "RESHAPE BROADCAST_TO SQUEEZE",
}
_MOST_RANK = {op: rank for rank, ops in _RANKS.items() for op in ops.split()}
_WRITTEN_BY_HAND = {
    *("narrow_sums", "by_shift", "shuffled", "width", "axes", "zero_point", "per_pixel"),
    *("gate_scales", "hidden_scale", "hidden_zero_point"),
}
"""Attributes that the writer gives a place, or that the operands imply."""


def obstacle(step: Operation[Value], *, native: bool = False) -> str | None:
    """Why the operation cannot be written as it is. One that is `native` has types that its
    own file had."""
    if isinstance(op := step.definition, HostOp):
        if operator_name(op):
            return None
        if op.callees:
            return "its graphs have shapes that a TFLite file cannot describe"
        return "it is computed by a function of yours, which a file cannot hold"
    name = step.op
    if step.is_inserted_for(Purpose.LATE_PREPARATION) or (
        name == "DETECTION_POSTPROCESS" and native
    ):
        return None
    has_uint16 = any(x.type.kind == "quint16" for x in (*step.reads, *step.outputs))
    if has_uint16 and not (native or name in ANY_TYPE):
        return "LiteRT has no unsigned 16 bits"
    if name not in CONVERTERS or CONVERTERS[name].custom:
        return f"TFLite has no {name}"
    _, left = write_attributes(op, CONVERTERS[name].options)
    if unwritten := [
        f"{key} {value}" for key, value in left.items() if key not in _WRITTEN_BY_HAND
    ]:
        return f"TFLite's {name} cannot have {listed(unwritten, 'and')}"
    if left.get("axes") == ():
        return "TFLite's SQUEEZE cannot drop no axis"
    if name == "TRANSPOSE_CONV" and len(step.reads) < 3 + bool((*step.inputs, None)[2]):
        return "TFLite's TRANSPOSE_CONV needs the output's shape"
    if native or name in ANY_TYPE:
        return None
    return _by_types(step) or _by_form(step) or _by_quantization(step)


def _by_types(step: Operation[Value]) -> str | None:
    name, op = step.op, step.definition
    data = step.reads if op.all_inputs_are_data else step.reads[:1]
    if name in ("SELECT", "SELECT_V2", "ONE_HOT"):
        data = list(step.outputs)
    for x in (*data, *(step.outputs if name == "CAST" else ())):
        if not takes(name, x.type.kind):
            return f"LiteRT has no {name} of {x.type.kind}"
    if name in STATE_INPUTS:
        return f"TFLite's {name} keeps its state in a variable, and cannot take or give it"
    if max(x.rank for x in (*data, *step.outputs)) > (most := _MOST_RANK.get(name, math.inf)):
        return f"LiteRT's {name} takes at most {most} axes"
    return None


def _by_form(step: Operation[Value]) -> str | None:
    name, x = step.op, step.reads[0]
    if wide_parameters(step):
        return f"LiteRT's {name} takes no int64 parameters"
    if name == "TOPK_V2" and step.outputs[1].dtype == np.int64:
        return "LiteRT's TOPK_V2 gives no int64 indices"
    if name == "ONE_HOT" and step.attributes["axis"] < -1:
        return "LiteRT's ONE_HOT counts no axis from the end but the last"
    if name == "LOCAL_RESPONSE_NORMALIZATION":
        return "LiteRT's kernels disagree on the window of LOCAL_RESPONSE_NORMALIZATION"
    if 0 in x.shape and isinstance(step.definition, Reduction):
        return f"LiteRT's {name} takes no empty tensor"
    if name in ("CONV_2D", "DEPTHWISE_CONV_2D") and not (*step.inputs, None)[2]:
        return f"LiteRT's {name} needs a bias"
    if name == "TRANSPOSE_CONV" and x.shape[-1] != step.reads[1].shape[-1]:
        return "LiteRT's TRANSPOSE_CONV has no groups"
    if name == "DEQUANTIZE" and step.outputs[0].dtype != np.float32:
        return "LiteRT dequantizes only to float32"
    if name in ("SOFTMAX", "LOG_SOFTMAX", "MEAN", "SUM", "REDUCE_PROD") and not x.rank:
        return f"LiteRT's {name} takes no scalar"
    if (
        any(0 in y.shape for y in (*step.reads[:1], *step.outputs))
        and not step.definition.moves_data
    ):
        return (
            None
            if step.definition.all_inputs_are_data
            else f"LiteRT's {name} takes no empty tensor"
        )
    return None


def _by_quantization(step: Operation[Value]) -> str | None:
    name, out = step.op, step.outputs[0]
    quantized = [x for x in (*step.reads, *step.outputs) if x.operand.is_quantized]
    if not quantized or name in ("DEQUANTIZE", "QUANTIZE"):
        return None
    if any(x.dtype == np.int16 and x.operand.quantization.zero_point for x in quantized):
        return "LiteRT's int16 tensors have a zero point of 0"
    if isinstance(step.definition, Weighted) or name == "BATCH_MATMUL":
        return _by_weights(step)
    if keeps_quantization(step) and len({(x.dtype, x.type.quantization) for x in quantized}) > 1:
        return f"LiteRT's {name} cannot change the quantization"
    if len({x.dtype for x in quantized}) > 1:
        return f"LiteRT's {name} cannot change the type"
    fixed = out.operand.is_quantized and fixed_quantization(name, out.dtype)
    if fixed and fixed != out.type.quantization:
        return f"the output of LiteRT's {name} must have {fixed}"
    return None


def _by_weights(step: Operation[Value]) -> str | None:
    x, weights = step.reads[:2]
    if x.dtype.kind == "f":
        return None if weights.dtype == np.int8 else "LiteRT's hybrid kernels need int8 weights"
    if not step.outputs[0].operand.is_quantized or step.outputs[0].dtype != x.dtype:
        return f"LiteRT's {step.op} cannot change the type"
    if step.op == "BATCH_MATMUL":
        is_alike = weights.type.kind == x.type.kind
        return None if is_alike else "LiteRT's BATCH_MATMUL needs inputs of one type and one scale"
    if x.dtype == np.uint8:
        return None if weights.type.kind == "quint8" else "uint8 layers need uint8 weights"
    is_symmetric = weights.dtype == np.int8 and not any(weights.operand.quantization.zero_points)
    return None if is_symmetric else "signed layers need int8 weights with a zero point of 0"
