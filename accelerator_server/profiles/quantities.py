"""What a profile's rules can measure: operands' properties, attributes and derived figures.

**Attributes** go by their names in the op's definition: `stride`, `dilation`, `padding` (`SAME`,
`VALID` or `EXPLICIT`), `activation`, `keep_dims`, `align_corners`, `beta` and so on.

**Operands** are written `OPERAND.PROPERTY`.

- `input`, `output`: the first of each.
- `input0`, `input1`, ...: an input by its position in our op, where the data comes first.
- `parameters`: shapes, axes, paddings and other inputs that configure the op.
- `inputs`, `outputs`, `tensors`: all inputs but constant parameters; all outputs; both.
- `weights`, `bias`: a layer's. `weights` also covers recurrent ops and BATCH_MATMUL's second input.
- `stored_weights`: the weights, or what the DEQUANTIZE that writes them reads.
- `activations`: for an op with weights or a table, the first input and the outputs; otherwise
  `tensors`.

The properties are:

- `type`: `float32`, `int8` and so on. `int8` matches quantized tensors too; `qint8` only those with
  one scale, and `qint8/channel` those with a scale per channel.
- `source_type`: the element type in the model's file, such as `int4`, or `int8` for a tensor that
  the host converts.
- `rank`, `extent`, `elements`: the number of axes; each dim; their product.
- `height`, `width`, `depth`: the last three dims. A missing one is 1.
- `batch`, `area`, `rows`: the product of the dims before those; height times width; all but the
  depth.
- `present`, `constant`, `quantized`: true or false.
- `distinct`: whether no value of a constant repeats.
- `value`, `largest`: each stored value of a constant; its largest real value.
- `scale`, `zero_point`, `quantization`: the last is both together, for `same_as` and `all_equal`.

**Derived quantities** are:

- `kernel`, `dilated_kernel`: the window of a 2-D convolution or pool.
- `padded`: whether that window reaches past the input. SAME may pad nothing.
- `groups`, `depth_multiplier`: of a convolution; of a depthwise one.
- `weight_sum`: the largest sum of magnitudes, less the zero point, in one output channel of
  constant weights.
- `along`, `along_from_end`: each axis that the op reduces, joins, splits, pads, normalizes or steps
  over, counted from 0 or back from -1.
- `reduced_extent`, `reduced_elements`: each dim that a reduction, ARG_MAX, ARG_MIN, SOFTMAX or
  matrix product runs over; their product.
- `resize_factor`: output size over input size, of a resize or TRANSPOSE_CONV. With `align_corners`,
  both less 1.
- `output_padding`: how far a TRANSPOSE_CONV's output reaches past its last window, down and across.
- `overlap`: a window's span less its stride, down and across.
- `scale_ratio`, `input_scale_ratio`: input scale over output scale, for the first input; for each.
- `product_scale_ratio`, `slope_scale_ratio`: that ratio times each scale of the weights or of MUL's
  second input; times LEAKY_RELU's slope.
- `broadcasts`: whether an elementwise op's inputs, or BATCH_MATMUL's batches, differ in shape.
- `input_count`, `output_count`, `op`: the number of `inputs`; of outputs; the op's name.

`kernel`, `dilated_kernel`, `resize_factor`, `stride`, `dilation` and `size` are pairs, which also
have `.height`, `.width` and `.area`.
"""

import dataclasses
import math
import re
import typing
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Literal

import numpy as np

from delegate.errors import ConfigError
from delegate.ir.shape_env import known_ints
from delegate.ir.tensors import DTYPES, Operand
from delegate.kernels.windows import Window
from delegate.ops import OPS, Op
from delegate.ops.activations import LeakyRelu
from delegate.ops.elementwise import Elementwise
from delegate.ops.layers import Convolution, Weighted
from delegate.ops.padding import MirrorPad, Pad
from delegate.ops.pooling import Pool
from delegate.ops.reduction import Reduction
from delegate.ops.resize import Resize
from delegate.ops.slicing import StridedSlice
from delegate.text import quoted, suggestion

Domain = Literal["number", "flag", "other"] | tuple[str, ...]
"""What a quantity's values are. A tuple lists the words that it can be."""

