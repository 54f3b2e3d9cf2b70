"""Turns a model's graphs into networks that TFLite can hold, and networks into its file."""

import io
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from delegate.errors import InputError, ModelError, UnsupportedError
from delegate.formats.tflite import op_map
from delegate.formats.tflite.channels_last import metadata_for
from delegate.formats.tflite.flatbuffer import unpack
from delegate.formats.tflite.writer import EntryPoint, write
from delegate.graph.fragment import Fragment
from delegate.graph.graph import ChannelsLast, Graph, OriginalNode
from delegate.graph.network import Network
from delegate.graph.shape_inference import ShapeInference
from delegate.ir import dims
from delegate.ir.tensors import Array
from delegate.planner.assembly import Assembler
from delegate.planner.interface import find_signature
from delegate.planner.placement import Schedule
from delegate.planner.planning import Planning
from delegate.planner.shaping import at_stored_shapes
from delegate.planner.writing.flatten import flatten
from delegate.planner.writing.legalize import Legalizer
from delegate.rules.legalizations.control_flow import HostTranslator
from delegate.text import counted

_STALE_METADATA = (
    op_map.NAME,
    b"OfflineMemoryAllocation",
    b"model_control_dependencies",
    b"debug_metadata",
)
"""These speak of tensors and operators by number."""
_MOST_ATTACHED_BYTES = 2**28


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
        self.added_metadata: dict[bytes, Array] = {}
        self.moved: list[str] = []
        """The names of the inputs and outputs whose channels are now last."""
        self.layout = model.channels_last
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
            if flat.channels_last:
                self._record_layout(graph, flat.channels_last)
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
        return write(main, signatures, self.originals, kept | self.added_metadata)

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

    def _record_layout(self, graph: Graph, moved: frozenset[int]) -> None:
        edges = dict.fromkeys((*graph.inputs, *graph.outputs))
        self.moved = [graph.tensors[index].name for index in edges if index in moved]
        self.layout = ChannelsLast(
            inputs=tuple(i for i, index in enumerate(graph.arguments) if index in moved),
            outputs=tuple(i for i, index in enumerate(graph.results) if index in moved),
        )
        self.added_metadata |= metadata_for(self.layout)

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
