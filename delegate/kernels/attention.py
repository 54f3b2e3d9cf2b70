"""Scaled dot-product attention in float32, with its scores in the arena."""

import numpy as np

from delegate.ir.tensors import Array
from delegate.kernels.context import BindContext, Kernel
from delegate.kernels.fused.rescaling import flat


def in_float(scale: float, transposed_keys: bool, *, has_a_mask: bool) -> Kernel:
    def bind(ctx: BindContext) -> None:
        queries, keys, values = map(ctx.input, range(3))
        keys = keys if transposed_keys else keys.swapaxes(-1, -2)
        mask, out = ctx.input(3) if has_a_mask else None, ctx.output()
        batches = [x.shape[:-2] for x in (queries, keys, mask) if x is not None]
        rows, length = (*np.broadcast_shapes(*batches), queries.shape[-2]), keys.shape[-1]
        scaled, scores, by_row = map(ctx.scratch, (queries.shape, (*rows, length), (*rows, 1)))
        if not length:
            ctx.call(out.fill, 0)
            return
        ctx.call(np.multiply, queries, np.float32(scale), scaled)
        ctx.call(np.matmul, scaled, keys, scores)
        _mask_and_shift(ctx, scores, mask, by_row)
        ctx.call(np.exp, scores, scores)
        ctx.call(np.matmul, scores, values, out)
        ctx.call(np.matmul, scores, np.ones((length, 1), np.float32), by_row)
        ctx.call(np.divide, out, by_row, out)

    return bind


def _mask_and_shift(ctx: BindContext, scores: Array, mask: Array | None, by_row: Array) -> None:
    """Adds the mask, and takes each row's largest score off it."""
    length = scores.shape[-1]
    if mask is not None and mask.shape[-1:] == (length,) and (loops := ctx.loops()):
        rows = np.arange(0, mask.size, length, dtype=np.uint64).reshape(mask.shape[:-1])
        starts = np.broadcast_to(rows, scores.shape[:-1]).ravel()
        ctx.call(loops.mask_and_shift, flat(scores), flat(mask), starts, length)
        return
    if mask is not None:
        ctx.call(np.add, scores, mask, scores)
    ctx.call(np.maximum.reduce, scores, -1, None, by_row, True)
    ctx.call(np.subtract, scores, by_row, scores)
