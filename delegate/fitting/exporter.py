"""`export`: a model, or one partition of it, as a TFLite or an ONNX file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from delegate.errors import ConfigError
from delegate.files import TFLITE, PathName, external_data_path, write_onnx
from delegate.formats.tflite.writer import write
from delegate.graph.graph import Graph, Model
from delegate.graph.linking import EntryPoint
from delegate.graph.value import Value
from delegate.ir.insertion import Purpose
from delegate.planner.interface import ShapesByName, unique_names
from delegate.planner.linker import graph_of
from delegate.planner.placement import Schedule
from delegate.planner.planning import Planning
from delegate.planner.writing.conversion import ModelConversion
from delegate.planner.writing.file_formats import OUTPUT_KINDS, conversion_type, format_named_by
from delegate.session.delegate import Delegate, target_of
from delegate.session.loading import ModelLike, parse
from delegate.text import counted, listed, printable, quoted


@dataclass(frozen=True)
class Exported:
    """What was written. `str()` of it is a line or two for people."""

    path: Path
    size: int
    operators: int
    channels_last: tuple[str, ...]
    """The inputs and outputs whose channels have moved from the second axis to the last."""
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": 1, **vars(self), "path": str(self.path)}

    def __str__(self) -> str:
        contents = f"{counted(self.operators, 'operator')}, {self.size:,} bytes"
        lines = [f"Wrote {printable(str(self.path))}: {contents}."]
        if self.channels_last:
            lines.append(
                f"The channels are now last in {listed(map(quoted, self.channels_last), 'and')}."
            )
        return "\n".join([*lines, *self.notes])


def export(
    model: ModelLike,
    output: PathName,
    device: Delegate | None = None,
    *,
    partition: int | None = None,
    input_shapes: ShapesByName | None = None,
    channels_last: bool = False,
    example_inputs: Any = None,
) -> Exported:
    """Writes a TFLite, ONNX or NNEF model as a standard TFLite or ONNX file, whole or not at all.

    Args:
        model: What `load` takes or returns. With a `signature`, only that one is written.
        output: The path to write. If it ends in `.onnx` the file is ONNX, and otherwise TFLite.
        device: Applies the lowerings that this device needs.
        partition: Writes only this partition of the device's plan, counted from 0.
        input_shapes: Fixes these inputs' shapes.
        channels_last: Moves the channels of inputs and outputs to the last axis, where the graph
            has them there, and so saves the transposes at its edges.
        example_inputs: For a `torch.nn.Module`, which is exported on them.
    """
    target = target_of(device)
    if partition is not None and device is None:
        raise ConfigError("a partition needs a device")
    parsed = parse(model, example_inputs=example_inputs, input_shapes=input_shapes)
    inputs = [parsed.path, *parsed.model.data_files]
    file_format = format_named_by(output) or "tflite"
    OUTPUT_KINDS[file_format].check(output, inputs)
    planning = parsed.chosen_entry_point().planning(target)
    schedules = planning.schedules() if device else {}
    conversion = conversion_type(file_format)(planning, schedules, channels_last=channels_last)
    if partition is None:
        converted = conversion.whole()
    else:
        converted = _partition(conversion, schedules, partition, planning)
    if file_format == "onnx":
        operators, notes = _write_onnx(converted, output, inputs)
    else:
        operators, notes = len(converted.graphs[0].nodes), []
        with TFLITE.replacing(output, inputs) as draft, draft.open("w+b") as file:
            if partition is None:
                file.writelines(conversion.pieces(converted))
                conversion.attach(file)
            else:
                file.writelines(write(converted))
    if channels_last and not conversion.moved:
        notes.append("No input or output has changed its layout.")
    if conversion.left_whole:
        count = counted(len(set(conversion.left_whole)), "node")
        name = conversion.format_name
        notes.append(f"{name} cannot express the lowerings of {count}, which are written whole.")
    if any(
        a is not b.inference
        for a, b in zip(planning.inferences.values(), schedules.values(), strict=False)
    ):
        notes.append("The device takes static shapes only, so the inputs' shapes are fixed.")
    path = Path(output)
    return Exported(
        path,
        path.stat().st_size,
        operators,
        tuple(conversion.moved),
        tuple(notes),
    )


def _write_onnx(model: Model, output: PathName, inputs: Sequence[object]) -> tuple[int, list[str]]:
    """Gives the number of operators, and notes."""
    from delegate.formats.onnx.writing import writer

    data_name = external_data_path(output).name
    files = writer.write(model, data_name)
    write_onnx(output, files.content, files.data_pieces() if files.external else None, inputs)
    notes = []
    nodes = (node for graph in model.graphs for node in graph.nodes)
    if any(node.operation.is_inserted_for(Purpose.HYBRID_WEIGHTS) for node in nodes):
        notes.append("Layers with only their weights quantized now compute in float.")
    if files.external:
        notes.append(f"Its weights are in {printable(data_name)}, which must stay beside it.")
    return files.operators, notes


def _partition(
    conversion: ModelConversion, schedules: Mapping[int, Schedule], number: int, planning: Planning
) -> Model:
    found = [
        (s, segment) for s in schedules.values() for segment in s.segments if segment.on_device
    ]
    if not 0 <= number < len(found):
        raise ConfigError(f"there is no partition {number}: the plan has {len(found)}, from 0")
    schedule, segment = found[number]
    assembler, lowered = schedule.assembler, conversion.lowerings(schedule)
    nodes = (*assembler.deferred, *segment.nodes)
    fragments = {
        n.id: lowered.get(n.id) or assembler.native(n) for n in nodes if n.id in schedule.fragments
    }
    assert planning.target
    linked = assembler.for_device(segment.nodes, fragments, planning.target.signedness)
    conversion.left_whole = [i for i in conversion.left_whole if i in fragments]
    graph = graph_of(linked.model, linked.op_map)
    (graph,) = conversion.legalized([graph], folds=False, checks_types=True)
    return conversion.model_of(graph, {"serving_default": _named_edges(graph)})


def _named_edges(graph: Graph) -> EntryPoint:
    """A signature under the tensors' own names."""

    def names(values: Sequence[Value], kind: str) -> dict[str, int]:
        unique = unique_names([x.operand.name for x in values], kind)
        return {name: position for position, name in enumerate(unique)}

    return EntryPoint(
        graph, names(graph.input_values, "input"), names(graph.output_values, "output")
    )
