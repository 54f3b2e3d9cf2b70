"""Changes to an ONNX file that leave its nodes as they are, for a compiler to be given it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from delegate.errors import ModelError
from delegate.formats.onnx.order import in_running_order, tensors_read_by
from delegate.formats.onnx.tensors import TensorProtoReader
from delegate.formats.tflite import op_map
from delegate.ir.dims import Shape

_Part = TypeVar("_Part", bound=Message)
_ACTIVATIONS = ("Relu", "Clip")


def parsed(content: bytes) -> ModelProto:
    try:
        return ModelProto.FromString(content)
    except DecodeError:
        raise ModelError("it is no ONNX file, or is damaged or cut short") from None


def nodes_by_id(graph: GraphProto) -> list[NodeProto]:
    """As the reader numbers them: a graph's own, and then those of each graph that is in it."""
    own = in_running_order(graph)
    bodies = (each.g for node in own for each in node.attribute if each.HasField("g"))
    return own + [node for body in bodies for node in nodes_by_id(body)]


def parts_of(message: Message, kind: type[_Part]) -> Iterator[_Part]:
    """All those of one kind, wherever they are: also in attributes, bodies and functions."""
    if isinstance(message, kind):
        yield message
    if isinstance(message, TensorProto):  # listing its fields would copy its data
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from parts_of(inner, kind)


def for_a_compiler(content: bytes, folder: Path | None, shapes: Mapping[str, Shape]) -> bytes:
    """With its external data from `folder` inside it, these input shapes, and no op map."""
    model = parsed(content)
    reader = TensorProtoReader(folder, len(content))
    for tensor in parts_of(model, TensorProto):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.raw_data = reader.external_bytes(tensor)
            tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    if _resize_inputs(model.graph, shapes):
        _forget_shapes(model.graph)
    for position in reversed(range(len(model.metadata_props))):
        if model.metadata_props[position].key == op_map.NAME.decode():
            del model.metadata_props[position]
    return model.SerializeToString(deterministic=True)


def _resize_inputs(graph: GraphProto, shapes: Mapping[str, Shape]) -> bool:
    """Whether any input has changed. A dim that is open in `shapes` stays as it is."""
    has_changed = False
    for info in graph.input:
        if (shape := shapes.get(info.name)) is None:
            continue
        declared = info.type.tensor_type.shape.dim
        if len(declared) != len(shape):
            del declared[:]
            for _ in shape:
                declared.add()
        for dim, size in zip(declared, shape, strict=True):
            if isinstance(size, int) and not (dim.HasField("dim_value") and dim.dim_value == size):
                dim.dim_value = size
                has_changed = True
    return has_changed


def _forget_shapes(main: GraphProto) -> None:
    """Those that followed from the inputs' earlier shapes. An output keeps its rank."""
    for graph in parts_of(main, GraphProto):
        for info in (*graph.value_info, *graph.output):
            for dim in info.type.tensor_type.shape.dim:
                dim.Clear()


def with_first_nodes(model: ModelProto, count: int) -> bytes:
    """Only the first nodes of the main graph. What none of them reads becomes an output.

    A runtime sees an integer op only in a whole QDQ group. So the cut keeps the nodes that quantize
    the last results, and drops those that dequantize for nodes after it.
    """
    nodes = in_running_order(model.graph)
    kept = nodes[:count] + _ends_of_groups(nodes[:count], nodes[count:])
    results = {info.name for info in model.graph.output}
    needed = results.union(*map(tensors_read_by, kept))
    kept = [n for n in kept if n.op_type != "DequantizeLinear" or needed.intersection(n.output)]
    read = set().union(*map(tensors_read_by, kept))
    written = [name for node in kept for name in node.output if name]
    outputs = [name for name in written if name in results or name not in read]

    cut = ModelProto()
    cut.CopyFrom(model)
    del cut.graph.node[:]
    del cut.graph.output[:]
    cut.graph.node.extend(kept)
    for name in outputs:
        cut.graph.output.add(name=name)
    if not outputs:
        cut.graph.output.extend(cut.graph.input)
    return cut.SerializeToString()


def _ends_of_groups(kept: Sequence[NodeProto], later: Sequence[NodeProto]) -> list[NodeProto]:
    """The later nodes that quantize a kept node's result, with any activation before them."""
    written = {name for node in kept for name in node.output}
    quantized = {name for n in later if n.op_type == "QuantizeLinear" for name in n.input[:1]}
    unwritten = {name for node in later for name in node.output if name}
    ends = []
    for node in later:
        is_fused = node.op_type in _ACTIVATIONS and quantized.intersection(node.output)
        is_end = node.op_type == "QuantizeLinear" or is_fused
        if is_end and written.intersection(node.input[:1]) and unwritten.isdisjoint(node.input):
            ends.append(node)
            written.update(node.output)
            unwritten.difference_update(node.output)
    return ends