TESTS = ("min", "max", "multiple_of", "not", "same_as", "all_equal")
"""The words that end a quantity's dotted name."""
_QUANTIZED = ("qint8", "quint8", "qint16", "quint16")
KINDS = (*DTYPES, *_QUANTIZED, *(f"{kind}/channel" for kind in _QUANTIZED))
# Inputs that configure an op as its shape inputs do, although no shape depends on them.
_SETTINGS = {"SLICE": (1,), "REVERSE_V2": (1,), "CUMSUM": (1,), "PADV2": (2,), "TABLE": (1,)}


@dataclass(frozen=True)
class Use:
    """An op with its operands."""

    op: Op
    inputs: Sequence[Operand | None]
    outputs: Sequence[Operand]
    dequantized_from: Callable[[int], Operand | None] = lambda position: None
    """For the input at a position, what the DEQUANTIZE that writes it reads."""

    def at(self, positions: Iterable[int]) -> list[Operand | None]:
        return [self.inputs[i] if i < len(self.inputs) else None for i in positions]

    def given(self, position: int) -> Operand:
        """An input that the op's signatures demand."""
        return typing.cast(Operand, self.inputs[position])

    @property
    def parameters(self) -> set[int]:
        return {*self.op.shape_inputs, *_SETTINGS.get(self.op.name, ())}

    @property
    def data_inputs(self) -> list[Operand]:
        """The inputs, without constant parameters such as axes, which a compiler folds away."""
        parameters = self.parameters
        return [
            o for i, o in enumerate(self.inputs) if o and (o.data is None or i not in parameters)
        ]

    @property
    def tensors(self) -> list[Operand]:
        return [*self.data_inputs, *self.outputs]

    @property
    def weights(self) -> tuple[int, ...]:
        return (1,) if isinstance(self.op, Weighted) else self.op.weight_inputs


@dataclass(frozen=True)
class Quantity:
    """Something that a rule tests. It has any number of values, of which None is not yet known."""

    words: str
    code: str
    """For the reason that a refusal gives."""
    domain: Domain
    measure: Callable[[Use], Iterable[Any]]


def find(path: Sequence[str], ops: frozenset[str]) -> Quantity:
    """The quantity with that dotted name, in a rule about those ops."""
    subject, *rest = (word.lower() for word in path)
    if len(rest) > 1:
        _choose("test", rest[1], TESTS)
    attributes = _attributes(ops)
    if (select := _selector(subject)) and (rest or subject not in attributes):
        if not rest:
            raise ConfigError(f"{subject} needs one of the properties {', '.join(_PROPERTIES)}")
        return _of_operands(subject, select, _choose("property", rest[0], _PROPERTIES))
    if subject not in _DERIVED and subject not in attributes:
        known = [*attributes, *_DERIVED, *_OPERANDS]
        raise ConfigError(
            f"{quoted(path[0])} is no operand, derived quantity or attribute of this rule's"
            f" ops{suggestion(subject, known)}"
        )
    whole = _DERIVED.get(subject) or _attribute(subject, attributes[subject])
    if not rest:
        return whole
    if subject not in _PAIRS:
        _choose("test", rest[0], TESTS)
    part = _PARTS[_choose("test or part", rest[0], [*_PARTS, *TESTS])]

    def measure_part(use: Use) -> list[Any]:
        pair = list(whole.measure(use))
        return [part(pair)] if pair else []

    return dataclasses.replace(whole, words=f"{whole.words} {rest[0]}", measure=measure_part)


def _choose(noun: str, word: str, known: Iterable[str]) -> str:
    if word not in known:
        raise ConfigError(f"unknown {noun} {quoted(word)}{suggestion(word, known)}")
    return word


def _static(sizes: Iterable[Any]) -> list[int | None]:
    return [dim if isinstance(dim, int) else None for dim in sizes]


def _product(sizes: Iterable[Any]) -> int | None:
    listed = list(sizes)
    return math.prod(listed) if all(isinstance(dim, int) for dim in listed) else None


_PAIRS = ("kernel", "dilated_kernel", "resize_factor", "stride", "dilation", "size")
_PARTS: dict[str, Callable[[list[Any]], Any]] = {
    "height": lambda pair: pair[-2],
    "width": lambda pair: pair[-1],
    "area": lambda pair: None if None in pair else pair[-2] * pair[-1],
}


def _activations(use: Use) -> list[Operand]:
    if use.weights or use.op.name == "TABLE":
        return [use.given(0), *use.outputs]
    return use.tensors


