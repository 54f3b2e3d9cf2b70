"""Ops that move blocks of pixels to and from the channels or the batch."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from delegate.errors import OpError
from delegate.ir import dims
from delegate.ir.dims import Dim, Shape
from delegate.ir.shape_env import ShapeEnv, known_ints, need_rank
from delegate.ir.tensors import Array, Operand, format_shape
from delegate.ops.copying import Copies, Copying, divided
from delegate.ops.padding import margins
from delegate.ops.signatures import Signatures

_MOST_BLOCK_AXES = 3


class _Depth(Copying):
    moves_data = True
    signatures = Signatures("T -> T", T="any")

    block_size: int = 1

    def _checked(self, x: Operand) -> Shape:
        need_rank(x, "the input", 4)
        if self.block_size < 1:
            raise OpError(f"the block size must be at least 1, but is {self.block_size}")
        return x.shape

    def _matched(self, space: Array, depth: Array) -> tuple[Array, Array]:
        """Views of the two tensors in which equal indices hold the same element."""
        n, h, w, c = depth.shape
        size = self.block_size
        return (
            space.reshape(n, h, size, w, c // size),
            depth.reshape(n, h, w, size, c // size).swapaxes(2, 3),
        )


class DepthToSpace(_Depth, name="DEPTH_TO_SPACE"):
    def infer(self, env: ShapeEnv, x: Operand) -> Shape:
        (n, h, w, c), size = self._checked(x), self.block_size
        return n, h * size, w * size, divided(c, size * size, "the number of channels")

    def copies(self, outputs: Sequence[Array], x: Array) -> Copies:
        if x.size:
            yield self._matched(outputs[0], x)


class SpaceToDepth(_Depth, name="SPACE_TO_DEPTH"):
    def infer(self, env: ShapeEnv, x: Operand) -> Shape:
        (n, h, w, c), size = self._checked(x), self.block_size
        return n, divided(h, size, "the height"), divided(w, size, "the width"), c * size * size

    def copies(self, outputs: Sequence[Array], x: Array) -> Copies:
        if x.size:
            space, depth = self._matched(x, outputs[0])
            yield depth, space


class SpaceToBatch(Copying, name="SPACE_TO_BATCH_ND"):
    """Blocks have one to three axes. The padding is zeros."""

    signatures = Signatures("T index index -> T", T="any")
    shape_inputs = selectors = (1, 2)

    def infer(self, env: ShapeEnv, x: Operand, block: Operand, paddings: Operand) -> Shape:
        if (axes := _block_axes(env, x, block, paddings, "paddings")) is None:
            return env.unknown_shape(x.rank)
        return (
            x.shape[0] * dims.product(size for _, size, _ in axes),
            *(divided(dim + extra, size, "a padded dim") for dim, size, extra in axes),
            *x.shape[1 + len(axes) :],
        )

    def copies(self, outputs: Sequence[Array], x: Array, block: Array, paddings: Array) -> Copies:
        (out,) = outputs
        if out.size > x.size:
            yield out, np.zeros((), out.dtype)
        for space, batch in _matched_pieces(x, out, block, paddings):
            yield batch, space


class BatchToSpace(Copying, name="BATCH_TO_SPACE_ND"):
    """Blocks have one to three axes."""

    signatures = Signatures("T index index -> T", T="any")
    shape_inputs = selectors = (1, 2)

    def infer(self, env: ShapeEnv, x: Operand, block: Operand, crops: Operand) -> Shape:
        if (axes := _block_axes(env, x, block, crops, "crops")) is None:
            return env.unknown_shape(x.rank)
        return (
            divided(x.shape[0], math.prod(size for _, size, _ in axes), "the batch"),
            *(dim * size - cropped for dim, size, cropped in axes),
            *x.shape[1 + len(axes) :],
        )

    def copies(self, outputs: Sequence[Array], x: Array, block: Array, crops: Array) -> Copies:
        return _matched_pieces(outputs[0], x, block, crops)


def _block_axes(
    env: ShapeEnv, x: Operand, block: Operand, edges: Operand, what: str
) -> list[tuple[Dim, int, Dim]] | None:
    """For each axis of the block: x's dim, the block's, and the sum of the two edges."""
    need_rank(block, "the block shape", 1)
    if not isinstance(count := block.shape[0], int):
        return None
    if not 0 < count <= min(x.rank - 1, _MOST_BLOCK_AXES):
        raise OpError(f"a block of {count} axes does not suit {x.type}")
    sizes, pairs = known_ints(block), margins(env, edges, what, count)
    if sizes and min(sizes) < 1:
        raise OpError(f"the block shape {format_shape(sizes)} has a dim below 1")
    if sizes is None or pairs is None:
        return None
    return [(n, size, a + b) for n, size, (a, b) in zip(x.shape[1:], sizes, pairs, strict=False)]


def _matched_pieces(space: Array, batch: Array, block: Array, edges: Array) -> Copies:
    """Pairs of views that cover `space`, and hold the same elements of it and of `batch`."""
    if not space.size:
        return
    count, sizes = len(block), block.tolist()
    # Each axis of the block goes after the axis of the image that it subdivides.
    grid = np.moveaxis(
        batch.reshape(*sizes, len(space), *batch.shape[1:]),
        range(count),
        range(2, 2 * count + 1, 2),
    )
    for pieces in itertools.product(*map(_pieces, edges[:, 0].tolist(), space.shape[1:], sizes)):
        part = grid[:, *(index for piece in pieces for index in piece[1:])]
        yield space[:, *(piece[0] for piece in pieces)].reshape(part.shape, copy=False), part


def _pieces(offset: int, length: int, size: int) -> Iterator[tuple[slice, slice, slice]]:
    """Cuts a run that begins at `offset` into part of a block, whole blocks, and part of a block.

    Each piece is its place in the run, its blocks, and its place within those.
    """
    done = 0
    while done < length:
        left = length - done
        first, within = divmod(offset + done, size)
        width = min(size - within, left)
        count = left // size if width == size else 1
        end = done + count * width
        yield slice(done, end), slice(first, first + count), slice(within, within + width)
        done = end
