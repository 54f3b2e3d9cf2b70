"""Searches for the fewest steps, and then the smallest shapes, that still fail."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from delegate.errors import OpError
from delegate.graph.graph import Step
from delegate.graph.value import Value
from delegate.ir.dims import is_static
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Array, Operand, TensorType
from delegate.ops.rearranging import Transpose
from delegate.reports.shrinking.case import Case
from delegate.reports.shrinking.scrubbing import is_setting

Fails = Callable[[Case], bool]
_MOST_SHAPE_TRIALS = 200


def fewest_steps(case: Case, suspects: Sequence[int], fails: Fails) -> Case:
    """Delta debugging, after a look at the suspects and their neighbours."""
    traced = case.traced()
    kept = list(range(len(case.steps)))
    known_suspects = [position for position in suspects if position < len(kept)]
    if known_suspects:
        last = known_suspects[-1]
        for before, after in ((0, 0), (1, 0), (3, 1)):
            near = kept[max(last - before, 0) : last + 1 + after]
            if fails(traced.part(near)):
                kept = near
                break
    size = len(kept) // 2
    while size:
        if found := next((each for each in _trials(kept, size) if fails(traced.part(each))), None):
            kept = found
            size = min(size, len(found) // 2)
        else:
            size //= 2
    return case if len(kept) == len(case.steps) else traced.part(kept)


def _trials(kept: list[int], size: int) -> Iterator[list[int]]:
    """Each chunk of that size alone, and then everything but each chunk."""
    chunks = [kept[start : start + size] for start in range(0, len(kept), size)]
    if len(chunks) > 1:
        yield from chunks
    if len(chunks) > 2:  # of two chunks, each is the other's complement
        for removed in map(set, chunks):
            yield [position for position in kept if position not in removed]


def smallest_shapes(case: Case, fails: Fails) -> Case:
    left = _MOST_SHAPE_TRIALS
    while left:
        for smaller in filter(None, _smaller(case)):
            left -= 1
            if fails(smaller):
                case = smaller
                break
            if not left:
                break
        else:
            break
    return case


def _smaller(case: Case) -> Iterator[Case | None]:
    """Each size wherever it occurs, since dims that must match have one size. Then single axes."""
    given = [x for x in _sources(case) if is_static(x.shape)]
    for size in sorted({n for x in given for n in x.operand.expected_shape}, reverse=True):
        for new in _below(size):
            shapes = {
                x.key: tuple(new if n == size else n for n in x.operand.expected_shape)
                for x in given
            }
            yield _resized(case, shapes, {size: new})
    for x in given:
        shape = x.operand.expected_shape
        for axis, size in enumerate(shape):
            for new in _below(size):
                yield _resized(case, {x.key: (*shape[:axis], new, *shape[axis + 1 :])}, {})


def _below(size: int) -> list[int]:
    return sorted(
        {n for n in (1, 2, 3, size // 4, size // 2, size * 3 // 4, size - 1) if 0 < n < size}
    )


def _sources(case: Case) -> list[Value]:
    """The inputs, and the constants that are data."""
    constants = (
        x
        for step in case.steps
        for i, x in enumerate(step.inputs)
        if x and x.is_constant and not is_setting(step, i)
    )
    return list({x.key: x for x in (*case.graph.input_values, *constants)}.values())


def _resized(
    case: Case, shapes: dict[Hashable, tuple[int, ...]], sizes: dict[int, int]
) -> Case | None:
    """None if the ops do not take those shapes. `sizes` also changes in constant shapes."""
    changed: dict[Hashable, Value] = {}
    values = dict(case.values)
    for x in _sources(case):
        shape = shapes.get(x.key, x.operand.expected_shape)
        corner = tuple(map(slice, shape))
        data = None if x.data is None else _corner(x.data, corner)
        changed[x.key] = Value(x.key, Operand(_cut_type(x.type, shape), data))
        if x.key in values:
            values[x.key] = _corner(values[x.key], corner)
    try:
        for step in case.steps:
            for target in _resized_shape_inputs(step, sizes):
                changed.setdefault(target.key, target)
            inputs = [changed.get(x.key, x).operand if x else None for x in step.inputs]
            results = step.definition.results(ShapeEnv(), inputs, [y.operand for y in step.outputs])
            for y, result in zip(step.outputs, results, strict=True):
                changed[y.key] = Value(y.key, Operand(result.type))
                if not result.expected_size:
                    return None
    except OpError:
        return None
    return Case(case.graph.substituted(changed), values)


def _resized_shape_inputs(step: Step, sizes: dict[int, int]) -> Iterator[Value]:
    """The step's constant shapes, with each old size replaced by its new one."""
    op = step.definition
    if isinstance(op, Transpose):  # its input lists axes, not sizes
        return
    for position, x in enumerate(step.inputs):
        is_shape = position in op.shape_inputs and position != op.axis_input
        if x and (old := x.data) is not None and is_shape:
            new = np.reshape([sizes.get(size, size) for size in old.flat], old.shape)
            yield Value(x.key, Operand.constant(new.astype(old.dtype)))


def _corner(array: Array, corner: tuple[slice, ...]) -> Array:
    return np.array(array[corner], order="C")


def _cut_type(kind: TensorType, shape: tuple[int, ...]) -> TensorType:
    if (q := kind.quantization) and q.axis is not None:
        count = shape[q.axis]
        q = replace(q, scales=q.scales[:count], zero_points=q.zero_points[:count])
    return TensorType(kind.dtype, shape, q)
