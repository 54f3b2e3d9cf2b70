"""Which of our operations LiteRT's builtin kernels run as they are, and mean the same by."""

import math
from typing import Any

import numpy as np

from delegate.builder.network import Control
from delegate.builder.value import Value
from delegate.formats.tflite.operators import CONVERTERS
from delegate.formats.tflite.operators.recurrent import STATE_INPUTS
from delegate.formats.tflite.options import write_attributes
from delegate.ir.model import Operation
from delegate.ir.tensors import Quantization
from delegate.ops.layers import Weighted
from delegate.ops.reduction import Reduction
from delegate.passes.host_ops import HostOp
from delegate.text import listed

_Q8, _INDEX = "qint8 quint8", "int32 int64"
_Q = f"{_Q8} qint16"
_KINDS = {
    f"bool int8 uint8 {_INDEX} {_Q}": "BROADCAST_TO CONCATENATION EXPAND_DIMS GATHER GATHER_ND"
    " RESHAPE REVERSE_V2 SLICE SQUEEZE STRIDED_SLICE TILE TRANSPOSE SELECT SELECT_V2",
    f"{_INDEX} {_Q}": "ADD SUB MUL MAXIMUM MINIMUM MEAN SUM REDUCE_MAX REDUCE_MIN PACK PAD PADV2"
    " MIRROR_PAD SPLIT_V SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND TOPK_V2 DYNAMIC_UPDATE_SLICE",
    f"{_INDEX} {_Q8}": "DEPTH_TO_SPACE SPACE_TO_DEPTH LESS LESS_EQUAL GREATER GREATER_EQUAL",
    f"bool {_INDEX} {_Q8}": "EQUAL NOT_EQUAL",
    f"bool {_INDEX}": "FILL ONE_HOT WHERE SCATTER_ND",
    _INDEX: "RANGE CUMSUM ZEROS_LIKE FLOOR_MOD NEG REDUCE_PROD REVERSE_SEQUENCE UNIQUE"
    " MATRIX_DIAG MATRIX_SET_DIAG SPARSE_TO_DENSE BROADCAST_ARGS",
    f"int32 {_Q}": "SPLIT UNPACK RESIZE_NEAREST_NEIGHBOR",
    f"int32 {_Q8}": "ARG_MAX ARG_MIN EMBEDDING_LOOKUP",
    "int32 qint8 qint16": "ABS",
    "int32 qint8": "SQUARED_DIFFERENCE",
    "int32": "DIV FLOOR_DIV POW ADD_N SEGMENT_SUM SIGN",
    _Q: "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED SOFTMAX AVERAGE_POOL_2D"
    " MAX_POOL_2D RELU RELU6 LEAKY_RELU LOGISTIC TANH RESIZE_BILINEAR QUANTIZE",
    _Q8: "RELU_N1_TO_1 RELU_0_TO_1 HARD_SWISH GELU PRELU LOG_SOFTMAX L2_NORMALIZATION",
    "qint8 qint16": "BATCH_MATMUL EXP LOG RSQRT SQRT",
    "qint8": "ELU",
    "bool": "LOGICAL_AND LOGICAL_OR LOGICAL_NOT REDUCE_ANY REDUCE_ALL",
    "int8 uint8 int16 uint16 int32 uint32": "BITWISE_XOR RIGHT_SHIFT",
    "complex64 complex128": "COMPLEX_ABS REAL IMAG",
    f"float16 qint8/channel quint8/channel {_Q}": "DEQUANTIZE",
    f"bool float16 float64 complex64 int8 uint8 int16 uint16 uint32 {_INDEX}": "CAST",
}
"""The kinds of data that each op takes besides float32."""
_TAKES = {op: {"float32", *kinds.split()} for kinds, ops in _KINDS.items() for op in ops.split()}
_ANY_TYPE = ("SHAPE", "RANK", "BITCAST", "DETECTION_POSTPROCESS")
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
SAME_SCALE = ("AVERAGE_POOL_2D", "RESIZE_BILINEAR", "CONCATENATION", "MAXIMUM", "MINIMUM", "PADV2")
_ALSO_SAME_SCALE = ("PACK", "UNPACK", "SPLIT", "SPLIT_V", "SELECT", "SELECT_V2", "TOPK_V2")


def takes(op: str, kind: str) -> bool:
    """Whether LiteRT's kernel takes data of that kind."""
    return op in _ANY_TYPE or kind in _TAKES.get(op, ["float32"])


def keeps_quantization(step: Operation[Value]) -> bool:
    """Whether LiteRT needs the op's quantized inputs and outputs to be quantized alike."""
    op = step.definition
    return op.moves_data or op.keeps_scale or step.op in (*SAME_SCALE, *_ALSO_SAME_SCALE)


def fixed_quantization(op: str, dtype: np.dtype[Any]) -> Quantization | None:
    """What LiteRT's quantization specification demands of the op's output, if anything."""
    lowest = int(np.iinfo(dtype).min)
    if op in ("LOGISTIC", "SOFTMAX", "TANH") and dtype.itemsize == 2:
        return Quantization((2.0**-15,), (0,))
    if op in ("LOGISTIC", "SOFTMAX"):
        return Quantization((1 / 256,), (lowest,))
    if op in ("TANH", "L2_NORMALIZATION"):
        return Quantization((1 / 128,), (lowest + 128,))
    return Quantization((1 / 16,), (lowest + 255,)) if op == "LOG_SOFTMAX" else None


def obstacle(step: Operation[Value], *, from_tflite: bool = False) -> str | None:
    """Why the operation cannot be written as it is. One that is `from_tflite` has types that its
    own file had."""
    if isinstance(op := step.definition, HostOp):
        return "its graphs have shapes that a TFLite file cannot describe"
    name = step.op
    if isinstance(op, Control) or (name == "DETECTION_POSTPROCESS" and from_tflite):
        return None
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
    if from_tflite or name in _ANY_TYPE:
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


def wide_parameters(step: Operation[Value]) -> list[int]:
    """The positions of the shapes, axes and counts that are int64, which most kernels misread."""
    op = step.definition
    steering = {*op.shape_inputs, *op.parameters, *op.per_axis_inputs, op.axis_input}
    given = enumerate(step.inputs) if step.op != "RANGE" else ()
    return [i for i, x in given if i in steering and x and x.dtype == np.int64]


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
        return "LiteRT has no unsigned 16 bits" if out.type.kind == "quint16" else None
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
