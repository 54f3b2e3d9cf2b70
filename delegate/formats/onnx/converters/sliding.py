"""Convolution and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from delegate.errors import OpError, UnsupportedError
from delegate.formats import channels_first
from delegate.formats.onnx.registry import converts
from delegate.formats.slides import Slide, pad, windows
from delegate.graph.builder import FAR, Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.ops import elementwise, indexing, logic, reduction, shapes, unary
from delegate.text import quoted

Ints = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """The attributes that all ops with a window share."""

    kernel_shape: Ints = ()
    strides: Ints = ()
    dilations: Ints = ()
    pads: Ints = ()
    auto_pad: str = "NOTSET"
    ceil_mode: int = 0

    @property
    def is_same(self) -> bool:
        return self.auto_pad in ("SAME_UPPER", "SAME_LOWER")

    def written(self, size: Shape) -> list[Slide]:
        """The slides for a filter of this size, with the padding that `pads` gives."""
        if not self.is_same and self.auto_pad not in ("NOTSET", "VALID", ""):
            raise UnsupportedError(f"the auto_pad {quoted(self.auto_pad)} is not supported")
        if not dims.is_static(size):
            raise UnsupportedError("the filter's shape must be known")
        rank = len(size)
        strides, dilations = (given or (1,) * rank for given in (self.strides, self.dilations))
        pads = self.pads if self.pads and self.auto_pad != "VALID" else (0,) * 2 * rank
        if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank):
            raise OpError(f"the strides, dilations and pads must be for {rank} axes")
        if self.kernel_shape not in ((), size):
            raise OpError(f"the kernel_shape is {self.kernel_shape}, but the filter's is {size}")
        if not all(0 <= amount <= FAR for amount in pads):
            raise OpError(f"the pads {pads} are negative or too large")
        return list(map(Slide, dims.static(size), strides, dilations, pads[:rank], pads[rank:]))

    def slides(self, x: Value, size: Shape) -> list[Slide]:
        """The slides over `x`, with the padding that `auto_pad` asks for."""
        if x.rank != len(size) + 2:
            raise OpError(f"a window of {len(size)} axes does not fit the input {x.type}")
        lower = self.auto_pad == "SAME_LOWER"
        return [
            slide.same(dim, extra_first=lower) if self.is_same else slide
            for slide, dim in zip(self.written(size), x.shape[2:], strict=True)
        ]

    def overhangs(self, x: Value) -> list[Dim]:
        """How far `ceil_mode` lets the last window pass the padding. It must start before that."""

        def overhang(slide: Slide, dim: Dim) -> Dim:
            if not self.ceil_mode or self.is_same:
                return 0
            room = dims.minimum(slide.stride, slide.span - slide.after) - 1
            most = dims.maximum(room, 0)
            if not isinstance(dim, int):
                return most
            last = (slide.padded(slide.before, slide.after + most).count(dim) - 1) * slide.stride
            return dims.maximum(last + slide.span - dim - slide.before - slide.after, 0)

        return list(map(overhang, self.slides(x, self.kernel_shape), x.shape[2:]))

    def pooling(self, x: Value) -> list[Slide]:
        """The slides of a pool, with the overhang of `ceil_mode` as more padding."""
        pairs = zip(self.slides(x, self.kernel_shape), self.overhangs(x), strict=True)
        return [slide.padded(slide.before, slide.after + more) for slide, more in pairs]


@converts("Conv")
def conv(
    emit: Builder, x: Value, w: Value, b: Value | None = None, *, group: int = 1, **window: Any
) -> Value:
    return channels_first.convolve(emit, x, w, b, Geometry(**window).slides(x, w.shape[2:]), group)


@converts("ConvTranspose")
def conv_transpose(
    emit: Builder,
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    **window: Any,
) -> Value:
    """Before opset 11 the standard swaps SAME_UPPER and SAME_LOWER. Runtimes do not, nor do we."""
    geometry = Geometry(**window)
    slides = []
    written = geometry.written(w.shape[2:])
    rank = len(written)
    for slide, dim, extra, wanted in zip(
        written,
        x.shape[2:],
        output_padding or (0,) * rank,
        output_shape[-rank:] or (None,) * rank,
        strict=True,
    ):
        before, after = slide.margins
        if wanted is not None or geometry.is_same:
            target = dim * slide.stride if wanted is None else wanted
            total = slide.padded(0, -extra).spread(dim) - target
            cut = dims.maximum(total, 0)
            before = cut // 2 if geometry.auto_pad == "SAME_UPPER" else cut - cut // 2
            after = total - before
        slides.append(slide.padded(before, after - extra))
    return channels_first.convolve_transposed(emit, x, w, b, slides, group)


@converts("MaxPool")
def max_pool(
    emit: Builder, x: Value, *, outputs: int, storage_order: int = 0, **window: Any
) -> list[Value]:
    slides = Geometry(**window).pooling(x)
    real = emit.cast(x, np.float32) if x.dtype.itemsize == 1 else x
    y = emit.cast(channels_first.pool(emit, "max", real, slides), x.dtype)
    if outputs == 1:
        return [y]
    size = dims.product(x.shape)
    places = _first_maxima(emit, real, emit.reshape(emit.counting(size), x.shape), slides)
    if storage_order:
        table = emit.reshape(emit.counting(size), (*x.shape[:2], *x.shape[:1:-1]))
        table = emit.transpose(table, (0, 1, *range(x.rank - 1, 1, -1)))
        places = emit(indexing.Gather(), emit.reshape(table, (size,)), places)
    return [y, emit.cast(places, np.int64)]


def _first_maxima(emit: Builder, x: Value, places: Value, slides: Sequence[Slide]) -> Value:
    """The lowest of the `places` at which each window has its maximum."""
    for axis, slide in enumerate(slides, 2):
        cells = windows(emit, x, axis, slide, -np.inf)
        x = emit(reduction.ReduceMax(), cells, [axis + 1])
        lower = emit(logic.Less(), cells, emit.unsqueeze(x, [axis + 1]))
        places = emit(logic.SelectV2(), lower, FAR, windows(emit, places, axis, slide, FAR))
        places = emit(reduction.ReduceMin(), places, [axis + 1])
    return places


@converts("AveragePool")
def average_pool(emit: Builder, x: Value, *, count_include_pad: int = 0, **window: Any) -> Value:
    """ONNX's reference counts the cells that `ceil_mode` adds as padding, but ONNX Runtime and
    PyTorch do not. We follow the standard's own cases for dilated windows, and otherwise those."""
    geometry = Geometry(**window)
    slides = geometry.pooling(x)
    if not count_include_pad:
        return channels_first.pool(emit, "average", x, slides)
    is_dilated = any(slide.span > slide.size for slide in slides)
    uncounted = [0] * len(slides) if is_dilated else geometry.overhangs(x)
    pairs = list(zip(slides, uncounted, strict=True))
    x = pad(emit, x, 2, [(slide.before, slide.after - more) for slide, more in pairs])
    return channels_first.pool(emit, "average", x, [slide.padded(0, more) for slide, more in pairs])


