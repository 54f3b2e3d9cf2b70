"""A window that slides along one axis of a tensor, and the padding around it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from delegate.errors import OpError, UnsupportedError
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.dims import Dim
from delegate.ops import indexing, padding

Margins = tuple[Dim, Dim]


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis, and the cells that are added before and after that."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0

    def __post_init__(self) -> None:
        for what in ("size", "stride", "dilation"):
            if not isinstance(value := getattr(self, what), int):
                raise UnsupportedError(f"the window's {what} must be known, but it is {value}")
            if not 0 < value < 2**31:
                raise OpError(f"the window's {what} must be positive, but is {value}")

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def margins(self) -> Margins:
        return self.before, self.after

    def padded(self, before: Dim, after: Dim) -> "Slide":
        return replace(self, before=before, after=after)

    def same(self, dim: Dim, *, extra_first: bool = False) -> "Slide":
        """With the padding that gives ceil(dim / stride) windows."""
        covered = (dim - 1) // self.stride * self.stride + self.span
        total = covered - dim
        if self.span == 1:
            total = 0
        elif self.span < self.stride:
            total = dims.maximum(total, 0)
        less, more = total // 2, total - total // 2
        return self.padded(more, less) if extra_first else self.padded(less, more)

    def count(self, dim: Dim) -> Dim:
        """How many windows fit."""
        count = (dim + self.before + self.after - self.span) // self.stride + 1
        if isinstance(count, int) and count < 0:
            raise OpError(f"a window of {self.span} does not fit a dim of {dim}")
        return count

    def spread(self, dim: Dim) -> Dim:
        """The dim that a transposed convolution gives."""
        return (dim - 1) * self.stride + self.span - self.before - self.after


def pad(
    emit: Builder, x: Value, first_axis: int, margins: Sequence[Margins], value: float = 0
) -> Value:
    """Pads the axes from `first_axis` on, for as many as there are margins."""
    amounts = [0] * 2 * first_axis + [amount for pair in margins for amount in pair]
    if all(amount == 0 for amount in amounts):
        return x
    amounts += [0] * (2 * x.rank - len(amounts))
    table = emit.reshape(emit.ints(amounts), (x.rank, 2))
    if value == 0:
        return emit(padding.Pad(), x, table)
    return emit(padding.PadV2(), x, table, x.like(value))


def windows(emit: Builder, x: Value, axis: int, slide: Slide, fill: float = 0) -> Value:
    """Replaces an axis with two: the windows along it, and the cells of each."""
    starts = emit.counting(slide.count(x.shape[axis])) * slide.stride
    cells = emit.unsqueeze(starts, [1]) + emit.counting(slide.size) * slide.dilation
    return emit(indexing.Gather(axis=axis), pad(emit, x, axis, [slide.margins], fill), cells)
