"""Turns a Model that ONNX can hold into the bytes of its files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from delegate.files import EXTERNAL_DATA_HEADER
from delegate.formats.onnx.metadata import metadata_of
from delegate.formats.onnx.writing.emitter import (
    LATER_OPSETS,
    OPSET,
    DraftGraph,
    DraftNode,
    DraftTensor,
    element_type,
)
from delegate.formats.onnx.writing.graphs import draft_of
from delegate.graph.graph import Model, OriginalNode
from delegate.ir import dims
from delegate.ir.dims import Shape
from delegate.ir.tensors import SMALL_TYPES, Array

MOST_INLINE_BYTES = 2**30
"""Of all the weights. Protobuf cannot hold twice this."""
_LEAST_EXTERNAL_BYTES = 1024
_PAGE_BYTES = 4096
_CONVERSIONS = ("quantizelinear", "dequantizelinear", "quantize", "dequantize", "transpose")
"""Ops of any format that go along with another, and so do not give a node its name."""


@dataclass(frozen=True)
class OnnxFiles:
    content: bytes
    operators: int
    """The nodes of the main graph."""
    external: Sequence[tuple[int, Array]] = ()
    """The weights that the data file must hold, each with its offset."""

    def data_pieces(self) -> Iterator[bytes]:
        yield EXTERNAL_DATA_HEADER
        end = len(EXTERNAL_DATA_HEADER)
        for offset, weights in self.external:
            yield bytes(offset - end)
            yield weights.tobytes()
            end = offset + weights.nbytes


def write(model: Model, data_name: str | None = None) -> OnnxFiles:
    """Writes the main graph, which must have passed `support.LEGALIZER`.

    `data_name` is what the model calls its data file, if it needs one. With None, it never does.
    """
    draft = draft_of(model.graphs[0])
    serializer = _Serializer(model, draft)
    graph = serializer.graph(draft, "main")
    external = _add_initializers(graph, serializer.constants, data_name)
    opsets = [helper.make_opsetid("", serializer.opset)]
    proto = helper.make_model(
        graph,
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="npu-delegate",
    )
    helper.set_model_props(proto, metadata_of(model, serializer.originals))
    return OnnxFiles(proto.SerializeToString(deterministic=True), len(graph.node), external)


def _add_initializers(
    graph: GraphProto, constants: dict[str, Array], data_name: str | None
) -> list[tuple[int, Array]]:
    is_large = sum(data.nbytes for data in constants.values()) > MOST_INLINE_BYTES
    external = []
    end = len(EXTERNAL_DATA_HEADER)
    for name, data in constants.items():
        is_packed = SMALL_TYPES.get(data.dtype.name, 8) < 8
        if not (data_name and is_large) or data.nbytes < _LEAST_EXTERNAL_BYTES or is_packed:
            graph.initializer.append(numpy_helper.from_array(data, name))
            continue
        offset = end + -end % _PAGE_BYTES  # so that a runtime can map it
        end = offset + data.nbytes
        external.append((offset, data))
        tensor = graph.initializer.add(name=name, dims=data.shape)
        tensor.data_type = element_type(data.dtype)
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in (("location", data_name), ("offset", offset), ("length", data.nbytes)):
            tensor.external_data.add(key=key, value=str(value))
    return external


class _UniqueNames:
    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def take(self, wanted: str) -> str:
        name = wanted
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}_{self._uses[wanted]}"
        self._uses[name] = 0
        return name


class _Serializer:
    """Names tensors and nodes, the graph's inputs and outputs first, and makes their protos."""

    def __init__(self, model: Model, main: DraftGraph) -> None:
        self.opset = OPSET
        self.constants: dict[str, Array] = {}
        self.originals: dict[str, Sequence[OriginalNode]] = {}
        """By the name of each node's first output."""
        self._sources = {node.id: node.originals for g in model.graphs for node in g.nodes}
        self._main = main
        self._names: dict[DraftTensor, str] = {}
        self._tensor_names, self._node_names = _UniqueNames(), _UniqueNames()
        for kind, edges in (("input", main.inputs), ("output", main.outputs)):
            for position, (x, _) in enumerate(edges):
                self._name(x, f"{kind}_{position}")
        self._symbols = {
            s for _, shape in main.inputs for d in shape or () for s in dims.symbols(d)
        }

    def graph(self, draft: DraftGraph, name: str) -> GraphProto:
        is_main = draft is self._main
        inputs = [self._info(x, shape, is_main) for x, shape in draft.inputs]
        nodes = list(map(self._node, _needed_nodes(draft)))
        outputs = [self._info(x, shape, is_main) for x, shape in draft.outputs]
        return helper.make_graph(nodes, name, inputs, outputs)

    def _name(self, x: DraftTensor, otherwise: str) -> str:
        if x not in self._names:
            self._names[x] = self._tensor_names.take(x.hint or otherwise)
            if x.data is not None:
                self.constants[self._names[x]] = x.data
        return self._names[x]

    def _info(self, x: DraftTensor, shape: Shape | None, is_main: bool) -> ValueInfoProto:
        """A dim has a name only if it follows from those of the model's inputs."""

        def declared(dim: dims.Dim) -> int | str | None:
            if isinstance(dim, int):
                return dim
            return str(dim) if is_main and dims.symbols(dim) <= self._symbols else None

        sizes = None if shape is None else list(map(declared, shape))
        return helper.make_tensor_value_info(self._name(x, "carried"), element_type(x.dtype), sizes)

    def _node(self, node: DraftNode) -> NodeProto:
        self.opset = max(self.opset, LATER_OPSETS.get(node.op, OPSET))
        sources = (each for i in sorted(node.origins) for each in self._sources.get(i, ()))
        originals = list(dict.fromkeys(sources))
        name = self._node_names.take(_node_name(node, originals))
        inputs = [self._name(x, "constant") if x else "" for x in node.inputs]
        attributes: dict[str, Any] = {
            key: self.graph(value, key) if isinstance(value, DraftGraph) else value
            for key, value in node.attributes.items()
        }
        outputs = [self._name(y, f"{name}_output") for y in node.outputs]
        self.originals[outputs[0]] = originals
        return helper.make_node(node.op, inputs, outputs, name, **attributes)


def _node_name(node: DraftNode, originals: Sequence[OriginalNode]) -> str:
    """That of the original which has its op. Any other node's name ends with its op."""
    named = [each for each in originals if each.name]
    for each in named:
        if each.op == node.op:
            return each.name
    principal = [each for each in named if each.op.lower() not in _CONVERSIONS] or named
    return f"{principal[0].name}/{node.op}" if principal else node.op


def _needed_nodes(draft: DraftGraph) -> list[DraftNode]:
    needed = {x for x, _ in draft.outputs}
    kept = []
    for node in reversed(draft.nodes):
        if needed.intersection(node.outputs):
            kept.append(node)
            needed.update(_reads(node))
    return kept[::-1]


def _reads(node: DraftNode) -> Iterator[DraftTensor]:
    yield from filter(None, node.inputs)
    for value in node.attributes.values():
        if isinstance(value, DraftGraph):
            for inner in value.nodes:
                yield from _reads(inner)
