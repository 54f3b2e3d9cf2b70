"""Turns an ONNX file into a Model."""

from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError
from onnx import ModelProto, checker, defs, shape_inference

from delegate.errors import ModelError
from delegate.formats.onnx.graphs import import_graphs
from delegate.formats.onnx.metadata import read_channels_last, read_originals, read_scaling
from delegate.formats.onnx.nodes import Library, check_expansion, domain_of, opsets_of
from delegate.formats.onnx.tensors import TensorProtoReader
from delegate.formats.onnx.weights import without_weights
from delegate.graph.graph import Model
from delegate.graph.host.custom import CustomOps
from delegate.ir.tensors import Array
from delegate.text import printable


def _parsed(file: BinaryIO, size: int) -> tuple[ModelProto, dict[int, Array]]:
    try:
        content, weights = without_weights(file, size)
        model = ModelProto.FromString(content)
    except (DecodeError, ValueError):
        raise ModelError("it opens as an ONNX file does, but is damaged or cut short") from None
    if not model.graph.output or not model.opset_import:
        raise ModelError("it opens as an ONNX file does, but lacks a graph, outputs or an opset")
    return model, weights


def import_onnx(
    file: BinaryIO, size: int, folder: Path | None, name: str, custom_ops: CustomOps
) -> Model:
    """`size` is that of the file. External data is read from `folder`."""
    model, weights = _parsed(file, size)
    op_names = frozenset(schema.name for schema in defs.get_all_schemas())
    functions = {(domain_of(f.domain), f.name, f.overload): f for f in model.functions}
    library = Library(opsets_of(model.opset_import), functions, TensorProtoReader(folder, size))
    check_expansion(model.graph, library)
    graph = model.graph if op_names.isdisjoint(custom_ops) else _with_inferred_types(model).graph
    graphs = import_graphs(graph, library, custom_ops, weights, read_originals(model))
    return Model(
        name,
        graphs,
        {},
        op_names,
        pixel_scaling=read_scaling(model),
        channels_last=read_channels_last(model),
        data_files=tuple(sorted(library.reader.data_files)),
    )


def _with_inferred_types(model: ModelProto) -> ModelProto:
    """Files seldom declare inner tensors, but the standard says what its own ops write."""
    try:
        return shape_inference.infer_shapes(model)
    except (shape_inference.InferenceError, checker.ValidationError, ValueError) as error:
        raise ModelError(f"its types cannot be inferred: {printable(str(error))}") from None
