"""ModelBuilder: small TFLite models, made in memory without a converter."""

import copy
import inspect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, final

import numpy as np
import numpy.typing as npt

from delegate.errors import ConfigError, OpError, UnsupportedError
from delegate.formats.tflite.flatbuffer import pack
from delegate.formats.tflite.operators import CONVERTERS
from delegate.formats.tflite.schema import OPERATORS, VERSION, Table, schema
from delegate.formats.tflite.source import Source
from delegate.formats.tflite.writer import set_options, tensor_table
from delegate.ir import dims
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import DType, Operand, Quantization, TensorType
from delegate.ops import Op
from delegate.testing.options import options_table
from delegate.text import counted, quoted, suggestion

Dims = Sequence[int | None]
"""A shape, with None for a dim that is not known until the model runs."""
Scale = float | Sequence[float] | npt.NDArray[Any] | None
ZeroPoint = int | Sequence[int] | npt.NDArray[Any]

_NUMBERS = {name: number for number, name in OPERATORS.items()}
_OLDEST_VERSIONS = {"BROADCAST_TO": 2}


@final
@dataclass(frozen=True)
class Tensor:
    """A tensor of the model that is being built."""

    name: str
    dtype: DType
    shape: tuple[int | None, ...]
    _index: int = field(repr=False)
    _owner: object = field(repr=False)


