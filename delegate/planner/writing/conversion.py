"""Turns a model into one that TFLite can hold, and that into its file."""

import io
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from delegate.errors import InputError, ModelError, UnsupportedError
from delegate.formats.tflite import compile_options, op_map, pixel_scaling
from delegate.formats.tflite.channels_last import metadata_for
from delegate.formats.tflite.editing import without_metadata
from delegate.formats.tflite.flatbuffer import unpack
from delegate.formats.tflite.support import obstacle
from delegate.formats.tflite.writer import write
from delegate.graph.fragment import Fragment
from delegate.graph.graph import ChannelsLast, Graph, Model, OriginalNode, SramChoice
from delegate.graph.linking import EntryPoint, model_of
from delegate.graph.shape_inference import ShapeInference
from delegate.ir import dims
from delegate.ir.tensors import Array
from delegate.ops.primitives import Table
from delegate.ops.transformer import Norm
from delegate.planner.assembly import Assembler
from delegate.planner.interface import find_signature
from delegate.planner.placement import Schedule
from delegate.planner.planning import Planning
from delegate.planner.shaping import at_stored_shapes
from delegate.planner.writing.flatten import flatten
from delegate.rules.legalizations.control_flow import HostTranslator
from delegate.rules.legalize import Legalizer
from delegate.rules.quantization.schemes import LITERT
from delegate.text import counted

_STALE_METADATA = (
    op_map.NAME,
    b"OfflineMemoryAllocation",
    b"model_control_dependencies",
    b"debug_metadata",
    compile_options.NAME,
)
"""These refer to tensors and operators by number, or were chosen for the file as it was."""
_MOST_ATTACHED_BYTES = 2**28


