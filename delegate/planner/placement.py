"""Places the nodes of one graph: on the device, on the CPU, or nowhere, each with its reasons."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from delegate.device.protocol import Reason
from delegate.errors import PlacementError
from delegate.graph.fragment import Fragment
from delegate.graph.graph import Node
from delegate.graph.host.base import HostOp
from delegate.graph.shape_inference import ShapeInference
from delegate.ir.dims import is_static
from delegate.ops.quantization import Dequantize, Quantize
from delegate.planner.assembly import Assembler
from delegate.planner.groups import negotiate
from delegate.planner.linker import LoweredPartition
from delegate.planner.partitioning import Cutter, Segment, cut, dropped, join_neighbours
from delegate.planner.search import Attempt
from delegate.planner.target import Target
from delegate.rules.fusion.dynamic_groups import find_dynamic_groups
from delegate.text import counted, printable, quoted

Placement = Literal["device", "cpu", "host", "folded", "unsupported"]


@dataclass(frozen=True, eq=False)
class Schedule:
    """How one graph runs."""

    assembler: Assembler
    segments: Sequence[Segment]
    partitions: Sequence[LoweredPartition]
    """The model of each segment that is on the device, in order."""
    placements: dict[int, tuple[Placement, Sequence[Reason]]]
    """By node id."""
    fragments: Mapping[int, Fragment]
    """The lowering of each node that is on the device."""
    attempts: Mapping[int, tuple[Attempt, ...]]
    """What the device refused, for each node that it could be asked about."""

    @property
    def inference(self) -> ShapeInference:
        return self.assembler.inference


def place(
    inference: ShapeInference,
    target: Target | None,
    withheld: Mapping[int, Reason] | None = None,
    cutter: Cutter = cut,
) -> Schedule:
    """`withheld` says, by id, why the caller keeps nodes off the device."""
    assembler = _assembler_for(inference, target)
    barred = {
        node.id: reason
        for node in assembler.members
        if (reason := _barred(inference, node, target))
    }
    barred.update(withheld or {})
    reasons = {node_id: [reason] for node_id, reason in barred.items()}
    segments = [Segment(assembler.nodes, False)] if assembler.nodes else []
    partitions: list[LoweredPartition] = []
    fragments: dict[int, Fragment] = {}
    attempts: dict[int, tuple[Attempt, ...]] = {}
    if target:
        outcome = negotiate(assembler, target.remembering(), barred, cutter)
        assembler = outcome.assembler
        reasons = outcome.reasons
        attempts = outcome.attempts
        segments, partitions = _within_limits(outcome.segments, target, reasons)
        fragments = dict(outcome.fragments)
        if target.cache:
            target.cache.evict()

    delegated = {node_id for partition in partitions for node_id in partition.nodes}
    running = {node.id for node in assembler.nodes}
    for node_id, group in assembler.groups.items():
        for member in assembler.native(group.node).nodes:
            if node_id in delegated:
                fragments.setdefault(member, fragments[node_id])
            elif member not in inference.folded:
                running.add(member)
                reasons[member] = reasons[node_id]
    placements = _placements(assembler, delegated, running, reasons, has_device=target is not None)
    fragments = {node_id: fragments[node_id] for node_id in delegated}
    return Schedule(assembler, segments, partitions, placements, fragments, attempts)


def require_full(schedules: Iterable[Schedule]) -> None:
    lines = [
        f"  {schedule.inference.graph.node(node_id)}: "
        + "; ".join(printable(reason.message) for reason in reasons)
        for schedule in schedules
        for node_id, (placement, reasons) in schedule.placements.items()
        if placement == "cpu"
    ]
    if lines:
        heading = f"require_full is set, but the CPU would run {counted(len(lines), 'node')}:"
        raise PlacementError("\n".join([heading, *lines]))


def _assembler_for(inference: ShapeInference, target: Target | None) -> Assembler:
    """An assembler that also fuses dynamically quantized products, if the device prefers that."""
    assembler = Assembler(inference)
    if not (target and target.prefers_qd8):
        return assembler
    dynamic_groups = list(find_dynamic_groups(inference, assembler.nodes))
    if not dynamic_groups:
        return assembler
    extended = Assembler(inference, [*assembler.groups.values(), *dynamic_groups])
    extended.obstacles = assembler.obstacles
    return extended


def _placements(
    assembler: Assembler,
    delegated: set[int],
    running: set[int],
    reasons: Mapping[int, Sequence[Reason]],
    *,
    has_device: bool,
) -> dict[int, tuple[Placement, Sequence[Reason]]]:
    """Where each node is and why, by id. `running` are the nodes that compute in each run."""
    inference = assembler.inference
    computed = inference.folded | {node.id for node in assembler.deferred}
    placements: dict[int, tuple[Placement, Sequence[Reason]]] = {}
    for node in inference.graph.nodes:
        why = list(dict.fromkeys(reasons.get(node.id, ())))
        if node.id in delegated:
            placements[node.id] = ("device", ())
        elif node.id in inference.unsupported:
            placements[node.id] = ("unsupported", why)
        elif node.id in running and delegated and _converts_at_the_edge(inference, node):
            placements[node.id] = ("host", [Reason("edge", "it converts an input or an output")])
        elif node.id in running:
            op = node.operation.definition
            placements[node.id] = (op.placement if isinstance(op, HostOp) else "cpu", why)
        elif node.id in computed:
            constant = Reason("constant", "it is computed once, at load")
            placements[node.id] = ("folded", [constant, *why] if has_device else [constant])
        else:
            placements[node.id] = ("folded", [Reason("dead", "no output needs it")])
    return placements


def _converts_at_the_edge(inference: ShapeInference, node: Node) -> bool:
    """An ONNX file can quantize its input or dequantize its output no other way than by a node."""
    graph = inference.graph
    fragment = inference.decomposed.get(node.id)
    if graph.index != 0 or fragment is None or len(fragment.steps) != 1:
        return False
    op = fragment.steps[0].definition
    if isinstance(op, Quantize):
        return node.operation.reads[0] in graph.inputs
    return isinstance(op, Dequantize) and node.operation.outputs[0] in graph.outputs


def candidates(inference: ShapeInference, target: Target) -> list[int]:
    """The ids of the nodes that the device would be asked about."""
    return [
        node.id for node in Assembler(inference).members if not _barred(inference, node, target)
    ]


def _within_limits(
    settled: Sequence[tuple[Segment, LoweredPartition | None]],
    target: Target,
    reasons: dict[int, list[Reason]],
) -> tuple[list[Segment], list[LoweredPartition]]:
    """Moves the partitions that limits rule out to the CPU, and adds to `reasons` why."""
    models = [lowered for _, lowered in settled if lowered]
    given_up = dropped(
        models, target.options.min_partition_nodes, target.options.max_partitions, target.info
    )
    segments = []
    positions = itertools.count()
    for segment, lowered in settled:
        reason = given_up.get(next(positions)) if lowered else None
        if reason:
            reasons.update({node.id: [reason] for node in segment.nodes})
            segment = Segment(segment.nodes, on_device=False)
        segments.append(segment)
    kept = [lowered for position, lowered in enumerate(models) if position not in given_up]
    return join_neighbours(segments), kept


def _barred(inference: ShapeInference, node: Node, target: Target | None) -> Reason | None:
    """Why the device is not even asked about a node, if it is not."""
    if node.id in inference.unsupported:
        return Reason("unsupported", inference.unsupported[node.id])
    if isinstance(node.operation.definition, HostOp):
        return node.operation.definition.reason
    if target is None:
        return Reason("no_delegate", "there is no delegate")
    if cause := inference.untyped.get(node.id):
        return Reason(
            "unknown_shape", f"its inputs' shapes come from {cause}, which is unsupported"
        )
    if target.options.excludes(inference, node):
        return Reason("excluded", "the exclude option keeps it on the CPU")
    if not target.info.dynamic_shapes:
        for index in (*node.operation.reads, *node.operation.outputs):
            tensor = inference.tensors[index]
            if not is_static(tensor.shape):
                origin = inference.origin(tensor.shape) or "an unsupported node"
                return Reason(
                    "dynamic_shape",
                    f"{target.info.name} takes static shapes only, and"
                    f" {quoted(tensor.name)} is {tensor.type}:"
                    f" its shape became dynamic at {origin}, where it depends on data",
                )
    return None
