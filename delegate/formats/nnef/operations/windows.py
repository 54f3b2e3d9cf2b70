"""The attributes that say how a window slides, and what lies past the border."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from delegate.errors import OpError
from delegate.formats.nnef.operations.movement import bordered, need_border
from delegate.formats.nnef.operations.registry import need_length
from delegate.formats.slides import Slide
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape


@dataclass(frozen=True)
class NnefWindow:
    """An empty list is the default: ones, or the padding that gives ceil(dim / stride) cells."""

    border: str = "constant"
    padding: Sequence[Sequence[int]] = ()
    stride: Sequence[int] = ()
    dilation: Sequence[int] = ()

    def slides(self, sizes: Shape, size: Sequence[Dim]) -> list[Slide]:
        need_border(self.border)
        rank = len(sizes)
        stride, dilation = self.stride or [1] * rank, self.dilation or [1] * rank
        for what, values in (("the size", size), ("the stride", stride), ("dilation", dilation)):
            need_length(what, values, rank)
        slides = list(map(Slide, dims.static(size), stride, dilation))
        if not self.padding:
            return list(map(Slide.same, slides, sizes))
        need_length("the padding", self.padding, rank)
        return [slide.padded(*pair) for slide, pair in zip(slides, self.padding, strict=True)]

    def forward(
        self,
        emit: Builder,
        x: Value,
        size: Sequence[Dim],
        *,
        natural: Sequence[str],
        fill: float = 0,
    ) -> tuple[Value, list[Slide]]:
        """Slides over the last axes. Returns `x` with any border, and the slides to apply to it.

        `natural` lists the borders that the caller's op makes with its own padding. Any other is
        added to `x` here.
        """
        first = x.rank - len(size)
        slides = self.slides(x.shape[first:], size)
        for slide, dim in zip(slides, x.shape[first:], strict=True):
            if slide.count(dim) == 0:
                raise OpError(f"a window of {slide.span} does not fit a dim of {dim}")
        remaining = []
        added: list[tuple[Dim, Dim]] = [(0, 0)] * first
        for slide in slides:
            if self.border in natural:
                rest = slide.padded(_not_negative(slide.before), _not_negative(slide.after))
            else:
                rest = slide.padded(0, 0)
            remaining.append(rest)
            added.append((slide.before - rest.before, slide.after - rest.after))
        return bordered(emit, x, added, self.border, fill), remaining

    def backward(
        self, emit: Builder, x: Value, size: Sequence[Dim], output_shape: Sequence[int]
    ) -> list[Slide]:
        """For a transposed op: the slides over its output's last axes that give the dims of `x`."""
        first = x.rank - len(size)
        sizes = x.shape[first:]
        slides = self.slides(sizes, size)
        if output_shape:
            need_length("output_shape", output_shape, x.rank)
        wanted: Shape = tuple(output_shape[first:]) or tuple(
            slide.spread(n) if self.padding else n * slide.stride
            for slide, n in zip(slides, sizes, strict=True)
        )
        exact = []
        for slide, given, made in zip(self.slides(wanted, size), sizes, wanted, strict=True):
            if isinstance(made, int) and made < 1:
                raise OpError(f"the output would have a dim of {made}")
            emit.env.same(
                slide.count(made), given, f"the windows in an output dim of {made} and the input"
            )
            exact.append(slide.padded(slide.before, slide.after + slide.spread(given) - made))
        return exact

    def extended(
        self, emit: Builder, x: Value, slides: Sequence[Slide]
    ) -> tuple[Value, Sequence[Slide]]:
        """For a transposed op: `x` with the cells past its border that reach the output."""
        if self.border in ("constant", "ignore"):
            return x, slides
        reach = [[dims.maximum((s.span - 1 - n) // s.stride, 0) for n in s.margins] for s in slides]
        wider = [
            s.padded(s.before + before * s.stride, s.after + after * s.stride)
            for s, (before, after) in zip(slides, reach, strict=True)
        ]
        return bordered(emit, x, [[0, 0]] * (x.rank - len(slides)) + reach, self.border), wider


def along(emit: Builder, x: Value, axis: int, change: Callable[[Value], Value]) -> Value:
    """Applies an op on images to one axis: `x` is reshaped so that the axis is their height."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    y = change(emit.reshape(x, (dims.product(before), 1, x.shape[axis], dims.product(after))))
    return emit.reshape(y, (*before, y.shape[2], *after))


def _not_negative(count: Dim) -> Dim:
    return max(count, 0) if isinstance(count, int) else count  # only auto padding is symbolic
