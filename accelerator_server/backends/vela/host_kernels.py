"""What each of TFLite Micro's reference kernels takes from the arena, on a 32-bit target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from flatbuffers import flexbuffers

from delegate.formats.tflite.editing import indices
from delegate.formats.tflite.schema import TENSOR_TYPES, Table, schema
from delegate.ir.tensors import DTYPES

_ALIGNMENT = 16
_DETECTION = "TFLite_Detection_PostProcess"
_USUAL_RECORDS = 96
_WITHOUT_RECORDS = """
    ASSIGN_VARIABLE CEIL COS EXP FLOOR FLOOR_DIV FLOOR_MOD LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR
    MAXIMUM MINIMUM NEG READ_VARIABLE ROUND SIN SLICE SQRT SQUARE TRANSPOSE
"""
_RECORDS = {
    **dict.fromkeys(_WITHOUT_RECORDS.split(), 0),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN", "CAST", "PACK", "SPLIT", "SPLIT_V", "UNPACK"), 16),
    "ethos-u": 16,
    "VAR_HANDLE": 32,
    "QUANTIZE": 32,
    "DEQUANTIZE": 32,
    "SQUARED_DIFFERENCE": 112,
    "TRANSPOSE_CONV": 112,
    "STRIDED_SLICE": 128,
    _DETECTION: 128,
    "ELU": 256,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": 704,
}
"""The most that a node's options and its kernel's own record take, where that is not the usual."""
_SOFTMAX_TABLE = 2 * 513
_TRANSPOSED_COPY = 48
"""A tensor's record and its shape."""
_MOST_VIEWS = 3
"""How often a kernel may ask for the same tensor."""
_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
_REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ALL")
_LSTM_CELL_STATE = 19
_TYPES = schema.TensorType


@dataclass(frozen=True)
class KernelNeeds:
    kept: int
    """For as long as the model is loaded."""
    scratch: Sequence[int]
    """The buffers that it borrows while it runs."""
    viewed: Sequence[Table]
    """The tensors of which it asks for a full record as it prepares. None is freed until then."""


def aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def byte_size(tensor: Table) -> int:
    """Types that NumPy lacks, such as int4, have at most two bytes."""
    dtype = DTYPES.get(TENSOR_TYPES.get(tensor.type, "").lower())
    return _elements(tensor) * (2 if dtype is None else dtype.itemsize)


def needs_of(op: str, operator: Table, graph: Table) -> KernelNeeds:
    inputs = [graph.tensors[i] if i >= 0 else None for i in indices(operator.inputs)]
    outputs = [graph.tensors[i] for i in indices(operator.outputs)]
    records = _RECORDS.get(op, _USUAL_RECORDS)
    operands = [*filter(None, inputs), *outputs]
    viewed = operands[:1] if op == "ethos-u" else operands * _MOST_VIEWS
    try:
        kept = sum(map(aligned, _kept_buffers(op, operator, inputs, outputs)))
        return KernelNeeds(records + kept, _scratch_buffers(op, operator, inputs, outputs), viewed)
    except (LookupError, AttributeError, TypeError, ValueError):
        return KernelNeeds(records, (), viewed)  # the runtime refuses a malformed node in any arena


def _kept_buffers(op: str, operator: Table, inputs: list[Table], outputs: list[Table]) -> list[int]:
    if op in _LAYERS:
        quantization = inputs[1].quantization
        scales = None if quantization is None else quantization.scale
        if op == "FULLY_CONNECTED" and (scales is None or len(scales) == 1):
            return []
        return [4 * int(outputs[0].shape[-1])] * 2  # a multiplier and a shift for each channel
    if op == "SOFTMAX" and inputs[0].type == _TYPES.INT16:
        return [_SOFTMAX_TABLE] * 2
    if op == "BATCH_MATMUL":
        options = operator.builtinOptions or schema.BatchMatMulOptionsT()
        is_copied = (options.adjX, not options.adjY)
        pairs = zip(inputs, is_copied, strict=True)
        return [_TRANSPOSED_COPY + byte_size(x) for x, copied in pairs if copied]
    return []


def _scratch_buffers(
    op: str, operator: Table, inputs: list[Table], outputs: list[Table]
) -> list[int]:
    if op == "ethos-u":
        regions = len(inputs) + len(outputs)
        return [8 * regions, 4 * regions]  # their addresses and their sizes
    if op == "TRANSPOSE_CONV" and inputs[2].type == _TYPES.INT8:
        return [4 * _elements(outputs[0])]
    if op == "TRANSPOSE_CONV" and inputs[2].type == _TYPES.INT16:
        return [8 * _elements(outputs[0]), 8 * int(outputs[0].shape[-1])]  # the sums and the bias
    if op in _LAYERS and inputs[1].type == _TYPES.INT4:
        return [_elements(inputs[1])]
    if op in _REDUCTIONS:
        counters = [4 * len(indices(inputs[0].shape)), 4 * _elements(inputs[1])]
        has_sums = op in ("MEAN", "SUM") and inputs[0].type != _TYPES.FLOAT32
        return [*counters, 4 * _elements(outputs[0])] if has_sums else counters
    if op == "MIRROR_PAD":
        return [4 * len(inputs[0].shape)] * 2
    if op == "ADD_N":
        return [4 * len(inputs)]
    if op == "SVDF":
        batches, filters = int(inputs[0].shape[0]), int(inputs[1].shape[0])
        return [4 * batches * filters, 4 * _elements(outputs[0])]
    if op == "UNIDIRECTIONAL_SEQUENCE_LSTM":
        return [byte_size(inputs[_LSTM_CELL_STATE])] * 4
    if op == _DETECTION:
        return _detection_scratch(operator, scores=inputs[1])
    return []


def _detection_scratch(operator: Table, scores: Table) -> list[int]:
    _, boxes, classes = indices(scores.shape)
    most = int(flexbuffers.Loads(operator.customOptions.tobytes())["max_detections"])
    words_per_box = (4, classes, 1, 1, 1, most, most, most, max(classes, most), min(boxes, most))
    return [boxes, *(4 * boxes * words for words in words_per_box)]


def _elements(tensor: Table) -> int:
    return math.prod(indices(tensor.shape))
