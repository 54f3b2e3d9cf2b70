"""Convolution and pooling of [batch, channels, ...], as the vocabulary's channels-last ops."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from delegate.errors import OpError, UnsupportedError
from delegate.formats.slides import Margins, Slide, pad, windows
from delegate.graph.builder import Builder, Like
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.kernels.windows import Padding, Pair
from delegate.ops import convolutions, layers, pooling, reduction
from delegate.ops.rearranging import Reverse
from delegate.ops.splitting import Split

_MOST_3D_GROUPS = 1024


def convolve(
    emit: Builder,
    x: Value,
    weights: Value,
    bias: Value | None,
    slides: Sequence[Slide],
    groups: int = 1,
    like: Like | None = None,
) -> Value:
    """The weights are [outputs, channels / groups, ...], with one to three more axes."""
    _check(x, weights, slides, groups)
    channels = emit.env.same(
        x.shape[1], weights.shape[1] * groups, "the channels of the input and of the filter"
    )
    x = emit.move_axis(x, 1, -1)
    if groups > 1:
        x = emit.reshape(x, (*x.shape[:-1], channels))
    if len(slides) == 3:
        return emit.move_axis(_convolve_3d(emit, x, weights, bias, slides, groups), -1, 1)
    is_1d = len(slides) == 1
    if is_1d:  # it runs as a 2-D convolution of height 1
        x = emit.unsqueeze(x, [1])
        weights = emit.unsqueeze(weights, [2])
        slides = [Slide(), *slides]
    x, border = _bordered(emit, x, slides)
    depthwise = groups > 1 and weights.shape[1] == 1
    op = (layers.DepthwiseConv2D if depthwise else layers.Conv2D)(
        stride=_pair(slides, "stride"), dilation=_pair(slides, "dilation"), padding=border
    )
    weights = _permuted(emit, weights, (1, 2, 3, 0) if depthwise else (0, 2, 3, 1))
    y = emit(op, x, weights, bias, like=like)
    return emit.move_axis(emit.without_axis(y, 1) if is_1d else y, -1, 1)


def convolve_transposed(
    emit: Builder,
    x: Value,
    weights: Value,
    bias: Value | None,
    slides: Sequence[Slide],
    groups: int = 1,
    like: Like | None = None,
) -> Value:
    """The weights are [channels, outputs / groups, ...]. The padding is cut from the output, and
    one that is negative adds cells to it."""
    _check(x, weights, slides, groups)
    channels = emit.env.same(
        x.shape[1], weights.shape[0], "the channels of the input and of the filter"
    )
    x = emit.move_axis(x, 1, -1)
    if groups == 1:
        weights = _permuted(emit, weights, (1, 0, *range(2, weights.rank)))
    else:
        x = emit.reshape(x, (*x.shape[:-1], channels))
        _, each, *size = weights.shape
        grouped = emit.reshape(weights, (groups, channels // groups, each, -1))
        swapped = emit.transpose(grouped, (0, 2, 1, 3))
        weights = emit.reshape(swapped, (groups * each, channels // groups, *size))
    if len(slides) == 3:
        y = _transposed_3d(emit, x, weights, bias, slides, groups)
    elif len(slides) == 2:
        y = _transposed_2d(emit, x, weights, bias, slides, like)
    else:
        x, weights = emit.unsqueeze(x, [1]), emit.unsqueeze(weights, [2])
        y = emit.without_axis(_transposed_2d(emit, x, weights, bias, [Slide(), *slides], like), 1)
    return emit.move_axis(y, -1, 1)


def pool(
    emit: Builder,
    kind: Literal["max", "average"],
    x: Value,
    slides: Sequence[Slide],
    like: Like | None = None,
) -> Value:
    """Over any number of axes. The padding is ignored: to count it, call `pad` first."""
    if x.rank != len(slides) + 2:
        raise OpError(f"a window of {len(slides)} axes does not fit the input {x.type}")
    x = emit.move_axis(x, 1, -1)
    if len(slides) == 2 and (border := _pool_border(x.shape[1:3], slides)):
        return emit.move_axis(_pool_2d(emit, kind, x, slides, border, like), -1, 1)
    for axis, slide in enumerate(slides, 1):  # both kinds can be taken one axis at a time
        x = _pool_axis(emit, kind, x, axis, slide, like if axis == len(slides) else None)
    return emit.move_axis(x, -1, 1)


def _check(x: Value, weights: Value, slides: Sequence[Slide], groups: int) -> None:
    if not x.rank == weights.rank == len(slides) + 2:
        raise OpError(f"the filter {weights.type} does not fit the input {x.type}")
    if not 1 <= len(slides) <= 3:
        raise UnsupportedError(f"a convolution has one to three axes, not {len(slides)}")
    if not dims.is_static(weights.shape):
        raise UnsupportedError(f"the filter's shape must be known, but it is {weights.type}")
    if groups < 1 or dims.static(weights.shape)[0] % groups:
        raise OpError(f"the filter {weights.type} cannot be split into {groups} groups")


def _pair(slides: Sequence[Slide], what: str) -> Pair:
    return getattr(slides[0], what), getattr(slides[1], what)


def _permuted(emit: Builder, weights: Value, order: Sequence[int]) -> Value:
    """A transpose that takes per-channel scales along."""
    scales = weights.type.quantization
    if scales is None or scales.axis is None:
        return emit.transpose(weights, order)
    moved = replace(scales, axis=order.index(scales.axis))
    stored = weights.need("a filter with a scale per channel")
    return emit.constant(stored.transpose(order), None, moved)


def _named(sizes: Shape, slides: Sequence[Slide]) -> Literal["SAME", "VALID"] | None:
    """VALID or SAME, if that padding places the windows where the slides do."""

    def placed(slide: Slide, dim: Dim) -> tuple[Dim, Dim]:
        return slide.before, (dim + slide.before + slide.after - slide.span) // slide.stride

    pairs = list(zip(slides, sizes, strict=True))
    if all(placed(s, n) == placed(s.padded(0, 0), n) for s, n in pairs):
        return "VALID"
    if all(placed(s, n) == placed(s.same(n), n) for s, n in pairs):
        return "SAME"
    return None


def _explicit(slides: Sequence[Slide]) -> Padding | None:
    amounts = [*slides[0].margins, *slides[1].margins]
    top, bottom, left, right = dims.static(amounts)
    return (top, bottom, left, right) if dims.is_static(amounts) else None


def _bordered(emit: Builder, x: Value, slides: Sequence[Slide]) -> tuple[Value, Padding]:
    """A 2-D op's input and padding. A padding that depends on the shape is an op of its own."""
    if border := _named(x.shape[1:3], slides) or _explicit(slides):
        return x, border
    return pad(emit, x, 1, [slide.margins for slide in slides]), "VALID"


