"""What follows a sum of products, as passes over its rows that stay in cache."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from delegate.ir.tensors import Array
from delegate.kernels.clamp import Bounds, clamp, clamp_numbers
from delegate.kernels.context import BindContext

RowWriter: TypeAlias = Callable[[Array, Array], None]
"""Records the calls that turn some rows of sums into those rows of output. The sums are lost.

Both arrays are contiguous, end in the channel axis, and may be the same array."""
Epilogue: TypeAlias = Callable[[BindContext], RowWriter]
"""A prepared epilogue. Calling it binds it, once per operation."""
Pass: TypeAlias = tuple[Callable[..., Any], Array | None]
"""A ufunc that is applied in place, and its second argument for each channel if it takes one."""

# NumPy is twice as fast on equal flat arrays as when it broadcasts a short row, so per-channel
# constants are tiled. A small output gets tiles as long as its chunks. A large one would push those
# out of the cache between runs, so it gets short tiles, which are broadcast along longer chunks.
_SMALL_OUTPUT, _LONG_TILE, _SHORT_TILE = 40_000, 2**14, 2**12
_CHUNK_BYTES = 2**18


def add_bias(bias: Array | None, bounds: Bounds) -> Epilogue:
    """The epilogue of a float op."""
    return in_float32([] if bias is None else [(np.add, bias.astype(np.float32))], bounds)


def in_float32(passes: Sequence[Pass], bounds: Bounds, *, integers: bool = False) -> Epilogue:
    limit = clamp_numbers if integers else clamp

    def bind(ctx: BindContext) -> RowWriter:
        tiles = _Tiles(ctx.output(), passes, 4)

        def emit(sums: Array, out: Array) -> None:
            for part, target in tiles.chunks(sums, out):
                tiles.record(ctx, part)
                limit(ctx, part, bounds, target)

        return emit

    return bind


def in_float64(passes: Sequence[Pass], bounds: Bounds) -> Epilogue:
    def bind(ctx: BindContext) -> RowWriter:
        tiles, wide = _Tiles(ctx.output(), passes, 8), wide_scratch(ctx)

        def emit(sums: Array, out: Array) -> None:
            for part, target in tiles.chunks(sums, out):
                work = wide[: part.size]
                ctx.call(work.__setitem__, ..., part)
                tiles.record(ctx, work)
                ctx.call(target.__setitem__, ..., work)
                clamp(ctx, target, bounds, target)

        return emit

    return bind


def by_rule(rule: Callable[[Array], Array], bounds: Bounds) -> Epilogue:
    """Any integer rule, applied to the sums as int64."""

    def run(sums: Array, out: Array) -> None:
        out[...] = np.clip(rule(sums.astype(np.int64)), *bounds)

    return lambda ctx: lambda sums, out: ctx.call(run, sums, out)


def wide_scratch(ctx: BindContext) -> Array:
    """Room for one chunk in float64."""
    out = ctx.output()
    return ctx.scratch(min(out.size, max(_CHUNK_BYTES // 8, out.shape[-1])), np.float64)


class _Tiles:
    """Passes whose per-channel constants are repeated to suit the chunks of `out`."""

    def __init__(self, out: Array, passes: Sequence[Pass], itemsize: int) -> None:
        is_small = out.size <= _SMALL_OUTPUT
        channels = out.shape[-1]
        chunk_elements = _LONG_TILE if is_small else _CHUNK_BYTES // itemsize
        self._most = max(chunk_elements // channels, 1)
        rows = evenly(out.size // channels, self._most)
        tile_rows = rows if is_small else min(rows, max(_SHORT_TILE // channels, 1))
        self._passes = [
            (ufunc, None if constant is None else _tiled(constant, tile_rows))
            for ufunc, constant in passes
        ]

    def chunks(self, sums: Array, out: Array) -> Iterator[tuple[Array, Array]]:
        flat_sums, flat_out, channels = sums.reshape(-1), out.reshape(-1), out.shape[-1]
        length = evenly(out.size // channels, self._most) * channels
        for start in range(0, out.size, length):
            target = flat_out[start : start + length]
            yield target if sums is out else flat_sums[start : start + length], target

    def record(self, ctx: BindContext, chunk: Array) -> None:
        for function, tile in self._passes:
            if tile is None or not tile.ndim:
                ctx.call(function, chunk, *([] if tile is None else [tile]), chunk)
                continue
            whole, rest = np.split(chunk, [chunk.size - chunk.size % tile.size])
            if whole.size:
                rows = whole.reshape(-1, tile.size) if whole.size > tile.size else whole
                ctx.call(function, rows, tile, rows)
            if rest.size:
                ctx.call(function, rest, tile[: rest.size], rest)


def evenly(count: int, most: int) -> int:
    """The part size that cuts `count` into the fewest nearly equal parts of at most `most`."""
    return math.ceil(count / math.ceil(count / most))


def _tiled(constant: Array, rows: int) -> Array:
    return np.asarray(constant[0]) if (constant == constant[0]).all() else np.tile(constant, rows)
