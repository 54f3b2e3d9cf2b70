"""What an op's ONNX form is written with: nodes over tensors that get their names last."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
from onnx import TensorProto, defs, helper

from delegate.errors import UnsupportedError
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.dims import Shape
from delegate.ir.tensors import DTYPES, Array, DType, Quantization, TensorType

OPSET = 21
"""The first whose QuantizeLinear has 16 bits."""
LATER_OPSETS = {"RMSNormalization": 23}
_SMALL_BYTES = 256
"""Equal constants of up to this size are one initializer."""


@dataclass(eq=False)
class DraftTensor:
    dtype: DType
    hint: str = ""
    """The name that it gets, unless that is taken."""
    data: Array | None = None


@dataclass(eq=False)
class DraftNode:
    op: str
    inputs: Sequence[DraftTensor | None]
    outputs: Sequence[DraftTensor]
    attributes: dict[str, Any]
    origins: frozenset[int]


@dataclass(eq=False)
class DraftGraph:
    nodes: list[DraftNode] = field(default_factory=list)
    inputs: list[tuple[DraftTensor, Shape | None]] = field(default_factory=list)
    outputs: list[tuple[DraftTensor, Shape | None]] = field(default_factory=list)


Source: TypeAlias = Value | DraftTensor | None
"""A node's input. A quantized Value is dequantized."""


@dataclass
class Emitter:
    """Appends the nodes of one operation. A type that ONNX lacks raises UnsupportedError."""

    graph: DraftGraph
    tensors: dict[Hashable, DraftTensor]
    """By key, the values that are written so far, and the constants."""
    constants: dict[Hashable, DraftTensor]
    """The small constants of the whole file, by content."""
    outputs: Sequence[Value] = ()
    origins: frozenset[int] = frozenset()
    in_float: bool = True
    """False if the operation works on the integers that quantized tensors store."""

    @property
    def out(self) -> Value:
        return self.outputs[0]

    def __call__(
        self, op: str, *inputs: Source, gives: npt.DTypeLike | None = None, **attributes: Any
    ) -> DraftTensor:
        """A node with one output, whose type is `gives` or else that of its first input."""
        return self.several(op, inputs, [gives], **attributes)[0]

    def several(
        self,
        op: str,
        inputs: Sequence[Source],
        gives: Sequence[npt.DTypeLike | None],
        **attributes: Any,
    ) -> list[DraftTensor]:
        given = [self.real(x) if x else None for x in inputs]
        while given and given[-1] is None:
            given.pop()
        first = next(filter(None, given))
        outputs = [DraftTensor(first.dtype if kind is None else np.dtype(kind)) for kind in gives]
        _check_types(op, "inputs", given)
        _check_types(op, "outputs", outputs)
        self.graph.nodes.append(DraftNode(op, given, outputs, attributes, self.origins))
        return outputs

    def constant(self, values: npt.ArrayLike, dtype: npt.DTypeLike, hint: str = "") -> DraftTensor:
        data = np.asarray(values, dtype)
        element_type(data.dtype)
        tensor = DraftTensor(data.dtype, hint, data)
        if hint or data.nbytes > _SMALL_BYTES:
            return tensor
        return self.constants.setdefault((data.dtype, data.shape, data.tobytes()), tensor)

    def stored(self, x: Value) -> DraftTensor:
        """The tensor as it is stored, even if that is quantized."""
        if x.key not in self.tensors:
            self.tensors[x.key] = self.constant(x.need("it"), x.dtype, _hint(x))
        return self.tensors[x.key]

    def real(self, x: Value | DraftTensor) -> DraftTensor:
        """Each reader gets a DequantizeLinear of its own, as a group needs."""
        if isinstance(x, DraftTensor):
            return x
        if self.in_float and x.operand.is_quantized:
            return self.dequantized(self._packed(x), x.operand.quantization)
        return self.stored(x)

    def _packed(self, x: Value) -> DraftTensor:
        """As it is stored, but for 4-bit weights, which have a byte each only in memory."""
        name = x.operand.quantization.source_type
        if x.data is None or name not in ("int4", "uint4"):
            return self.stored(x)
        if (x.key, name) not in self.tensors:
            self.tensors[x.key, name] = self.constant(x.data, DTYPES[name], _hint(x))
        return self.tensors[x.key, name]

    def dequantized(self, x: DraftTensor, quantization: Quantization) -> DraftTensor:
        # ONNX Runtime changes the signedness of weights in place, and fails on a shared zero point.
        owner = "" if x.data is None else x.hint or "weights"
        parameters, axis = self._parameters(quantization, x.dtype, owner)
        return self("DequantizeLinear", x, *parameters, gives=np.float32, **axis)

    def quantized(self, x: DraftTensor, kind: TensorType) -> DraftTensor:
        assert kind.quantization
        parameters, axis = self._parameters(kind.quantization, kind.dtype)
        x = self.cast(x, np.float32)
        return self("QuantizeLinear", x, *parameters, gives=kind.dtype, **axis)

    def rounded(self, x: DraftTensor, like: Value | None = None) -> DraftTensor:
        """Ends one group and begins the next, with the quantization of `like` or of the output."""
        like = like or self.out
        quantization = like.type.quantization
        if not (self.in_float and like.operand.is_quantized and quantization):
            return x
        if quantization.axis is not None:
            return x
        return self.dequantized(self.quantized(x, like.type), quantization)

    def cast(self, x: Value | DraftTensor, dtype: npt.DTypeLike) -> DraftTensor:
        x, dtype = self.real(x), np.dtype(dtype)
        if x.dtype == dtype:
            return x
        # Our CAST overflows, where ONNX's by default saturates.
        overflow = {"saturate": 0} if dtype.name.startswith("float8") else {}
        return self("Cast", x, gives=dtype, to=element_type(dtype), **overflow)

    def ints(self, values: Value | npt.ArrayLike) -> DraftTensor:
        """As int64, which ONNX wants for shapes, axes and most indices."""
        if not isinstance(values, Value):
            return self.constant(values, np.int64)
        if values.data is None:
            return self.cast(self.stored(values), np.int64)
        return self.constant(values.data, np.int64)

    def int_list(self, x: Value) -> DraftTensor:
        """As int64 of rank 1."""
        if x.data is not None:
            return self.ints(x.data.ravel())
        return self.ints(x) if x.rank == 1 else self("Reshape", self.ints(x), self.ints([-1]))

    def scalar(self, x: Value) -> DraftTensor:
        """A tensor of one element, at rank 0."""
        if not x.rank:
            return self.real(x)
        if x.data is not None and not x.operand.is_quantized:
            return self.constant(x.data.reshape(()), x.dtype)
        return self("Squeeze", x)

    def unsqueezed(self, x: Value, *axes: int) -> DraftTensor:
        if x.data is not None and not x.operand.is_quantized:
            return self.constant(np.expand_dims(x.data, axes), x.dtype, x.operand.name)
        return self("Unsqueeze", x, self.ints(axes))

    def shape(self, x: Value) -> DraftTensor:
        if dims.is_static(x.shape):
            return self.ints(dims.static(x.shape))
        return self("Shape", self.stored(x), gives=np.int64)

    def _parameters(
        self, quantization: Quantization, dtype: DType, owner: str = ""
    ) -> tuple[list[DraftTensor], dict[str, int]]:
        """Those that have an `owner` are named after it, and are not shared."""
        shape = () if quantization.axis is None else (-1,)
        scales = self.constant(
            np.reshape(quantization.scales, shape), np.float32, owner and f"{owner}_scale"
        )
        zero_points = self.constant(
            np.reshape(quantization.zero_points, shape), dtype, owner and f"{owner}_zero_point"
        )
        axis = {} if quantization.axis is None else {"axis": quantization.axis}
        return [scales, zero_points], axis


