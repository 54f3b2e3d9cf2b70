"""Refuses a model that cannot run at all, or not where the user demands."""

from collections.abc import Iterable

from delegate.core.errors import PlacementError, UnsupportedError
from delegate.core.text import counted, printable
from delegate.graph.analysis import Analysis
from delegate.planner.placement import Schedule


def require_kernels(model_name: str, analyses: Iterable[Analysis]) -> None:
    """Raises one UnsupportedError that lists every node without a kernel."""
    lines = [
        f"  {analysis.graph.node(node_id)}: {problem}"
        for analysis in analyses
        for node_id, problem in analysis.unsupported.items()
    ]
    if lines:
        raise UnsupportedError(
            "\n".join([f"{model_name} has {counted(len(lines), 'unsupported node')}:", *lines])
        )


def require_full(schedules: Iterable[Schedule]) -> None:
    lines = [
        f"  {schedule.analysis.graph.node(node_id)}: "
        + "; ".join(printable(reason.message) for reason in reasons)
        for schedule in schedules
        for node_id, (placement, reasons) in schedule.placements.items()
        if placement == "cpu"
    ]
    if lines:
        heading = f"require_full is set, but the CPU would run {counted(len(lines), 'node')}:"
        raise PlacementError("\n".join([heading, *lines]))