@converts("LpPool")
def lp_pool(emit: Builder, x: Value, *, p: int = 2, **window: Any) -> Value:
    slides = Geometry(**window).pooling(x)
    powers = pad(emit, _power(emit, x, p), 2, [slide.margins for slide in slides])
    means = channels_first.pool(emit, "average", powers, [slide.padded(0, 0) for slide in slides])
    return _root(emit, means * float(np.prod([slide.size for slide in slides], dtype=float)), p)


@converts("GlobalAveragePool")
def global_average_pool(emit: Builder, x: Value) -> Value:
    return _globally(emit, reduction.Mean, x)


@converts("GlobalMaxPool")
def global_max_pool(emit: Builder, x: Value) -> Value:
    return _globally(emit, reduction.ReduceMax, x)


@converts("GlobalLpPool")
def global_lp_pool(emit: Builder, x: Value, *, p: int = 2) -> Value:
    return _root(emit, _globally(emit, reduction.Sum, _power(emit, x, p)), p)


def _globally(emit: Builder, op: type[reduction.Reduction], x: Value) -> Value:
    """With the channels last, since that is how devices take a reduction over an image."""
    if x.rank == 2:
        return x
    y = emit(op(keep_dims=True), emit.move_axis(x, 1, -1), list(range(1, x.rank - 1)))
    return emit.move_axis(y, -1, 1)


def _power(emit: Builder, x: Value, p: int) -> Value:
    return x * x if p == 2 else emit(elementwise.Pow(), emit(unary.Abs(), x), x.like(p))


def _root(emit: Builder, x: Value, p: int) -> Value:
    return emit(unary.Sqrt(), x) if p == 2 else emit(elementwise.Pow(), x, x.like(1 / p))


@converts("MaxUnpool")
def max_unpool(
    emit: Builder, x: Value, places: Value, output_shape: Value | None = None, **window: Any
) -> Value:
    geometry = Geometry(**window)
    slides = geometry.slides(x, geometry.kernel_shape)
    emit.env.same_shape(x.shape, places.shape, "the shapes of the values and the indices")
    values, listed = (emit.reshape(t, (dims.product(x.shape),)) for t in (x, places))
    shape = output_shape or emit.ints([*x.shape[:2], *map(Slide.spread, slides, x.shape[2:])])
    sizes = shape.values
    size = (
        [dims.product(sizes)] if sizes else emit(reduction.ReduceProd(keep_dims=True), shape, [0])
    )
    flat = emit(indexing.SparseToDense(), values, listed, size, x.like(0))
    return emit(shapes.Reshape(), flat, shape)
