"""Converters for operators that reduce, normalize, sort or transform along axes."""

from delegate.formats.tflite.registry import builtin
from delegate.ops import normalization, reduction, signal, sorting

builtin(reduction.Mean, "ReducerOptions")
builtin(reduction.Sum, "ReducerOptions")
builtin(reduction.ReduceProd, "ReducerOptions")
builtin(reduction.ReduceMax, "ReducerOptions")
builtin(reduction.ReduceMin, "ReducerOptions")
builtin(reduction.ReduceAny, "ReducerOptions")
builtin(reduction.ReduceAll, "ReducerOptions")
builtin(reduction.Cumsum, "CumsumOptions")
builtin(reduction.SegmentSum)
builtin(sorting.ArgMax, "ArgMaxOptions")
builtin(sorting.ArgMin, "ArgMinOptions")
builtin(sorting.TopK)
builtin(normalization.Softmax, "SoftmaxOptions")
builtin(normalization.LogSoftmax)
builtin(normalization.L2Normalization, "L2NormOptions")
builtin(normalization.LocalResponseNormalization, "LocalResponseNormalizationOptions")
builtin(signal.Rfft2d)