def _hint(constant: Value) -> str:
    """Equal integers with other scales must not be one initializer, which a provider would give
    one scale. A constant with a hint is not shared."""
    return constant.operand.name or ("constant" if constant.operand.is_quantized else "")


def element_type(dtype: DType) -> int:
    """ONNX's number for a type."""
    if _type_name(dtype) not in _allowed_types("Identity", "inputs", 0) or dtype.kind == "c":
        raise UnsupportedError(f"ONNX's ops at opset {OPSET} do not compute in {dtype}")
    return int(helper.np_dtype_to_tensor_dtype(dtype))


@cache
def _type_name(dtype: DType) -> str:
    """As a schema spells it."""
    try:
        return (
            f"tensor({TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()})"
        )
    except (KeyError, ValueError):  # an older onnx lacks some small types
        return ""


@cache
def _allowed_types(op: str, side: str, position: int) -> frozenset[str]:
    formal = getattr(defs.get_schema(op, LATER_OPSETS.get(op, OPSET)), side)
    return frozenset(formal[min(position, len(formal) - 1)].types)


def _check_types(op: str, side: str, tensors: Sequence[DraftTensor | None]) -> None:
    for position, x in enumerate(tensors):
        if x and _type_name(x.dtype) not in _allowed_types(op, side, position):
            raise UnsupportedError(f"ONNX has no {op} of {x.dtype}")
