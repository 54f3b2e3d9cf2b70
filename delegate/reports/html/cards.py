"""Words what the page says of each node when it is clicked."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from delegate.device.protocol import Reason
from delegate.ir.tensors import format_shape
from delegate.planner.plan import Plan, PlannedNode, PlannedOperation
from delegate.reports.compare.differences import ComparedNode, Comparison, Difference
from delegate.reports.estimate.figures import Estimate, EstimatedNode
from delegate.reports.explain.findings import Explanation, lowered_by, share
from delegate.reports.wiring import Port
from delegate.text import counted, printable


def cards(result: Explanation | Comparison, estimate: Estimate | None) -> list[dict[str, Any]]:
    """One for each node and then each port, so that an id is a position."""
    plan, graphs = result.plan, result._wiring.graphs
    emitted, costs, callees = _emitted(plan), defaultdict(list), defaultdict(list)
    for row in estimate.nodes if estimate else ():
        costs[row.id].append(row)
    for graph in graphs:
        for node_id, callee in graph.calls:
            callees[node_id].append(callee)
    cycles = estimate.estimated_cycles or 0 if estimate else 0
    work = result.work if isinstance(result, Explanation) else 0

    def card(node: PlannedNode) -> dict[str, Any]:
        shapes = list(map(format_shape, node.output_shapes))
        sections = {
            "Output shapes": shapes,
            "Why": list(map(_reason, node.reasons)),
            "Emitted operations": emitted[node.id],
            "Lowerings": list(_trail(node)),
            "Cost": list(_cost(costs[node.id], cycles)),
        }
        extra: dict[str, Any] = {}
        if isinstance(result, Comparison):
            compared = result.nodes[node.id]
            sections = {"Error": list(_errors(compared)), **sections}
            extra = {"diverges": compared.diverges, "plot": _plotted(compared)}
        elif own := result.node_work[node.id]:
            sections["Cost"].append(f"Work: {own:,}, {share(own, work)} of the model's")
        return {
            "op": printable(node.op),
            "name": printable(node.name),
            "originals": list(map(str, node.originals)),
            "shape": printable(" ".join(shapes[:2])),
            "placement": node.placement,
            "partitions": node.partitions,
            "calls": callees[node.id],
            "sections": [
                (k, list(map(printable, lines))) for k, lines in sections.items() if lines
            ],
            **extra,
        }

    return [*map(card, plan.nodes), *(_port(port) for graph in graphs for port in graph.ports)]


def _port(port: Port) -> dict[str, Any]:
    return {
        "op": "Input" if port.is_input else "Output",
        "name": printable(port.name),
        "shape": printable(port.type),
        "placement": "port",
        "partitions": [],
        "calls": [],
        "sections": [("Type", [printable(port.type)])],
    }


def _emitted(plan: Plan) -> defaultdict[int, list[str]]:
    lines = defaultdict(list)
    for partition in plan.partitions:
        for operation in partition.operations:
            line = _operation(operation)
            for node_id in operation.nodes:
                lines[node_id].append(line)
        for conversion in partition.conversions:
            line = f"The host converts its {conversion.edge} from {conversion.source}"
            how = (
                f", transposing by {list(conversion.permutation)}" if conversion.permutation else ""
            )
            for node_id in conversion.nodes:
                lines[node_id].append(f"{line} to {conversion.target}{how}")
    return lines


def _operation(operation: PlannedOperation) -> str:
    inserted = f", inserted for {operation.inserted}" if operation.inserted else ""
    others = len(operation.nodes) - 1
    return operation.op + inserted + f", shared with {counted(others, 'other node')}" * bool(others)


def _reason(reason: Reason) -> str:
    return f"{reason.message} [{reason.code}]"


def _trail(node: PlannedNode) -> Iterator[str]:
    for attempt in node.tried:
        why = "; ".join(reason.message for reason in attempt.reasons)
        yield f"{lowered_by(attempt.lowering)}: refused. {why}"
    if node.placement == "device":
        yield f"{lowered_by(node.lowering)}: accepted"
    if node.note:
        yield f"Not exact: {node.note}"


def _cost(rows: Iterable[EstimatedNode], cycles: int) -> Iterator[str]:
    for row in rows:
        bound = f", bound by {row.bound}" if row.bound else ""
        part = share(row.estimated_cycles, cycles)
        yield f"Estimated: {counted(row.estimated_cycles, 'cycle')}, {part} of the device's{bound}"
        yield f"{counted(row.macs, 'MAC')}, {counted(row.memory_bytes, 'byte')} moved"


def _errors(node: ComparedNode) -> Iterator[str]:
    if node.tolerance:
        verdict = "Diverges: beyond" if node.diverges else "Within"
        yield f"{verdict} its tolerance of {node.tolerance} ({node.tolerance.reason})"
    if node.fused_into is not None:
        yield f"Fused into node {node.fused_into}, which answers for it"
    for label, error in (
        ("Own, on the reference's inputs", node.own_error),
        ("Own, in the run", node.own_error_in_run),
        ("So far", node.error),
    ):
        if error:
            yield f"{label}: {', '.join(_figures(error))}"


def _figures(error: Difference) -> Iterator[str]:
    yield str(error)
    if error.is_comparable and error.max_abs:
        yield f"largest {error.max_abs:.3g}"
    if error.is_comparable and error.sqnr_db is not None:
        yield f"SQNR {error.sqnr_db:.1f} dB"
    if error.saturation:
        yield f"{error.saturation:.1%} saturated"


def _plotted(node: ComparedNode) -> dict[str, Any]:
    def height(*errors: Difference | None) -> float | str | None:
        known = [error for error in errors if error]
        if not all(error.is_comparable for error in known):
            return "Infinity"  # JSON has no such number
        return max((error.relative for error in known), default=None)

    own = height(node.own_error, node.own_error_in_run)
    return {"depth": node.depth, "total": height(node.error), "own": own}