def _stored_weights(use: Use) -> list[Operand]:
    stored = []
    for position, weights in zip(use.weights, use.at(use.weights), strict=True):
        if weights is None:
            continue
        quantized = use.dequantized_from(position) if weights.data is None else None
        stored.append(quantized or weights)
    return stored


_Selector = Callable[[Use], Sequence[Operand | None]]
_OPERANDS: dict[str, _Selector] = {
    "input": lambda use: use.inputs[:1],
    "inputs": lambda use: use.data_inputs,
    "output": lambda use: use.outputs[:1],
    "outputs": lambda use: use.outputs,
    "tensors": lambda use: use.tensors,
    "activations": _activations,
    "weights": lambda use: use.at(use.weights),
    "stored_weights": _stored_weights,
    "bias": lambda use: use.at([2] if isinstance(use.op, Weighted) else []),
    "parameters": lambda use: use.at(sorted(use.parameters)),
}


def _selector(subject: str) -> _Selector | None:
    if numbered := re.fullmatch(r"input([0-9]{1,4})", subject):
        return lambda use: use.at([int(numbered[1])])
    return _OPERANDS.get(subject)


def _dim(axis: int) -> Callable[[Operand], list[int | None]]:
    return lambda o: _static([o.shape[axis] if o.rank >= -axis else 1])


def _largest(constant: Operand) -> float | None:
    q, values = constant.type.quantization, constant.value
    if not values.size or values.dtype.kind == "c" or (q and q.axis is not None):
        return None
    return (float(values.max()) - q.zero_point) * q.scale if q else float(values.max())


_PROPERTIES: dict[str, tuple[str, Domain, Callable[[Operand], Iterable[Any]]]] = {
    "type": ("dtype", KINDS, lambda o: [o.type.kind]),
    "source_type": (
        "dtype",
        tuple(DTYPES),
        lambda o: [getattr(o.type.quantization, "source_type", "") or o.dtype.name],
    ),
    "rank": ("rank", "number", lambda o: [o.rank]),
    "extent": ("size", "number", lambda o: _static(o.shape)),
    "batch": ("size", "number", lambda o: [_product(o.shape[:-3])]),
    "height": ("size", "number", _dim(-3)),
    "width": ("size", "number", _dim(-2)),
    "depth": ("size", "number", _dim(-1)),
    "area": ("size", "number", lambda o: [_product(o.shape[-3:-1])]),
    "rows": ("size", "number", lambda o: [_product(o.shape[:-1])]),
    "elements": ("size", "number", lambda o: [_product(o.shape)]),
    "present": ("operand", "flag", lambda o: [True]),
    "constant": ("constant", "flag", lambda o: [o.data is not None]),
    "value": ("value", "number", lambda o: [None] if o.data is None else _distinct(o)),
    "distinct": (
        "value",
        "flag",
        lambda o: [None if o.data is None else len(_distinct(o)) == o.data.size],
    ),
    "largest": ("value", "number", lambda o: [None if o.data is None else _largest(o)]),
    "quantized": ("quantization", "flag", lambda o: [o.type.quantization is not None]),
    "quantization": ("quantization", "other", lambda o: filter(None, [o.type.quantization])),
    "scale": ("quantization", "number", lambda o: getattr(o.type.quantization, "scales", ())),
    "zero_point": (
        "quantization",
        "number",
        lambda o: getattr(o.type.quantization, "zero_points", ()),
    ),
}


def _distinct(operand: Operand) -> list[Any]:
    return typing.cast(list[Any], np.unique(operand.value.real).tolist())


def _of_operands(subject: str, select: _Selector, name: str) -> Quantity:
    code, domain, read = _PROPERTIES[name]
    omitted = [False] if name == "present" else []

    def measure(use: Use) -> list[Any]:
        return [value for o in select(use) for value in (read(o) if o else omitted)]

    noun = subject if subject.endswith(("bias", "weights")) else subject.removesuffix("s")
    noun = re.sub(r"(?<=input)(?=\d)|_", " ", noun)
    return Quantity(f"{noun} {name.replace('_', ' ')}", code, domain, measure)


@lru_cache(64)
def _attributes(ops: frozenset[str]) -> dict[str, list[type[Op]]]:
    owners: dict[str, list[type[Op]]] = {}
    for name in sorted(ops):
        for field in dataclasses.fields(typing.cast(Any, OPS[name])):
            owners.setdefault(field.name, []).append(OPS[name])
    return owners


