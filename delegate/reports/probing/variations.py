"""The samples of a sweep: an op in each of its types, and then with one thing changed at a time."""

import dataclasses
import itertools
import math
import typing
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from delegate.ops import OPS
from delegate.ops.elementwise import Elementwise
from delegate.ops.layers import Convolution
from delegate.ops.pooling import Pool
from delegate.ops.reduction import Reduction
from delegate.ops.signatures import Signatures
from delegate.reports.probing.samples import SHAPES, Given, Question, numbers, ones, plain_use

KINDS = (
    *("float32", "int32", "qint8", "quint8", "qint8/channel", "quint8/channel", "qint16"),
    "quint16",
    *("float16", "int64", "bool", "int8", "uint8", "int16", "uint32", "complex64"),
)
_RANKS = (4, 2, 3, 5, 1, 0)
_STEPS = (2, 3, 4, 5, 8, 9, 16, 17, 64, 65)
_MOST_COMBINATIONS = 256
_TO_SCALAR: dict[str, dict[str, Any]] = {
    "reduction": {"keep_dims": False},
    "STRIDED_SLICE": {"shrink_axis_mask": 1},
}


class Variation(NamedTuple):
    quantity: str
    """As a profile's rules name it."""
    value: Any
    sample: Question


def in_each_type(name: str) -> Iterator[Question]:
    """At the first rank that suits the op."""
    for use in filter(None, (plain_use(name, rank) for rank in _RANKS)):
        found = [sample for sample in _typed(use) if sample.model()]
        if found and (max(_ranks(found[0])) <= 4 or name == "CONV_3D"):
            yield from found
            return


def _typed(use: Question) -> Iterator[Question]:
    """Some types, such as uint16 in a layer, exist only with ONNX's rounding."""
    for kinds, results in _kinds(use, use.op.signatures):
        yield replace(use, kinds=kinds, results=results)
    even = replace(use.op, round_even=True)
    for kinds, results in _kinds(use, use.op.even_signatures):
        yield replace(use, op=even, kinds=kinds, results=results)


def _kinds(
    use: Question, signatures: Signatures
) -> Iterator[tuple[tuple[str, ...], tuple[str, ...]]]:
    count = len(use.inputs)
    seen = set()
    for inputs, outputs in signatures.rows():
        slots = [*(inputs[min(i, len(inputs) - 1)] for i in range(count)), *outputs]
        choices = [[kind for kind in KINDS if kind in slot.kinds] for slot in slots]
        for i, x in enumerate(use.inputs):
            choices[i] = choices[i] if x else [""]
        if math.prod(map(len, choices)) > _MOST_COMBINATIONS:  # many weights: all alike
            longest = max(map(len, choices))
            choices_made: Any = ([c[min(i, len(c) - 1)] for c in choices] for i in range(longest))
        else:
            choices_made = itertools.product(*choices)
        for chosen in map(tuple, choices_made):
            if chosen not in seen:
                seen.add(chosen)
                yield chosen[:count], chosen[count:]


def variations(base: Question) -> Iterator[Variation]:
    """Some are no valid operation, and so have no model."""
    x = base.inputs[0]
    assert x
    for rank in range(len(SHAPES)):
        if use := plain_use(base.op.name, rank):
            sample = _like(base, use)
            if ranks := _ranks(sample):
                yield Variation("activations.rank", max(ranks) if rank > 2 else min(ranks), sample)
    if to_scalar := _TO_SCALAR.get("reduction" if isinstance(base.op, Reduction) else base.op.name):
        use = plain_use(base.op.name, 1)
        assert use
        scalar = replace(use, op=replace(use.op, **to_scalar))
        yield Variation("activations.rank", 0, _like(base, scalar))
    yield from _of_inputs(base, x)
    yield from _of_attributes(base)
    if base.kinds[0].startswith("q") and base.results[0] == base.kinds[0]:
        yield Variation("input.quantization", "output.quantization", replace(base, rescales=True))
    if isinstance(base.op, Convolution) and len(x.shape) == 4:
        yield from _of_filters(base, x.shape[-1])
    position = base.op.axis_input
    if position is not None and (axes := base.inputs[position]):
        for axis in range(len(x.shape)):
            given = numbers([axis] if axes.shape else axis)
            yield Variation("along_from_end", axis - len(x.shape), _with(base, position, given))


def _like(base: Question, use: Question) -> Question:
    """The use, in the types and with the rounding of the base."""
    return replace(base, op=replace(use.op, round_even=base.op.round_even), inputs=use.inputs)


def _ranks(sample: Question) -> list[int]:
    model = sample.model()
    return [model.operands[i].rank for i in (*model.inputs, *model.outputs)] if model else []


def _with(base: Question, position: int, given: Given | None) -> Question:
    return replace(base, inputs=(*base.inputs[:position], given, *base.inputs[position + 1 :]))


def _of_inputs(base: Question, x: Given) -> Iterator[Variation]:
    for position, given in enumerate(base.inputs[:4]):
        if given and position:
            yield Variation(f"input{position}.present", False, _with(base, position, None))
        if given and (position or base.op.name == "DEQUANTIZE"):
            flipped = Given(given.shape, 1 if given.value is None else None)
            yield Variation(
                f"input{position}.constant", given.value is None, _with(base, position, flipped)
            )
    if isinstance(base.op, Elementwise) and len(base.inputs) == 2 and base.inputs[1] == x:
        yield Variation(
            "broadcasts", True, _with(base, 1, Given((*[1] * (len(x.shape) - 1), *x.shape[-1:])))
        )
        yield Variation("input1.rank", "input.rank", _with(base, 1, Given(x.shape[-1:])))
    if isinstance(base.op, Convolution | Pool) and base.op.name != "TRANSPOSE_CONV":
        yield Variation("input.batch", 2, _with(base, 0, Given((2, *x.shape[1:]))))


def _of_attributes(base: Question) -> Iterator[Variation]:
    hints = typing.get_type_hints(OPS[base.op.name])
    for field in dataclasses.fields(base.op):
        name = field.name
        now = getattr(base.op, field.name)
        values: Any = [word for word in _words(hints[name]) if word != now]
        if isinstance(now, bool):
            values = [] if name == "round_even" else [not now]
        elif name in ("stride", "dilation", "size"):
            values = [(n,) * len(now) for n in _STEPS]
        elif name == "axis":
            values = range(-len(base.inputs[0].shape if base.inputs[0] else ()), 0)
        elif name == "beta":
            values = [2 * now]
        for value in values:
            quantity = "along_from_end" if name == "axis" and base.op.name != "PACK" else name
            shown = value[0] if isinstance(value, tuple) else value
            yield Variation(quantity, shown, replace(base, op=replace(base.op, **{name: value})))


def _words(hint: Any) -> list[str]:
    if isinstance(hint, str):
        return [hint]
    return [word for part in typing.get_args(hint) for word in _words(part)]


def _of_filters(base: Question, depth: int) -> Iterator[Variation]:
    weights = base.inputs[1]
    assert weights
    count, *_, last = weights.shape
    for size in _STEPS:
        yield Variation("kernel", size, _with(base, 1, ones(count, size, size, last)))
    if base.op.name == "CONV_2D":
        yield Variation("groups", 2, _with(base, 1, ones(count, 3, 3, depth // 2)))
    elif base.op.name == "DEPTHWISE_CONV_2D":
        wider = _with(_with(base, 1, ones(1, 3, 3, 2 * depth)), 2, ones(2 * depth))
        yield Variation("depth_multiplier", 2, wider)
