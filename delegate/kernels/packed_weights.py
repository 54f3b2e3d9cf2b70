"""Constant weights, laid out and cut into the products that BLAS computes fastest."""

from functools import cache, cached_property

import numpy as np
from threadpoolctl import threadpool_info

from delegate.ir.tensors import Array
from delegate.kernels.context import BindContext
from delegate.kernels.epilogue import evenly
from delegate.kernels.working import allocate

# Up to this many multiply-adds, OpenBLAS's AVX-512 kernels work straight on their operands. A
# larger product is first copied into blocks, which takes a layer 10 to 50% longer.
_DIRECT = 10**6
_DIRECT_KERNELS = {"SkylakeX", "Cooperlake", "SapphireRapids"}
_FEWEST_ROWS = 16
_WIDTHS = (64, 32)
_MOST_COPIED = 2**19


@cache
def _small_products_are_direct() -> bool:
    """Other kernels copy the weights for every product, so cutting one up would cost a tenth."""
    return any(blas.get("architecture") in _DIRECT_KERNELS for blas in threadpool_info())


class PackedWeights:
    """`weights` are [outputs, depth]. Small ones are stored transposed; large ones are not copied.

    With `narrow`, for layers with many rows, the outputs are cut into panels that stay in cache.
    """

    def __init__(self, weights: Array, *, narrow: bool = False) -> None:
        self.channels, self.depth = weights.shape
        self.dtype = weights.dtype
        self._packed = weights.T[np.newaxis]
        self._rows = 0
        most_copied = 2 * _MOST_COPIED if narrow else _MOST_COPIED
        if 0 < weights.size <= most_copied:
            direct = _DIRECT if _small_products_are_direct() else 0
            widths = [
                width
                for width in _WIDTHS
                if narrow and self.channels % width == 0 and width * self.depth <= direct // 32
            ]
            width = max(widths, default=self.channels)
            if widths or weights.size <= _MOST_COPIED:
                self._packed = aligned(weights.reshape(-1, width, self.depth).mT)
                self._rows = direct // (width * self.depth)

    @cached_property
    def matrix(self) -> Array:
        """[depth, outputs]"""
        return self._packed.swapaxes(0, 1).reshape(self.depth, self.channels)

    def multiply(self, ctx: BindContext, x: Array, out: Array) -> None:
        """Records `out = x @ matrix`, for contiguous arrays of [rows, depth or outputs]."""
        count, _, width = self._packed.shape
        rows = evenly(len(x), self._rows) if self._rows >= _FEWEST_ROWS else len(x)
        if rows == len(x) and count == 1:
            ctx.call(np.matmul, x, self._packed[0], out)
            return
        whole = len(x) // rows * rows
        for part, height in ((slice(whole), rows), (slice(whole, None), len(x) - whole)):
            if height:
                left = x[part].reshape(-1, 1, height, self.depth)
                result = out[part].reshape(-1, height, count, width, copy=False).swapaxes(1, 2)
                ctx.call(np.matmul, left, self._packed, result)


def aligned(values: Array) -> Array:
    """Contiguous. If that takes a copy, it starts on a cache line, so that no load spans two."""
    if values.flags.c_contiguous:
        return values
    copy = allocate(values.nbytes).view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy
