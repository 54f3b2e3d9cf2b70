"""Two-operation models with known results, in enough forms that a device takes one of them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from delegate.device.protocol import DeviceTolerance
from delegate.device.tolerance import allowed_error
from delegate.ir.dims import Dim
from delegate.ir.model import AcceleratorModel, Operation
from delegate.ir.tensors import Array, Operand, Quantization, TensorType
from delegate.ops import OPS

_KINDS = ("float32", "qint8", "quint8", "qint16", "int32", "float16")
_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
}
_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_POOLS = ("MAX_POOL_2D", "AVERAGE_POOL_2D")
_UNARY: dict[str, Callable[[Array], Array]] = {
    "RELU": lambda x: np.maximum(x, 0),
    "RELU6": lambda x: np.clip(x, 0, 6),
    "ABS": np.abs,
    "NEG": np.negative,
    **dict.fromkeys(_POOLS, np.positive),
}
_CURVES: dict[str, Callable[[Array], Array]] = {
    "TANH": np.tanh,
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "SOFTMAX": lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
}
_CURVE_TOLERANCE = 0.01  # wide enough for half precision


@dataclass(frozen=True)
class Sample:
    """`op` applied twice. Operand 0 is the input, 1 is between, 2 the output, the rest constants.

    Values are small whole numbers at a scale of 1, so that neither a device's rounding nor half
    precision changes a result, but for a curve's.
    """

    op: str
    kind: str
    rank: int
    rows: Dim = 1
    channels: int = 16
    seed: int = 0
    stated: DeviceTolerance = field(default_factory=DeviceTolerance)
    """The tolerance of the device that it is for."""

    def __str__(self) -> str:
        return f"{self.op} of {self.kind} at rank {self.rank}"

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.kind.removeprefix("q"))

    def margin(self, operand: int, values: Sequence[Array]) -> float:
        """How far that operand may be off. The second operation scales the first's error."""
        if operand not in (1, 2):
            return 0
        margin = allowed_error(self.stated, values[operand])
        if operand == 2:
            gain = float(np.abs(self._factors).max()) if self.op in ("MUL", *_WEIGHTED) else 1
            margin += gain * allowed_error(self.stated, values[1])
        return margin + (_CURVE_TOLERANCE if self.op in _CURVES else 0)

    @cached_property
    def model(self) -> AcceleratorModel:
        shape = (1,) * (self.rank - 2) + (self.rows, self.channels)
        tensor = Operand(TensorType(self.dtype, shape, self._quantization))
        attributes: dict[str, Any] = {"size": (1, 1)} if self.op in _POOLS else {}
        op, constants = OPS[self.op](**attributes), self._constants()
        others = range(3, 3 + len(constants))
        operations = tuple(Operation(op, (first, *others), (first + 1,)) for first in (0, 1))
        return AcceleratorModel((tensor,) * 3 + constants, operations, (0,), (2,))

    def run(self, seed: int, rows: int | None = None) -> list[Array]:
        """The value of every operand in one run. `rows` is for a model that leaves them open."""
        shape = [e if isinstance(e, int) else rows or 0 for e in self.model.operands[0].shape]
        values = [np.random.default_rng(seed).integers(-9, 10, shape).astype(np.float32)]
        for _ in self.model.operations:
            values.append(self._apply(values[-1]))
        return [*map(self._stored, values), *(o.value for o in self.model.operands[3:])]

    @property
    def _quantization(self) -> Quantization | None:
        zero_point = 128 if self.kind == "quint8" else 0
        return Quantization((1.0,), (zero_point,)) if self.kind.startswith("q") else None

    @cached_property
    def _factors(self) -> Array:
        is_full = self.op in _BINARY and isinstance(self.rows, int)
        shape = (self.rows, self.channels) if is_full else (self.channels,)
        return np.random.default_rng([self.seed, 1]).choice(np.float32([-2, -1, 1, 3]), shape)  # type: ignore[arg-type]

    def _apply(self, x: Array) -> Array:
        if function := (_UNARY | _CURVES).get(self.op):
            return function(x)
        return _BINARY.get(self.op, np.multiply)(x, self._factors)

    def _constants(self) -> tuple[Operand, ...]:
        if self.op in _BINARY:
            return (
                Operand.constant(self._stored(self._ranked(self._factors)), self._quantization),
            )
        if self.op not in _WEIGHTED:
            return ()
        weights = {
            "CONV_2D": np.diag(self._factors)[:, None, None],
            "DEPTHWISE_CONV_2D": self._factors[None, None, None],
        }.get(self.op, np.diag(self._factors))
        stored, bias_type = self._stored(weights), "int32" if self._quantization else self.kind
        if self.kind == "qint16":
            stored, bias_type = stored.astype(np.int8), "int64"
        unit = self._quantization and Quantization((1.0,), (0,))
        bias = Operand.constant(np.zeros(self.channels, bias_type), unit)
        return Operand.constant(stored, self._quantization), bias

    def _ranked(self, array: Array) -> Array:
        return array.reshape((1,) * (self.rank - array.ndim) + array.shape)

    def _stored(self, real: Array) -> Array:
        zero_point = self._quantization.zero_point if self._quantization else 0
        return (real + zero_point).astype(self.dtype)


def samples() -> Iterator[Sample]:
    """Those with constants come first, since they allow more checks."""
    for op, kind, rank in itertools.product(
        (*_BINARY, *_WEIGHTED, *_UNARY, *_CURVES), _KINDS, (4, 2)
    ):
        only_rank = 2 if op == "FULLY_CONNECTED" else 4 if op.endswith("_2D") else rank
        if rank == only_rank and (op not in _CURVES or kind.startswith("float")):
            sample = Sample(op, kind, rank)
            first = sample.model.operations[0]
            if not first.definition.refusal(*first.operands(sample.model.operands)):
                yield sample
