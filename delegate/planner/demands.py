"""Refuses a model that cannot run at all, or not where the user demands."""

from collections.abc import Iterable

from delegate.errors import PlacementError, UnsupportedError
from delegate.graph.shape_inference import ShapeInference
from delegate.planner.placement import Schedule
from delegate.text import counted, printable


def require_kernels(model_name: str, inferences: Iterable[ShapeInference]) -> None:
    """Raises one UnsupportedError that lists every node without a kernel."""
    lines = [
        f"  {inference.graph.node(node_id)}: {problem}"
        for inference in inferences
        for node_id, problem in inference.unsupported.items()
    ]
    if lines:
        raise UnsupportedError(
            "\n".join([f"{model_name} has {counted(len(lines), 'unsupported node')}:", *lines])
        )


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