_hints: Callable[[type], dict[str, Any]] = cache(typing.get_type_hints)


def _attribute(name: str, owners: list[type[Op]]) -> Quantity:
    hints = [_hints(owner)[name] for owner in owners]
    words = tuple(dict.fromkeys(word for hint in hints for word in _literals(hint)))
    domain: Domain = words or ("flag" if bool in hints else "number")

    def measure(use: Use) -> Iterable[Any]:
        value = vars(use.op).get(name)
        if not isinstance(value, tuple):
            return [] if value is None else [value]
        return ["EXPLICIT"] if words else value

    if name == "padding":
        domain = (*words, "EXPLICIT")
    return Quantity(name.replace("_", " "), "attribute", domain, measure)


def _literals(hint: Any) -> list[str]:
    if isinstance(hint, str):
        return [hint]
    return [word for part in typing.get_args(hint) for word in _literals(part)]


def _window(use: Use) -> Window | None:
    if isinstance(use.op, Convolution):
        return use.op.window(use.given(1))
    return use.op.window if isinstance(use.op, Pool) else None


def _padded(use: Use) -> list[bool | None]:
    """SAME pads nothing if the windows happen to fit."""
    if (window := _window(use)) is None:
        return []
    image = use.outputs[0] if use.op.name == "TRANSPOSE_CONV" else use.given(0)
    sizes = _static(image.shape[1:3])
    if window.padding == "SAME" and None in sizes:
        return [None]
    return [any(any(window.margins(axis, dim or 1)) for axis, dim in enumerate(sizes))]


def _depth_ratio(dividend: Operand, divisor: Operand) -> int | None:
    above, below = _static([dividend.shape[3], divisor.shape[3]])
    return above // below if above and below else None


def _groups(use: Use) -> list[int | None]:
    if use.op.name not in ("CONV_2D", "TRANSPOSE_CONV"):
        return []
    return [_depth_ratio(use.given(0), use.given(1))]


def _depth_multiplier(use: Use) -> list[int | None]:
    if use.op.name != "DEPTHWISE_CONV_2D":
        return []
    return [_depth_ratio(use.given(1), use.given(0))]


def _weight_sum(use: Use) -> list[int | float]:
    """The largest sum of magnitudes that one output channel accumulates."""
    if not isinstance(use.op, Weighted) or (weights := use.given(1)).data is None:
        return []
    rows = np.moveaxis(weights.data, use.op.channel_axis, -1)
    if weights.is_quantized:
        rows = rows - np.array(weights.quantization.zero_points, np.int32)
    return [np.abs(rows).sum(tuple(range(rows.ndim - 1))).max(initial=0).item()]


def _along(use: Use) -> list[int | None]:
    """The axes that the op reduces, joins, splits, pads, normalizes or steps over, from 0."""
    op = use.op
    listed: list[int] | None
    if op.axis_input is not None:
        listed = known_ints(use.given(op.axis_input))
    elif isinstance(op, Pad | MirrorPad):
        margins = use.given(1).data
        listed = None if margins is None else np.flatnonzero(margins.any(-1)).tolist()
    elif isinstance(op, StridedSlice):
        steps = known_ints(use.given(3))
        listed = steps and [axis for axis, step in enumerate(steps) if step != 1]
        if listed and (op.ellipsis_mask or op.new_axis_mask):  # positions are then not axes
            listed = None
    else:
        listed = [vars(op)["axis"]] if "axis" in vars(op) else []
    if listed is None:
        return [None]
    rank = max(_rank_of_axes(use), 1)
    return [*sorted({axis % rank for axis in listed})]


def _rank_of_axes(use: Use) -> int:
    """PACK's axis is one of its output's. Any other op's is one of its input's."""
    return use.outputs[0].rank if use.op.name == "PACK" else use.given(0).rank


def _along_from_end(use: Use) -> list[int | None]:
    rank = _rank_of_axes(use)
    return [None if axis is None else axis - rank for axis in _along(use)]


def _reduced_dims(use: Use) -> list[int | None]:
    shape = use.given(0).shape
    if isinstance(use.op, Reduction) or use.op.name in ("ARG_MAX", "ARG_MIN", "SOFTMAX"):
        return _static(None if axis is None else shape[axis] for axis in _along(use) if shape)
    if use.op.name == "BATCH_MATMUL":
        return _static([shape[-2 if vars(use.op)["transpose_a"] else -1]])
    return _static(use.given(1).shape[1:]) if use.op.name == "FULLY_CONNECTED" else []


