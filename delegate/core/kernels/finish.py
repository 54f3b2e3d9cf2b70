"""What follows a sum of products, as passes over its rows that stay in cache."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from delegate.core.kernels.clamp import Bounds, clamp, clamp_numbers
from delegate.core.kernels.site import Site
from delegate.core.tensors import Array

Emit: TypeAlias = Callable[[Array, Array], None]
"""Records the calls that turn some rows of sums into those rows of output. The sums are lost.

Both arrays are contiguous, end in the channel axis, and may be the same array."""
Finish: TypeAlias = Callable[[Site], Emit]
"""A prepared finish. Calling it binds it, once per operation."""
Pass: TypeAlias = tuple[Callable[..., Any], Array | None]
"""A ufunc that is applied in place, and its second argument for each channel if it takes one."""

# NumPy is twice as fast on equal flat arrays as when it broadcasts a short row, so per-channel
# constants are tiled, and the work is done in chunks of that length. A longer chunk saves calls,
# but its tiles come cold from memory in every run, so only a large output repays them.
_CHUNK, _LONG_CHUNK, _LARGE = 2**14, 2**15, 2**17


def add_bias(bias: Array | None, bounds: Bounds) -> Finish:
    """The finish of a float op."""
    return in_float32([] if bias is None else [(np.add, bias.astype(np.float32))], bounds)


def in_float32(passes: Sequence[Pass], bounds: Bounds, *, integers: bool = False) -> Finish:
    limit = clamp_numbers if integers else clamp

    def bind(site: Site) -> Emit:
        tiles = _Tiles(site.output(), passes)

        def emit(sums: Array, out: Array) -> None:
            for part, target, tiled in tiles.chunks(sums, out):
                _record(site, tiled, part)
                limit(site, part, bounds, target)

        return emit

    return bind


def in_float64(passes: Sequence[Pass], bounds: Bounds) -> Finish:
    def bind(site: Site) -> Emit:
        tiles, wide = _Tiles(site.output(), passes), wide_scratch(site)

        def emit(sums: Array, out: Array) -> None:
            for part, target, tiled in tiles.chunks(sums, out):
                work = wide[: part.size]
                site.call(work.__setitem__, ..., part)
                _record(site, tiled, work)
                site.call(target.__setitem__, ..., work)
                clamp(site, target, bounds, target)

        return emit

    return bind


def by_rule(rule: Callable[[Array], Array], bounds: Bounds) -> Finish:
    """Any integer rule, applied to the sums as int64."""

    def run(sums: Array, out: Array) -> None:
        out[...] = np.clip(rule(sums.astype(np.int64)), *bounds)

    return lambda site: lambda sums, out: site.call(run, sums, out)


def wide_scratch(site: Site) -> Array:
    """Room for one chunk in float64."""
    out = site.output()
    return site.scratch(min(out.size, max(_LONG_CHUNK, out.shape[-1])), np.float64)


def _record(site: Site, passes: Sequence[Pass], work: Array) -> None:
    for function, constant in passes:
        site.call(function, work, *([] if constant is None else [constant]), work)


class _Tiles:
    """Per-channel constants, repeated to the length of one chunk of `out`."""

    def __init__(self, out: Array, passes: Sequence[Pass]) -> None:
        channels = out.shape[-1]
        most = max((_LONG_CHUNK if out.size > _LARGE else _CHUNK) // channels, 1)
        rows = math.ceil(out.size / channels / math.ceil(out.size / channels / most))
        self._length = rows * channels
        self._passes = [(f, c if c is None else _tiled(c, rows)) for f, c in passes]

    def chunks(self, sums: Array, out: Array) -> Iterator[tuple[Array, Array, list[Pass]]]:
        flat_sums, flat_out = sums.reshape(-1), out.reshape(-1)
        for start in range(0, out.size, self._length):
            target = flat_out[start : start + self._length]
            part = target if sums is out else flat_sums[start : start + self._length]
            passes = [
                (f, c[: part.size] if c is not None and c.ndim else c) for f, c in self._passes
            ]
            yield part, target, passes


def _tiled(constant: Array, rows: int) -> Array:
    return np.asarray(constant[0]) if (constant == constant[0]).all() else np.tile(constant, rows)
