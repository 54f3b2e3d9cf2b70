"""Tensor types, quantization and operands."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeAlias, final

import numpy as np
import numpy.typing as npt

from delegate.errors import OpError, TooLargeError
from delegate.ir.dims import Dim, Shape, static

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]

_NUMPY_TYPES: dict[str, DType] = {
    name: np.dtype(name)
    for name in (
        *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}
SMALL_TYPES: dict[str, int] = {
    "bfloat16": 16,
    "float8_e4m3fn": 8,
    "float8_e4m3fnuz": 8,
    "float8_e5m2": 8,
    "float8_e5m2fnuz": 8,
    "float8_e8m0fnu": 8,
    "float4_e2m1fn": 4,
    "int4": 4,
    "uint4": 4,
    "int2": 2,
    "uint2": 2,
}
"""The bits of each type that values are stored in, and that only a CAST computes with."""
MAX_RANK = 16
MAX_TENSOR_BYTES = 2**30


class _ElementTypes(Mapping[str, DType]):
    """By name. ml_dtypes takes up to a second to import, so that waits for the first small type."""

    def __getitem__(self, name: str) -> DType:
        if name not in SMALL_TYPES:
            return _NUMPY_TYPES[name]
        import ml_dtypes

        dtype: DType = np.dtype(getattr(ml_dtypes, name))
        return dtype

    def __contains__(self, name: object) -> bool:
        return name in _NUMPY_TYPES or name in SMALL_TYPES

    def __iter__(self) -> Iterator[str]:
        return iter([*_NUMPY_TYPES, *SMALL_TYPES])

    def __len__(self) -> int:
        return len(_NUMPY_TYPES) + len(SMALL_TYPES)


DTYPES = _ElementTypes()


@lru_cache(256)  # `dtype.name` is slow
def type_name(dtype: DType) -> str:
    """Its key in DTYPES, or "" if no tensor can have it."""
    return dtype.name if dtype.name in DTYPES and dtype.isnative else ""


@dataclass(frozen=True)
class Quantization:
    """real value = (stored value - zero point) * scale.

    With `axis` set, there is a scale and a zero point for each index along that axis.
    """

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None = None
    source_type: str = field(default="", compare=False)
    """The element type in the model's file, such as int4, if the tensor has another in memory."""

    def __post_init__(self) -> None:
        count = len(self.scales)
        if count != len(self.zero_points) or count == 0 or (self.axis is None and count > 1):
            raise OpError(f"{count} scales do not match {len(self.zero_points)} zero points")

    @property
    def scale(self) -> float:
        """The scale of a tensor that has only one."""
        (scale,) = self.scales
        return scale

    @property
    def zero_point(self) -> int:
        """The zero point of a tensor that has only one."""
        (zero_point,) = self.zero_points
        return zero_point

    def __str__(self) -> str:
        if self.axis is None:
            return f"scale {self.scale:.6g}, zero point {self.zero_point}"
        return f"{len(self.scales)} scales on axis {self.axis}"