def _resize_factor(use: Use) -> list[float | None]:
    """With aligned corners it is the gaps between pixels that are scaled, if there are any."""
    if not isinstance(use.op, Resize) and use.op.name != "TRANSPOSE_CONV":
        return []
    factors: list[float | None] = []
    for old, new in zip(use.given(0).shape[1:3], use.outputs[0].shape[1:3], strict=True):
        if isinstance(old, int) and isinstance(new, int):
            ends = int(getattr(use.op, "align_corners", False) and old > 1)
            factors.append((new - ends) / max(old - ends, 1))
        else:
            factors.append(None)
    return factors


def _output_padding(use: Use) -> list[int | None]:
    """How far a TRANSPOSE_CONV's output reaches past its last window."""
    if use.op.name != "TRANSPOSE_CONV" or (window := _window(use)) is None:
        return []
    olds, news = _static(use.given(0).shape[1:3]), _static(use.outputs[0].shape[1:3])
    paddings: list[int | None] = []
    for axis, (old, new) in enumerate(zip(olds, news, strict=True)):
        if old is None or new is None:
            paddings.append(None)
            continue
        padded_size = new + sum(window.margins(axis, new))
        end_of_last_window = (old - 1) * window.stride[axis] + window.span(axis)
        paddings.append(padded_size - end_of_last_window)
    return paddings


def _overlap(use: Use) -> list[int]:
    window = _window(use)
    return [window.span(axis) - window.stride[axis] for axis in (0, 1)] if window else []


def _scale_ratios(use: Use, inputs: Iterable[Operand]) -> list[float]:
    out = use.outputs[0]
    return [
        x.quantization.scale / out.quantization.scale
        for x in inputs
        if all(o.is_quantized and o.quantization.axis is None for o in (x, out))
    ]


def _product_scale_ratio(use: Use) -> list[float]:
    if not (use.weights == (1,) or use.op.name == "MUL") or not use.given(1).is_quantized:
        return []
    scales = use.given(1).quantization.scales
    return [ratio * scale for ratio in _scale_ratios(use, [use.given(0)]) for scale in scales]


def _slope_scale_ratio(use: Use) -> list[float]:
    if not isinstance(use.op, LeakyRelu):
        return []
    return [abs(use.op.alpha) * ratio for ratio in _scale_ratios(use, [use.given(0)])]


def _broadcasts(use: Use) -> list[bool]:
    if use.op.name == "BATCH_MATMUL":
        return [use.given(0).shape[:-2] != use.given(1).shape[:-2]]
    if not isinstance(use.op, Elementwise):
        return []
    shapes = {operand.shape for operand in use.inputs if operand}
    return [len(shapes) > 1]


_FIGURES: dict[str, Callable[[Use], Iterable[Any]]] = {
    "kernel": lambda use: window.size if (window := _window(use)) else (),
    "dilated_kernel": lambda use: map(window.span, (0, 1)) if (window := _window(use)) else (),
    "groups": _groups,
    "depth_multiplier": _depth_multiplier,
    "weight_sum": _weight_sum,
    "reduced_extent": _reduced_dims,
    "reduced_elements": lambda use: [_product(e)] if (e := _reduced_dims(use)) else [],
    "resize_factor": _resize_factor,
    "output_padding": _output_padding,
    "overlap": _overlap,
    "scale_ratio": lambda use: _scale_ratios(use, [use.given(0)]),
    "input_scale_ratio": lambda use: _scale_ratios(use, use.data_inputs),
    "product_scale_ratio": _product_scale_ratio,
    "slope_scale_ratio": _slope_scale_ratio,
    "input_count": lambda use: [len(use.data_inputs)],
    "output_count": lambda use: [len(use.outputs)],
}
_DERIVED = {
    **{
        name: Quantity(name.replace("_", " "), "size", "number", measure)
        for name, measure in _FIGURES.items()
    },
    "op": Quantity("op", "attribute", tuple(OPS), lambda use: [use.op.name]),
    "along": Quantity("axis", "attribute", "number", _along),
    "along_from_end": Quantity("axis", "attribute", "number", _along_from_end),
    "padded": Quantity("input padded", "attribute", "flag", _padded),
    "broadcasts": Quantity("broadcasting", "broadcast", "flag", _broadcasts),
}
