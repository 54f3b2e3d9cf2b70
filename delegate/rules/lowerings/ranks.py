"""Lowerings that give an elementwise op's operands leading axes of 1, the least change first.

Four steps are tried, each adding leading axes of 1:

1. Scalar constants become `[1]`.
2. Inputs take the output's rank. A constant is sent so, and any other input gets a RESHAPE.
3. All operands take the output's rank, or rank 1 for scalars.
4. All operands take rank 4.

In steps 3 and 4 the host reshapes at the partition's edge, and neighbours of equal rank need no
RESHAPE between them. Where one is needed and refused, the padded node stays on the CPU. These two
allow one unknown dim in each tensor. No constant is ever tiled, so a device with `broadcast =
false` still refuses `[2, 5] + [5]`, and the scalars in `hard_swish`, `cos` and `leaky_relu`.
"""

from dataclasses import replace

from delegate.graph.builder import Builder
from delegate.graph.value import Padded, Value, reshape_target
from delegate.ir.insertion import Purpose
from delegate.ir.tensors import Operand
from delegate.ops.elementwise import Elementwise
from delegate.ops.logic import Select
from delegate.rules.registry import lowers

_IMAGE_RANK = 4


@lowers(Elementwise, name="ranks", storable=True)
def scalars_as_lists(emit: Builder, *inputs: Value | None) -> tuple[Value, ...] | None:
    scalars = [x for x in inputs if x and x.operand.rank == 0 and x.operand.data is not None]
    if not scalars or not _may_pad(emit) or _rank(emit) == 0:
        return None
    return emit.source_on(*(_padded(x, 1) if x and x in scalars else x for x in inputs))


@lowers(Elementwise, name="ranks", storable=True)
def equal_ranks(emit: Builder, *inputs: Value | None) -> tuple[Value, ...] | None:
    rank = _rank(emit)
    if not _may_pad(emit) or all(x.operand.rank == rank for x in inputs if x):
        return None

    def pad(x: Value) -> Value:
        padded = _padded(x, rank)
        if x.operand.data is not None:
            return padded
        return emit.inserted_reshape(Purpose.EQUAL_RANKS, x, padded.type.shape)

    return emit.source_on(*(x and pad(x) for x in inputs))


@lowers(Elementwise, name="ranks", storable=True)
def at_the_highest_rank(emit: Builder, *inputs: Value | None) -> tuple[Value, ...] | None:
    """For a device that cannot reshape an operand either. At the edge, the host does."""
    rank = max(_rank(emit), 1)
    varying = [x for x in (*inputs, *emit.outputs) if x and x.operand.data is None]
    return _all_at(emit, rank) if any(x.operand.rank < rank for x in varying) else None


@lowers(Elementwise, name="ranks", storable=True)
def as_images(emit: Builder, *inputs: Value | None) -> tuple[Value, ...] | None:
    return _all_at(emit, _IMAGE_RANK) if _rank(emit) < _IMAGE_RANK else None


def _all_at(emit: Builder, rank: int) -> tuple[Value, ...] | None:
    shapes = (x.type.shape for x in (*emit.inputs, *emit.outputs) if x)
    if not _may_pad(emit) or not all(map(reshape_target, shapes)):
        return None
    outputs = tuple(_padded(x, rank) for x in emit.outputs)
    return emit.source_on(*(x and _padded(x, rank) for x in emit.inputs), outputs=outputs)


def _rank(emit: Builder) -> int:
    return emit.outputs[0].operand.rank


def _may_pad(emit: Builder) -> bool:
    """Not if an operand is aligned on its first axis, or has scales along a numbered one."""
    if isinstance(emit.source, Select) and len({x.operand.rank for x in emit.inputs if x}) > 1:
        return False
    given = (x.type.quantization for x in (*emit.inputs, *emit.outputs) if x)
    return all(quantization is None or quantization.axis is None for quantization in given)


def _padded(x: Value, rank: int) -> Value:
    old = x.operand
    if not (ones := (1,) * (rank - old.rank)):
        return x
    if old.data is not None:
        data = old.data.reshape(ones + old.data.shape)
        return Value((x.key, "rank", rank), Operand.constant(data, old.type.quantization, old.name))
    planned = old.planned_shape and ones + old.planned_shape
    operand = replace(old, type=old.type.with_shape(ones + old.shape), planned_shape=planned)
    return Value(Padded(x.key, rank), operand)
