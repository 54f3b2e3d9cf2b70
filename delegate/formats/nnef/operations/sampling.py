"""Up- and down-sampling of the axes after the batch and the channels, by whole factors."""

from collections.abc import Sequence
from functools import partial

from delegate.errors import OpError
from delegate.formats.nnef.operations.movement import bordered, need_border
from delegate.formats.nnef.operations.pooling import avg_pool
from delegate.formats.nnef.operations.registry import need_positive, operation
from delegate.formats.nnef.operations.windows import along
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ops.resize import Resize, ResizeBilinear, ResizeNearestNeighbor

Ints = Sequence[int]

_METHODS = {
    "symmetric": ResizeBilinear(half_pixel_centers=True),
    "asymmetric": ResizeBilinear(),
    "aligned": ResizeBilinear(align_corners=True),
}


@operation("nearest_downsample")
def nearest_downsample(emit: Builder, x: Value, *, factor: Ints) -> Value:
    _need_divisors(emit, x, factor)
    for axis, step in enumerate(factor, 2):
        x = emit.slice(x, axis, step=step)
    return x


@operation("area_downsample")
def area_downsample(emit: Builder, x: Value, *, factor: Ints) -> Value:
    _need_divisors(emit, x, factor)
    size = [1, 1, *factor]
    return avg_pool(emit, x, size=size, stride=size, padding=[(0, 0)] * x.rank)


@operation("nearest_upsample")
def nearest_upsample(emit: Builder, x: Value, *, factor: Ints) -> Value:
    need_positive("the factor", factor, x.rank - 2)
    # A cell's centre is never on a boundary, where rounding could pick the wrong side.
    return _enlarged(emit, ResizeNearestNeighbor(half_pixel_centers=True), factor, x)


@operation("multilinear_upsample")
def multilinear_upsample(
    emit: Builder, x: Value, *, factor: Ints, method: str, border: str
) -> Value:
    need_positive("the factor", factor, x.rank - 2)
    need_border(border)
    if method not in _METHODS:
        raise OpError(f"the method {method!a} is not one of {', '.join(_METHODS)}")
    if border in ("replicate", "reflect-even", "ignore") or method == "aligned":
        return _enlarged(emit, _METHODS[method], factor, x)
    x = bordered(emit, x, [(0, 0)] * 2 + [(int(f > 1),) * 2 for f in factor], border)
    y = _enlarged(emit, _METHODS[method], factor, x)
    return bordered(emit, y, [(0, 0)] * 2 + [(-f * (f > 1),) * 2 for f in factor], "constant")


def _enlarged(emit: Builder, op: Resize, factor: Ints, x: Value) -> Value:
    if len(factor) == 2:
        size = [dim * times for dim, times in zip(x.shape[2:], factor, strict=True)]
        return emit.move_axis(emit(op, emit.move_axis(x, 1, -1), size), -1, 1)
    for axis, times in enumerate(factor, 2):
        x = along(emit, x, axis, partial(_enlarged, emit, op, (times, 1)))
    return x


def _need_divisors(emit: Builder, x: Value, factor: Ints) -> None:
    need_positive("the factor", factor, x.rank - 2)
    for dim, step in zip(x.shape[2:], factor, strict=True):
        emit.env.same(dim // step * step, dim, f"a multiple of {step} and the dim")