class ModelBuilder:
    """Builds a TFLite model, which `Session` and LiteRT both run.

    Wherever a tensor is declared, a `scale` makes it quantized. Several scales apply along `axis`.
    """

    def __init__(self) -> None:
        self._model = schema.ModelT()
        self._model.version = VERSION
        self._model.buffers, self._model.operatorCodes = [schema.BufferT()], []
        self._model.subgraphs, self._model.signatureDefs = [], []
        self._begin_graph()

    def input(
        self,
        name: str,
        shape: Dims,
        dtype: npt.DTypeLike = "float32",
        *,
        scale: Scale = None,
        zero_point: ZeroPoint = 0,
        axis: int = 0,
    ) -> Tensor:
        """Adds an input of the model."""
        tensor = self.tensor(shape, dtype, name=name, scale=scale, zero_point=zero_point, axis=axis)
        self._graph.inputs.append(self._index_of(tensor))
        return tensor

    def constant(
        self,
        data: npt.ArrayLike,
        dtype: npt.DTypeLike | None = None,
        *,
        name: str | None = None,
        scale: Scale = None,
        zero_point: ZeroPoint = 0,
        axis: int = 0,
    ) -> Tensor:
        """Adds a constant. `data` holds the stored values. Python's numbers become 32-bit ones."""
        array = _stored(data, dtype)
        tensor = self._add(
            Operand.constant(array, _quantization(scale, zero_point, axis)), name, "constant"
        )
        buffer = schema.BufferT()
        buffer.data = np.frombuffer(array.tobytes(), np.uint8)
        self._graph.tensors[-1].buffer = len(self._model.buffers)
        self._model.buffers.append(buffer)
        return tensor

    def tensor(
        self,
        shape: Dims,
        dtype: npt.DTypeLike = "float32",
        *,
        name: str | None = None,
        scale: Scale = None,
        zero_point: ZeroPoint = 0,
        axis: int = 0,
    ) -> Tensor:
        """Declares a tensor for `node` to write."""
        kind = TensorType(
            np.dtype(dtype), self._shape(shape), _quantization(scale, zero_point, axis)
        )
        return self._add(Operand(kind), name, "tensor")

    def variable(
        self,
        shape: Sequence[int],
        dtype: npt.DTypeLike = "float32",
        *,
        name: str | None = None,
        scale: Scale = None,
        zero_point: ZeroPoint = 0,
    ) -> Tensor:
        """Declares a variable tensor: the state of an LSTM, an RNN or an SVDF."""
        tensor = self.tensor(shape, dtype, name=name, scale=scale, zero_point=zero_point)
        self._graph.tensors[-1].isVariable = True
        return tensor

    def resource(self, name: str) -> Tensor:
        """Adds a VAR_HANDLE. In all graphs of a model, equal names mean the same variable."""
        handle = self.tensor([], np.int32, name=name)
        self._graph.tensors[-1].type = schema.TensorType.RESOURCE
        self.node("VAR_HANDLE", [], [handle], container="", shared_name=name)
        return handle

    def op(
        self,
        op: str,
        /,
        *inputs: Tensor | npt.ArrayLike | None,
        name: str | None = None,
        dtype: npt.DTypeLike | None = None,
        shape: Dims | None = None,
        scale: Scale = None,
        zero_point: ZeroPoint = 0,
        **options: Any,
    ) -> Tensor:
        """Adds a builtin operator with one output, and returns that.

        An input that is no Tensor becomes a constant, and None omits one. The output's type and
        shape follow from the inputs unless they are given. `options` are the fields of the
        operator's options table in snake case, with enums by name. `stride`, `dilation` and `size`
        take one number or (height, width), and `activation` is the fused one.
        """
        indices = self._indices(inputs)
        table = self._options(op, indices, 1, options)
        (result,) = self._infer(op, table, indices, 1, shape)
        kind = result.type
        if dtype is not None and np.dtype(dtype) != kind.dtype:
            kind = TensorType(np.dtype(dtype), kind.shape)
        if quantization := _quantization(scale, zero_point, len(kind.shape) - 1):
            kind = replace(kind, quantization=quantization)
        output = self._add(replace(result, type=kind), name, op.lower())
        self._append(op, indices, [output], table)
        return output

    def node(
        self,
        op: str,
        /,
        inputs: Sequence[Tensor | npt.ArrayLike | None],
        outputs: int | Sequence[Tensor],
        **options: Any,
    ) -> list[Tensor]:
        """Adds a builtin operator with that many outputs, or with tensors declared by `tensor`."""
        indices = self._indices(inputs)
        table = self._options(
            op, indices, outputs if isinstance(outputs, int) else len(outputs), options
        )
        if isinstance(outputs, int):
            outputs = [
                self._add(r, None, op.lower())
                for r in self._infer(op, table, indices, outputs, None)
            ]
        self._append(op, indices, outputs, table)
        return list(outputs)

    def custom(
        self,
        op: str,
        /,
        inputs: Sequence[Tensor | npt.ArrayLike | None],
        outputs: Sequence[Tensor],
        options: bytes = b"",
    ) -> list[Tensor]:
        """Adds a custom operator, which writes tensors declared by `tensor`."""
        self._append("CUSTOM", self._indices(inputs), outputs, None, op)
        self._graph.operators[-1].customOptions = np.frombuffer(options, np.uint8)
        return list(outputs)

    def output(self, *tensors: Tensor) -> None:
        """Makes tensors outputs of the model."""
        self._graph.outputs += self._indices(tensors)

    def signature(self, key: str) -> None:
        """Makes the graph an entry point, under the names of the inputs and outputs that it has."""
        definition = schema.SignatureDefT()
        definition.signatureKey, definition.subgraphIndex = (
            key,
            self._model.subgraphs.index(self._graph),
        )
        definition.inputs, definition.outputs = (
            [schema.TensorMapT(self._operands[index].name, index) for index in indices]
            for indices in (self._graph.inputs, self._graph.outputs)
        )
        self._model.signatureDefs.append(definition)

    def subgraph(self) -> "ModelBuilder":
        """A builder for another graph of the same model. Graphs are numbered as they are begun."""
        other: ModelBuilder = copy.copy(self)
        other._begin_graph()
        return other

    def build(self, *outputs: Tensor) -> bytes:
        """The bytes of the `.tflite` file, with `outputs` added to the model's outputs."""
        before = list(self._graph.outputs)
        self.output(*outputs)
        content = pack(self._model)
        self._graph.outputs = before
        return content

    def _begin_graph(self) -> None:
        self._graph = graph = schema.SubGraphT()
        graph.tensors, graph.operators, graph.inputs, graph.outputs = [], [], [], []
        self._model.subgraphs.append(graph)
        self._operands: list[Operand] = []
        self._unknowns = itertools.count()

    def _shape(self, sizes: Dims) -> dims.Shape:
        return tuple(
            dims.symbol(f"d{next(self._unknowns)}") if e in (None, -1) else int(e or 0)
            for e in sizes
        )

    def _add(self, operand: Operand, name: str | None, kind: str) -> Tensor:
        index = len(self._operands)
        name = f"{kind}_{index}" if name is None else name
        self._graph.tensors.append(tensor_table(replace(operand, name=name)))
        self._operands.append(replace(operand, name=name))
        shape = tuple(dim if isinstance(dim, int) else None for dim in operand.shape)
        return Tensor(name, operand.dtype, shape, index, self._graph)

    def _indices(self, inputs: Sequence[Tensor | npt.ArrayLike | None]) -> list[int | None]:
        tensors = [x if isinstance(x, Tensor | None) else self.constant(x) for x in inputs]
        return [None if tensor is None else self._index_of(tensor) for tensor in tensors]

    def _index_of(self, tensor: Tensor) -> int:
        owner, index = tensor._owner, tensor._index  # noqa: SLF001 (this module's own class)
        if owner is not self._graph:
            raise ConfigError(f"the tensor {quoted(tensor.name)} belongs to another graph")
        return index

    def _options(
        self, op: str, inputs: list[int | None], count: int, given: dict[str, Any]
    ) -> Table:
        if op not in _NUMBERS:
            raise ConfigError(
                f"TFLite has no builtin operator {quoted(op)}{suggestion(op, _NUMBERS)}"
            )
        implied = {"values_count": len(inputs), "num_splits": count, "num": count}
        if op == "SHAPE":
            implied["out_type"] = schema.TensorType.INT32
        if op == "DEPTHWISE_CONV_2D" and len(inputs) > 1:
            x, weights = (dims.static(self._operands[index or 0].shape) for index in inputs[:2])
            implied["depth_multiplier"] = weights[-1] // max(x[-1], 1)
        return options_table(op, given, implied)

    def _infer(
        self, op: str, table: Table, inputs: list[int | None], count: int, shape: Dims | None
    ) -> list[Operand]:
        """The outputs by the op's own shape rule. An op that has none keeps its input's type."""
        source = Source(table, list(inputs), list(range(count)), self._operands)
        known = len(self._operands)
        first = source.input(0) or Operand(TensorType(np.dtype(np.float32), ()))
        results = [Operand(first.type)] * count
        try:
            if op in CONVERTERS:
                definition = CONVERTERS[op].convert(source)
                operands = [source.input(position) for position in range(len(source.inputs))]
                if shape is None:
                    _check_arity(definition, operands)
                types = definition.output_types(*operands)
                results = [Operand(kind) for kind in (types * count if len(types) == 1 else types)]
                if shape is None:
                    env = ShapeEnv()
                    env.enter(known, results)
                    results = definition.results(env, operands, results)
        except UnsupportedError:
            pass
        except OpError as error:
            raise ConfigError(f"{op}: {error}") from None
        finally:
            del self._operands[known:]  # the row may have added constants
        return (
            results if shape is None else [Operand(results[0].type.with_shape(self._shape(shape)))]
        )

    def _append(
        self,
        op: str,
        inputs: list[int | None],
        outputs: Sequence[Tensor],
        table: Table,
        custom: str | None = None,
    ) -> None:
        codes = self._model.operatorCodes
        keys = [(code.builtinCode, code.customCode) for code in codes]
        if (key := (_NUMBERS[op], custom)) not in keys:
            keys.append(key)
            codes.append(
                schema.OperatorCodeT(min(key[0], 127), custom, _OLDEST_VERSIONS.get(op, 1), key[0])
            )
        operator = schema.OperatorT()
        operator.opcodeIndex = keys.index(key)
        operator.inputs = [-1 if index is None else index for index in inputs]
        operator.outputs = self._indices(outputs)
        set_options(operator, table)
        self._graph.operators.append(operator)


