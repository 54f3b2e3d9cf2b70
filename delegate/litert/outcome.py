"""Joins the schedules on which a subgraph's groups really run into one, for the plan."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from delegate.graph.shape_inference import ShapeInference
from delegate.ir.dims import is_static
from delegate.litert.groups import NodeSubset
from delegate.planner.linker import LoweredPartition
from delegate.planner.placement import Schedule


def as_run(
    claimed: Schedule, groups: Sequence[NodeSubset], symbolic: ShapeInference
) -> tuple[Schedule, ShapeInference]:
    """The schedule, and the shapes to show. A group that LiteRT has not prepared is as claimed."""
    placements = dict(claimed.placements)
    fragments = dict(claimed.fragments)
    attempts = dict(claimed.attempts)
    shown = copy.copy(symbolic)
    shown.tensors = list(symbolic.tensors)
    running = {node.id for node in claimed.assembler.nodes}
    partitions: list[LoweredPartition] = []
    for group in groups:
        if (deployment := group.latest) is None:
            own = group.own & running
            partitions += (
                lowered for lowered in claimed.partitions if own.intersection(lowered.nodes)
            )
            continue
        schedule = deployment.schedule
        partitions += schedule.partitions
        fragments |= schedule.fragments
        attempts |= schedule.attempts
        for node in schedule.inference.graph.nodes:
            if (placements[node.id][0], schedule.placements[node.id][0]) != ("folded", "folded"):
                placements[node.id] = schedule.placements[node.id]
            for index in (*node.operation.reads, *node.operation.outputs):
                if is_static(symbolic.tensors[index].shape):
                    shown.tensors[index] = schedule.inference.tensors[index]
    delegated = {node_id for lowered in partitions for node_id in lowered.nodes}
    placements |= dict.fromkeys(delegated, ("device", ()))
    assembler = copy.copy(claimed.assembler)
    assembler.inference = shown
    schedule = replace(
        claimed,
        assembler=assembler,
        partitions=partitions,
        placements=placements,
        fragments={node_id: fragments[node_id] for node_id in delegated},
        attempts=attempts,
    )
    return schedule, shown
