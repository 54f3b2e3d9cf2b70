"""Arithmetic, reductions and movement, at any rank."""

import numpy as np

from delegate.ir.tensors import TensorType
from tests.conformance.emitter import scalar

ACTIVATIONS = ("NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT", "SIGMOID")
"""By NNAPI's code. Those after RELU6 are for recurrent operations."""

_BOOL = TensorType(np.dtype(bool), ())
_ALIKE = (
    *("ABS", "DEQUANTIZE", "EQUAL", "EXP", "EXPAND_DIMS", "FLOOR", "GREATER"),
    *("GREATER_EQUAL", "HARD_SWISH", "LESS", "LESS_EQUAL", "LOG", "LOGICAL_AND", "LOGICAL_NOT"),
    *("LOGICAL_OR", "LOGISTIC", "MAXIMUM", "MINIMUM", "NEG", "NOT_EQUAL", "PAD", "POW", "PRELU"),
    *("QUANTIZE", "RANK", "RELU", "RELU6", "RESHAPE", "RSQRT", "SELECT", "SIN", "SLICE", "SQRT"),
    *("TANH", "TILE", "TOPK_V2"),
)


def direct(name, tensors=None, attributes=()):
    """An op that takes the first `tensors` inputs, and any others as these attributes."""

    def rule(emit, *inputs):
        count = tensors or len(inputs)
        names = attributes[: len(inputs) - count]
        return emit.result(name, *inputs[:count], **dict(zip(names, inputs[count:], strict=True)))

    return rule


def fused(name):
    """An op whose last input is an activation."""
    return lambda emit, *inputs: emit.result(name, *inputs[:-1], activation=ACTIVATIONS[inputs[-1]])


def reduction(name):
    def rule(emit, x, axes, keep_dims):
        if keep_dims or len(emit.declared[0].shape) != 1:
            return emit.result(name, x, axes, keep_dims=bool(keep_dims))
        # One axis is left or none is, and axes that arrive as an input do not tell which.
        return emit("RESHAPE", emit.result(name, x, axes, keep_dims=True), [-1])

    return rule


def divide(emit, a, b, activation):
    """Android rounds integers down, and gives 0 where the divisor is 0."""
    if a.dtype.kind == "f" or a.is_quantized or activation:
        return fused("DIV")(emit, a, b, activation)
    by_zero = emit("EQUAL", b, 0, to=[_BOOL])
    quotient = emit("FLOOR_DIV", a, emit.result("SELECT_V2", by_zero, 1, b))
    return emit.result("SELECT_V2", by_zero, 0, quotient)


def cast(emit, x):
    """Android saturates an integer that does not fit, where ours would wrap it."""
    target = emit.declared[0].dtype
    if x.dtype == np.int32 and target == np.uint8:
        x = emit("MINIMUM", emit("MAXIMUM", x, 0), np.iinfo(target).max)
    return emit.result("CAST", x)


def channel_shuffle(emit, x, groups, axis):
    order = np.arange(x.shape[axis]).reshape(groups, -1).T.ravel()
    return emit.result("GATHER", x, order, axis=axis)


def hashtable_lookup(emit, lookups, keys, values):
    matches = emit("EQUAL", emit("EXPAND_DIMS", lookups, 1), keys, to=[_BOOL])
    rows = emit("GATHER", values, emit("ARG_MAX", matches, 1))
    hits = emit("REDUCE_ANY", matches, [1])
    found, flags = emit.declared
    return [
        emit("SELECT", hits, rows, emit("ZEROS_LIKE", rows), to=[found]),
        emit("CAST", hits, to=[flags]),
    ]


def squeeze(emit, x, axes=None):
    if axes is None or axes.data is not None:
        return emit.result("SQUEEZE", x, axes=axes and tuple(axes.value.tolist()))
    # Our axes are an attribute, so the device works out the shape from ones that are an input.
    each = np.arange(x.rank)[:, np.newaxis]
    differs = emit("NOT_EQUAL", each, emit("FLOOR_MOD", axes, x.rank), to=[_BOOL])
    kept = emit("WHERE", emit("REDUCE_ALL", differs, [1]))
    return emit.result("RESHAPE", x, emit("GATHER_ND", emit("SHAPE", x), kept))


def transpose(emit, x, permutation=None):
    return emit.result("TRANSPOSE", x, permutation or range(x.rank)[::-1])


RULES = {
    **{name: direct(name) for name in _ALIKE},
    **{name: fused(name) for name in ("ADD", "FULLY_CONNECTED", "MUL", "SUB")},
    **{
        name: reduction(name)
        for name in ("MEAN", "REDUCE_ALL", "REDUCE_ANY", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
    },
    "ARGMAX": direct("ARG_MAX"),
    "ARGMIN": direct("ARG_MIN"),
    "BATCH_MATMUL": direct("BATCH_MATMUL", 2, ("transpose_a", "transpose_b")),
    "CAST": cast,
    "CHANNEL_SHUFFLE": channel_shuffle,
    "CONCATENATION": lambda emit, *xs: emit.result("CONCATENATION", *xs[:-1], axis=xs[-1]),
    "DIV": divide,
    "ELU": direct("ELU", 1, ("alpha",)),
    "EMBEDDING_LOOKUP": lambda emit, ids, table: emit.result("EMBEDDING_LOOKUP", table, ids),
    "FILL": lambda emit, shape, x: emit.result("FILL", scalar(x, emit.declared[0]), shape),
    "GATHER": lambda emit, x, axis, indices: emit.result("GATHER", x, indices, axis=axis),
    "HASHTABLE_LOOKUP": hashtable_lookup,
    "L2_NORMALIZATION": direct("L2_NORMALIZATION", 1, ("axis",)),
    "LOCAL_RESPONSE_NORMALIZATION": direct(
        "LOCAL_RESPONSE_NORMALIZATION", 1, ("radius", "bias", "alpha", "beta", "axis")
    ),
    "LOG_SOFTMAX": direct("LOG_SOFTMAX", 1, ("beta", "axis")),
    "MIRROR_PAD": lambda emit, x, paddings, mode: emit.result(
        "MIRROR_PAD", x, paddings, mode=("REFLECT", "SYMMETRIC")[mode]
    ),
    "PACK": lambda emit, axis, *parts: emit.result("PACK", *parts, axis=axis),
    "PAD_V2": lambda emit, x, pads, value: emit.result("PADV2", x, pads, scalar(value, x.type)),
    "REDUCE_SUM": reduction("SUM"),
    "RELU1": direct("RELU_N1_TO_1"),
    "REVERSE": direct("REVERSE_V2"),
    "SOFTMAX": direct("SOFTMAX", 1, ("beta", "axis")),
    "SPLIT": direct("SPLIT", 2, ("count",)),
    "SQUEEZE": squeeze,
    "STRIDED_SLICE": direct("STRIDED_SLICE", 4, ("begin_mask", "end_mask", "shrink_axis_mask")),
    "TRANSPOSE": transpose,
}
