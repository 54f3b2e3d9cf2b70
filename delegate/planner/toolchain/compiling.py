"""A model as it is deployed: its file, and where the compiler puts each operator."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from delegate.device.client import checked
from delegate.device.protocol import Compilation, Device, Reason, Verdict
from delegate.errors import DeviceError, ResultCode
from delegate.graph.graph import Model, Node
from delegate.ir.model import AcceleratorModel
from delegate.planner.options import Options
from delegate.planner.placement import Placement, place
from delegate.planner.planning import Planning
from delegate.planner.report import shown_placements
from delegate.planner.target import Target
from delegate.planner.toolchain.files import Schedules, content_to_compile, file_to_compile
from delegate.planner.toolchain.host import host_refusals
from delegate.text import listed, printable

_USERS_CHOICES = ("excluded", "min_partition_nodes", "max_partitions")
"""The codes of the reasons by which a Delegate's options keep a node on the CPU."""


class CompilerFailedError(DeviceError):
    """The compiler crashes on the file, or refuses it. `operations` are the file's operators."""


class CompiledModel:
    """`source` plans the model as it was given, and `file` the file that the compiler gets.

    They are one where the model's file is in the compiler's format and, if that is TFLite, at the
    shapes that it stores. Any other model is written as `export` would. `forecast` is the source's
    placement by the device's verdicts.
    """

    def __init__(self, source: Planning, forecast: Schedules) -> None:
        assert source.target
        self.source, self.target = source, source.target
        self.forecast = forecast
        self.file = file_to_compile(source, forecast)
        self.nodes = nodes_of(self.file.model)
        self._source_nodes = nodes_of(source.model)
        self._placements: dict[int, tuple[Placement, Sequence[Reason]]] = {}
        for schedule in forecast.values():
            self._placements |= shown_placements(schedule, self.target)
        chosen = {
            node_id: reasons[0]
            for node_id, (placement, reasons) in self._placements.items()
            if placement == "cpu" and reasons and reasons[0].code in _USERS_CHOICES
        }
        self._withheld = {
            node.id: chosen[origin]
            for node in self.nodes
            for origin in self.origins(node.id)
            if origin in chosen
        }

    def origins(self, node_id: int) -> tuple[int, ...]:
        """The ids of the source's nodes whose work a node of the file does."""
        if self.file is self.source:
            return (node_id,)
        return tuple(original.id for original in self.nodes[node_id].originals)

    def source_nodes(self, node_ids: Iterable[int]) -> list[Node]:
        ids = {origin for node_id in node_ids for origin in self.origins(node_id)}
        return [self._source_nodes[node_id] for node_id in sorted(ids)]

    def compile(self, **options: Any) -> Compilation:
        """Without the compiled file, unless `figures_only` is False. A failure names the source's
        nodes. `sram_bytes` or `least_sram` replaces all the options that the file records."""
        if options.keys().isdisjoint(["sram_bytes", "least_sram"]):
            options |= self.source.model.compile_options.as_options()
        options = self.target.compile_options | {"figures_only": True} | options
        try:
            return checked.compilation(self.target.device, self.content, len(self.nodes), **options)
        except DeviceError as error:
            operators = [index for index in error.operations if 0 <= index < len(self.nodes)]
            if error.code != ResultCode.OP_FAILED or not operators:
                raise
            nodes = self.source_nodes(operators)
            message = f"{listed(map(str, nodes), 'and')}: {printable(error.message)}"
            raise CompilerFailedError(
                error.code, message, operations=operators, nodes=[node.id for node in nodes]
            ) from None

    @cached_property
    def compilation(self) -> Compilation:
        """With the options that the file records, or else the compiler's defaults."""
        return self.compile()

    def compile_for_deployment(self) -> Compilation:
        """`compilation` with its file. That saves asking the compiler for the figures too."""
        self.compilation = self.compile(figures_only=False)
        return self.compilation

    @cached_property
    def left_to_host(self) -> dict[int, Reason]:
        """By the id of the file's node."""
        verdicts = enumerate(self.compilation.verdicts)
        left = {node_id: verdict.reasons[0] for node_id, verdict in verdicts if verdict.reasons}
        return left | self._withheld

    @cached_property
    def schedules(self) -> Schedules:
        """The file's, with the compiler's placement."""
        if self.file is self.source and not self.disagreements:
            return self.forecast
        withheld = self.left_to_host | self._forecast_reasons()
        obliging = _obliging(self.target)
        schedules = {}
        for index, inference in self.file.first_inferences().items():
            own = {n.id: withheld[n.id] for n in inference.graph.nodes if n.id in withheld}
            schedules[index] = place(inference, obliging, own)
        return schedules

    @cached_property
    def disagreements(self) -> dict[int, Reason | None]:
        """By id, the source's nodes that the compiler places otherwise than the forecast does.

        Each has the compiler's reason for the CPU, or None if the compiler takes it.
        """
        written = {origin for node in self.nodes for origin in self.origins(node.id)}
        # An op's own reason comes last, and so replaces those of the conversions around it.
        left = sorted(self.left_to_host.items(), key=lambda item: not is_qdq(self.nodes[item[0]]))
        on_host = {origin: reason for i, reason in left for origin in self._works_for(i)}
        computed = {i: where for i, (where, _) in self._placements.items() if where != "folded"}
        if self.file.model.onnx and on_host and on_host.keys().isdisjoint(computed):
            # With constants alone on the CPU, the file still does not run on the device alone.
            computed |= dict.fromkeys(on_host, "device")
        return {
            node_id: on_host.get(node_id)
            for node_id, placement in computed.items()
            if node_id in written and (placement == "device") == (node_id in on_host)
        }

    @cached_property
    def unrunnable(self) -> dict[int, Reason]:
        """By id, the file's nodes that the compiler leaves to a host which cannot run them."""
        return unrunnable(self.file, self.left_to_host)

    @cached_property
    def content(self) -> bytes:
        """What the compiler gets."""
        return content_to_compile(self.file, self._withheld)

    def _works_for(self, node_id: int) -> tuple[int, ...]:
        """An operator that was merged from several nodes is on the CPU for those forecast there."""
        origins = self.origins(node_id)
        expected = tuple(i for i in origins if self._placements.get(i, ("",))[0] in ("cpu", "host"))
        return expected or origins

    def _forecast_reasons(self) -> dict[int, Reason]:
        """Where both leave a node to the CPU, the verdict's reason has fields that advice needs."""
        if self.file is not self.source:
            return {}
        return {
            node_id: reasons[0]
            for node_id, (placement, reasons) in self._placements.items()
            if placement == "cpu" and reasons and node_id in self.left_to_host
        }


