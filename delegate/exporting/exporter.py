"""`export`: a model, or one partition of it, as a TFLite file."""

import io
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from delegate.builder.fragment import Fragment
from delegate.builder.network import Network
from delegate.builder.value import Value
from delegate.errors import ConfigError, InputError, ModelError, UnsupportedError
from delegate.exporting.control_flow import HostTranslator
from delegate.exporting.flatten import flatten
from delegate.exporting.legalize import Legalizer
from delegate.files import TFLITE, PathName
from delegate.formats import ModelSource, load_model
from delegate.formats.pytorch import as_file
from delegate.formats.tflite import op_map
from delegate.formats.tflite.flatbuffer import unpack
from delegate.formats.tflite.writer import EntryPoint, write
from delegate.ir import dims
from delegate.ir.graph import Graph, OriginalNode
from delegate.ir.tensors import Array
from delegate.passes.shape_inference import ShapeInference
from delegate.planner.assembly import Assembler
from delegate.planner.placement import Schedule
from delegate.planner.shaping import at_stored_shapes
from delegate.session.delegate import Delegate
from delegate.session.interface import ShapesByName, find_signature, unique_names
from delegate.session.planning import Planning
from delegate.text import counted, listed, printable, quoted

_STALE_METADATA = (
    op_map.NAME,
    b"OfflineMemoryAllocation",
    b"model_control_dependencies",
    b"debug_metadata",
)
"""These speak of tensors and operators by number."""
_MOST_ATTACHED_BYTES = 2**28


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


class ModelConversion:
    """A model's graphs as networks, and the file for any networks that stand for them."""

    def __init__(
        self,
        planning: Planning,
        schedules: Mapping[int, Schedule] | None = None,
        *,
        channels_last: bool = False,
        exact: bool = True,
    ) -> None:
        """If `exact`, a TFLite model's operators are kept as they are."""
        self.model = model = planning.model
        self._planning, self._schedules = planning, schedules or {}
        self._exact = exact and model.tflite is not None
        self._nodes = [node for graph in model.graphs for node in graph.nodes]
        self._nodes.sort(key=lambda node: node.id)
        self._networks: dict[Graph, Network] = {}
        self._channels_last = channels_last
        self.moved: list[str] = []
        self.left_whole: list[int] = []
        """The nodes whose lowerings TFLite cannot express."""
        if model.lacking:
            raise ModelError(f"{model.name}: {model.lacking}")
        self._fail(
            {i: why for a in planning.inferences.values() for i, why in a.unsupported.items()}
        )

    def network(self, graph: Graph) -> Network:
        if graph not in self._networks:
            schedule = self._schedules.get(graph.index)
            inference = schedule.inference if schedule else self._planning.inferences[graph.index]
            assembler = self._assembler(inference, schedule)
            lowered = self.lowerings(schedule) if schedule else {}
            flat = flatten(
                assembler, lowered, channels_last=self._channels_last and not graph.index
            )
            edges = dict.fromkeys((*graph.inputs, *graph.outputs))
            self.moved += (graph.tensors[i].name for i in edges if i in flat.channels_last)
            self._networks[graph] = HostTranslator(self.network).translated(flat.network)
        return self._networks[graph]

    def lowerings(self, schedule: Schedule) -> dict[int, Fragment]:
        """Those that the device took and that TFLite can express."""
        kept = {}
        for node_id, fragment in schedule.fragments.items():
            if set(fragment.lowerings) - {"signedness"}:
                steps = (Legalizer().steps(fragment.nodes, step) for step in fragment.steps)
                if any(isinstance(each, str) for each in steps):
                    self.left_whole.append(node_id)
                else:
                    kept[node_id] = fragment
        return kept

    def legalized(self, networks: Iterable[Network], legalizer: Legalizer) -> list[Network]:
        legal = list(map(legalizer.legalized, networks))
        self._fail(legalizer.problems)
        return legal

    def whole(self) -> tuple[Network, dict[str, EntryPoint]]:
        """The main network and the signatures. A model that has none gets one."""
        model, signatures = self.model, {}
        for key in model.signatures:
            with suppress(ModelError):  # a stale one
                signatures[key] = find_signature(model, key)
        signatures = signatures or {"serving_default": find_signature(model, None)}
        graphs = [model.graphs[0], *(model.graphs[s.graph] for s in signatures.values())]
        legalizer = Legalizer(from_tflite=self._exact, folds=not self._exact)
        main, *others = self.legalized(map(self.network, graphs), legalizer)
        return main, {
            key: EntryPoint(
                network,
                {name: graph.inputs.index(i) for name, i in signature.inputs.items()},
                {name: graph.outputs.index(i) for name, i in signature.outputs.items()},
            )
            for (key, signature), graph, network in zip(
                signatures.items(), graphs[1:], others, strict=True
            )
        }

    def pieces(
        self, main: Network, signatures: Mapping[str, EntryPoint], *, metadata: bool = True
    ) -> Iterator[bytes]:
        kept: dict[bytes, Array] = {}
        if self.model.tflite and metadata:
            source = unpack(self.model.tflite)
            for entry in source.metadata or ():
                if entry.name and entry.name not in _STALE_METADATA:
                    with suppress(IndexError):
                        if (data := source.buffers[entry.buffer].data) is not None:
                            kept[entry.name] = data
        return write(main, signatures, self.originals, kept)

    def attach(self, file: io.IOBase) -> None:
        """Appends the files that the source's metadata names, such as its labels."""
        with (
            suppress(zipfile.BadZipFile),
            zipfile.ZipFile(io.BytesIO(self.model.tflite or b"")) as source,
        ):
            if sum(info.file_size for info in source.infolist()) > _MOST_ATTACHED_BYTES:
                raise ModelError(
                    f"{self.model.name}: its attached files pass {_MOST_ATTACHED_BYTES:,} bytes"
                )
            members = [(info, source.read(info)) for info in source.infolist()]
            with zipfile.ZipFile(file, "a") as archive:  # type: ignore[call-overload]
                for info, content in members:
                    archive.writestr(info, content)

    def originals(self, ids: Iterable[int]) -> Sequence[OriginalNode]:
        """A file that was itself exported passes its own originals on."""
        nodes = (self._nodes[node_id] for node_id in ids)
        found = (
            o
            for n in nodes
            for o in n.originals or [OriginalNode(n.id, n.op, n.name, n.module, n.source)]
        )
        return list(dict.fromkeys(found))

    def _assembler(self, inference: ShapeInference, schedule: Schedule | None) -> Assembler:
        """LiteRT allocates a model at the shapes that it stores, so those must be valid ones."""
        with suppress(InputError):
            if not schedule and (sized := at_stored_shapes(inference)) is not inference:
                inputs = (
                    (inference.tensors[i].shape, sized.tensors[i].shape) for i in sized.graph.inputs
                )
                pairs = (pair for shapes in inputs for pair in zip(*shapes, strict=True))
                inference.plan_for(
                    {str(d): dims.static([n])[0] for d, n in pairs if not isinstance(d, int)}
                )
        if self._exact and not schedule:
            return Assembler(inference, ())
        found = (schedule.assembler if schedule else Assembler(inference)).groups.values()
        return Assembler(inference, [g for g in found if not _has_no_form(g.fragment)])

    def _fail(self, problems: Mapping[int, str]) -> None:
        if problems:
            lines = (f"  {self._nodes[i]}: {problem}" for i, problem in sorted(problems.items()))
            heading = f"{self.model.name}: TFLite cannot express {counted(len(problems), 'node')}:"
            raise UnsupportedError("\n".join([heading, *lines]))