def _convolve_3d(
    emit: Builder,
    x: Value,
    weights: Value,
    bias: Value | None,
    slides: Sequence[Slide],
    groups: int,
) -> Value:
    if (border := _named(x.shape[1:4], slides)) is None:
        x, border = pad(emit, x, 1, [slide.margins for slide in slides]), "VALID"
    op = convolutions.Conv3D(
        stride=(*_pair(slides, "stride"), slides[2].stride),
        dilation=(*_pair(slides, "dilation"), slides[2].dilation),
        padding=border,
    )
    weights = emit.transpose(weights, (2, 3, 4, 1, 0))
    if groups == 1:
        return emit(op, x, weights, bias)
    if groups > _MOST_3D_GROUPS:
        raise UnsupportedError(f"a 3-D convolution has at most {_MOST_3D_GROUPS:,} groups")
    parts = (emit.several(Split(count=groups), t, 4, like=[t.type] * groups) for t in (x, weights))
    y = emit.concat([emit(op, *pair) for pair in zip(*parts, strict=True)], -1)
    return y + bias if bias else y


def _transposed_2d(
    emit: Builder,
    x: Value,
    weights: Value,
    bias: Value | None,
    slides: Sequence[Slide],
    like: Like | None,
) -> Value:
    weights = _permuted(emit, weights, (0, 2, 3, 1))
    op = convolutions.TransposeConv(
        stride=_pair(slides, "stride"), dilation=_pair(slides, "dilation")
    )
    sizes = [slide.spread(n) for slide, n in zip(slides, x.shape[1:3], strict=True)]

    def is_padding(slide: Slide) -> bool:
        """The op itself adds cells only at the end, and fewer than a stride."""
        return (
            dims.is_static(slide.margins)
            and dims.never_negative(slide.before)
            and dims.never_negative(slide.after + slide.stride - 1)
        )

    if not all(map(is_padding, slides)):
        y = _cut(emit, emit(op, x, weights, like=like), [slide.margins for slide in slides])
        return y + bias if bias else y
    inner = [slide.padded(slide.before, dims.maximum(slide.after, 0)) for slide in slides]
    border = _named(tuple(sizes), inner) or _explicit(inner)
    assert border
    shape = [x.shape[0], *sizes, weights.shape[0]]
    return emit(replace(op, padding=border), x, weights, bias, shape, like=like)