@dataclass(frozen=True, slots=True)
class TensorType:
    """An element type, a shape whose dims may be symbolic, and a quantization if any."""

    dtype: DType
    shape: Shape
    quantization: Quantization | None = None

    @property
    def kind(self) -> str:
        """The element type as op signatures name it: `float32`, `qint8`, `qint8/channel`.

        A bias's scale is implied by its op, so 32-bit and 64-bit integers go by their plain names.
        """
        name = type_name(self.dtype)
        if self.quantization is None or self.dtype.itemsize > 2:
            return name
        return f"q{name}" if self.quantization.axis is None else f"q{name}/channel"

    def with_shape(self, shape: Iterable[Dim]) -> TensorType:
        return TensorType(self.dtype, tuple(shape), self.quantization)

    def validate(self) -> None:
        """Raises OpError for a type that no tensor can have, or that is past a limit."""
        if not (isinstance(self.dtype, np.dtype) and type_name(self.dtype)):
            raise OpError(f"{self.dtype} is not a tensor type")
        check_shape(self.shape, self.dtype)
        if (quantization := self.quantization) is None:
            return
        if self.dtype.kind not in "iu":
            raise OpError(f"a {self.dtype} tensor cannot be quantized")
        scales = quantization.scales
        axis = quantization.axis
        # Pruned channels are stored with a scale of 0, and so are some biases.
        may_be_zero = axis is not None or self.dtype.itemsize > 2
        if not math.isfinite(sum(scales)) or min(scales) < 0 or not (may_be_zero or scales[0]):
            raise OpError("a scale is not a positive number")
        limits = np.iinfo(self.dtype)
        if min(quantization.zero_points) < limits.min or max(quantization.zero_points) > limits.max:
            raise OpError(f"a zero point is outside the range of {self.dtype}")
        if axis is not None and not (
            0 <= axis < len(self.shape) and self.shape[axis] == len(scales)
        ):
            raise OpError(f"{quantization} do not fit the shape {format_shape(self.shape)}")

    def __str__(self) -> str:
        return f"{self.dtype}{format_shape(self.shape)}"


@final
@dataclass(frozen=True, slots=True, eq=False)
class Operand:
    """A tensor of a model. `data` is its value if it is a constant.

    For a symbolic shape, `planned_shape` is the size that memory is set aside for. It is a hint,
    not a bound. Inside shape rules `data` may hold symbolic dims, as an array of objects.
    """

    type: TensorType
    data: Array | None = field(default=None, repr=False)
    name: str = ""
    planned_shape: tuple[int, ...] | None = None

    @staticmethod
    def constant(data: Array, quantization: Quantization | None = None, name: str = "") -> Operand:
        return Operand(TensorType(data.dtype, data.shape, quantization), data, name)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def value(self) -> Array:
        """The data of an operand that must be a constant."""
        if self.data is None:
            raise OpError("an operand that must be a constant is not")
        return self.data

    @property
    def quantization(self) -> Quantization:
        """The quantization of an operand that must have one."""
        if self.type.quantization is None:
            raise OpError("an operand that must be quantized has no scale")
        return self.type.quantization

    @property
    def is_quantized(self) -> bool:
        """Whether this is an 8-bit or 16-bit tensor with a scale."""
        return self.type.quantization is not None and self.dtype.itemsize <= 2

    @property
    def expected_shape(self) -> tuple[int, ...]:
        """The shape for estimates of work and memory: the planned one, or 1 for each unknown."""
        return self.planned_shape or static(self.type.shape)

    @property
    def expected_size(self) -> int:
        return math.prod(self.expected_shape)


def format_shape(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def check_shape(shape: Shape, dtype: DType) -> None:
    if len(shape) > MAX_RANK:
        raise TooLargeError(f"rank {len(shape)} is above the limit of {MAX_RANK}")
    size = dtype.itemsize
    for dim in shape:
        if isinstance(dim, int) and dim != 0:  # NumPy also refuses a vast array that is empty
            if dim < 0:
                raise OpError(f"the shape {format_shape(shape)} has a negative dim")
            size *= dim
    if size > MAX_TENSOR_BYTES:
        raise TooLargeError(
            f"{dtype}{format_shape(shape)} is above the limit of {MAX_TENSOR_BYTES:,} bytes"
            " for one tensor"
        )


def dequantize_array(stored: Array, q: Quantization, precision: npt.DTypeLike) -> Array:
    """The real values, with the scales and zero points rounded to that precision."""
    along = [-1 if axis == q.axis else 1 for axis in range(stored.ndim)]
    points, scales = (np.array(x, precision).reshape(along) for x in (q.zero_points, q.scales))
    return np.asarray((stored - points) * scales, precision)


def widened(dtype: DType) -> DType:
    """The ordinary type that holds every value of a small one."""
    if (name := type_name(dtype)) not in SMALL_TYPES:
        return dtype
    return np.dtype("float32" if "float" in name else f"{name[:-1]}8")
