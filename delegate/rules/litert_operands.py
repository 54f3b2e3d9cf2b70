"""What LiteRT's builtin kernels, and its quantization specification, demand of their operands."""

from typing import Any

import numpy as np

from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.ir.tensors import Quantization
from delegate.ops.creation import Range
from delegate.ops.layers import Weighted
from delegate.ops.pooling import AveragePool2D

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
ANY_TYPE = ("SHAPE", "RANK", "BITCAST", "DETECTION_POSTPROCESS")
SAME_SCALE = ("AVERAGE_POOL_2D", "RESIZE_BILINEAR", "CONCATENATION", "MAXIMUM", "MINIMUM", "PADV2")
_ALSO_SAME_SCALE = ("PACK", "UNPACK", "SPLIT", "SPLIT_V", "SELECT", "SELECT_V2", "TOPK_V2")


def takes(op: str, kind: str) -> bool:
    """Whether LiteRT's kernel takes data of that kind."""
    return op in ANY_TYPE or kind in _TAKES.get(op, ["float32"])


def keeps_quantization(step: Operation[Value]) -> bool:
    """Whether LiteRT needs the op's quantized inputs and outputs to be quantized alike."""
    op = step.definition
    return op.moves_data or op.keeps_scale or step.op in (*SAME_SCALE, *_ALSO_SAME_SCALE)


def only_moves(step: Operation[Value]) -> bool:
    """Whether it keeps the quantization, and also rounds nothing anew."""
    return keeps_quantization(step) and not isinstance(step.definition, AveragePool2D)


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


def wide_parameters(step: Operation[Value]) -> list[int]:
    """The positions of the shapes, axes and counts that are int64, which most kernels misread."""
    op = step.definition
    if isinstance(op, Range):
        return []
    steering = {*op.shape_inputs, *op.parameters, *op.per_axis_inputs, op.axis_input}
    if isinstance(op, Weighted):
        steering -= set(op.parameters)  # the weights and the bias, whose type sets the rounding
    return [i for i, x in enumerate(step.inputs) if i in steering and x and x.dtype == np.int64]
