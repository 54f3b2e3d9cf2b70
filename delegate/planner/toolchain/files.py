"""The file that a device's compiler gets for a model, in the format that it takes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from delegate.device.protocol import FileFormat
from delegate.errors import UnsupportedError
from delegate.extras import needs_extra
from delegate.formats import load_model
from delegate.formats.tflite.editing import with_stand_ins
from delegate.formats.tflite.op_map import without_op_map
from delegate.graph.graph import Model, OriginalNode
from delegate.ir.tensors import MAX_TENSOR_BYTES
from delegate.planner.placement import Schedule
from delegate.planner.planning import Planning
from delegate.planner.writing.conversion import ModelConversion

Schedules = Mapping[int, Schedule]

FORMAT_NAMES: Mapping[FileFormat, str] = {"tflite": "TFLite", "onnx": "ONNX"}


def file_to_compile(source: Planning, forecast: Schedules) -> Planning:
    """The source itself if its own file serves, and otherwise what `export` would write."""
    assert source.target
    model = source.model
    if source.target.info.file_format == "onnx":
        _check_size(model)
        if model.onnx and model.is_as_stored:
            return source
        written = _as_onnx(source, forecast)
    elif model.tflite and model.is_as_stored and _has_stored_shapes(source, forecast):
        return source
    else:
        conversion = _OwnOriginals(source, forecast)
        written = b"".join(conversion.pieces(conversion.whole()))
    target = replace(source.target, options=replace(source.target.options, exclude=frozenset()))
    signature = next(
        (key for key, each in model.signatures.items() if each == source.signature), None
    )
    file = replace(load_model(written), name=model.name)
    return Planning(file, target, signature if file.signatures else None)


def content_to_compile(file: Planning, withheld: Collection[int]) -> bytes:
    """Without the op map. An ONNX file gets the planned shapes, and its external data.

    In a TFLite file, stand-ins keep the `withheld` operators from the compiler. ONNX has none.
    """
    model = file.model
    if model.tflite:
        return with_stand_ins(without_op_map(model.tflite), withheld)
    from delegate.formats.onnx.editing import for_a_compiler

    assert model.onnx
    main = file.first_inferences()[file.signature.graph]
    shapes = {main.tensors[i].name: main.tensors[i].shape for i in main.graph.inputs}
    return for_a_compiler(model.onnx.read(), model.onnx.folder, shapes)


def _has_stored_shapes(source: Planning, forecast: Schedules) -> bool:
    graph = source.model.graphs[source.signature.graph]
    planned = forecast[graph.index].inference.tensors
    return all(planned[i].expected_shape == graph.tensors[i].expected_shape for i in graph.inputs)


def _check_size(model: Model) -> None:
    """A graph shares the constants that it takes from an outer one."""
    constants = {id(x.data): x.data for graph in model.graphs for x in graph.tensors}
    size = sum(data.nbytes for data in constants.values() if data is not None)
    if size > MAX_TENSOR_BYTES:
        raise UnsupportedError(
            f"{model.name}: its weights have {size:,} bytes, and a file that is sent to a compiler"
            f" can hold {MAX_TENSOR_BYTES:,}"
        )


def _as_onnx(source: Planning, forecast: Schedules) -> bytes:
    with needs_extra("onnx", "writing ONNX"):
        from delegate.formats.onnx.writing.writer import write
        from delegate.planner.writing.onnx_conversion import OnnxConversion

    class OwnOnnxOriginals(_OwnOriginals, OnnxConversion):
        pass

    return write(OwnOnnxOriginals(source, forecast).whole()).content


class _OwnOriginals(ModelConversion):
    """Its op map names the source's own nodes, even if the source was itself exported."""

    def originals(self, ids: Iterable[int]) -> Sequence[OriginalNode]:
        nodes = (self._nodes[node_id] for node_id in ids)
        return [OriginalNode(n.id, n.op, n.name, n.module, n.source) for n in nodes]
