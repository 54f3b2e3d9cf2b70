"""The mean and the covariance of what each layer multiplies its weights by."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from delegate.graph.graph import Step
from delegate.ir.tensors import Array
from delegate.ops.layers import Conv2D, DepthwiseConv2D, FullyConnected

_MOST_COLUMNS = 1280
"""Wider layers are taken in blocks of channels, whose covariances with one another are ignored."""


def is_layer(step: Step) -> bool:
    if not isinstance(step.definition, Conv2D | DepthwiseConv2D | FullyConnected):
        return False
    return step.reads[0].type.kind == "float32" and all(x.is_constant for x in step.reads[1:])


@dataclass(frozen=True)
class Unfolding:
    """Sees a layer as matrix products: one for each block of its input channels."""

    op: Conv2D | DepthwiseConv2D | FullyConnected
    weights_shape: tuple[int, ...]
    channels: int
    """Of the layer's input."""

    @classmethod
    def of(cls, step: Step) -> "Unfolding":
        op, shape = step.definition, step.reads[1].operand.expected_shape
        assert isinstance(op, Conv2D | DepthwiseConv2D | FullyConnected)
        is_dense = isinstance(op, FullyConnected)
        return cls(op, shape, shape[-1] if is_dense else step.reads[0].operand.expected_shape[-1])

    @property
    def _taps(self) -> int:
        return int(np.prod(self.weights_shape[1:-1]))

    @property
    def _group_channels(self) -> int:
        return 1 if isinstance(self.op, DepthwiseConv2D) else self.weights_shape[-1]

    @property
    def _block_channels(self) -> int:
        whole = self._group_channels
        most = min(max(_MOST_COLUMNS // self._taps, 1), whole)
        return next(size for size in range(most, 0, -1) if whole % size == 0)

    def rows(self, x: Array, out_shape: tuple[int, ...], most: int, seed: int) -> Array:
        """Some of the vectors that the weights meet in `x`, as [blocks, rows, columns]."""
        count = int(np.prod(out_shape[:-1]))
        chosen = np.random.default_rng(seed).permutation(count)[:most]
        if isinstance(self.op, FullyConnected):
            return self._in_blocks(x.reshape(-1, 1, self.channels)[chosen])
        image, *places = np.unravel_index(chosen, out_shape[:-1])
        indices, inside = [], []
        for axis, place in enumerate(places):
            size, taps = x.shape[1 + axis], self.weights_shape[1 + axis]
            stride, dilation = self.op.stride[axis], self.op.dilation[axis]
            overhang = (out_shape[1 + axis] - 1) * stride + (taps - 1) * dilation + 1 - size
            padding = self.op.padding
            before = max(overhang, 0) // 2 if isinstance(padding, str) else padding[2 * axis]
            index = place[:, np.newaxis] * stride - before + np.arange(taps) * dilation
            indices.append(index.clip(0, size - 1))
            inside.append((index >= 0) & (index < size))
        patches = x[image[:, None, None], indices[0][:, :, None], indices[1][:, None, :]]
        patches = patches * (inside[0][:, :, None] & inside[1][:, None, :])[..., np.newaxis]
        return self._in_blocks(patches.reshape(len(chosen), self._taps, self.channels))

    def by_column(self, factors: Array) -> Array:
        """A value for each input channel, as [blocks, columns]."""
        return self._in_blocks(np.broadcast_to(factors, (1, self._taps, self.channels)))[:, 0]

    def matrices(self, weights: Array) -> Array:
        """As [blocks, outputs of a group, columns]."""
        if isinstance(self.op, DepthwiseConv2D):
            return weights.reshape(self._taps, self.channels, -1).transpose(1, 2, 0)
        split = weights.reshape(self._split_shape)
        return split.transpose(0, 3, 1, 2, 4).reshape(-1, split.shape[1], self._columns)

    def weights(self, matrices: Array) -> Array:
        """The inverse of `matrices`."""
        if isinstance(self.op, DepthwiseConv2D):
            return matrices.transpose(2, 0, 1).reshape(self.weights_shape)
        groups, outputs, taps, blocks, channels = self._split_shape
        split = matrices.reshape(groups, blocks, outputs, taps, channels)
        return split.transpose(0, 2, 3, 1, 4).reshape(self.weights_shape)

    @property
    def _columns(self) -> int:
        return self._taps * self._block_channels

    @property
    def _split_shape(self) -> tuple[int, int, int, int, int]:
        groups = self.channels // self._group_channels
        blocks = self._group_channels // self._block_channels
        return groups, self.weights_shape[0] // groups, self._taps, blocks, self._block_channels

    def _in_blocks(self, patches: Array) -> Array:
        """From [rows, taps, channels]."""
        blocks = self.channels // self._block_channels
        split = patches.reshape(len(patches), self._taps, blocks, self._block_channels)
        return split.transpose(2, 0, 1, 3).reshape(blocks, len(patches), self._columns)


def moments_key(layer: Step) -> Hashable:
    """Layers that use the same weights in the same way share their moments, and their rounding."""
    unfolding = Unfolding.of(layer)
    return layer.reads[1].key, layer.op, unfolding.channels


class Moments:
    """Sums over the rows that a layer has met, for each block."""

    def __init__(self) -> None:
        self.count = 0
        self._shift: Array | None = None
        """The first rows' mean. Sums about it lose less in float32."""
        self._sums: Array = np.zeros(())
        self._products: Array = np.zeros((), np.float32)

    def add(self, rows: Array) -> None:
        if not rows.size or not np.isfinite(rows).all():
            return
        if self._shift is None:
            self._shift = rows.mean(1, keepdims=True)
            self._products = np.zeros((len(rows), *rows.shape[2:] * 2), np.float32)
        centred = rows - self._shift
        self.count += rows.shape[1]
        self._sums = self._sums + centred.sum(1, np.float64)
        self._products += centred.transpose(0, 2, 1) @ centred

    @property
    def mean(self) -> Array:
        """[blocks, columns]."""
        assert self._shift is not None
        return np.asarray(self._shift[:, 0] + self._sums / self.count)

    @property
    def covariance(self) -> Array:
        """[blocks, columns, columns]."""
        offset = self._sums / self.count
        return np.asarray(self._products / self.count - offset[:, :, None] * offset[:, None, :])


class MomentsByLayer:
    """Rows wait until a product of many pays for writing the whole matrix."""

    _ROWS_AT_ONCE = 256

    def __init__(self) -> None:
        self._moments: dict[Hashable, Moments] = {}
        self._waiting: dict[Hashable, list[Array]] = {}

    def add(self, rows_by_weights: Iterable[tuple[Hashable, Array]]) -> None:
        for key, rows in rows_by_weights:
            waiting = self._waiting.setdefault(key, [])
            waiting.append(rows)
            if sum(each.shape[1] for each in waiting) >= self._ROWS_AT_ONCE:
                self._flush(key)

    def result(self) -> dict[Hashable, Moments]:
        for key in list(self._waiting):
            self._flush(key)
        return {key: moments for key, moments in self._moments.items() if moments.count}

    def _flush(self, key: Hashable) -> None:
        rows = np.concatenate(self._waiting.pop(key), 1)
        self._moments.setdefault(key, Moments()).add(rows)