def _has_no_form(fragment: Fragment) -> bool:
    """TFLite has no op for most tables, and then the nodes that made one stay in float."""
    tables = (step for step in fragment.steps if step.op == "TABLE")
    return any(isinstance(Legalizer().steps(fragment.nodes, step), str) for step in tables)


def export(
    model: ModelSource,
    output: PathName,
    device: Delegate | None = None,
    *,
    partition: int | None = None,
    input_shapes: ShapesByName | None = None,
    channels_last: bool = False,
    example_inputs: Any = None,
) -> Exported:
    """Writes a TFLite, ONNX or NNEF model as a standard TFLite file, whole or not at all.

    Args:
        model: Its path, or the bytes of its file.
        output: The path to write.
        device: Applies the lowerings that this device needs.
        partition: Writes only this partition of the device's plan, counted from 0.
        input_shapes: Fixes these inputs' shapes.
        channels_last: Moves the channels of inputs and outputs to the last axis, where the graph
            has them there, and so saves the transposes at its edges.
        example_inputs: For a `torch.nn.Module`, which is exported on them.
    """
    if not isinstance(device, Delegate | None):
        raise ConfigError(f"device must be a Delegate, such as Delegate({device!r}), or None")
    if partition is not None and device is None:
        raise ConfigError("a partition needs a device")
    TFLITE.check(output, [model])
    target = device._link.target if device else None
    planning = Planning(load_model(as_file(model, example_inputs)), target, None, input_shapes)
    schedules = planning.schedules() if device else {}
    conversion = ModelConversion(planning, schedules, channels_last=channels_last)
    if partition is None:
        main, signatures = conversion.whole()
    else:
        main, signatures = _partition(conversion, schedules, partition, planning)
    with TFLITE.replacing(output, [model]) as draft, draft.open("w+b") as file:
        file.writelines(conversion.pieces(main, signatures, metadata=partition is None))
        if partition is None:
            conversion.attach(file)
    notes = []
    if channels_last and not conversion.moved:
        notes.append("No input or output has changed its layout.")
    if conversion.left_whole:
        count = counted(len(set(conversion.left_whole)), "node")
        notes.append(f"TFLite cannot express the lowerings of {count}, which are written whole.")
    if any(
        a is not b.inference
        for a, b in zip(planning.inferences.values(), schedules.values(), strict=False)
    ):
        notes.append("The device takes static shapes only, so the inputs' shapes are fixed.")
    path = Path(output)
    return Exported(
        path, path.stat().st_size, len(list(main)), tuple(conversion.moved), tuple(notes)
    )


def _partition(
    conversion: ModelConversion, schedules: Mapping[int, Schedule], number: int, planning: Planning
) -> tuple[Network, dict[str, EntryPoint]]:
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
    network = Network.of(linked.model, ((o.nodes, o.inserted) for o in linked.op_map))
    (network,) = conversion.legalized([network], Legalizer())
    return network, {"serving_default": named_edges(network)}


def named_edges(network: Network) -> EntryPoint:
    """A signature under the tensors' own names."""

    def names(values: Sequence[Value], kind: str) -> dict[str, int]:
        unique = unique_names([x.operand.name for x in values], kind)
        return {name: position for position, name in enumerate(unique)}

    return EntryPoint(network, names(network.inputs, "input"), names(network.outputs, "output"))
