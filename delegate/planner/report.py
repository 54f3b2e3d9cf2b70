"""Turns the schedules of a model's graphs into its Plan."""

from collections.abc import Mapping, Sequence

from delegate.device.protocol import Reason
from delegate.graph.graph import Model
from delegate.graph.shape_inference import ShapeInference
from delegate.ir.dims import Shape
from delegate.planner.edges import conversions
from delegate.planner.linker import LoweredPartition
from delegate.planner.placement import Placement, Schedule
from delegate.planner.plan import (
    Plan,
    PlannedConversion,
    PlannedNode,
    PlannedOperation,
    PlannedPartition,
)
from delegate.planner.target import Target
from delegate.planner.variables import kept_on_device
from delegate.runtime.storage import footprint

_NEVER_CALLED: tuple[Placement, Sequence[Reason]] = (
    "folded",
    [Reason("dead", "nothing calls its subgraph")],
)


def shown(shape: Shape) -> tuple[int | str, ...]:
    return tuple(dim if isinstance(dim, int) else str(dim) for dim in shape)


def shown_placements(
    schedule: Schedule, target: Target | None
) -> dict[int, tuple[Placement, Sequence[Reason]]]:
    """The schedule's, but with the variables that the chip keeps on the device."""
    placements = dict(schedule.placements)
    for node_id in kept_on_device(schedule.inference, target.info) if target else ():
        if placements[node_id][0] == "host":
            placements[node_id] = ("device", ())
    return placements


def report(
    target: Target | None,
    model: Model,
    schedules: Mapping[int, Schedule],
    symbolic: Mapping[int, ShapeInference],
) -> Plan:
    """Shapes are shown as `symbolic` has them, even if the device was asked at fixed ones.

    Both mappings are by graph, and lack the graphs that nothing calls.
    """
    partitions = tuple(
        _partition(lowered, schedules[index].inference)
        for index in sorted(schedules)
        for lowered in schedules[index].partitions
    )
    partitions_of: dict[int, list[int]] = {}
    for number, partition in enumerate(partitions):
        for node_id in partition.nodes:
            partitions_of.setdefault(node_id, []).append(number)
    nodes = []
    for graph in model.graphs:
        schedule = schedules.get(graph.index)
        tensors = symbolic.get(graph.index, graph).tensors
        placements = shown_placements(schedule, target) if schedule else {}
        for node in graph.nodes:
            placement, reasons = placements.get(node.id, _NEVER_CALLED)
            fragment = schedule.fragments.get(node.id) if schedule else None
            names = fragment.lowerings if fragment else ()
            notes = fragment.notes if fragment else ()
            planned = PlannedNode(
                id=node.id,
                subgraph=graph.index,
                op=node.op,
                ops=symbolic[graph.index].own_ops(node) if schedule else (),
                name=node.name,
                originals=node.originals,
                module=node.module,
                source=node.source,
                placement=placement,
                partitions=tuple(partitions_of.get(node.id, ())),
                reasons=tuple(reasons),
                output_shapes=tuple(shown(tensors[i].shape) for i in node.operation.outputs),
                lowering=names or None,
                exact=not notes,
                note="; ".join(notes) or None,
                tried=schedule.attempts.get(node.id, ()) if schedule else (),
            )
            nodes.append(planned)
    return Plan(
        device=target.info.name if target else "cpu",
        float_precision=target.float_precision if target else "float32",
        rounding=target.info.rounding if target else "reference",
        nodes=tuple(nodes),
        partitions=partitions,
    )


def _partition(lowered: LoweredPartition, inference: ShapeInference) -> PlannedPartition:
    memory = footprint(lowered.model)
    operations = (
        PlannedOperation(
            op=operation.op,
            nodes=origin.nodes,
            inserted=str(origin.inserted) if origin.inserted else None,
        )
        for operation, origin in zip(lowered.model.operations, lowered.op_map, strict=True)
    )
    on_host = (
        PlannedConversion(
            tensor=c.tensor,
            edge=c.edge,
            source=str(c.source),
            target=str(c.target),
            nodes=c.nodes,
            permutation=c.permutation,
        )
        for c in conversions(lowered, inference)
    )
    return PlannedPartition(
        nodes=tuple(lowered.nodes),
        operations=tuple(operations),
        conversions=tuple(on_host),
        working_bytes=memory.working_bytes,
        constant_bytes=memory.constant_bytes,
    )