def compiled_model(planning: Planning, forecast: Schedules) -> CompiledModel | None:
    """None if the device has no compiler, or if that would be given nothing to do."""
    if not (planning.target and planning.target.info.compiler):
        return None
    tensors = (x for inference in planning.inferences.values() for x in inference.tensors)
    is_quantized = any(x.is_quantized and x.data is None for x in tensors)
    if not (is_quantized or any(schedule.partitions for schedule in forecast.values())):
        return None
    return CompiledModel(planning, forecast)


def unrunnable(file: Planning, on_host: Iterable[int]) -> dict[int, Reason]:
    """By id, those of these nodes of a file that the host's runtime cannot run."""
    assert file.target
    on_host = set(on_host)
    refusals: dict[int, Reason] = {}
    for inference in file.first_inferences().values():
        nodes = (node for node in inference.graph.nodes if node.id in on_host)
        refusals |= host_refusals(inference, nodes, file.target)
    return refusals


def is_qdq(node: Node) -> bool:
    return node.op in ("QuantizeLinear", "DequantizeLinear")


def nodes_of(model: Model) -> list[Node]:
    """By id."""
    return sorted((node for graph in model.graphs for node in graph.nodes), key=lambda n: n.id)


class _TakesAll:
    def supported_operations(self, model: AcceleratorModel, **options: Any) -> Sequence[Verdict]:
        return [Verdict()] * len(model.operations)


def _obliging(target: Target) -> Target:
    """A target that takes every node that is not withheld from it."""
    info = replace(
        target.info,
        signedness="any",
        signedness16="any",
        max_partitions=None,
        prefix_only=False,
        lowerings=None,
    )
    return Target(cast(Device, _TakesAll()), info, Options())
