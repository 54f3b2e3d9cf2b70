"""What ONNX and NNEF call our ops, so that a user can give an op by either name."""

from collections.abc import Iterable

from delegate.ops.base import OPS

_CONVOLUTIONS = "CONV_2D DEPTHWISE_CONV_2D CONV_3D"
_RESIZES = "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RESAMPLE"
_SYNONYMS = {
    "Conv ConvInteger QLinearConv separable_conv": _CONVOLUTIONS,
    "ConvTranspose deconv separable_deconv": "TRANSPOSE_CONV",
    "Gemm MatMul MatMulInteger QLinearMatMul linear": "FULLY_CONNECTED BATCH_MATMUL",
    "Einsum": "BATCH_MATMUL",
    "MaxPool max_pool": "MAX_POOL_2D",
    "AveragePool avg_pool": "AVERAGE_POOL_2D",
    "GlobalAveragePool ReduceMean mean_reduce": "MEAN",
    "GlobalMaxPool ReduceMax max_reduce": "REDUCE_MAX",
    "ReduceMin min_reduce": "REDUCE_MIN",
    "ReduceProd": "REDUCE_PROD",
    "ReduceSum sum_reduce": "SUM",
    "all_reduce": "REDUCE_ALL",
    "any_reduce": "REDUCE_ANY",
    "ArgMax argmax_reduce": "ARG_MAX",
    "ArgMin argmin_reduce": "ARG_MIN",
    "Resize Upsample nearest_upsample multilinear_upsample": _RESIZES,
    "Concat": "CONCATENATION",
    "stack": "PACK",
    "unstack": "UNPACK",
    "Flatten Identity Unsqueeze copy": "RESHAPE EXPAND_DIMS",
    "Expand": "BROADCAST_TO",
    "ConstantOfShape": "FILL",
    "DepthToSpace": "DEPTH_TO_SPACE",
    "SpaceToDepth": "SPACE_TO_DEPTH",
    "GatherElements": "GATHER_ELEMENTS",
    "GatherND": "GATHER_ND",
    "Scatter ScatterElements": "SCATTER_ELEMENTS",
    "ScatterND": "SCATTER_ND_UPDATE",
    "ReverseSequence": "REVERSE_SEQUENCE",
    "OneHot": "ONE_HOT",
    "NonZero": "WHERE",
    "TopK": "TOPK_V2",
    "Sigmoid": "LOGISTIC",
    "Clip clamp": "RELU6 RELU_0_TO_1 RELU_N1_TO_1 MAXIMUM MINIMUM",
    "LeakyRelu": "LEAKY_RELU",
    "HardSwish": "HARD_SWISH",
    "LogSoftmax": "LOG_SOFTMAX",
    "LayerNormalization": "LAYER_NORM",
    "RMSNormalization": "RMS_NORM",
    "LRN": "LOCAL_RESPONSE_NORMALIZATION",
    "Max": "MAXIMUM",
    "Min": "MINIMUM",
    "Mod": "FLOOR_MOD TRUNCATE_MOD",
    "Reciprocal rcp": "DIV",
    "sqr": "SQUARE",
    "And": "LOGICAL_AND",
    "Or": "LOGICAL_OR",
    "Not": "LOGICAL_NOT",
    "BitShift": "LEFT_SHIFT RIGHT_SHIFT",
    "BitwiseAnd": "BITWISE_AND",
    "BitwiseOr": "BITWISE_OR",
    "BitwiseXor": "BITWISE_XOR",
    "eq": "EQUAL",
    "Xor ne": "NOT_EQUAL",
    "gt": "GREATER",
    "lt": "LESS",
    "GreaterOrEqual ge": "GREATER_EQUAL",
    "LessOrEqual le": "LESS_EQUAL",
    "CastLike": "CAST",
    "QuantizeLinear": "QUANTIZE",
    "DequantizeLinear": "DEQUANTIZE",
    "Det": "DETERMINANT",
    "STFT": "DFT",
    "GridSample": "GRID_SAMPLE",
    "RoiAlign": "ROI_ALIGN",
    "MelWeightMatrix": "MEL_WEIGHTS",
    "NonMaxSuppression": "BATCHED_SUPPRESSION",
    "TFLite_Detection_PostProcess": "DETECTION_POSTPROCESS",
}
_FOREIGN = {name: ours.split() for names, ours in _SYNONYMS.items() for name in names.split()}
_BY_UPPER_CASE = {name.upper(): ours for name, ours in _FOREIGN.items()}
_HOMONYMS = {
    "Where": "SELECT SELECT_V2",
    "Slice": "SLICE STRIDED_SLICE",
    "Split": "SPLIT SPLIT_V",
    "Pad": "PAD PADV2 MIRROR_PAD",
    "Sum": "ADD ADD_N",
}
"""ONNX ops that differ from one of ours in letter case alone, and mean something else."""
_LAYERS = frozenset(
    f"{_CONVOLUTIONS} {_RESIZES} TRANSPOSE_CONV FULLY_CONNECTED BATCH_MATMUL MAX_POOL_2D"
    " AVERAGE_POOL_2D LOGISTIC UNIDIRECTIONAL_SEQUENCE_LSTM UNIDIRECTIONAL_SEQUENCE_RNN"
    " GENERAL_LSTM GENERAL_RNN GRU".split()
)
_PLUMBING = frozenset({"RESHAPE", "TRANSPOSE", "SQUEEZE", "EXPAND_DIMS", "CAST"})


def all_op_names() -> list[str]:
    return [*OPS, *_FOREIGN]


def ops_named(name: str) -> list[str]:
    """Our ops for a name of ours, ONNX's or NNEF's, in any letter case: none if it is unknown."""
    return [name.upper()] if name.upper() in OPS else _BY_UPPER_CASE.get(name.upper(), [])


def own_ops(source_op: str, emitted: Iterable[str]) -> tuple[str, ...]:
    """Our names for a node: those of its operations that say what it is.

    A Conv is a CONV_2D, and not the PAD before it. A HardSigmoid has no name of ours, although an
    ADD is among its operations.
    """
    ops = dict.fromkeys(emitted)
    main = [op for op in ops if op not in _PLUMBING]
    if len(main) == 1:
        return tuple(main)
    meant = {*_LAYERS, *ops_named(source_op), *_HOMONYMS.get(source_op, "").split()}
    return tuple(op for op in ops if op in meant or len(ops) == 1)


def answers_to(name: str, source_op: str, ours: Iterable[str]) -> bool:
    """Whether `name` selects a node that its file calls `source_op`, and we call `ours`."""
    if name.upper() == source_op.upper():
        return True
    # Only a TFLite node answers to another format's name. In ONNX, a MatMul is no Gemm.
    return any(op in ours for op in ops_named(name) if op == name.upper() or source_op in OPS)
