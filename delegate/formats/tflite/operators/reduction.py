"""Rows for operators that reduce, normalize, sort or transform along axes."""

from delegate.errors import UnsupportedError
from delegate.formats.tflite.schema import schema
from delegate.formats.tflite.source import Row, Source, plain
from delegate.ops import normalization, reduction, signal, sorting


def _reduction(op: type[reduction.Reduction]) -> Row:
    return Row("ReducerOptions", lambda s: op(keep_dims=s.options.keepDims))


def _index_type(source: Source) -> sorting.IndexType:
    return "int64" if source.options.outputType == schema.TensorType.INT64 else "int32"


def _l2_normalization(source: Source) -> normalization.L2Normalization:
    if source.activation != "NONE":
        raise UnsupportedError(f"the fused activation {source.activation} is not supported")
    return normalization.L2Normalization()


def _local_response(source: Source) -> normalization.LocalResponseNormalization:
    given = source.options
    return normalization.LocalResponseNormalization(
        radius=given.radius, bias=given.bias, alpha=given.alpha, beta=given.beta
    )


ROWS = {
    "MEAN": _reduction(reduction.Mean),
    "SUM": _reduction(reduction.Sum),
    "REDUCE_PROD": _reduction(reduction.ReduceProd),
    "REDUCE_MAX": _reduction(reduction.ReduceMax),
    "REDUCE_MIN": _reduction(reduction.ReduceMin),
    "REDUCE_ANY": _reduction(reduction.ReduceAny),
    "REDUCE_ALL": _reduction(reduction.ReduceAll),
    "CUMSUM": Row(
        "CumsumOptions",
        lambda s: reduction.Cumsum(exclusive=s.options.exclusive, reverse=s.options.reverse),
    ),
    "SEGMENT_SUM": plain(reduction.SegmentSum),
    "ARG_MAX": Row("ArgMaxOptions", lambda s: sorting.ArgMax(output_type=_index_type(s))),
    "ARG_MIN": Row("ArgMinOptions", lambda s: sorting.ArgMin(output_type=_index_type(s))),
    "TOPK_V2": plain(sorting.TopK),
    "SOFTMAX": Row("SoftmaxOptions", lambda s: normalization.Softmax(beta=s.options.beta)),
    "LOG_SOFTMAX": plain(normalization.LogSoftmax),
    "L2_NORMALIZATION": Row("L2NormOptions", _l2_normalization),
    "LOCAL_RESPONSE_NORMALIZATION": Row("LocalResponseNormalizationOptions", _local_response),
    "RFFT2D": plain(signal.Rfft2d),
}
