"""A plain use of each op, and the model that holds it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from delegate.errors import OpError
from delegate.ir.model import AcceleratorModel, Operation
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import DTYPES, Operand, Quantization, TensorType
from delegate.ops import OPS, Op
from delegate.ops.elementwise import Elementwise
from delegate.ops.layers import Weighted
from delegate.ops.pooling import Pool
from delegate.ops.reduction import Reduction

Sizes = tuple[int, ...]
SHAPES: list[Sizes] = [
    (),
    (4,),
    (2, 4),
    (1, 8, 4),
    (1, 8, 8, 4),
    (1, 2, 8, 8, 4),
    (1, 2, 2, 8, 8, 4),
]
"""By rank."""
_SCALE = 2**-4
# The ranges of results that runtimes insist on, as the ends of the real values.
_FIXED_RANGES = {
    "LOGISTIC": (0, 1),
    "SOFTMAX": (0, 1),
    "TANH": (-1, 1),
    "L2_NORMALIZATION": (-1, 1),
}


@dataclass(frozen=True)
class Given:
    """An input. It is a constant if it has a value."""

    shape: Sizes
    value: Any = None


@dataclass(frozen=True)
class Question:
    op: Op
    inputs: tuple[Given | None, ...]
    kinds: tuple[str, ...] = ()
    """Of the inputs."""
    results: tuple[str, ...] = ()
    """The kinds of the outputs. The last serves for any further ones."""
    rescales: bool = False
    """Whether the output's scale is unlike the input's."""
    packs_weights: bool = False
    """Whether the weights are int4 in the file."""

    def model(self) -> AcceleratorModel | None:
        """None if there is no such operation."""
        try:
            inputs = [self._operand(i, x) if x else None for i, x in enumerate(self.inputs)]
            given = tuple(x.type.kind if x else None for x in inputs)
            signatures = self.op.even_signatures if self.op.round_even else self.op.signatures
            if not signatures.accept(given, self.results):
                return None
            inferred = self.op.infer(ShapeEnv(), *inputs)
            shapes = inferred if isinstance(inferred, list) else [inferred]
            kinds = (self.results[min(i, len(self.results) - 1)] for i in range(len(shapes)))
            outputs = [
                Operand(self._result_type(*pair)) for pair in zip(kinds, shapes, strict=True)
            ]
            operands = [*filter(None, inputs), *outputs]
            reads = tuple(operands.index(x) if x else None for x in inputs)
            writes = tuple(range(len(operands) - len(outputs), len(operands)))
            varying = tuple(i for i in reads if i is not None and operands[i].data is None)
            model = AcceleratorModel(
                tuple(operands), (Operation(self.op, reads, writes),), varying, writes
            )
            if self.op.refusal(inputs, outputs):
                return None
            model.validate()
        except OpError:
            return None
        return model

    def _operand(self, position: int, x: Given) -> Operand:
        is_layer = isinstance(self.op, Weighted)
        kind = _tensor_type(self.kinds[position], x.shape, self._scale_axis(position, len(x.shape)))
        if is_layer and position == 2 and self.kinds[0].startswith("q"):
            count = x.shape[0] if self.kinds[1].endswith("channel") else 1
            scales = Quantization((_SCALE**2,) * count, (0,) * count, 0 if count > 1 else None)
            kind = TensorType(kind.dtype, x.shape, scales)
        if self.packs_weights and position == 1 and kind.quantization:
            kind = replace(kind, quantization=replace(kind.quantization, source_type="int4"))
        return Operand(
            kind, None if x.value is None else np.full(x.shape, x.value).astype(kind.dtype)
        )

    def _scale_axis(self, position: int, rank: int) -> int:
        """Where a tensor has a scale for each channel. One scale would be no test of that."""
        if isinstance(self.op, Weighted) and position == 1:
            return self.op.channel_axis % rank
        return rank - 1 if self.op.name in ("QUANTIZE", "DEQUANTIZE") else 0

    def _result_type(self, kind: str, shape: Any) -> TensorType:
        plain = _tensor_type(kind, shape, self._scale_axis(0, len(shape)))
        if (q := plain.quantization) is None or q.axis is not None:
            return plain
        scale = 2 * q.scale if self.rescales else q.scale
        zero_point = q.zero_point
        if self.op.name in _FIXED_RANGES:
            low, high = _FIXED_RANGES[self.op.name]
            steps = 2 ** (8 * plain.dtype.itemsize)
            if plain.dtype == np.int16:  # it is symmetric
                low = -high
            scale = (high - low) / steps
            if low == 0:
                zero_point -= steps // 2
        elif self.op.name == "LOG_SOFTMAX" and plain.dtype.itemsize == 1:
            zero_point += 127
        return TensorType(plain.dtype, shape, Quantization((scale,), (zero_point,)))


def _tensor_type(kind: str, shape: Sizes, axis: int) -> TensorType:
    name, _, per_channel = kind.partition("/")
    dtype = DTYPES[name.removeprefix("q")]
    if name in DTYPES:
        return TensorType(dtype, shape)
    if per_channel and not shape:
        raise OpError("a scalar has no channels")
    count = shape[axis] if per_channel else 1
    middle = 2 ** (8 * dtype.itemsize - 1) if dtype.kind == "u" else 0
    return TensorType(
        dtype,
        shape,
        Quantization((_SCALE,) * count, (middle,) * count, axis if per_channel else None),
    )


def ones(*shape: int) -> Given:
    return Given(shape, 1)


def numbers(values: Any) -> Given:
    return Given(np.shape(values), values)


def _lstm(s: Sizes) -> list[Given | None]:
    units = 4
    state = Given((s[0], 4))
    weights = [*[ones(units, s[-1])] * 4, *[ones(units, units)] * 4]
    return [*weights, *[None] * 3, *[ones(units)] * 4, None, None, state, state, *[None] * 4]


def _margins(s: Sizes) -> Given:
    return numbers([[int(0 < axis < len(s) - 1 or len(s) < 3)] * 2 for axis in range(len(s))])


_OTHER_INPUTS: dict[str, Callable[[Sizes], Sequence[Given | None]]] = {
    "CONV_2D TRANSPOSE_CONV": lambda s: [ones(4, 3, 3, s[-1]), ones(4)],
    "CONV_3D": lambda s: [ones(1, 3, 3, s[-1], 4), ones(4)],
    "DEPTHWISE_CONV_2D": lambda s: [ones(1, 3, 3, s[-1]), ones(s[-1])],
    "FULLY_CONNECTED": lambda s: [ones(4, s[-1]), ones(4)],
    "BATCH_MATMUL": lambda s: [Given((*s[:-2], s[-1], s[-1]))],
    "PRELU LAYER_NORM RMS_NORM": lambda s: [ones(s[-1])],
    "ATTENTION": lambda s: [Given(s), Given(s)],
    "PAD MIRROR_PAD": lambda s: [_margins(s)],
    "PADV2": lambda s: [_margins(s), ones()],
    "SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND": lambda s: [numbers([1, 1]), numbers([[0, 0], [0, 0]])],
    "TRANSPOSE": lambda s: [numbers(list(reversed(range(len(s)))))],
    "REVERSE_V2": lambda s: [numbers([len(s) - 1])],
    "TILE": lambda s: [numbers([2] * len(s))],
    "BROADCAST_TO": lambda s: [numbers([2 * s[0] if s[0] == 1 else s[0], *s[1:]])],
    "RESHAPE": lambda s: [numbers([*s[:-2], *reversed(s[-2:])] or [1])],
    "CUMSUM CUMPROD ARG_MAX ARG_MIN SPLIT": lambda s: [numbers(len(s) - 1)],
    "EXPAND_DIMS": lambda s: [numbers(0)],
    "SPLIT_V": lambda s: [numbers([1, s[-1] - 1]), numbers(len(s) - 1)],
    "TOPK_V2": lambda s: [numbers(2)],
    "FILL": lambda s: [numbers([2, 4])],
    "GATHER EMBEDDING_LOOKUP": lambda s: [Given((2,), 0)],
    "GATHER_ND": lambda s: [Given((2, 1), 0)],
    "GATHER_ELEMENTS": lambda s: [Given(s, 0)],
    "SCATTER_ND": lambda s: [numbers([[i] for i in range(s[0])]), numbers(s)],
    "ONE_HOT": lambda s: [numbers(3), ones(), numbers(0)],
    "CONCATENATION PACK ADD_N": lambda s: [Given(s)],
    "SLICE": lambda s: [numbers([0] * len(s)), numbers([*s[:-1], 2])],
    "STRIDED_SLICE": lambda s: [numbers([0] * len(s)), numbers([*s[:-1], 2]), ones(len(s))],
    "DYNAMIC_UPDATE_SLICE": lambda s: [Given((*s[:-1], 2)), numbers([0] * len(s))],
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": lambda s: [numbers([16, 16])],
    "RFFT2D": lambda s: [numbers(s[-2:])],
    "TABLE": lambda s: [ones(256)],
    "LSTM UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
    "RNN UNIDIRECTIONAL_SEQUENCE_RNN": lambda s: [
        ones(4, s[-1]),
        ones(4, 4),
        ones(4),
        Given((s[0], 4)),
    ],
    "SVDF": lambda s: [ones(4, s[-1]), ones(4, 3), ones(4), Given((s[0], 12))],
}
_OTHERS = {name: make for names, make in _OTHER_INPUTS.items() for name in names.split()}
_ATTRIBUTES: dict[str, dict[str, Any]] = {
    **{name: {"padding": "SAME"} for name in ("CONV_2D", "DEPTHWISE_CONV_2D")},
    **{name: {"block_size": 2} for name in ("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")},
    **{name: {"count": 2} for name in ("SPLIT", "SPLIT_V")},
    **{name: {"axis": -1} for name in ("CONCATENATION",)},
    "UNPACK": {"count": 4, "axis": -1},
    "FULLY_CONNECTED": {"keep_dims": False},
    "LOCAL_RESPONSE_NORMALIZATION": {"radius": 1, "bias": 1.0, "alpha": 1.0, "beta": 0.5},
}


def plain_use(name: str, rank: int) -> Question | None:
    """The op on an input of that rank, as yet without kinds. None if we know no such use."""
    definition = OPS[name]
    shape = SHAPES[rank]
    attributes = _ATTRIBUTES.get(name, {})
    others: Sequence[Given | None] = []
    slots = definition.signatures.rows()[0][0]
    if name in _OTHERS:
        if not shape and name not in ("FILL", "RESHAPE", "EXPAND_DIMS", "PACK"):
            return None
        others = _OTHERS[name](shape)
    elif issubclass(definition, Reduction):
        others = [numbers([1, 2] if rank == 4 else [rank - 1])]
        attributes = {"keep_dims": True}
    elif issubclass(definition, Pool):
        attributes = {"size": (2, 2), "padding": "SAME"}
    elif issubclass(definition, Elementwise):
        others = [Given(shape)] * (len(slots) - 1)
    elif len(slots) > 1 or name.startswith(("STABLEHLO", "RANDOM")):
        return None
    if name == "TRANSPOSE_CONV":
        others = [*others, numbers([1, 16, 16, 4])]
        attributes = {"stride": (2, 2), "padding": "SAME"}
    return Question(definition(**attributes), (Given(shape), *others))
