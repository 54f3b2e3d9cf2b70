"""Writes a model as a TFLite file. Every operation must be one that `support` has no obstacle
to."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from flatbuffers import flexbuffers

from delegate.errors import ConfigError
from delegate.formats.tflite import op_map
from delegate.formats.tflite.compression import PACKED
from delegate.formats.tflite.flatbuffer import stream
from delegate.formats.tflite.operators import CONVERTERS
from delegate.formats.tflite.operators.control import host_options, operator_name
from delegate.formats.tflite.operators.recurrent import STATE_INPUTS
from delegate.formats.tflite.options import write_attributes
from delegate.formats.tflite.schema import VERSION, Table, schema
from delegate.formats.tflite.versions import version_of
from delegate.graph.graph import Graph, Model, OriginalNode
from delegate.graph.host.base import HostOp
from delegate.graph.host.resources import VarHandle
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.model import Operation
from delegate.ir.tensors import Array, Operand, Quantization, TensorType
from delegate.kernels.bit_packing import packed
from delegate.ops.detection import DetectionPostprocess
from delegate.text import quoted

_MOST_COMPARED = _MOST_NAMES = 8
_LSTM_INPUTS = 24


def write(source: Model, metadata: Mapping[bytes, Array] | None = None) -> Iterator[bytes]:
    """The file, piece by piece. Its op map has each node's `originals`."""
    file = _FileWriter()
    writers = [_SubgraphWriter(graph, file) for graph in source.graphs]
    mapped = [writer.mapped for writer in writers]
    model = schema.ModelT(version=VERSION, description="Written by npu-delegate")
    model.subgraphs = [writer.table for writer in writers]
    model.signatureDefs = []
    for key, signature in source.signatures.items():
        definition = schema.SignatureDefT(signatureKey=key, subgraphIndex=signature.graph)
        definition.inputs = writers[signature.graph].tensor_maps(signature.inputs)
        definition.outputs = writers[signature.graph].tensor_maps(signature.outputs)
        model.signatureDefs.append(definition)
    nodes = sorted(file.named, key=lambda node: node.id)
    text = np.frombuffer(msgspec.json.encode(op_map.OpMap(1, nodes, mapped)), np.uint8)
    entries = {**(metadata or {}), op_map.NAME: text}
    model.metadata = [schema.MetadataT(name, file.buffer(data)) for name, data in entries.items()]
    model.operatorCodes = [
        schema.OperatorCodeT(min(code, 127), custom, version, code)
        for code, custom, version in file.codes
    ]
    model.buffers = [schema.BufferT()] * (len(file.arrays) + 1)
    return stream(model, file.arrays)


class _FileWriter:
    def __init__(self) -> None:
        self.named: set[OriginalNode] = set()
        self.codes: dict[tuple[int, str | None, int], int] = {}
        self.arrays: dict[int, Array] = {}
        self._buffers: dict[Hashable, list[int]] = {}

    def buffer(self, data: Array) -> int:
        """Equal constants share one."""
        if not data.size:
            return 0
        alike = self._buffers.setdefault((data.dtype, data.shape, data.flat[:64].tobytes()), [])
        bits = data.view(f"u{data.itemsize}") if data.itemsize <= 8 else data
        for index in alike[:_MOST_COMPARED]:
            if np.array_equal(self.arrays[index].view(bits.dtype), bits):
                return index
        alike.append(len(self.arrays) + 1)
        self.arrays[alike[-1]] = data
        return alike[-1]


