"""Words what the page says of each node when it is clicked."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from delegate.device.protocol import Reason
from delegate.graph.scopes import own_name
from delegate.ir.tensors import format_shape
from delegate.planner.plan import Plan, PlannedConversion, PlannedNode
from delegate.reports.comparing.differences import ComparedNode, Comparison, Difference
from delegate.reports.estimating.figures import Estimate, EstimatedNode
from delegate.reports.explaining.findings import Explanation, lowered_by, share
from delegate.reports.wiring import Port, Wiring
from delegate.text import counted, printable

_PLACEMENTS = ("device", "cpu", "host", "unsupported", "folded")


def cards(
    result: Explanation | Comparison,
    wiring: Wiring,
    estimate: Estimate | None,
    emitted: Sequence[dict[str, Any]],
) -> list[dict[str, Any]]:
    """One for each node and then each port, so that an id is a position."""
    plan, graphs = result.plan, wiring.graphs
    owned, costs, callees = defaultdict(list), defaultdict(list), defaultdict(list)
    for position, operation in enumerate(emitted):
        for node_id in operation["owners"]:
            owned[node_id].append(position)
    on_host = {row.id: row.estimated_cycles for row in estimate.host_nodes} if estimate else {}
    for row in estimate.nodes if estimate else ():
        costs[row.id].append(row)
    for graph in graphs:
        for node_id, callee, _ in graph.calls:
            callees[node_id].append(callee)
    cycles = estimate.total_cycles or 0 if estimate else 0
    work = result.work if isinstance(result, Explanation) else 0

    def card(node: PlannedNode) -> dict[str, Any]:
        shapes = list(map(format_shape, node.output_shapes))
        sections = {
            "Output shapes": shapes,
            "Why": list(map(_reason, node.reasons)),
            "Lowerings": list(_trail(node)),
            "Cost": list(_cost(costs[node.id], cycles)),
        }
        if node.id in on_host:
            spent, part = counted(on_host[node.id], "cycle"), share(on_host[node.id], cycles)
            sections["Cost"].append(f"Roughly {spent} on the host, {part} of the run's")
        extra: dict[str, Any] = {}
        cost = on_host.get(node.id, 0) + sum(row.estimated_cycles for row in costs[node.id])
        if isinstance(result, Comparison):
            compared = result.nodes[node.id]
            sections = {"Error": list(_errors(compared)), **sections}
            extra = {"diverges": compared.diverges, "plot": _plotted(compared)}
        elif own := result.node_work[node.id]:
            sections["Cost"].append(f"Work: {own:,}, {share(own, work)} of the model's")
            cost = cost if cycles else own
        return {
            "op": printable(node.op),
            "name": printable(node.name),
            "label": printable(node.module if node.source and node.module else own_name(node.name)),
            "whence": printable(" at ".join(filter(None, (node.module, node.source)))),
            "isNode": True,
            "subgraph": node.subgraph,
            "operations": owned[node.id],
            "inexact": not node.exact,
            "cost": cost,
            "originals": list(map(str, node.originals)),
            "shape": printable(" ".join(shapes[:2])),
            "placement": node.placement,
            "partitions": node.partitions,
            "calls": callees[node.id],
            "sections": [
                (k, list(map(printable, lines)))
                for k, lines in sections.items()
                if lines or (k == "Output shapes" and owned[node.id])
            ],
            **extra,
        }

    return [
        *map(card, plan.nodes),
        *(_port(port, graph.index) for graph in graphs for port in graph.ports),
    ]


def _port(port: Port, subgraph: int) -> dict[str, Any]:
    return {
        "op": "Input" if port.is_input else "Output",
        "name": printable(port.name),
        "subgraph": subgraph,
        "shape": printable(port.type),
        "placement": "port",
        "sections": [("Type", [printable(port.type)])],
    }


def module_card(
    module: str, members: Sequence[dict[str, Any]], ids: Sequence[int]
) -> dict[str, Any]:
    """A module whose nodes run in several places is "mixed", and says how many run in each."""
    counts = Counter(card["placement"] for card in members)
    is_mixed = len(counts) > 1
    shares = [(placement, counts[placement]) for placement in _PLACEMENTS if counts[placement]]
    summary = ", ".join(f"{count:,} {placement}" for placement, count in shares)
    partitions = {number for card in members for number in card["partitions"]}
    return {
        "op": "Module",
        "name": printable(module),
        "members": ids,
        "subgraph": members[0]["subgraph"],
        "shape": summary if is_mixed else counted(len(ids), "node"),
        "placement": "mixed" if is_mixed else members[0]["placement"],
        "counts": shares,
        "summary": summary,
        "partitions": [] if is_mixed else sorted(partitions),
        "diverges": any(card.get("diverges") for card in members),
        "sections": [
            ("Ops", [f"{n:,} {op}" for op, n in Counter(c["op"] for c in members).most_common()])
        ],
    }


def operations(plan: Plan) -> Iterator[dict[str, Any]]:
    """What the device runs, and what the host converts for it, in order."""
    for partition in plan.partitions:
        edges = [_conversion(each) for each in partition.conversions]
        yield from (each for each in edges if each["op"] == "convert input")
        for operation in partition.operations:
            why = f", inserted for {operation.inserted}" if operation.inserted else ""
            kind = "inserted" if operation.inserted else "own"
            yield {
                "op": printable(operation.op),
                "text": printable(operation.op + why),
                "kind": kind,
                "owners": operation.nodes,
            }
        yield from (each for each in edges if each["op"] != "convert input")


def _conversion(conversion: PlannedConversion) -> dict[str, Any]:
    how = f", transposing by {list(conversion.permutation)}" if conversion.permutation else ""
    text = (
        f"The host converts its {conversion.edge} from {conversion.source} to {conversion.target}"
    )
    return {
        "op": f"convert {conversion.edge}",
        "text": printable(text + how),
        "kind": "conversion",
        "owners": conversion.nodes,
    }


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
        yield f"Estimated: {counted(row.estimated_cycles, 'cycle')}, {part} of the run's{bound}"
        yield f"{counted(row.macs, 'MAC')}, {counted(row.memory_bytes, 'byte')} moved"


def _errors(node: ComparedNode) -> Iterator[str]:
    if node.tolerance:
        verdict = (
            "Diverges: its own error is beyond" if node.diverges else "Its own error is within"
        )
        yield f"{verdict} its tolerance of {node.tolerance} ({node.tolerance.reason})"
    if node.fused_into is not None:
        yield f"Fused into node {node.fused_into}, which answers for it"
    for label, error in (
        ("Own, on the reference's inputs", node.own_error),
        ("Own, in the run", node.own_error_in_run),
        ("So far, with what it inherits, which has no tolerance", node.error),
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
    allowed = node.tolerance and node.tolerance.relative
    stepped = next((e for e in (node.own_error, node.error) if e and e.steps), None)
    if node.tolerance and node.tolerance.steps is not None:  # a step's height shows in an error
        allowed = (
            node.tolerance.steps * stepped.relative / (stepped.steps or 1) if stepped else None
        )
    return {"depth": node.depth, "total": height(node.error), "own": own, "tolerance": allowed}
