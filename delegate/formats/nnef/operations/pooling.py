"""Windows over any of a tensor's axes: pools, their transposes, and local normalizations."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from delegate.formats.channels_first import convolve_transposed, pool
from delegate.formats.nnef.operations.reduction import divided
from delegate.formats.nnef.operations.registry import OPERATIONS, need_positive, operation
from delegate.formats.nnef.operations.windows import NnefWindow, along
from delegate.formats.slides import Slide, windows
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ops import logic, normalization, reduction, sorting, unary
from delegate.ops.elementwise import Pow

Ints = Sequence[int]
STILL = Slide()


def pooled(
    kind: Literal["max", "average"], emit: Builder, x: Value, *, size: Ints, **window: Any
) -> Value:
    """The default border is of zeros, which count towards a mean and can be a maximum."""
    need_positive("the size", size, x.rank)
    x, slides = NnefWindow(**window).forward(emit, x, size, natural=("ignore",))
    if x.rank in (3, 4) and slides[:2] == [STILL, STILL]:
        return pool(emit, kind, x, slides[2:])
    if x.rank == 4 and slides[0] == slides[3] == STILL:
        return emit.move_axis(pool(emit, kind, emit.move_axis(x, -1, 1), slides[1:3]), 1, -1)
    for axis, slide in enumerate(slides):
        if slide != STILL:
            x = along(emit, x, axis, partial(pool, emit, kind, slides=[slide, STILL]))
    return x


max_pool, avg_pool = partial(pooled, "max"), partial(pooled, "average")
OPERATIONS.update(max_pool=max_pool, avg_pool=avg_pool)


@operation("box")
def box(
    emit: Builder, x: Value, *, size: Ints, normalize: bool, border: str, **window: Any
) -> Value:
    if border == "ignore" and not normalize:
        border = "constant"
    mean = avg_pool(emit, x, size=size, border=border, **window)
    return mean if normalize else mean * float(math.prod(size))


@operation("rms_pool")
def rms_pool(emit: Builder, x: Value, **window: Any) -> Value:
    return emit(unary.Sqrt(), avg_pool(emit, x * x, **window))


@operation("debox")
def debox(
    emit: Builder, x: Value, *, size: Ints, output_shape: Ints, normalize: bool, **attributes: Any
) -> Value:
    need_positive("the size", size, x.rank)
    window = NnefWindow(**attributes)
    x, slides = window.extended(emit, x, window.backward(emit, x, size, output_shape))

    def spread(x: Value) -> Value:
        for axis, slide in enumerate(slides):
            if slide != STILL:
                ones = emit.broadcast(x.like(1), (1, 1, slide.size, 1))
                x = along(emit, x, axis, partial(_spread, emit, ones, slide))
        return x

    if not normalize:
        return spread(x)
    if window.border == "ignore":
        return spread(x) / spread(emit.broadcast(x.like(1), x.shape))
    return spread(x) / float(math.prod(size))


def _spread(emit: Builder, weights: Value, slide: Slide, image: Value) -> Value:
    return convolve_transposed(emit, image, weights, None, [slide, STILL])


def _cells(emit: Builder, x: Value, fill: float, size: Ints, **window: Any) -> Value:
    """Each window, flattened along a new last axis. An index is a position on that axis."""
    need_positive("the size", size, x.rank)
    fill = fill if window["border"] == "ignore" else 0
    x, slides = NnefWindow(**window).forward(emit, x, size, natural=(), fill=fill)
    x = emit.unsqueeze(x, [-1])
    for axis, slide in enumerate(slides):
        if slide != STILL:
            x = emit.move_axis(windows(emit, x, axis, slide), axis + 1, -1)
            x = emit.reshape(x, (*x.shape[:-2], x.shape[-2] * slide.size))
    return x


def _only(emit: Builder, values: Value, index: Value, size: Ints) -> Value:
    """Zeros, but for the cell of each window that `index` names."""
    emit.env.same_shape(index.shape, values.shape[:-1], "the shapes of the index and the windows")
    chosen = emit(logic.Equal(), emit.unsqueeze(index, [-1]), emit.counting(math.prod(size)))
    return emit(logic.SelectV2(), chosen, values, values.like(0))


@operation("argmax_pool")
def argmax_pool(emit: Builder, x: Value, **window: Any) -> Value:
    return emit(sorting.ArgMax(), _cells(emit, x, -math.inf, **window), x.rank)


@operation("max_pool_with_index")
def max_pool_with_index(emit: Builder, x: Value, **window: Any) -> list[Value]:
    return [max_pool(emit, x, **window), argmax_pool(emit, x, **window)]


@operation("sample")
def sample(emit: Builder, x: Value, index: Value, *, size: Ints, **window: Any) -> Value:
    cells = _cells(emit, x, 0, size, **window)
    return emit(reduction.Sum(), _only(emit, cells, index, size), [x.rank])


@operation("desample")
def desample(
    emit: Builder, x: Value, index: Value, *, size: Ints, output_shape: Ints, **attributes: Any
) -> Value:
    """What an index sends past the border is dropped, whatever the border."""
    need_positive("the size", size, x.rank)
    slides = NnefWindow(**attributes).backward(emit, x, size, output_shape)
    x = _only(emit, emit.unsqueeze(x, [-1]), index, size)
    for axis, slide in reversed(list(enumerate(slides))):
        if slide == STILL:
            continue
        before, dim = x.shape[:axis], x.shape[axis]
        after = (*x.shape[axis + 1 : -1], x.shape[-1] // slide.size)
        image = emit.reshape(x, (dims.product(before), dim, dims.product(after), slide.size))
        taps = emit.counting(slide.size)
        identity = emit.cast(emit(logic.Equal(), emit.unsqueeze(taps, [1]), taps), np.float32)
        y = _spread(emit, emit.unsqueeze(identity, [1, 3]), slide, emit.move_axis(image, -1, 1))
        x = emit.reshape(y, (*before, y.shape[2], *after))
    return emit.reshape(x, x.shape[:-1])


@operation("local_response_normalization")
def local_response_normalization(
    emit: Builder, x: Value, *, size: Ints, alpha: float, beta: float, bias: float
) -> Value:
    need_positive("the size", size, x.rank)
    cells = math.prod(size)
    if x.rank and cells % 2 and cells == max(size):
        op = normalization.LocalResponseNormalization(
            radius=cells // 2, bias=bias, alpha=alpha / cells, beta=beta
        )
        axis = size.index(cells)
        return emit.move_axis(emit(op, emit.move_axis(x, axis, -1)), -1, axis)
    return x / emit(Pow(), avg_pool(emit, x * x, size=size) * alpha + bias, x.like(beta))


@operation("local_mean_normalization")
def local_mean_normalization(emit: Builder, x: Value, *, size: Ints) -> Value:
    return x - avg_pool(emit, x, size=size)


@operation("local_variance_normalization")
def local_variance_normalization(
    emit: Builder, x: Value, *, size: Ints, bias: float, epsilon: float
) -> Value:
    return divided(emit, x, rms_pool(emit, x, size=size), bias, epsilon)


@operation("local_contrast_normalization")
def local_contrast_normalization(emit: Builder, x: Value, *, size: Ints, **floor: float) -> Value:
    centred = local_mean_normalization(emit, x, size=size)
    return local_variance_normalization(emit, centred, size=size, **floor)
