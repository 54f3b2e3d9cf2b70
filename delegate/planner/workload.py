"""Measures how much of a model's work is on the device, and how many bytes cross to it."""

from collections.abc import Iterable, Mapping

from delegate.graph.graph import Node
from delegate.graph.host.base import HostOp
from delegate.graph.shape_inference import ShapeInference
from delegate.kernels.context import PrepareContext
from delegate.planner.loops import run_counts
from delegate.planner.placement import Schedule

OFF_DEVICE = ("cpu", "unsupported")
"""The placements of nodes that compute something in each run, and not on the device."""


def node_work(schedules: Iterable[Schedule]) -> dict[int, int]:
    """By id, for the nodes that compute in each run.

    It is counted on source nodes, so that no lowering changes it and devices can be compared.
    """
    work = {}
    for schedule in schedules:
        inference = schedule.inference
        once = inference.folded | {node.id for node in inference.deferred.values()}
        for node in inference.graph.nodes:
            if node.id not in once and schedule.placements[node.id][0] in ("device", *OFF_DEVICE):
                work[node.id] = _work(inference, node)
    return work


def work_in_a_run(schedules: Mapping[int, Schedule], entry: int) -> dict[int, int]:
    """`node_work`, times how often each node runs. A loop of unknown length counts once."""
    runs, _ = run_counts(schedules, entry)
    return {
        node_id: work * runs.get(index, 1)
        for index, schedule in schedules.items()
        for node_id, work in node_work([schedule]).items()
    }


def delegated(schedule: Schedule) -> set[int]:
    return {i for i, (placement, _) in schedule.placements.items() if placement == "device"}


def total(work: Mapping[int, int], nodes: Iterable[int]) -> int:
    return sum(work.get(node_id, 0) for node_id in nodes)


def crossing_bytes(schedules: Iterable[Schedule]) -> int:
    models = (lowered.model for schedule in schedules for lowered in schedule.partitions)
    edges = (model.operands[i] for model in models for i in (*model.inputs, *model.outputs))
    return sum(operand.expected_size * operand.dtype.itemsize for operand in edges)


def multiplies(inference: ShapeInference, node: Node) -> bool:
    """Whether its work is multiply-adds."""
    return not _is_opaque(inference, node) and any(
        step.definition.multiplies for step in inference.fragment(node).steps
    )


def _is_opaque(inference: ShapeInference, node: Node) -> bool:
    is_unknown = node.id in inference.unsupported or node.id in inference.untyped
    return is_unknown or isinstance(node.operation.definition, HostOp)


def _work(inference: ShapeInference, node: Node) -> int:
    operation = node.operation
    if _is_opaque(inference, node):
        tensors = (inference.tensors[i] for i in (*operation.reads[:1], *operation.outputs))
        return max((tensor.expected_size for tensor in tensors), default=0)
    return sum(
        step.definition.work(
            PrepareContext(
                [x and x.operand for x in step.inputs], [y.operand for y in step.outputs]
            )
        )
        for step in inference.fragment(node).steps
    )