def _transposed_3d(
    emit: Builder,
    x: Value,
    weights: Value,
    bias: Value | None,
    slides: Sequence[Slide],
    groups: int,
) -> Value:
    """An ordinary convolution, by the mirrored filter, of the input with zeros put between."""
    for axis, slide in enumerate(slides, 1):
        shape = list(x.shape)
        shape[axis] *= slide.stride
        spaced = pad(emit, emit.unsqueeze(x, [axis + 1]), axis + 1, [(0, slide.stride - 1)])
        x = emit.reshape(spaced, shape)
    x = _cut(emit, x, [(s.before + 1 - s.span, s.after + s.stride - s.span) for s in slides])
    plain = [Slide(slide.size, 1, slide.dilation) for slide in slides]
    return _convolve_3d(emit, x, emit(Reverse(), weights, [2, 3, 4]), bias, plain, groups)


def _cut(emit: Builder, x: Value, margins: Sequence[Margins]) -> Value:
    """Takes cells off the axes from 1 on, or adds zeros for a negative amount."""
    sizes = [n - a - b for n, (a, b) in zip(x.shape[1:], margins, strict=False)]
    if any(isinstance(dim, int) and dim < 0 for dim in sizes):
        raise OpError("the padding is larger than the output")
    x = pad(emit, x, 1, [(dims.maximum(-a, 0), dims.maximum(-b, 0)) for a, b in margins])
    for axis, ((before, _), dim) in enumerate(zip(margins, sizes, strict=True), 1):
        start = dims.maximum(before, 0)
        x = emit.slice(x, axis, start, start + dim)
    return x


def _pool_border(sizes: Shape, slides: Sequence[Slide]) -> Padding | None:
    """The padding with which a 2-D pooling op places these windows, or None if none does."""
    if any(slide.span != slide.size for slide in slides):
        return None
    return _named(sizes, slides) or _explicit(slides)


def _pool_2d(
    emit: Builder, kind: str, x: Value, slides: Sequence[Slide], border: Padding, like: Like | None
) -> Value:
    op = pooling.MaxPool2D if kind == "max" else pooling.AveragePool2D
    size, stride = _pair(slides, "size"), _pair(slides, "stride")
    return emit(op(size=size, stride=stride, padding=border), x, like=like)


def _pool_axis(
    emit: Builder, kind: str, x: Value, axis: int, slide: Slide, like: Like | None
) -> Value:
    before, dim, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if border := _pool_border((dim, 1), [slide, Slide()]):
        image = emit.reshape(x, (dims.product(before), dim, dims.product(after[:-1]), after[-1]))
        y = _pool_2d(emit, kind, image, [slide, Slide()], border, like)
        return emit.reshape(y, (*before, y.shape[1], *after))
    if kind == "max":
        cells = windows(emit, x, axis, slide, -np.inf)
        return emit(reduction.ReduceMax(), cells, [axis + 1], like=like)
    ones = emit.broadcast(x.like(1), (dim,))
    counts = emit(reduction.Sum(), windows(emit, ones, 0, slide), [1])
    sums = emit(reduction.Sum(), windows(emit, x, axis, slide), [axis + 1])
    return sums / emit.unsqueeze(counts, range(1, len(after) + 1))
