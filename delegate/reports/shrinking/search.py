"""Searches for the fewest steps, and then the smallest shapes, that still fail."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from delegate.errors import OpError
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
    for last in [i for i in suspects if i < len(kept)][-1:]:
        for reach in (0, 1, 3):
            if fails(traced.part(near := kept[max(last - reach, 0) : last + 1 + reach // 3])):
                kept = near
                break
    size = len(kept) // 2
    while size:
        chunks = [kept[i : i + size] for i in range(0, len(kept), size)]
        others = (
            [i for i in kept if i not in gone] for gone in map(set, chunks) if len(chunks) > 2
        )
        trials = (*chunks, *others) if len(chunks) > 1 else ()
        if found := next((each for each in trials if fails(traced.part(each))), None):
            kept = found
            size = min(size, len(found) // 2)
        else:
            size //= 2
    return case if len(kept) == len(case.steps) else traced.part(kept)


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
        for axis, size in enumerate(shape := x.operand.expected_shape):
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
        corner = tuple(map(slice, shape := shapes.get(x.key, x.operand.expected_shape)))
        data = None if x.data is None else _corner(x.data, corner)
        changed[x.key] = Value(x.key, Operand(_cut_type(x.type, shape), data))
        if x.key in values:
            values[x.key] = _corner(values[x.key], corner)
    try:
        for step in case.steps:
            for position, given in enumerate(step.inputs):
                op = step.definition
                is_shape = (
                    position in op.shape_inputs
                    and position != op.axis_input
                    and not isinstance(op, Transpose)
                )
                if given and (old := given.data) is not None and is_shape:
                    data = np.reshape([sizes.get(n, n) for n in old.flat], old.shape).astype(
                        old.dtype
                    )
                    changed.setdefault(given.key, Value(given.key, Operand.constant(data)))
            inputs = [changed.get(x.key, x).operand if x else None for x in step.inputs]
            results = step.definition.results(ShapeEnv(), inputs, [y.operand for y in step.outputs])
            for y, result in zip(step.outputs, results, strict=True):
                changed[y.key] = Value(y.key, Operand(result.type))
                if not result.expected_size:
                    return None
    except OpError:
        return None
    return Case(case.graph.substituted(changed), values)


def _corner(array: Array, corner: tuple[slice, ...]) -> Array:
    return np.array(array[corner], order="C")


def _cut_type(kind: TensorType, shape: tuple[int, ...]) -> TensorType:
    if (q := kind.quantization) and q.axis is not None:
        count = shape[q.axis]
        q = replace(q, scales=q.scales[:count], zero_points=q.zero_points[:count])
    return TensorType(kind.dtype, shape, q)
