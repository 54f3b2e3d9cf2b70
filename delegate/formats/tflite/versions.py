"""The lowest version of each TFLite operator that has what an operation needs.

The facts are those of op_version.cc in LiteRT's converter.
"""

from delegate.graph.value import Value
from delegate.ir.model import Operation

_VERSIONS = {
    "int8:2 int16:3": "AVERAGE_POOL_2D MAX_POOL_2D SOFTMAX MEAN MIRROR_PAD REDUCE_MAX REDUCE_MIN"
    " RELU6 RSQRT LOGISTIC TANH LESS GREATER_EQUAL TOPK_V2",
    "int8:2": "L2_NORMALIZATION SPACE_TO_DEPTH DEPTH_TO_SPACE SPLIT_V SUM LOG_SOFTMAX GREATER"
    " LESS_EQUAL NOT_EQUAL SQUARED_DIFFERENCE",
    "int8:2 int16:2": "EXP LOG SQRT REDUCE_PROD FLOOR_MOD",
    "int8:2 int16:3 uint32:4": "CONCATENATION PACK",
    "int8:2 int16:3 rank5:4 bool:5": "PAD PADV2",
    "int8:2 rank3:3 int16:4": "SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND",
    "int8:2 broadcast5:3 int16:4": "MAXIMUM MINIMUM",
    "int8:2 bool:3": "ARG_MAX ARG_MIN",
    "int8:2 half_pixel_centers:3 int16:4": "RESIZE_BILINEAR",
    "int8:2 half_pixel_centers:3 align_corners:3 int16:4": "RESIZE_NEAREST_NEIGHBOR",
    "hybrid:2 asymmetric:3": "RNN UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN"
    " UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM",
    "hybrid:3 asymmetric:4": "LSTM",
    "hybrid:2 int8:3 asymmetric:4": "SVDF",
    "hybrid:2 int8:3 int16:4 hybrid_channels:5 grouped:6 int4:7 narrow_sums:8": "CONV_2D",
    "dilated:2 int8:3 hybrid:4 int16:5 hybrid_channels:6 int4:7": "DEPTHWISE_CONV_2D",
    "shuffled:2 hybrid:3 int8:4 keep_dims:5 two_inputs:6 int16:7 asymmetric:9 int4:10"
    " hybrid_channels:12": "FULLY_CONNECTED",
    "int8:2 bias:3 activation:4 narrow_sums:5": "TRANSPOSE_CONV",
    "int8:2 int16:3 asymmetric:4": "BATCH_MATMUL",
    "int8:2 rescaled16:3 int64:4 plain16:5": "ADD",
    "int8:2 broadcast5:3 int64:4 rescaled16:5": "SUB",
    "int8:2 magnifies:3 int16:4 int64:5 complex64:6 plain16:7 uint32:7": "MUL",
    "broadcast5:2": "DIV",
    "float32:2 int8:3 int16:3": "FLOOR_DIV",
    "int8:2 uint8:2 int16:3 plain16:4 int32:5": "ABS",
    "int8:2 uint8:2 int16:3": "RELU GELU",
    "int32:2": "SIGN",
    "int64:2": "RANGE",
    "int8:2 int16:4": "EQUAL",
    "int8:2 rank5:3 uint32:4": "SELECT",
    "int8:2 bool:3 int16:4 batch_dims:5 int4:7": "GATHER",
    "int16:3 bool:5": "GATHER_ND",
    "int8:2 bool:3 rank5:4 int16:5 rank6:6": "TRANSPOSE",
    "int8:2 int32:3 int16:4": "SPLIT",
    "int8:2 uint8:2 bool:3 int16:4": "UNPACK",
    "int8:2 int16:4 rank5:5 uint32:6": "SLICE",
    "int8:2 bool:3 rank5:4 ellipsis_mask:6 new_axis_mask:6 uint32:7 offset:8": "STRIDED_SLICE",
    "bool:2 int8:3": "REVERSE_V2",
    "int8:3": "TILE",
    "bool:2 int8:3 int16:3 float16:4": "FILL",
    "int64:2 int8:3 uint8:3": "SPARSE_TO_DENSE",
    "any:2 int8:3 int16:3": "BROADCAST_TO",
    "not_bool:2": "WHERE",
    "int8:2 int16:3 float16:3 channels:5 int4:6": "DEQUANTIZE",
    "int16:2": "LEAKY_RELU QUANTIZE",
    "channels:4 int4:4": "EMBEDDING_LOOKUP",
    "uint32:2 int8:3 uint16:4 float16:5 float64:5": "CAST",
}
"""For some operators, the version that brought each feature."""
_BY_OPERATOR = {
    name: {feature: int(version) for feature, version in (f.split(":") for f in features.split())}
    for features, names in _VERSIONS.items()
    for name in names.split()
}


def version_of(step: Operation[Value]) -> int:
    if not (known := _BY_OPERATOR.get(step.op)):
        return 1
    return max((known[feature] for feature in _features(step) & known.keys()), default=1)


def _features(step: Operation[Value]) -> set[str]:
    x, out, attributes = step.reads[0], step.outputs[0], step.attributes
    positions = [i for i in step.definition.weight_inputs if i < len(step.inputs)]
    weights = list(filter(None, (step.inputs[i] for i in positions)))
    is_hybrid = x.dtype.kind == "f" and any(w.operand.is_quantized for w in weights)
    scales = [y.type.quantization.scales[0] for y in (*step.reads, out) if y.type.quantization]
    stored_as = (y.type.quantization.source_type for y in step.reads if y.type.quantization)
    types = {"QUANTIZE": [out], "CAST": [x, out], "SELECT": [out]}.get(step.op, [x])
    holds = {
        "any": True,
        "not_bool": x.dtype != bool,
        "rank3": x.rank == 3,
        "rank5": x.rank >= 5,
        "rank6": x.rank >= 6,
        "broadcast5": out.rank >= 5 and len({y.shape for y in step.reads}) > 1,
        "channels": x.type.kind.endswith("/channel"),
        "plain16": x.type.kind == "int16",
        "rescaled16": x.type.kind == "qint16" and not attributes.get("by_shift"),
        "magnifies": len(scales) == 3 and scales[0] * scales[1] >= scales[2],
        "hybrid": is_hybrid,
        "hybrid_channels": is_hybrid and weights[0].type.kind.endswith("/channel"),
        "asymmetric": is_hybrid and attributes.get("asymmetric_inputs"),
        "grouped": step.op == "CONV_2D" and x.shape[-1] != step.reads[1].shape[-1],
        "dilated": max(attributes.get("dilation", [1])) > 1,
        "activation": attributes.get("activation", "NONE") != "NONE",
        "two_inputs": len(step.inputs) == 2,
        "bias": len(step.reads) == 4,
    }
    flags = {name for name, value in (attributes | holds).items() if value}
    packed_types = set(stored_as) - {"int8", "uint8"}
    return flags | {y.dtype.name for y in types} | packed_types