class _SubgraphWriter:
    def __init__(self, graph: Graph, file: _FileWriter) -> None:
        self._graph, self._file = graph, file
        self._indices: dict[Hashable, int] = {}
        self._names: set[str] = set()
        self.table = table = schema.SubGraphT(name="main" if graph.index == 0 else None)
        self.mapped: list[op_map.MappedOperator] = []
        table.tensors, table.operators = [], []
        inputs = list(map(self._index, graph.input_values))
        table.inputs = inputs[: len(graph.arguments)]
        for index in inputs[len(graph.arguments) :]:
            table.tensors[index].isVariable = True
        table.outputs = [self._index(graph.values[index]) for index in graph.results]
        for node, step in zip(graph.nodes, graph.steps, strict=True):
            self._add(step, node.originals)

    def tensor_maps(self, named: Mapping[str, int]) -> list[Table]:
        """For the inputs or the outputs of a signature."""
        values = self._graph.values
        return [schema.TensorMapT(name, self._index(values[i])) for name, i in named.items()]

    def _index(self, x: Value, name: str = "") -> int:
        if x.key not in self._indices:
            self._indices[x.key] = self._tensor(x.operand, name)
        return self._indices[x.key]

    def _tensor(self, operand: Operand, name: str = "") -> int:
        index, table = len(self.table.tensors), tensor_table(operand)
        table.name = name or operand.name or f"tensor_{index}"
        while table.name in self._names:
            table.name += f"_{index}"
        self._names.add(table.name)
        if (data := operand.data) is not None:
            source_type = getattr(operand.type.quantization, "source_type", "")
            if source_type in PACKED:
                table.type = getattr(schema.TensorType, source_type.upper())
                data = packed(data, PACKED[source_type][1])
            table.buffer = self._file.buffer(data)
        self.table.tensors.append(table)
        return index

    def _add(self, step: Operation[Value], originals: Sequence[OriginalNode]) -> None:
        op, operator = step.definition, schema.OperatorT()
        name = operator_name(op) or step.op
        inputs = [self._index(x) if x else -1 for x in step.inputs]
        outputs = step.outputs
        if state := STATE_INPUTS.get(name):  # the operator writes to its variables in place
            outputs, updated = outputs[: -len(state)], outputs[-len(state) :]
            self._indices.update((x.key, inputs[i]) for x, i in zip(updated, state, strict=True))
        # A TFLite node goes by the name of its first output. Converters join names by semicolons.
        names = ";".join(dict.fromkeys(node.name for node in originals[:_MOST_NAMES]))
        operator.outputs = [self._index(x, "" if i else names) for i, x in enumerate(outputs)]
        number = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        code: tuple[int, str | None, int] = number, None, 1
        if isinstance(op, DetectionPostprocess):
            code = code[0], "TFLite_Detection_PostProcess", 1
            operator.customOptions = np.frombuffer(_detection_options(op), np.uint8)
        elif isinstance(op, HostOp):
            set_options(operator, host_options(op))
            if isinstance(op, VarHandle):
                self.table.tensors[operator.outputs[0]].type = schema.TensorType.RESOURCE
        else:
            code = code[0], None, version_of(step)
            set_options(operator, self._options(step, operator))
            if name == "TRANSPOSE_CONV":
                x, weights, bias, shape = inputs
                inputs = [shape, weights, x, *([bias] if bias >= 0 else [])]
            if name == "UNIDIRECTIONAL_SEQUENCE_LSTM":  # TFLite Micro refuses the shorter form
                inputs += [-1] * (_LSTM_INPUTS - len(inputs))
            inputs.insert(CONVERTERS[name].data_position, inputs.pop(0))
        operator.inputs = inputs
        operator.opcodeIndex = self._file.codes.setdefault(code, len(self._file.codes))
        self.table.operators.append(operator)
        self._file.named.update(originals)
        ids = [node.id for node in originals]
        why = str(step.inserted) if step.inserted else None
        self.mapped.append(op_map.MappedOperator(op_map.first_output(operator), ids, why))

    def _options(self, step: Operation[Value], operator: Table) -> Table:
        """The attributes, and the fields that repeat what the operands say."""
        options, left = write_attributes(step.definition, CONVERTERS[step.op].options)
        x, out = step.reads[0], step.outputs[0]
        fields: dict[str, Any] = {
            "potScaleInt16": bool(left.get("by_shift")),
            "quantizedBiasType": schema.TensorType.INT32 if left.get("narrow_sums") else 0,
            "weightsFormat": int(bool(left.get("shuffled"))),
            "squeezeDims": left.get("axes"),
            "valuesCount": len(step.inputs),
            "outType": _type(out.operand),
            "idxOutType": _type(step.outputs[-1].operand),
        }
        if step.op == "DEPTHWISE_CONV_2D":
            fields["depthMultiplier"] = out.operand.expected_shape[-1] // max(
                x.operand.expected_shape[-1], 1
            )
        if step.op == "UNIDIRECTIONAL_SEQUENCE_LSTM":
            fields["diagonalRecurrentTensors"] = any(w and w.rank == 1 for w in step.inputs[5:9])
        if left.get("shuffled"):  # a workspace for LiteRT's kernel
            operator.outputs.append(self._tensor(Operand(x.type)))
        if left.get("hidden_scale"):
            gates = (*[2.0**-12] * 4, *left.get("gate_scales", ()))[-4:]
            hidden = Quantization((left["hidden_scale"],), (left.get("hidden_zero_point", 0),))
            types = [TensorType(np.dtype(np.int16), (0,), Quantization((s,), (0,))) for s in gates]
            types.append(TensorType(np.dtype(np.int8), (0,), hidden))
            operator.intermediates = [self._tensor(Operand(kind)) for kind in types]
        for key in fields.keys() & vars(options).keys() if options else ():
            setattr(options, key, fields[key])
        return options


def _detection_options(op: DetectionPostprocess) -> bytes:
    options = {
        "num_classes": op.num_classes,
        "max_detections": op.max_detections,
        "nms_score_threshold": op.score_threshold,
        "nms_iou_threshold": op.iou_threshold,
        "use_regular_nms": op.regular,
        "detections_per_class": op.detections_per_class,
        "max_classes_per_detection": op.classes_per_detection,
        **{f"{name}_scale": scale for name, scale in zip("yxhw", op.scales, strict=True)},
    }
    return bytes(flexbuffers.Dumps(options))


def _type(operand: Operand) -> int:
    if (number := getattr(schema.TensorType, operand.dtype.name.upper(), None)) is None:
        raise ConfigError(f"tensor {quoted(operand.name)}: TFLite has no type {operand.dtype}")
    return int(number)


def tensor_table(operand: Operand) -> Table:
    table = schema.TensorT(name=operand.name, type=_type(operand), hasRank=True)
    table.shape = list(operand.expected_shape)
    if not dims.is_static(operand.shape):
        table.shapeSignature = [dim if isinstance(dim, int) else -1 for dim in operand.shape]
    if quantization := operand.type.quantization:
        table.quantization = schema.QuantizationParametersT()
        table.quantization.scale = list(quantization.scales)
        table.quantization.zeroPoint = list(quantization.zero_points)
        table.quantization.quantizedDimension = quantization.axis or 0
    return table


def set_options(operator: Table, options: Table) -> None:
    if options is not None:
        kind = type(options).__name__.removesuffix("T")
        union = "BuiltinOptions" if hasattr(schema.BuiltinOptions, kind) else "BuiltinOptions2"
        setattr(operator, f"b{union[1:]}", options)
        setattr(operator, f"b{union[1:]}Type", getattr(getattr(schema, union), kind))
