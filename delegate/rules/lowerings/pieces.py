"""Cuts, pads and interleaves tensors with the few ops that nearly every device has.

These are RESHAPE, slices, PAD and CONCATENATION, at no higher rank than 4. All shapes are static.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.kernels.windows import Pair
from delegate.ops.padding import Pad
from delegate.ops.slicing import StridedSlice

MOST_PIECES = 64
"""A rule that would cut one axis into more does not apply."""


def has_fixed_shapes(emit: Builder) -> bool:
    """Whether the shapes of the source's first input and output are known, and neither is empty."""
    shapes = (x.shape for x in (emit.inputs[0], emit.outputs[0]) if x)
    return all(dims.is_static(shape) and 0 not in shape for shape in shapes)


def inside(positions: range, size: int) -> range:
    """Those of these rising positions that an axis of that size has."""
    before = len(range(positions.start, 0, positions.step))
    end = len(range(positions.start, size, positions.step))
    return positions[before:end]


def region(emit: Builder, x: Value, positions: Mapping[int, range]) -> Value:
    """Those positions along those axes, with zeros past the edges. Each range has one inside."""
    shape = dims.static(x.shape)
    wanted = [positions.get(axis, range(size)) for axis, size in enumerate(shape)]
    kept = [inside(each, size) for each, size in zip(wanted, shape, strict=True)]
    if tuple(map(len, kept)) != shape:
        starts = [each[0] for each in kept]
        stops = [each[-1] + 1 for each in kept]
        steps = [each.step if len(each) > 1 else 1 for each in kept]
        x = emit(StridedSlice(), x, starts, stops, steps)
    margins = [
        (whole.index(part[0]), len(whole) - 1 - whole.index(part[-1]))
        for whole, part in zip(wanted, kept, strict=True)
    ]
    return emit(Pad(), x, emit.constant(margins, np.int32)) if np.any(margins) else x


def around(x: Value, axis: int) -> tuple[int, int, int]:
    """The number of elements before an axis, along it, and after it."""
    shape = dims.static(x.shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def interleaved(emit: Builder, parts: Sequence[Value], axis: int) -> Value:
    """Of images of one shape: the first row or column of each, then the second, and so on."""
    shape = list(parts[0].shape)
    shape[axis] *= len(parts)
    return emit.reshape(emit.concat(parts, axis + 1), shape)


def to_depth(emit: Builder, x: Value, block: Pair) -> Value:
    """SPACE_TO_DEPTH, with blocks of any height and width."""
    batch, height, width, depth = dims.static(x.shape)
    down, across = block
    columns = width // across
    rows = emit.reshape(x, (batch, height // down, down * columns, across * depth))
    parts = [emit.slice(rows, 2, i * columns, (i + 1) * columns) for i in range(down)]
    return emit.concat(parts, 3)


def to_space(emit: Builder, rows: Sequence[Value], across: int) -> Value:
    """DEPTH_TO_SPACE, from a tensor for each row of the blocks, which are `across` wide."""
    batch, height, width, depth = dims.static(rows[0].shape)
    shape = (batch, height * len(rows), width * across, depth // across)
    return emit.reshape(emit.concat(rows, 2), shape)
