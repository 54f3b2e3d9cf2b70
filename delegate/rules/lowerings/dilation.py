"""Runs a dilated convolution as a plain one, on an image whose pixels are regrouped. It is exact.

With a dilation of d, a window reads only pixels of one phase: their positions are alike modulo d.
With d rows laid end to end, the pixel below another is the next of its phase, so the rows need only
a RESHAPE. The columns of each phase are copied side by side, with zeros between the phases. For a
depthwise filter a RESHAPE does for those too, by putting d columns in the channels of one.

A dilation of about the image's size leaves phases of a pixel or two, which are mostly padding. The
shifted images that the taps read are then stacked in the channels of a 1x1 convolution instead.
"""

from dataclasses import dataclass, replace

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.tensors import Quantization
from delegate.kernels.windows import Window
from delegate.ops.elementwise import Mul
from delegate.ops.layers import Conv2D, Convolution, DepthwiseConv2D
from delegate.rules.lowerings.filters import Filter
from delegate.rules.lowerings.pieces import MOST_PIECES, inside, interleaved, region
from delegate.rules.registry import When, lowers

_MOST_GROWTH = 3
"""If the padded phases have this many times the output's pixels, stacking the taps is cheaper."""


@dataclass(frozen=True)
class _Phases:
    """One axis of a convolution, in blocks of one pixel of each phase."""

    taps: slice
    """Those of the filter that ever read a pixel. The others see only padding."""
    count: int
    start: int
    """The position in the input at which the first block begins."""
    blocks: int
    """How many hold pixels."""
    before: int
    after: int
    """The blocks of padding that are read on each side. Below 0, the last blocks are not read."""
    wanted: range
    """The output's positions, among those of a stride of 1."""

    @property
    def tap_count(self) -> int:
        return int(self.taps.stop - self.taps.start)

    @property
    def period(self) -> int:
        """The length of a line, if lines are laid end to end. The zeros after one line are also
        those before the next."""
        with_zeros = self.blocks + max(self.before, self.after)
        return max(with_zeros, self.wanted[-1] // self.count + 1)

    def positions(self, blocks: int) -> range:
        return range(self.start, self.start + blocks * self.count)


def _phases(window: Window, axis: int, size: int) -> _Phases | None:
    """None if no tap reads a pixel."""
    (outputs,) = dims.static([window.count(axis, size)])
    wanted = range(0, outputs * window.stride[axis], window.stride[axis])
    length = wanted[-1] + 1
    margin, _ = window.margins(axis, size)
    starts = [i * window.dilation[axis] - margin for i in range(window.size[axis])]
    live = [i for i, start in enumerate(starts) if inside(range(start, start + length), size)]
    if not live:
        return None
    count = window.dilation[axis] if len(live) > 1 else 1
    first = starts[live[0]]
    before = max(-first // count, 0)
    start = first + before * count
    read = -(-length // count) + len(live) - 1 - before
    blocks = -((start - size) // count)
    return _Phases(
        slice(live[0], live[-1] + 1), count, start, blocks, before, read - blocks, wanted
    )


@lowers(Conv2D, DepthwiseConv2D, name="dilation", storable=True, when=When.NAMED)
def convolve_the_phases(
    emit: Builder[Convolution], x: Value, weights: Value, *others: Value | None
) -> Value | None:
    op = emit.source
    if op.dilation == (1, 1) or (kernel := Filter.of_source(emit)) is None:
        return None
    batch, height, width, depth = dims.static(x.shape)
    window = op.window(weights.operand)
    rows, columns = _phases(window, 0, height), _phases(window, 1, width)
    if rows is None or columns is None:
        return None
    kernel = kernel.with_weights(kernel.weights[:, rows.taps, columns.taps])
    if height == 1 == emit.outputs[0].shape[1]:  # a sequence, which as a column needs no copy
        x = emit.reshape(x, (batch, width, 1, depth))
        kernel = kernel.with_weights(kernel.weights.swapaxes(1, 2))
        rows, columns = columns, rows
    if isinstance(op, Conv2D):
        if not op.is_grouped(x.operand, weights.operand) and _is_mostly_padding(rows, columns):
            return emit.reshape(_by_taps(emit, x, kernel, rows, columns), emit.outputs[0].shape)
        if columns.count > MOST_PIECES:
            return None
    return emit.reshape(_by_phases(emit, x, kernel, rows, columns), emit.outputs[0].shape)


def _is_mostly_padding(rows: _Phases, columns: _Phases) -> bool:
    pixels = rows.blocks * rows.count * columns.period * columns.count
    is_mostly_padding = pixels > _MOST_GROWTH * len(rows.wanted) * len(columns.wanted)
    return is_mostly_padding and max(rows.tap_count, columns.tap_count) <= MOST_PIECES


def _by_taps(
    emit: Builder[Convolution], x: Value, kernel: Filter, rows: _Phases, columns: _Phases
) -> Value:
    for axis, phases in ((2, columns), (1, rows)):
        first = phases.start - phases.before * phases.count
        shifts = range(0, phases.tap_count * phases.count, phases.count)
        length, step = phases.wanted[-1] + 1, phases.wanted.step
        x = _with_zeros(emit, x, axis, range(first, first + shifts[-1] + length))
        x = emit.concat([region(emit, x, {axis: range(i, i + length, step)}) for i in shifts], 3)
    kernel = kernel.with_weights(kernel.weights.reshape(len(kernel.weights), 1, 1, -1))
    return kernel.apply(emit, _plain(emit.source), x, emit.outputs[0].type)


def _plain(op: Convolution) -> Convolution:
    return replace(op, stride=(1, 1), dilation=(1, 1), padding="VALID")


def _by_phases(
    emit: Builder[Convolution], x: Value, kernel: Filter, rows: _Phases, columns: _Phases
) -> Value:
    is_depthwise = isinstance(emit.source, DepthwiseConv2D)
    joins_lines = rows.count > 1 or (columns.count > 1 and not is_depthwise)
    period = columns.period if joins_lines else columns.blocks
    x = _with_zeros(emit, x, 2, columns.positions(period))
    x = _with_zeros(emit, x, 1, rows.positions(rows.blocks))

    batch, height, _, depth = dims.static(x.shape)
    x = emit.reshape(x, (batch, height, period, columns.count * depth))
    if is_depthwise:
        kernel = kernel.repeated(columns.count, np.tile(kernel.weights, columns.count))
    else:
        x = emit.concat(_parts(emit, x, 3, columns.count), 2)
    x = emit.reshape(x, (batch, rows.blocks, rows.count * x.shape[2], x.shape[3]))

    after = columns.tap_count - 1 - columns.before if joins_lines else columns.after
    read_rows = range(-rows.before, rows.blocks + rows.after)
    read_columns = range(-columns.before, dims.static(x.shape)[2] + after)
    x = region(emit, x, {1: read_rows, 2: read_columns})
    out = emit.outputs[0].type
    y = kernel.apply(emit, _plain(emit.source), x, out)

    _, height, width, depth = dims.static(y.shape)
    y = emit.reshape(y, (batch, height * rows.count, width // rows.count, depth))
    if is_depthwise:
        y = emit.reshape(y, (*y.shape[:2], y.shape[2] * columns.count, out.shape[3]))
    else:
        y = interleaved(emit, _parts(emit, y, 2, columns.count), 2)
    return region(emit, y, {1: rows.wanted, 2: columns.wanted})


def _parts(emit: Builder, x: Value, axis: int, count: int) -> list[Value]:
    size = x.shape[axis] // count
    return [emit.slice(x, axis, i * size, (i + 1) * size) for i in range(count)]


def _with_zeros(emit: Builder, x: Value, axis: int, positions: range) -> Value:
    """As `region`. A compiler may store all the zeros of a PAD, and these margins are wide, so
    integers get theirs from a product with zero."""
    if not x.operand.is_quantized:
        return region(emit, x, {axis: positions})
    size = dims.static(x.shape)[axis]
    kept = inside(positions, size)
    zero = emit.constant(np.zeros([1] * x.rank), x.dtype, Quantization((0.5,), (0,)))

    def zeros(count: int) -> list[Value]:
        if not count:
            return []
        strip = emit(Mul(), emit.slice(x, axis, 0, min(count, size)), zero, like=x.type)
        return [emit.slice(strip, axis, 0, min(rest, size)) for rest in range(count, 0, -size)]

    middle = emit.slice(x, axis, kept.start, kept.stop)
    before, after = zeros(kept.start - positions.start), zeros(positions.stop - kept.stop)
    return emit.concat([*before, middle, *after], axis)