class ModelConversion:
    """A model's graphs in our own operations, and the file for any graphs that stand for them."""

    format_name = "TFLite"
    legalizer = Legalizer(obstacle)
    scheme = LITERT

    def __init__(
        self,
        planning: Planning,
        schedules: Mapping[int, Schedule] | None = None,
        *,
        channels_last: bool = False,
        keeps_operators: bool = True,
        is_native: bool = False,
    ) -> None:
        """A model `is_native` if TFLite can hold it as it is, as one that was read from TFLite is.
        With `keeps_operators`, such a model's operators are neither fused nor merged."""
        self.model = model = planning.model
        self._planning = planning
        self._schedules = schedules or {}
        self._is_native = is_native or model.tflite is not None
        self._keeps_operators = keeps_operators and self._is_native
        self._nodes = [node for graph in model.graphs for node in graph.nodes]
        self._nodes.sort(key=lambda node: node.id)
        self._flat_graphs: dict[Graph, Graph] = {}
        self._translator = HostTranslator(self.flat_graph)
        self._channels_last = channels_last
        self._added_metadata: dict[bytes, Array] = {}
        self.pixel_scaling = model.pixel_scaling
        self.moved: list[str] = []
        """The names of the inputs and outputs whose channels are now last."""
        self.layout = model.channels_last
        self.left_whole: list[int] = []
        """The nodes whose lowerings the format cannot express."""
        if model.lacking:
            raise ModelError(f"{model.name}: {model.lacking}")
        inferences = planning.inferences.values()
        self._fail({i: why for each in inferences for i, why in each.unsupported.items()})

    def flat_graph(self, graph: Graph) -> Graph:
        """One of the model's graphs, with each node turned into its operations."""
        if graph not in self._flat_graphs:
            schedule = self._schedules.get(graph.index)
            inference = schedule.inference if schedule else self._planning.inferences[graph.index]
            assembler = self._assembler(inference, schedule)
            lowered = self.lowerings(schedule) if schedule else {}
            channels_last = self._channels_last and graph.index == 0
            flat = flatten(assembler, lowered, channels_last=channels_last)
            if flat.channels_last:
                self._record_layout(graph, flat.channels_last)
            self._flat_graphs[graph] = self._translator.translated(flat.graph)
        return self._flat_graphs[graph]

    def lowerings(self, schedule: Schedule) -> dict[int, Fragment]:
        """Those that the device took and that the format can express."""
        kept = {}
        for node_id, fragment in schedule.fragments.items():
            if not set(fragment.lowerings) - {"signedness"}:
                continue
            if self._is_writable(fragment):
                kept[node_id] = fragment
            else:
                self.left_whole.append(node_id)
        return kept

    def legalized(
        self, graphs: Sequence[Graph], *, folds: bool, checks_types: bool = False
    ) -> list[Graph]:
        """With `checks_types`, a native model's types are not taken on trust."""
        legalizer = Legalizer(obstacle, native=self._is_native and not checks_types, folds=folds)
        legal, problems = legalizer.legalized(graphs)
        self._fail(problems)
        return legal

    def quantizable(self, graph: Graph) -> Graph:
        """A float graph in the operations that are each to get a range."""
        return self.legalized([graph], folds=True)[0]

    def whole(self) -> Model:
        """As TFLite can hold it. A model that has no signature gets one."""
        model = self.model
        signatures = {}
        for key in model.signatures:
            with suppress(ModelError):  # a stale one
                signatures[key] = find_signature(model, key)
        signatures = signatures or {"serving_default": find_signature(model, None)}
        indices = list(dict.fromkeys([0, *(signature.graph for signature in signatures.values())]))
        flat = [self.flat_graph(model.graphs[index]) for index in indices]
        legal = dict(
            zip(indices, self.legalized(flat, folds=not self._keeps_operators), strict=True)
        )
        entry_points = {
            key: EntryPoint.like(signature, model.graphs[signature.graph], legal[signature.graph])
            for key, signature in signatures.items()
        }
        return self.model_of(legal[0], entry_points)

    def model_of(self, main: Graph, entry_points: Mapping[str, EntryPoint]) -> Model:
        """Its nodes have the source's as their originals."""
        return model_of(main, entry_points, self.originals, self.model.name)

    def pieces(
        self, converted: Model, metadata: Mapping[bytes, Array] | None = None
    ) -> Iterator[bytes]:
        """The file, with the source's metadata."""
        kept: dict[bytes, Array] = {}
        if self.model.tflite:
            source = unpack(self.model.tflite)
            for entry in source.metadata or ():
                if entry.name and entry.name not in _STALE_METADATA:
                    with suppress(IndexError):
                        if (data := source.buffers[entry.buffer].data) is not None:
                            kept[entry.name] = data
        elif self.model.channels_last != ChannelsLast():
            kept |= metadata_for(self.model.channels_last)
        if self.pixel_scaling:
            kept |= pixel_scaling.metadata_for(self.pixel_scaling)
        return write(converted, kept | self._added_metadata | dict(metadata or {}))

    def content(self, converted: Model, choice: SramChoice, *, attaches_op_map: bool) -> bytes:
        """The whole file. It records `choice`, if that asks anything of a compiler.

        With `attaches_op_map`, the map is where a compiler leaves it out.
        """
        file = io.BytesIO()
        metadata = {}
        if choice != SramChoice():
            metadata = compile_options.metadata_for(choice.sram_bytes, choice.least_sram)
        file.writelines(self.pieces(converted, metadata))
        moved_map = None
        if attaches_op_map:
            bare, moved_map = without_metadata(file.getvalue(), op_map.NAME)
            file = io.BytesIO(bare)
        self.attach(file)
        if moved_map:
            op_map.attach_op_map(file, moved_map)
        return file.getvalue()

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
            members = [
                (info, source.read(info))
                for info in source.infolist()
                if info.filename != op_map.ATTACHED_NAME
            ]
            with zipfile.ZipFile(file, "a") as archive:  # type: ignore[call-overload]
                for info, content in members:
                    archive.writestr(info, content)

    def originals(self, ids: Iterable[int]) -> Sequence[OriginalNode]:
        """A file that was itself exported passes its own originals on."""
        found: list[OriginalNode] = []
        for node_id in ids:
            node = self._nodes[node_id]
            itself = OriginalNode(node.id, node.op, node.name, node.module, node.source)
            found += node.originals or [itself]
        return list(dict.fromkeys(found))

    def _record_layout(self, graph: Graph, moved: frozenset[int]) -> None:
        edges = dict.fromkeys((*graph.inputs, *graph.outputs))
        self.moved = [graph.tensors[index].name for index in edges if index in moved]
        self.layout = ChannelsLast(
            inputs=tuple(i for i, index in enumerate(graph.arguments) if index in moved),
            outputs=tuple(i for i, index in enumerate(graph.results) if index in moved),
        )
        self._added_metadata |= metadata_for(self.layout)

    def _assembler(self, inference: ShapeInference, schedule: Schedule | None) -> Assembler:
        if not schedule:
            with suppress(InputError):
                _plan_for_stored_shapes(inference)
        if self._keeps_operators and not schedule:
            return Assembler(inference, ())
        found = (schedule.assembler if schedule else Assembler(inference)).groups.values()
        return Assembler(inference, [g for g in found if not self._has_no_form(g.fragment)])

    def _is_writable(self, fragment: Fragment) -> bool:
        patches = (self.legalizer.patch(fragment.nodes, step) for step in fragment.steps)
        return not any(isinstance(patch, str) for patch in patches)

    def _has_no_form(self, fragment: Fragment) -> bool:
        """A file may have no op for a table or a quantized norm. Its nodes then stay in float."""
        doubtful = tuple(s for s in fragment.steps if isinstance(s.definition, Table | Norm))
        return not self._is_writable(Fragment(fragment.nodes, doubtful))

    def _fail(self, problems: Mapping[int, str]) -> None:
        if problems:
            lines = (f"  {self._nodes[i]}: {problem}" for i, problem in sorted(problems.items()))
            count = counted(len(problems), "node")
            heading = f"{self.model.name}: {self.format_name} cannot express {count}:"
            raise UnsupportedError("\n".join([heading, *lines]))


def _plan_for_stored_shapes(inference: ShapeInference) -> None:
    """LiteRT allocates a model at the shapes that it stores, so those must be valid ones."""
    sized = at_stored_shapes(inference)
    if sized is inference:
        return
    sizes = {}
    for index in sized.graph.inputs:
        for dim, size in zip(
            inference.tensors[index].shape, sized.tensors[index].shape, strict=True
        ):
            if not isinstance(dim, int):
                sizes[str(dim)] = dims.static([size])[0]
    inference.plan_for(sizes)