def _check_arity(op: Op, inputs: Sequence[Operand | None]) -> None:
    try:
        inspect.signature(op.infer).bind(ShapeEnv(), *inputs)
    except TypeError as error:
        raise OpError(f"it cannot take {counted(len(inputs), 'input')}: {error}") from None


def _stored(data: npt.ArrayLike, dtype: npt.DTypeLike | None) -> npt.NDArray[Any]:
    """A copy of the data, in the file's byte order."""
    try:
        if dtype is None and not isinstance(data, np.ndarray | np.generic):
            dtype = {"i": "int32", "u": "int32", "f": "float32"}.get(np.array(data).dtype.kind)
        array = np.array(data, dtype)
    except (OverflowError, ValueError) as error:
        raise ConfigError(f"a constant cannot hold this data: {error}") from None
    return array.astype(array.dtype.newbyteorder("<"), copy=False)


def _quantization(scale: Scale, zero_point: ZeroPoint, axis: int) -> Quantization | None:
    if scale is None:
        if np.any(zero_point):
            raise ConfigError("a zero point needs a scale")
        return None
    scales = np.array(scale, np.float32).ravel()
    if (count := np.size(zero_point)) not in (1, scales.size):
        raise ConfigError(f"there are {count} zero points for {counted(scales.size, 'scale')}")
    zero_points = np.broadcast_to(np.ravel(zero_point), scales.shape)
    return Quantization(
        tuple(scales.tolist()), tuple(zero_points.tolist()), axis if scales.size > 1 else None
    )
