"""Exact lowerings that take the stride or the transposition out of a convolution."""

from dataclasses import replace

from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.kernels.windows import Pair
from delegate.ops.convolutions import TransposeConv
from delegate.ops.layers import Conv2D, Convolution, DepthwiseConv2D
from delegate.ops.pooling import Pool
from delegate.rules.lowerings.filters import Filter
from delegate.rules.lowerings.pieces import (
    MOST_PIECES,
    has_fixed_shapes,
    inside,
    region,
    to_depth,
    to_space,
)
from delegate.rules.registry import When, lowers


@lowers(Conv2D, name="strides", storable=True, when=When.NAMED)
def blocks_as_channels(
    emit: Builder[Conv2D], x: Value, weights: Value, *others: Value | None
) -> Value | None:
    """Each block of pixels of the stride's size becomes one pixel, with all their channels."""
    op = emit.source
    if op.stride == (1, 1) or op.dilation != (1, 1) or op.stride[0] > MOST_PIECES:
        return None
    if (kernel := Filter.of_source(emit)) is None or op.is_grouped(x.operand, weights.operand):
        return None
    window = op.window(weights.operand)
    out = emit.outputs[0].type
    sizes, counts = dims.static(x.shape[1:3]), dims.static(out.shape[1:3])
    block, blocks, positions = [], [], {}
    for axis, stride in enumerate(op.stride):
        start = -window.margins(axis, sizes[axis])[0]
        taps = kernel.size[axis]
        block.append(stride if taps > 1 else 1)
        blocks.append(-(-taps // stride))
        stop = start + (counts[axis] + blocks[axis] - 1) * stride
        positions[axis + 1] = range(start, stop, stride // block[axis])
        if not inside(positions[axis + 1], sizes[axis]):
            return None
    x = to_depth(emit, region(emit, x, positions), (block[0], block[1]))
    outputs = len(kernel.weights)
    whole = kernel.padded(blocks[0] * block[0], blocks[1] * block[1])
    split = whole.reshape(outputs, blocks[0], block[0], blocks[1], block[1], -1)
    kernel = kernel.with_weights(split.swapaxes(2, 3).reshape(outputs, *blocks, -1))
    return kernel.apply(emit, replace(op, stride=(1, 1), padding="VALID"), x, out)


@lowers(Conv2D, DepthwiseConv2D, Pool, name="strides", storable=True, when=When.NAMED)
def every_window_then_some(
    emit: Builder[Convolution | Pool], x: Value, *others: Value | None
) -> Value | None:
    """Computes the windows at a stride of 1, and keeps those that are wanted."""
    op = emit.source
    if op.stride == (1, 1) or not has_fixed_shapes(emit):
        return None
    if isinstance(op, Pool):
        window = op.window
    elif (weights := others[0]) and dims.is_static(weights.shape):
        window = op.window(weights.operand)
    else:
        return None
    out = emit.outputs[0].type
    dense = replace(window, stride=(1, 1))
    wanted = {}
    for axis, size in enumerate(dims.static(x.shape[1:3])):
        first = dense.margins(axis, size)[0] - window.margins(axis, size)[0]
        stride = op.stride[axis]
        wanted[axis + 1] = range(first, first + dims.static(out.shape)[axis + 1] * stride, stride)
    return region(emit, emit(replace(op, stride=(1, 1)), x, *others, like=out), wanted)


@lowers(TransposeConv, name="transposed_conv", storable=True, when=When.NAMED)
def convolve_by_phase(
    emit: Builder[TransposeConv], x: Value, weights: Value, *others: Value | None
) -> Value | None:
    """Each input pixel has a block of the stride's size in the output. A plain convolution gives
    each row of the blocks, with the pixels of that row in its channels."""
    op = emit.source
    if op.dilation != (1, 1) or op.stride[0] > MOST_PIECES:
        return None
    if (kernel := Filter.of_source(emit)) is None or x.shape[3] != weights.shape[3]:
        return None
    window = op.window(weights.operand)
    out = emit.outputs[0].type
    down, across = op.stride
    taps: Pair = (-(-kernel.size[0] // down), -(-kernel.size[1] // across))
    read, kept = {}, {}
    for axis, size in enumerate(dims.static(out.shape[1:3])):
        stride = op.stride[axis]
        cut, _ = window.margins(axis, size)
        first_block, offset = divmod(cut, stride)
        last_block = (cut + size - 1) // stride
        read[axis + 1] = range(first_block - taps[axis] + 1, last_block + 1)
        kept[axis + 1] = range(offset, offset + size)
        if not inside(read[axis + 1], dims.static(x.shape)[axis + 1]):
            return None
    x = region(emit, x, read)
    outputs = len(kernel.weights)
    whole = kernel.padded(taps[0] * down, taps[1] * across)
    flipped = whole.reshape(outputs, taps[0], down, taps[1], across, -1)[:, ::-1, :, ::-1]
    by_row = flipped.transpose(2, 4, 0, 1, 3, 5).reshape(down, across * outputs, *taps, -1)
    plain = Conv2D(activation=op.activation, narrow_sums=op.narrow_sums, round_even=op.round_even)
    rows = [kernel.repeated(across, each).apply(emit, plain, x, out) for each in by_row]
    return region(emit, to_space(emit, rows, across), kept)
